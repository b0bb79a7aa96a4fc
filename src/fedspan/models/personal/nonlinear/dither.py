"""Under secure sums, hiding each row's terms among noise that is worth a floor's rows.

A site cannot see which combinations of the terms rest on few of all sites' rows, and its own rows
support few. One column's ramps are kept to the floor by the pooled quantiles that place them. To
the lines and the products, every site adds secret noise in every row. Summed over all rows, it has
the squares of `floor` rows in which the term is 1. A combination that would have singled out a row
then rests on all rows, and that row is a small part of it.
"""

from collections.abc import Mapping

import numpy as np

from fedspan.core import seeding
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array
from fedspan.data.encoding import Encoder
from fedspan.models.personal.holdout import Holdout, training_rows
from fedspan.models.personal.nonlinear.terms import PROBABILITIES, Kind, Ramps, Terms

#: The noise in a search's sum is the product of two vectors of this length, one for each factor.
_LENGTH = 512


def thinned(knots: Array, least: float) -> Array:
    """A column's quantiles, less each whose two neighbours may have under this share between them.

    Two ramps that meet at a knot differ in just those rows. A knot gives way to its neighbour.
    """
    values, counts = np.unique(knots, return_counts=True)
    first = np.cumsum(counts) - counts
    # The least share of rows below each value, and the most up to it. Many rows have a tied one.
    below = np.append(PROBABILITIES[np.maximum(first - (counts > 1), 0)], 1)
    up_to = PROBABILITIES[np.minimum(first + counts - (counts == 1), len(knots) - 1)]
    kept: list[int] = []
    for place in range(len(values)):
        if below[place + 1] - (up_to[kept[-1]] if kept else 0) >= least:
            kept.append(place)
    edges = values[kept or [0]]
    return np.asarray(edges[np.maximum(np.searchsorted(edges, knots, "right") - 1, 0)])


def continued(ramps: Ramps, quantiles: Mapping[int, Array]) -> Ramps:
    """The ramps, with those that end at a feature's outermost knots going on for one more piece.

    No knot can lie among the few rows out there, where a curve would otherwise be flat. All of a
    feature's ramps go on to the same point, so that no two differ in just those rows.
    """
    table = ramps.table.copy()
    for feature, knots in quantiles.items():
        if len(edges := np.unique(knots)) > 1:
            for side, (last, before) in ((3, edges[:2]), (4, edges[:-3:-1])):
                is_outermost = (ramps.features == feature) & (table[:, side] == last)
                table[is_outermost, side] += last - before
    return Ramps(table)


def dither(cohort: Cohort, terms: Terms) -> Array:
    """(rows, terms): the noise. It stays the same throughout a fit, so no rounds average it out."""
    noise = _draws(cohort, terms, cohort.n_rows) * np.sqrt(_share(cohort))
    first, second = terms.factors.T[:2]
    is_line = (first > 0) & np.isin(terms.ramps.kinds[first], [Kind.LINE, Kind.LONG_LINE])
    return np.asarray(noise.T * (is_line | (second > 0)))


def search_noise(
    cohort: Cohort, left: Terms, right: Terms, spread: Array, output: int
) -> tuple[Array, Array]:
    """What such noise in each product would add to its slope, and to the variance of that.

    Args:
        spread: The size of each row's residual.
    """
    squares = max(float((spread**2).sum()), 1e-300)
    own, others = (_draws(cohort, terms, _LENGTH, f"search {output}") for terms in (left, right))
    slopes = own @ others.T * np.sqrt(_share(cohort) * squares / _LENGTH)
    # Over all sites, these add up to an exponential with the mean of `floor` rows' squares.
    rows, floor = max(training_rows(cohort).sum(), 1), cohort.floors.level_count
    noise = seeding.generator(cohort.secret, f"variances {squares!r}")
    scatter = noise.gamma(_share(cohort) * rows / floor, floor * squares / rows, slopes.shape)
    return slopes, _share(cohort) * squares + scatter


def _share(cohort: Cohort) -> float:
    """The variance of one row's noise: the floor's share of all sites' training rows."""
    encoder, kept = cohort.preparer, 1.0
    if isinstance(encoder, Holdout):
        kept, encoder = 1 - encoder.share, encoder.inner
    assert isinstance(encoder, Encoder)
    return cohort.floors.level_count / (kept * encoder.schema.rows)


def _draws(cohort: Cohort, terms: Terms, count: int, purpose: str = "rows") -> Array:
    """(terms, count): normal draws. The corners of one product share theirs, but no two fits do."""
    fit = f"{purpose} {training_rows(cohort).sum()}"
    spans = terms.ramps.table[:, [0, 3, 4]].tolist()
    names = (sorted(spans[ramp] for ramp in term if ramp) for term in terms.factors.tolist())
    draws = [seeding.generator(cohort.secret, f"{fit} {n}").normal(size=count) for n in names]
    return np.reshape(draws, (len(terms), count))
