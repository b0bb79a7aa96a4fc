"""Finding a basis in which the columns are well conditioned, and the columns that add nothing.

One Gram matrix squares the condition number. Where that costs digits, the sites apply its
shifted Cholesky factor and send the Gram matrix again (Fukaya et al. 2020), which resolves
anything that a QR factorisation of the pooled rows would.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.algorithms.glm.design import Design
from fedspan.algorithms.glm.steps import GLMSteps
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays

#: A Gram matrix with this condition number still gives standard errors to ten digits.
MAX_GRAM_CONDITION = 1e6
#: The relative error of a cell that was computed in double precision, or written with 15 digits.
CELL_ROUNDING = 1e-14
MAX_PASSES = 8


@dataclass(frozen=True)
class Conditioned:
    """A design in a well-conditioned basis, without its collinear columns."""

    design: Design
    #: What `weigh_columns` gives in this design.
    sums: Arrays
    #: For each column that was left out, the columns that it is a combination of.
    collinear: dict[str, list[str]] = field(default_factory=dict)
    #: Of the standardised columns that were kept, if it was measured.
    condition_number: float | None = None
    #: The positions of the collinear columns. A name may also be the intercept's.
    left_out: tuple[int, ...] = ()


def condition(
    federation: Federation, steps: GLMSteps, design: Design, first: Arrays
) -> Conditioned:
    """Leave out collinear columns, and find a well-conditioned basis for the others.

    `first` is what `weigh_columns` gave in `design`, which has no basis yet.
    """
    width = len(design.encoder.scales)
    kept = np.arange(width)
    while True:
        if not len(kept):
            raise DataError("every column is constant or collinear, so there is nothing to fit")
        chosen = design if len(kept) == width else design.rebased(np.eye(width)[:, kept])
        sums = first | {
            "gram": first["gram"][np.ix_(kept, kept)],
            "moments": first["moments"][kept],
        }
        chosen, sums, redundant = _refine(federation, steps, chosen, sums)
        if not redundant.any():
            break
        kept = kept[~redundant]

    lengths = np.sqrt(first["gram"].diagonal())
    if chosen.precise:
        assert chosen.basis is not None
        number = float(np.linalg.cond(lengths[kept, None] * chosen.basis[kept]))
    else:
        number = float(np.sqrt(_condition(sums["gram"])))
    names, left_out = design.encoder.feature_names, np.setdiff1d(np.arange(width), kept)
    collinear = {
        names[column]: [names[other] for other in _partners(first["gram"], kept, column, design)]
        for column in left_out
    }
    return Conditioned(chosen, sums, collinear, number, tuple(left_out))


def _refine(
    federation: Federation, steps: GLMSteps, design: Design, sums: Arrays
) -> tuple[Design, Arrays, Array]:
    """Whiten until the Gram matrix is well conditioned, or some columns turn out redundant."""
    for _ in range(MAX_PASSES):
        gram, noise = sums["gram"], _rounding(design, sums)
        redundant = np.sqrt(gram.diagonal()) <= np.abs(noise).sum(axis=0)
        if redundant.any():
            return design, sums, redundant
        settled = _condition(gram) <= MAX_GRAM_CONDITION
        if settled and not design.precise:
            return design, sums, redundant
        change, redundant = _orthonormalise(gram, noise)
        if redundant.any():
            return design, sums, redundant
        design = replace(design.rebased(change), precise=True)
        if settled:
            whitened = {"gram": change.T @ gram @ change, "moments": change.T @ sums["moments"]}
            return design, sums | whitened, redundant
        federation.prepare(design)
        sums = ask_all(federation, steps.weigh_columns).total
    raise DataError("the columns are too nearly collinear to tell apart: leave some out")


def _rounding(design: Design, sums: Arrays) -> Array:
    """(features, k): how much of each of the design's columns may be one feature's rounding."""
    slopes = design.to_slopes if design.to_slopes.ndim == 2 else np.diag(design.to_slopes)
    noise = CELL_ROUNDING * np.sqrt(sums["curvature"]) * design.magnitudes
    return np.asarray(noise[:, None] * slopes)


def _orthonormalise(gram: Array, noise: Array) -> tuple[Array, Array]:
    """The inverse of a shifted Cholesky factor, skipping columns that only rounding sets apart."""
    width = len(gram)
    shift = 1e-14 * max(10, width)
    change, redundant = np.zeros((width, width)), np.zeros(width, bool)
    for j in range(width):
        overlaps = gram[j, :j] @ change[:j, :j]
        column = np.append(-change[:j, :j] @ overlaps, 1)
        length = np.sqrt(max(gram[j, j] - overlaps @ overlaps, 0) + shift * gram[j, j])
        redundant[j] = length <= np.abs(noise[:, : j + 1] @ column).sum()
        if not redundant[j]:
            change[: j + 1, j] = column / length
    return change, redundant


def _condition(gram: Array) -> float:
    lengths = np.sqrt(gram.diagonal())
    eigenvalues = np.linalg.eigvalsh(gram / np.outer(lengths, lengths))
    return float(eigenvalues[-1] / eigenvalues[0]) if eigenvalues[0] > 0 else np.inf


def _partners(gram: Array, kept: Array, column: int, design: Design) -> list[int]:
    """The earlier columns that make up a redundant one; none if it does not vary."""
    earlier = kept[kept < column]
    lengths = np.sqrt(gram.diagonal())
    if not len(earlier) or lengths[column] <= 1e-8 * lengths[earlier].max():
        return []
    shares = np.abs(solve_definite(gram[np.ix_(earlier, earlier)], gram[earlier, column]))
    involved = earlier[shares * lengths[earlier] > 1e-5 * lengths[column]]
    return list(involved[involved >= design.encoder.intercept])
