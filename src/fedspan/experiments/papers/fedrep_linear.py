"""The linear experiments of Collins et al. 2021, "Exploiting Shared Representations"."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from fedspan.algorithms.personal import GDGD, FedAvg, FedRep, Local, principal_angle_distance
from fedspan.core import seeding
from fedspan.core.errors import NonFiniteError
from fedspan.core.loop import Algorithm, run
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Arrays, Json
from fedspan.engines import connect
from fedspan.experiments.reproduction import Reproduction, Setup

RANK = 2
#: The noise's standard deviation in the authors' code.
NOISE = 1e-3
PARTICIPATION = 0.1
#: The step where only the end of a long run matters.
STEP = 0.1
#: Where speed matters, each method has a step of its own, as in the authors' code. Theirs are for
#: another scaling of the problem, so ours are searched.
STEPS = (0.05, 0.1, 0.2, 0.4, 0.8)
#: Stable up to a curvature of 2 / 0.3, which even five standard rows very seldom reach.
HEAD_STEP = 0.3

Stepping = Callable[[float], Algorithm]
_ALTERNATING: dict[str, Stepping] = {
    "GD-GD": lambda step: GDGD(RANK, step, head_step=HEAD_STEP),
    "10GD-GD": lambda step: GDGD(RANK, step, head_step=HEAD_STEP, head_steps=10),
    "FedRep": lambda step: FedRep(RANK, step, start_from="projected"),
}


@dataclass(frozen=True)
class Truth:
    """Sites whose models B*wᵢ share B*, with ‖wᵢ‖² = k as the paper's Assumption 2 has it."""

    features: int
    seed: int

    @property
    def basis(self) -> Array:
        draws = seeding.generator(self.seed, "truth").normal(size=(self.features, RANK))
        return np.asarray(np.linalg.qr(draws).Q)

    def sites(self, count: int, rows: int, purpose: str = "training") -> tuple[SiteData, Array]:
        """The rows, and the true models in the order of the sites' names."""
        generator = seeding.generator(self.seed, purpose)
        heads = generator.normal(size=(count, RANK))
        models = np.sqrt(RANK) * heads / np.linalg.norm(heads, axis=1)[:, None] @ self.basis.T
        codes = np.repeat(np.arange(count), rows)
        X = generator.normal(size=(len(codes), self.features))
        y = (X * models[codes]).sum(axis=1) + generator.normal(0, NOISE, len(X))
        return SiteData.group({"X": X, "y": y}, codes, [f"{i:05}" for i in range(count)]), models


def rows_a_site(setup: Setup) -> pd.DataFrame:
    def trial(rows: int, truth: Truth) -> dict[str, float]:
        data, models = truth.sites(setup.size(100, 30), rows)
        return _errors(data, models, *_shared_parts(setup, data, truth))

    return _table(setup, "rows", [5, 10, 20], trial)


def new_site(setup: Setup) -> pd.DataFrame:
    trained = {
        truth: _shared_parts(setup, truth.sites(setup.size(100, 30), 10)[0], truth)
        for truth in _truths(setup, features=20)
    }

    def trial(rows: int, truth: Truth) -> dict[str, float]:
        return _errors(*truth.sites(100, rows, "new sites"), *trained[truth])

    return _table(setup, "new_rows", [1, 2, 3, 5, 10, 15, 20, 30], trial)


def more_sites(setup: Setup) -> pd.DataFrame:
    grid = list(product(setup.size([10, 100, 1000], [10, 100]), [5]))
    return _curves(setup, grid, _ALTERNATING, PARTICIPATION, "distance")


def full_participation(setup: Setup) -> pd.DataFrame:
    grid = list(product(setup.size([5, 10, 50, 100, 500], [5, 50]), [5, 10]))
    return _curves(
        setup, grid, {name: _ALTERNATING[name] for name in ("GD-GD", "FedRep")}, 1, "loss"
    )


def _truths(setup: Setup, features: int) -> list[Truth]:
    return [Truth(features, setup.seed + n) for n in range(setup.seeds or setup.size(10, 2))]


def _shared_parts(setup: Setup, data: SiteData, truth: Truth) -> tuple[Array, Array]:
    """FedRep's representation and FedAvg's model."""
    with connect(data, seed=truth.seed) as federation:
        train = partial(run, federation=federation, participation=PARTICIPATION)
        rounds = setup.size(1000, 60)
        basis = train(_ALTERNATING["FedRep"](STEP), rounds=rounds).state["basis"]
        return basis, train(FedAvg(STEP), rounds=rounds).state["model"]


def _errors(data: SiteData, models: Array, basis: Array, common: Array) -> dict[str, float]:
    """For standard normal test rows without noise, the expected squared error is ‖θ̂ − θ‖²."""
    with connect(data) as federation:
        run(Local(), federation, rounds=1)
        alone = federation.collect().values["model"]
        federation.sum(FedRep(RANK).update, basis=basis)
        personal = federation.collect().values["head"] @ basis.T
    fitted = {"Local only": alone, "FedAvg": common, "FedRep": personal}
    return {name: float(((own - models) ** 2).sum(axis=1).mean()) for name, own in fitted.items()}


