"""Keeping the terms to a site's floor: where too few rows hold up a bend, it stays straight."""

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.types import Array
from fedspan.models.personal.nonlinear.dither import dither
from fedspan.models.personal.nonlinear.terms import Terms

#: A site uses no more independent terms than this share of its rows.
MAX_TERMS_PER_ROW = 1 / 3


def supported_features(cohort: Cohort, terms: Terms, training: Array) -> Array:
    """The terms' values: under masks with noise, and else straightened to keep a site's floor."""
    X, floor = cohort.rows["X"], cohort.floors.level_count
    features = terms.matrix(X)
    if floor <= 1:
        return features
    key = terms.factors.tobytes(), terms.ramps.table.tobytes()
    if cohort.secure:
        return np.asarray(features + cohort.cached(("dither", key), lambda: dither(cohort, terms)))

    def by_site() -> Array:
        parts = map(cohort.split, (X, features, training > 0))
        kept = [supported(x, f, t, floor) for x, f, t in zip(*parts, strict=True)]
        return np.array(kept, bool).reshape(len(cohort), features.shape[1])

    kept = cohort.cached(("support", key), by_site)
    if not kept.all():
        cohort.note("curves and products that would single out too few rows are kept straight here")
    return np.where(cohort.spread(kept), features, terms.straightened(X))


def supported(X: Array, features: Array, training: Array, floor: int) -> Array:
    """Which terms one site can add to X, in order, with no combination on under `floor` rows.

    Terms are only ever appended during a fit, so the choice holds for all its exchanges together.
    """
    vectors, lengths, _ = np.linalg.svd(X[training], full_matrices=False)
    basis = vectors[:, lengths > 1e-10 * lengths[0]]
    kept = np.zeros(features.shape[1], bool)
    for term, values in enumerate(features.T):
        new = own = values[training]
        for _ in range(2):
            new = new - basis @ (basis.T @ new)
        if (length := np.linalg.norm(new)) <= 1e-9 * np.linalg.norm(own):
            kept[term] = True
        elif basis.shape[1] < MAX_TERMS_PER_ROW * len(own) and not _is_rare(
            values[~training], floor
        ):
            wider = np.column_stack([basis, new / length])
            if not _may_single_out(wider, floor - 1):
                basis, kept[term] = wider, True
    return kept


def _is_rare(held_out: Array, floor: int) -> bool:
    """Whether a sum over all rows, less that over the training rows, would rest on too few."""
    commonest = np.unique(held_out, return_counts=True)[1].max(initial=0)
    return bool(0 < len(held_out) - commonest < floor)


def _may_single_out(basis: Array, rows: int) -> bool:
    """False only if no vector in the span of this orthonormal basis lies within so few rows.

    With H the projection onto the span, such a vector has Hv = v. So in the row where |v| is
    largest, that many entries of |H| add up to 1 or more.
    """
    leverages = np.einsum("rk,rk->r", basis, basis)
    suspects = np.flatnonzero(rows * np.sqrt(leverages * leverages.max()) > 0.99)
    entries = np.sort(np.abs(basis[suspects] @ basis.T), axis=1)
    return bool((entries[:, -rows:].sum(axis=1) > 0.99).any())
