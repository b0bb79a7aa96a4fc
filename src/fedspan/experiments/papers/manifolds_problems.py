"""The problems on which the methods on manifolds are compared, and how each is run and tuned."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from fedspan.algorithms import riemannian
from fedspan.algorithms.defaults import LOCAL_STEPS
from fedspan.algorithms.subspace import principal_angle_distance
from fedspan.core.federation import Federation
from fedspan.core.loop import run
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Arrays
from fedspan.engines import connect
from fedspan.models.completion.masked import MaskedLeastSquares

Settings = dict[str, Any]
History = list[dict[str, float]]

METHODS: dict[str, Any] = {
    "ProjectedGradient": riemannian.ProjectedGradient,
    "RFedSVRG": riemannian.RFedSVRG,
    "RFedAvg": riemannian.RFedAvg,
    "RFedProx": riemannian.RFedProx,
}
#: The values of η τ L that tuning tries.
_REACHES = (0.25, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)


@dataclass(frozen=True)
class Problem:
    data: SiteData
    objective: riemannian.Objective
    #: An orthonormal basis of the right answer.
    truth: Array
    #: L, the unit of steps.
    smoothness: float


def kpca(blocks: Sequence[Array], rank: int) -> Problem:
    """The leading subspace of the sites' rows, as they stand. L is the largest site eigenvalue."""
    scatters = [block.T @ block for block in blocks]
    data = SiteData.from_sites({str(site): {"X": block} for site, block in enumerate(blocks)})
    truth = np.linalg.eigh(np.sum(scatters, axis=0))[1][:, -rank:]
    return Problem(data, riemannian.KPCA(), truth, np.linalg.eigvalsh(scatters).max())


def by_class(images: Array, labels: Array) -> list[Array]:
    """One site a class, centred on the pooled mean."""
    rows = images.reshape(len(images), -1).astype(float)
    rows -= rows.mean(axis=0)
    return [rows[labels == label] for label in np.unique(labels)]


def unlike_sites(sites: int, rows: int, features: int, seed: int) -> list[Array]:
    """Normal rows with five strong directions in common, and three of each site's own."""
    rng = np.random.default_rng(seed)
    common = np.diag(np.r_[np.linspace(3, 2, 5), np.ones(features - 5)])
    mixes = [np.vstack([common, 0.5 * rng.normal(size=(3, features))]) for _ in range(sites)]
    return [rng.normal(size=(rows, len(mix))) @ mix for mix in mixes]


def low_rank_entries(
    items: int, users: int, rank: int, observed: float, seed: int
) -> tuple[Array, Array, Array]:
    """A noiseless items × users matrix, and the item and the user of each observed entry."""
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(items, rank)) @ rng.normal(size=(rank, users))
    item, user = np.nonzero(rng.random(matrix.shape) < observed)
    return matrix, item, user