def _table(setup: Setup, column: str, sizes: list[int], trial: Any) -> pd.DataFrame:
    lines = [
        (rows, truth.seed, method, error)
        for rows, truth in product(sizes, _truths(setup, features=20))
        for method, error in setup.trial(
            f"{rows} rows, seed {truth.seed}", partial(trial, rows, truth)
        ).items()
    ]
    return pd.DataFrame(lines, columns=[column, "seed", "method", "mse"])


def _curves(
    setup: Setup,
    grid: list[tuple[int, int]],
    methods: dict[str, Stepping],
    participation: float,
    measure: str,
) -> pd.DataFrame:
    """The measure by round: its median over seeds, and its quartiles."""

    def curve(algorithm: Algorithm, truth: Truth, sites: int, rows: int, rounds: int) -> Array:
        def distance(_: object, state: Arrays) -> dict[str, float]:
            return {"distance": principal_angle_distance(truth.basis, state["basis"])}

        with connect(truth.sites(sites, rows)[0], seed=truth.seed) as federation:
            result = run(
                algorithm, federation, rounds=rounds, participation=participation, monitor=distance
            )
        return np.array([line[measure] for line in result.history])

    def slowness(algorithm: Algorithm, sites: int, rows: int) -> float:
        """The measure's mean logarithm over short runs, on problems other than those shown."""
        truths = _truths(setup, features=10)
        others = [Truth(10, truths[-1].seed + n) for n in range(1, setup.size(4, 2))]
        try:
            runs = [curve(algorithm, truth, sites, rows, setup.size(40, 10)) for truth in others]
        except NonFiniteError:
            return np.inf
        return float(np.log(runs).mean())

    def curves(method: Stepping, sites: int, rows: int) -> Json:
        step = min(STEPS, key=lambda step: slowness(method(step), sites, rows))
        truths, rounds = _truths(setup, features=10), setup.size(200, 20)
        return step, [curve(method(step), truth, sites, rows, rounds) for truth in truths]

    tables = []
    for (sites, rows), (method, stepping) in product(grid, methods.items()):
        name = f"{sites} sites of {rows} rows: {method}, {setup.seeds or 'default'} seeds"
        step, values = setup.trial(f"{name}, best step", partial(curves, stepping, sites, rows))
        low, middle, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
        labels = {"sites": sites, "rows": rows, "method": method, "round": 1 + np.arange(len(low))}
        figures = {measure: middle, "low": low, "high": high, "step": step}
        tables.append(pd.DataFrame(labels | figures))
    return pd.concat(tables)


def _draw_errors(figure: Any, table: pd.DataFrame, label: str) -> None:
    axes, column = figure.subplots(), table.columns[0]
    for method, own in table.groupby("method", sort=False):
        errors = own.groupby(column)["mse"].median()
        axes.semilogy(errors.index, errors, "o-", label=method)
    axes.set(xlabel=label, ylabel="mean squared error, median over seeds")
    axes.set_xticks(table[column].unique())
    axes.legend()


def _draw_curves(figure: Any, table: pd.DataFrame, measure: str, label: str) -> None:
    shape = table["rows"].nunique(), table["sites"].nunique()
    panels = figure.subplots(*shape, sharex=True, sharey=True, squeeze=False)
    for axes, ((rows, sites), part) in zip(
        panels.flat, table.groupby(["rows", "sites"]), strict=True
    ):
        for method, own in part.groupby("method", sort=False):
            axes.semilogy(own["round"], own[measure], label=method)
            axes.fill_between(own["round"], own["low"], own["high"], alpha=0.2)
        axes.set_title(f"{sites:,} sites, {rows} rows", size=10)
    figure.supxlabel("round", size=10)
    figure.supylabel(label, size=10)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)


REPRODUCTIONS = [
    Reproduction(
        "fedrep-rows",
        "FedRep Figure 1: error against rows a site, beside FedAvg and training alone",
        rows_a_site,
        partial(_draw_errors, label="rows at each site (20 features)"),
        takes=("seeds",),
    ),
    Reproduction(
        "fedrep-sites",
        "FedRep Figure 3: against GD-GD and 10GD-GD as sites grow",
        more_sites,
        partial(_draw_curves, measure="distance", label="principal angle distance"),
        takes=("seeds",),
    ),
    Reproduction(
        "fedrep-new-site",
        "FedRep Figure 4: a new site's error against its rows",
        new_site,
        partial(_draw_errors, label="rows at the new site (20 features)"),
        takes=("seeds",),
    ),
    Reproduction(
        "fedrep-loss",
        "FedRep Figure 7: the loss against GD-GD's, with every site in every round",
        full_participation,
        partial(_draw_curves, measure="loss", label="mean loss"),
        size=(9, 4.4),
        takes=("seeds",),
    ),
]
