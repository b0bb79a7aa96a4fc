"""What a site says about one of its columns, so that it can be compared with other sites'."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedspan.core.types import Array, Json
from fedspan.data import cells

#: Whole numbers in this range may be the codes of categories.
CODE_RANGE = (-1, 12)
#: Fewer values than this say nothing about how a site writes a column.
MIN_VALUES = 10

#: Whole numbers that end within this many steps of 0 are a score or a small count.
MAX_SCALE_STEPS = 30

_NINES = [10**digits - less for digits in range(2, 10) for less in (1, 2, 3)]
_HIGH_CODES = [8, 9, 77, 88, 777, 888, 7777, 8888, 99.9, 99.99, 999.9, 9999.9, *_NINES]
#: What people write for a gap, below a column's values or above them.
GAP_CODES = frozenset({0, -1, -7, -9.9, *_HIGH_CODES, *(-code for code in _HIGH_CODES)})


@dataclass(frozen=True)
class Profile:
    """A summary of one column at one site or several. Codes for gaps count only in `codes`."""

    rows: int
    values: int = 0
    mean: float = 0.0
    sd: float = 0.0
    #: Rows by level, for a category or for numbers that look like codes.
    levels: Mapping[str, int] = field(default_factory=dict)
    #: Rows by the numbers that seem to stand for a gap.
    codes: Mapping[str, int] = field(default_factory=dict)
    #: Whether most values are 0, so that its mean and deviation say little about its unit.
    sparse: bool = False

    @classmethod
    def of_numbers(cls, column: Array, floor: int = 1) -> Self:
        """The profile of a column of numbers. No count, nor any remainder, is under `floor`."""
        distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        if not len(distinct):
            return cls(len(column))
        gap = _gap_codes(distinct, counts) & (counts >= floor)
        if counts[~gap].sum() < floor:
            gap[:] = False
        codes = _by_label(distinct[gap], counts[gap])
        distinct, counts = distinct[~gap], counts[~gap]
        common = counts >= floor
        shown = _are_codes(distinct) and not 0 < counts[~common].sum() < floor
        levels = _by_label(distinct[common], counts[common]) if shown else {}
        values = int(counts.sum())
        sparse = bool(2 * counts[distinct == 0].sum() > values)
        return cls(len(column), values, *_moments(distinct, counts), levels, codes, sparse)

    @classmethod
    def joined(cls, parts: Collection["Profile"]) -> Self:
        """Several sites as one, with the deviation that they have within them."""
        values = sum(part.values for part in parts)
        mean = sum(part.values * part.mean for part in parts) / max(1, values)
        variance = sum(part.values * part.sd**2 for part in parts) / max(1, values)
        levels: Counter[str] = Counter()
        for part in parts:
            levels.update(part.levels)
        return cls(sum(part.rows for part in parts), values, mean, variance**0.5, levels)

    def without(self, parts: Collection["Profile"]) -> Self:
        """The other sites, given this profile of all. Their deviation is of their pooled rows."""
        pieces = [(part.values, part.mean, part.sd) for part in parts]
        pieces += [(n, float(code), 0.0) for part in parts for code, n in part.codes.items()]
        values = self.values - sum(n for n, _, _ in pieces)
        rows = self.rows - sum(part.rows for part in parts)
        if values <= 0:
            return type(self)(rows)
        shift = -sum(n * (mean - self.mean) for n, mean, _ in pieces) / values
        total = self.values * self.sd**2
        squares = total - sum(n * (sd**2 + (mean - self.mean) ** 2) for n, mean, sd in pieces)
        variance = squares / values - shift**2
        sd = variance**0.5 if variance > 1e-14 * total / values else 0.0
        taken = self.joined(parts).levels
        left = {name: n - taken.get(name, 0) for name, n in self.levels.items()}
        levels = {name: n for name, n in left.items() if n > 0}
        return type(self)(rows, values, self.mean + shift, sd, levels)

    def to_json(self) -> Json:
        return {name: value for name, value in vars(self).items() if value}


def are_two_codes(means: Array, variances: Array) -> Array:
    """Whether values are all k or k + 1, which gives whole numbers their least variance."""
    share = means % 1
    return np.asarray((np.abs(variances - share * (1 - share)) < 1e-9) & (np.abs(means) < 12))


def _gap_codes(distinct: Array, counts: Array) -> Array:
    """A mask of the lowest and highest values that are usual codes, and far from the others."""
    gap = np.zeros(len(distinct), bool)
    for end in (np.arange(len(distinct)), np.arange(len(distinct))[::-1]):
        end = end[~gap[end]]
        # A file may have several, such as 98 for "refused" and 99 for "not asked".
        for depth in range(1, min(4, len(end))):
            code, others = distinct[end[depth - 1]], end[depth:]
            if code not in GAP_CODES:
                break
            rows = counts[end[0] if gap[end[0]] else end[:depth]].sum()
            if _is_far(code, rows, distinct[others], counts[others]):
                gap[end[:depth]] = True
    return gap


def _is_far(code: float, rows: int, others: Array, counts: Array) -> bool:
    """Whether a number lies far from `others`, which start with the value nearest to it."""
    if counts.sum() < MIN_VALUES or len(others) < 2 or (code > 0) != (code > others[0]):
        return False
    mean, sd = _moments(others, counts)
    distance, span = abs(others[0] - code), abs(others[-1] - others[0])
    if code == 0:
        # Among few values, the deviation is too uncertain to call a single zero far.
        least = (3.5 if rows >= 3 else 6) * (1 + 10 / counts.sum())
        far = mean >= least * sd and distance >= 1.5 * sd
        return bool(far and not _is_scale_from_zero(others, counts))
    if code < 0 <= others[0]:
        return bool(code < -1 or (rows >= 5 and span > 30))
    if distance < max(4, span * (0.5 if rows >= 3 else 3)):
        return False
    if abs(code) < 99 and (rows < 3 or counts.sum() < 50):
        return False
    # A count thins out toward its largest values, so a few rows may lie well beyond the rest.
    # They are a code only if chance would hardly put them all on the same number.
    thins_out = len(others) > 2 and counts[0] < 0.05 * counts.sum()
    return bool(abs(code) >= 99 or not thins_out or rows * np.log10(distance) >= 4)


def _is_scale_from_zero(values: Array, counts: Array) -> bool:
    """Whether these positive values, in rising order, are a score on which 0 is just the lowest.

    Such a score has few steps, or it piles up at its ceiling and trails far down from there.
    """
    whole = values[-1] < 2**53 and not (values % 1).any()
    step = np.gcd.reduce(values.astype(np.int64)) if whole else np.diff(values).min()
    steps = values / step
    on_steps = np.allclose(steps, steps.round(), atol=0.01)
    piles_up = counts.argmax() == len(counts) - 1 and counts[-1] >= 0.1 * counts.sum()
    trails = values[0] <= 2 / 3 * values[-1]
    return bool((on_steps and steps[-1] <= MAX_SCALE_STEPS + 0.01) or (piles_up and trails))


def _are_codes(distinct: Array) -> bool:
    low, high = CODE_RANGE
    return bool(low <= distinct.min() and distinct.max() <= high and not (distinct % 1).any())


def _moments(distinct: Array, counts: Array) -> tuple[float, float]:
    if len(distinct) == 1:
        return float(distinct[0]), 0.0
    mean = float(counts @ distinct / counts.sum())
    return mean, float(np.sqrt(counts @ (distinct - mean) ** 2 / counts.sum()))


def _by_label(distinct: Array, counts: Array) -> dict[str, int]:
    return dict(zip(map(cells.label, distinct.tolist()), counts.tolist(), strict=True))
