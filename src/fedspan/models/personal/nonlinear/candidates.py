"""Which terms to add, given how much each column has mattered so far."""

import itertools
from collections import Counter
from itertools import combinations

import numpy as np

from fedspan.core.types import Array
from fedspan.models.personal.nonlinear.terms import Kind, Ramps, Terms, single_terms
from fedspan.models.personal.nonlinear.variances import Ridge

#: With one output and ample rows: the most terms of each sort.
MAX_RAMPS, MAX_FINEST, MAX_PRODUCTS = 200, 100, 250
#: The most ramps whose products a search tries, and the most products that it proposes and adds.
MAX_CANDIDATES, MAX_PROPOSED, MAX_FOUND = 300, 400, 40
#: A search proposes no more products of the same columns than this, each with all its corners.
MAX_ALIKE = 6
#: The z² at which a product is proposed, and at which it is added.
PROMISING, CONVINCING = 5.0, 17.0
#: Nor is one proposed for a z² under this much a row, which would save about 0.01% of the error.
WORTHWHILE = 2.5e-4
#: With more rows than this the search finds what matters, and fewer likely products are added.
AMPLE_ROWS = 25_000


def descending(values: Array) -> Array:
    """An order in which rounding errors do not break ties."""
    return np.argsort(-values.astype(np.float32), kind="stable")


def ramps_of(ramps: Ramps, kind: Kind, columns: Array, most: float) -> Array:
    """The ramps of this kind, for as many of these columns in turn as fit within `most`."""
    by_column = [np.flatnonzero((ramps.kinds == kind) & (ramps.columns == c)) for c in columns]
    by_column = [own for own in by_column if len(own) <= most]
    fitting = np.cumsum([len(own) for own in by_column]) <= most
    return np.concatenate([np.zeros(0, int), *by_column[: fitting.sum()]])


def likely_products(ramps: Ramps, weights: Array, most: float) -> tuple[Array, Array, Array]:
    """The factors, kinds and relative prior variances of the products of the strongest columns.

    `weights` are by column, and at most 1.
    """
    columns, is_ramp = ramps.columns, ramps.kinds == Kind.COARSE
    is_line = (ramps.kinds == Kind.LINE) & (columns > 0)
    levels = np.bincount(columns, is_line)[columns]
    priority = weights[columns] * np.where(is_ramp, 0.4, is_line / np.sqrt(np.maximum(levels, 1)))
    top = descending(priority)[: min(80, np.count_nonzero(priority))].tolist()
    pairs = [(*pair, 0) for pair in combinations(top, 2)]
    factors = np.array([*pairs, *combinations(top[:20], 3)], int).reshape(-1, 3)
    factors = factors[_are_distinct(columns[factors])]
    is_triple, priority[0] = factors[:, 2] > 0, 1
    order = descending(priority[factors].prod(axis=1) * np.where(is_triple, 0.5, 1))[: int(most)]
    factors, is_triple = factors[order], is_triple[order]
    kinds = np.where(is_triple, Kind.TRIPLE, Kind.LINE_BY_LINE + is_ramp[factors].sum(axis=1))
    # A ramp varies about a sixth as much as a line.
    units = np.where(factors > 0, weights[columns[factors]] * (1 + 2 * is_ramp[factors]), 1)
    return factors, kinds, units.prod(axis=1)


def search_candidates(ramps: Ramps, columns: Array, most: float) -> Array:
    """Lines and coarse ramps for the strongest columns, and fine ramps in the room that is left."""
    lines = ramps_of(ramps, Kind.LINE, columns, most / 2)
    coarse = ramps_of(ramps, Kind.COARSE, columns, most / 5)
    fine = ramps_of(ramps, Kind.FINE, columns, most - len(lines) - len(coarse))
    return np.concatenate([lines, coarse, fine])


def significant_products(
    terms: Terms, candidates: Array, parents: Array, statistics: Array, most: float
) -> Array:
    """The factors of the products whose score statistic is beyond the largest that chance gives.

    `statistics` has a row for each candidate and then each parent, and a column for each candidate.
    """
    left = np.vstack([single_terms(candidates), terms.factors[parents]])
    rows, places = np.nonzero(statistics > PROMISING)
    order = descending(statistics[rows, places])
    factors = left[rows[order]]
    factors[:, 2] = candidates[places[order]]
    factors = np.sort(factors, axis=1)[:, ::-1]
    factors = factors[_are_distinct(terms.ramps.columns[factors])]
    known = {frozenset(each) - {0} for each in terms.factors.tolist()}
    alike: Counter[frozenset[int]] = Counter()
    found: list[list[int]] = []
    for product, columns in zip(
        factors.tolist(), terms.ramps.columns[factors].tolist(), strict=True
    ):
        if len(found) >= most:
            break
        corners = itertools.product(*map(terms.ramps.corners, product))
        new = [list(corner) for corner in corners if frozenset(corner) - {0} not in known]
        if new and alike[frozenset(columns)] < MAX_ALIKE:
            alike[frozenset(columns)] += 1
            known.update(frozenset(corner) - {0} for corner in new)
            found += new
    return np.array(found, int).reshape(-1, 3)


def forward_selection(grams: Array, moments: Array, variances: Array, noise: Array) -> Array:
    """Which of the terms beyond those with prior `variances` clearly add to the rest, in turn.

    The statistic is z² for a term's coefficient given all before it, under a weak prior.
    """
    known = len(variances)
    ridge = Ridge.solve(grams[:, :known, :known], moments[:known], variances)
    explained = grams[:, known:, :known] @ ridge.roots
    left = grams[:, known:, known:] - explained @ explained.mT + 0.01 * np.eye(len(noise))
    slopes = moments[known:].T - np.einsum(
        "cnk,kc->cn", grams[:, known:, :known], ridge.coefficients
    )
    chosen: list[int] = []
    while len(chosen) < MAX_FOUND:
        information = np.maximum(np.einsum("cjj->cj", left), 0.01)
        statistics = (slopes**2 / information).max(axis=0) / noise
        statistics[chosen] = 0
        best = descending(statistics)[0]
        if statistics[best] < CONVINCING + 2 * np.log(len(grams)):
            break
        chosen.append(best)
        shares = left[:, best] / information[:, [best]]
        slopes = slopes - shares * slopes[:, [best]]
        left = left - shares[:, :, None] * left[:, [best]]
    return np.sort(np.array(chosen, int))


def _are_distinct(columns: Array) -> Array:
    first, second, third = columns.T
    return np.asarray((first != second) & (first != third) & (second != third))