def completion(items: int, users: int, sites: int, observed: float, seed: int) -> Problem:
    """Rank 2, with the columns dealt to sites. L is a site's mean sum of squares over the rank."""
    matrix, item, user = low_rank_entries(items, users, 2, observed, seed)
    rows = {"user": user // sites, "item": item, "y": matrix[item, user]}
    data = SiteData.group(rows, user % sites, [str(site) for site in range(sites)])
    truth = np.linalg.svd(matrix, full_matrices=False)[0][:, :2]
    return Problem(data, MaskedLeastSquares(), truth, np.sum(rows["y"] ** 2) / sites / 2)


def race(
    problem: Problem, method: str, settings: Settings, rounds: int, target: float, seed: int
) -> History:
    """Run from a random start until the principal angle distance reaches `target`.

    In `settings`, "reach" is η τ L and "pull" is in units of L.
    """
    keywords = {"local_steps": 5, **settings}
    if reach := keywords.pop("reach", None):
        keywords["step"] = reach / (keywords["local_steps"] * problem.smoothness)
    if "pull" in keywords:
        keywords["pull"] *= problem.smoothness
    manifold = riemannian.Stiefel(*problem.truth.shape)
    algorithm = METHODS[method](problem.objective, manifold, **keywords)

    def monitor(federation: Federation, state: Arrays) -> dict[str, float]:
        point = state["point"]
        return {
            "seconds": time.perf_counter() - started,
            "distance": principal_angle_distance(problem.truth, point),
            "skew": np.abs(point.T @ point - np.eye(point.shape[1])).max(),
        }

    with connect(problem.data, seed=seed) as federation:
        started = time.perf_counter()
        result = run(
            algorithm,
            federation,
            rounds=rounds,
            tolerance=target,
            criterion="distance",
            monitor=monitor,
        )
    kept = ("round", "bytes_up", "seconds", "distance", "skew")
    return [{name: line[name] for name in kept} for line in result.history]


def candidates(method: str, local_steps: int = LOCAL_STEPS, coarse: bool = False) -> list[Settings]:
    """The fixed steps to try."""
    grid: dict[str, Sequence[float]] = {"reach": (1, 2) if coarse else _REACHES}
    if method == "RFedProx":
        grid = {"reach": grid["reach"][::2], "pull": (0.1,) if coarse else (0.1, 1)}
    elif method == "RFedSVRG" and not coarse:
        # Its correction is fresh in every round, so it bears much longer steps.
        grid["reach"] = [*_REACHES, *range(9, 21)]
    elif method == "ProjectedGradient" and local_steps == 1:
        # Only the product of the two steps matters.
        grid["reach"] = np.round(np.geomspace(0.5, 16, 4 if coarse else 51), 2).tolist()
    elif method == "ProjectedGradient":
        grid["reach"] = [reach for reach in grid["reach"] if 1 <= reach <= 3]
        grid["server_step"] = (2,) if coarse else (1, 2, 3, 4, 6)
    return [
        {"local_steps": local_steps, **dict(zip(grid, values, strict=True))}
        for values in product(*grid.values())
    ]


def ranked(
    problem: Problem, method: str, tried: list[Settings], rounds: int, target: float, seed: int
) -> list[tuple[Settings, History]]:
    """The runs by how soon they reach the target or, failing that, by where they end."""

    def score(history: History) -> tuple[float, float]:
        last = history[-1]
        return last["round"] if last["distance"] <= target else np.inf, last["distance"]

    runs = []
    for settings in reversed(tried):
        runs.append((settings, history := race(problem, method, settings, rounds, target, seed)))
        # Once one has arrived, the others get only a little longer.
        rounds = int(min(rounds, 1.2 * score(history)[0] + 1))
    return sorted(runs, key=lambda run: score(run[1]))


def at_best_step(
    problem: Problem, method: str, tried: list[Settings], rounds: int, target: float, seed: int
) -> tuple[Settings, History]:
    """A wide problem is tuned within its 40 leading directions, and the best two are rerun."""
    if "X" in problem.data.columns and len(problem.truth) > 100:
        runs = ranked(_narrowed(problem), method, tried, rounds, target, seed)
        tried = [settings for settings, _ in runs[:2]]
    return ranked(problem, method, tried, rounds, target, seed)[0]


def _narrowed(problem: Problem) -> Problem:
    rows, data = problem.data.columns["X"], problem.data
    narrow = rows @ np.linalg.eigh(rows.T @ rows)[1][:, -40:]
    blocks = np.split(narrow[data.order], data.offsets[1:-1])
    small = kpca(compressed(blocks), problem.truth.shape[1])
    return replace(small, smoothness=problem.smoothness)


def compressed(blocks: Sequence[Array]) -> list[Array]:
    """Square factors with the blocks' own scatter matrices: the same full-batch problem."""
    spectra = [np.linalg.eigh(block.T @ block) for block in blocks]
    return [(vectors * np.sqrt(np.maximum(values, 0))).T for values, vectors in spectra]
