"""Finding the leading eigenpairs of the pooled scatter matrix, by each solver."""

from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.riemannian import ProjectedGradient
from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.core.types import Array
from fedspan.models.pca.covariance import SummedCovariance
from fedspan.models.pca.krylov import NEGLIGIBLE, BlockKrylov

#: The widest data whose scatter matrix, of 8 MB, "auto" has the sites send.
MAX_NARROW_FEATURES = 1_000
#: The iterative solvers judge progress by the largest variance. Each component must then meet
#: this multiple of the tolerance, judged by its own.
_COMPONENT_SLACK = 1e3
_FIRST_GUESS_AT_RANK = 16


@dataclass(frozen=True)
class Spectrum:
    """Eigenvalues, descending, with their vectors as columns. There may be more than asked for."""

    values: Array
    vectors: Array
    result: Result

    @classmethod
    def of(cls, result: Result) -> "Spectrum":
        return cls(np.maximum(result.state["values"], 0), result.state["vectors"], result)


def choose_solver(features: int, rank: int) -> str:
    """The solver for "auto": the covariance, unless the data is wide and the rank far less."""
    return "covariance" if features <= max(MAX_NARROW_FEATURES, 4 * rank) else "krylov"


def by_covariance(federation: Federation, tolerance: float) -> Spectrum:
    result = run(SummedCovariance(), federation, rounds=1, tolerance=tolerance)
    return Spectrum.of(replace(result, reason="summed covariances are exact after one round"))


def by_krylov(
    federation: Federation, features: int, rank: int, rounds: int, tolerance: float
) -> Spectrum:
    method = BlockKrylov(features, rank)
    return Spectrum.of(run(method, federation, rounds=rounds, tolerance=tolerance))


def by_growing_krylov(
    federation: Federation, features: int, wanted: float, rounds: int, tolerance: float
) -> Spectrum:
    """Double the rank until the eigenvalues add up to more than `wanted`."""
    rank, limit = _FIRST_GUESS_AT_RANK, min(features, federation.n_rows)
    while True:
        spectrum = by_krylov(federation, features, min(rank, limit), rounds, tolerance)
        if rank >= limit or spectrum.values.sum() > wanted:
            return spectrum
        rank *= 2


def by_projection(
    federation: Federation,
    method: ProjectedGradient,
    rounds: int,
    tolerance: float,
    participation: float,
) -> Spectrum:
    """Eigenpairs by the projected method, and one more exchange to rotate within its subspace."""
    result = run(
        method, federation, rounds=rounds, tolerance=tolerance, participation=participation
    )
    features, rank = method.geometry.shape
    within = BlockKrylov(features, rank, spare=0)
    state = within.round(federation, within.start_from(result.state["point"]))
    if result.converged and state["residual"] > _COMPONENT_SLACK * tolerance:
        reason = (
            f"the steps came to rest after {result.n_rounds} rounds, but a component still has "
            f"the relative residual {state['residual']:.2g}"
        )
        result = replace(result, converged=False, reason=reason)
    if not result.converged:
        advice = "; the auto solver copes with unequal variances, and scaling evens them out"
        result = replace(result, reason=result.reason + advice)
    return Spectrum.of(replace(result, state=state))


def confirm(
    federation: Federation, spectrum: Spectrum, rank: int, lengths: Array, tolerance: float
) -> Spectrum:
    """Check, in one more exchange, components too small beside the first for a solver to judge.

    A solver's directions mix large and small components, so its products are blurred by the
    rounding of the largest. Those of the separated components are not.
    """
    values, vectors = spectrum.values[:rank], spectrum.vectors[:, :rank]
    if not spectrum.result.converged or values[-1] >= NEGLIGIBLE * values[0]:
        return spectrum
    images = federation.sum(BlockKrylov(len(vectors), rank).multiply, block=vectors)["product"]
    within = np.triu(vectors.T @ images)
    values = np.minimum.accumulate(np.maximum(within.diagonal(), 0))
    # A component's overlap with a larger one is rounding, so it is not held against it.
    residuals = np.linalg.norm(images - vectors @ within, axis=0)
    error = (residuals / np.maximum(values, rounding_variances(vectors.T, lengths))).max()
    result = spectrum.result
    if error > _COMPONENT_SLACK * tolerance:
        reason = (
            f"the variances are too unequal for this solver, and a small component has the "
            f"relative residual {error:.2g}; the covariance solver copes with that, and scaling "
            "evens them out"
        )
        result = replace(result, converged=False, reason=reason)
    return Spectrum(values, vectors, result)


def rounding_variances(components: Array, spreads: Array) -> Array:
    """The variance that each component may owe to rounding in columns with these spreads."""
    least = spreads[spreads > 0].min() if spreads.any() else 1.0
    return np.asarray(np.finfo(float).eps * (np.abs(components) @ spreads + least) ** 2)
