"""Chooses which sites send a profile of which columns.

Only those that stand out do, so that the reply stays small even with thousands of sites.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.types import Array
from fedspan.data import reading
from fedspan.data.checks.profiles import CODE_RANGE, GAP_CODES, MIN_VALUES, Profile, are_two_codes

#: The most sites of a cohort that stand out in a column in any one way, and so get named.
MAX_SUSPECTS = 15
FEW_SITES = 2 * MAX_SUSPECTS
#: A column with more levels is no list of codes that a site could spell otherwise.
MAX_COMPARED_LEVELS = 30
#: More columns of numbers are pixels, genes or the like, which no site codes one by one.
MAX_COMPARED_COLUMNS = 500
#: A column that is constant at more sites describes sites.
MAX_CONSTANT_SITES = 3
#: A site with fewer rows may be empty or constant in a column by chance.
MIN_ROWS = 20
#: A site shows how it codes an outcome if it has this many rows of each of two values.
MIN_ROWS_OF_A_CODE = 5

_PIECE_VALUES = 1 << 17

#: A site's name, a column's position, and its profile there.
Profiles = Iterator[tuple[str, int, Profile]]


@dataclass(frozen=True)
class SiteMoments:
    """By site and column: the count of values, and their sums and squares about `means`."""

    means: Array
    values: Array
    deviations: Array
    squares: Array

    @classmethod
    def of(cls, cohort: Cohort, block: Array, means: Array) -> Self:
        values, deviations, squares = np.zeros((3, len(cohort), len(means)))
        values += cohort.sizes[:, None]
        for run, (stack,) in cohort.stacks(block):
            for some in reading.pieces(stack):
                sites = slice(run.start + some.start, min(run.stop, run.start + some.stop))
                for rows in reading.pieces(stack[0]):
                    piece = np.subtract(stack[some, rows], means, order="C")
                    if np.isnan(sums := np.einsum("srj->sj", piece)).any():
                        values[sites] -= (gaps := np.isnan(piece)).sum(axis=1)
                        piece[gaps] = 0
                        sums = np.einsum("srj->sj", piece)
                    deviations[sites] += sums
                    squares[sites] += np.einsum("srj,srj->sj", piece, piece)
        return cls(means, values, deviations, squares)


def number_profiles(cohort: Cohort, block: Array, moments: SiteMoments, scales: Array) -> Profiles:
    """The profiles of the sites whose numbers stand out from the pooled means and `scales`."""
    if len(scales) > MAX_COMPARED_COLUMNS:
        return
    shifts = moments.deviations / moments.values
    squares = moments.squares / moments.values
    means, variances = moments.means + shifts, squares - shifts**2
    enough, large = moments.values >= MIN_VALUES, (cohort.sizes >= MIN_ROWS)[:, None]
    flat = variances <= 1e-12 * squares
    empty = large & (moments.values == 0)
    constant = enough & large & flat & (scales > 0)
    # Among few sites, one in another unit drags the pooled mean toward its own.
    few = len(cohort) <= FEW_SITES
    distance = shifts**2 / variances
    apart = (distance > (1 if few else 4)) & (np.abs(shifts) > 0.2 * moments.means)
    apart &= moments.means > scales / 2
    apart |= (distance > 16) | (16 * variances < scales**2) | (variances > 9 * scales**2)
    binary = are_two_codes(moments.means, scales**2)
    apart &= enough & ~flat & ~binary
    ends = _ends(cohort, block)
    whole = (ends >= CODE_RANGE[0]) & (ends <= CODE_RANGE[1]) & (ends % 1 == 0)
    coded = whole.all(axis=0).any(axis=0) & ~binary
    gappy = np.isin(ends, list(GAP_CODES)).any(axis=(0, 1)) & ~binary
    for j in np.flatnonzero((empty | constant | apart).any(axis=0) | coded | gappy).tolist():
        reach = means[:, j] + np.sqrt(np.abs(variances[:, j]))
        chosen = [
            np.flatnonzero(empty[:, j])[-MAX_SUSPECTS:],
            np.flatnonzero(constant[:, j])[-MAX_CONSTANT_SITES - 1 :],
            _extremes(apart[:, j] & ~coded[j], reach, MAX_SUSPECTS),
        ]
        if coded[j]:
            # The largest sites show which codes are usual.
            most = MAX_SUSPECTS if few else 2
            varied = enough[:, j] & ~flat[:, j]
            chosen += [_extremes(varied, means[:, j], most), np.flatnonzero(varied)[-most:]]
        for code in GAP_CODES.intersection(ends[:, :, j].ravel().tolist() if gappy[j] else ()):
            if abs(code) > 1 or not coded[j]:
                chosen.append(_holders(cohort, block[:, j], moments, j, code))
        for site in np.unique(np.concatenate(chosen)):
            own = np.asarray(block[cohort.offsets[site] : cohort.offsets[site + 1], j], float)
            yield cohort.names[site], j, Profile.of_numbers(own, cohort.floors.level_count)


def level_profiles(
    cohort: Cohort, codes: Array, labels: Sequence[str]
) -> Iterator[tuple[str, Profile]]:
    """The profiles of the largest sites that have each level, only one level, or none."""
    if len(labels) > MAX_COMPARED_LEVELS:
        return
    counts = _level_counts(cohort, codes, labels)
    values, held = counts.sum(axis=1), (counts > 0).sum(axis=1)
    kinds = [*((counts > 0).T & (values >= MIN_VALUES)), (held == 1) & (values >= MIN_ROWS)]
    kinds.append((held == 0) & (cohort.sizes >= MIN_ROWS))
    for site in np.unique(np.concatenate([np.flatnonzero(k)[-MAX_SUSPECTS:] for k in kinds])):
        levels = {name: n for name, n in zip(labels, counts[site].tolist(), strict=True) if n}
        yield cohort.names[site], Profile(int(cohort.sizes[site]), int(values[site]), levels=levels)


def outcome_codings(cohort: Cohort, codes: Array, labels: Sequence[str]) -> dict[str, int]:
    """How many sites write an outcome with just two labels, by that pair as a JSON list.

    Sites with more labels count under the empty list. Being totals, these reach the coordinator
    under secure sums too.
    """
    if len(labels) > MAX_COMPARED_LEVELS:
        return {"[]": len(cohort)}
    counts = _level_counts(cohort, codes, labels)
    held, common = (counts > 0).sum(axis=1), (counts >= MIN_ROWS_OF_A_CODE).sum(axis=1)
    sites = Counter({"[]": int((held > 2).sum())})
    for first, second in np.nonzero(counts[(held == 2) & (common == 2)])[1].reshape(-1, 2).tolist():
        sites[json.dumps([labels[first], labels[second]])] += 1
    return dict(+sites)


def _level_counts(cohort: Cohort, codes: Array, labels: Sequence[str]) -> Array:
    """(sites, labels): the rows that hold each label."""
    width = len(labels) + 1
    places = cohort.site_numbers * width + codes + 1
    return np.bincount(places, minlength=len(cohort) * width).reshape(-1, width)[:, 1:]


def _ends(cohort: Cohort, block: Array) -> Array:
    """(2, sites, columns): least and greatest values. Many sites count as one, for speed."""
    parts = cohort.split(block) if len(cohort) <= FEW_SITES else [block]
    ends = np.full((2, len(parts), block.shape[1]), np.nan)
    for number, part in enumerate(parts):
        # Both ends come from one reading of each piece.
        step = max(32, _PIECE_VALUES // max(1, block.shape[1]) // 32 * 32)
        for piece in np.split(part, range(step, len(part), step)):
            for found, end in zip(ends[:, number], (np.fmin, np.fmax), strict=True):
                end(found, _reduce(end, piece), out=found)
    return ends


def _reduce(end: np.ufunc, block: Array) -> Array:
    # NumPy is slow over short rows, so runs of them are folded into long ones.
    whole = len(block) // 32 * 32
    if whole and block.flags.c_contiguous:
        folded = end.reduce(block[:whole].reshape(whole // 32, -1)).reshape(32, -1)
        block = np.concatenate([folded, block[whole:]])
    return np.asarray(end.reduce(block))


def _extremes(mask: Array, key: Array, most: int) -> Array:
    sites = np.flatnonzero(mask)
    if len(sites) <= 2 * most:
        return sites
    ranked = sites[np.argpartition(key[sites], [most, -most])]
    return np.concatenate([ranked[:most], ranked[-most:]])


def _holders(cohort: Cohort, column: Array, moments: SiteMoments, j: int, code: float) -> Array:
    """The sites that hold this value most often, where it is negative or far from their others."""
    held = cohort.totals((column == code).astype(np.intp))
    offset, others = code - moments.means[j], moments.values[:, j] - held
    shift = (moments.deviations[:, j] - held * offset) / others
    variance = (moments.squares[:, j] - held * offset**2) / others - shift**2
    far = (code < 0) | (abs(code) > 50) | ~((offset - shift) ** 2 < 9 * variance)
    sites = np.flatnonzero(far & (held > 0) & (moments.values[:, j] >= MIN_VALUES))
    return sites[np.argsort(held[sites], kind="stable")[-MAX_SUSPECTS:]]
