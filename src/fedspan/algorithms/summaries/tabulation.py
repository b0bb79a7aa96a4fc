"""The sums behind a descriptive table: counts, moments and histograms, by group and by site."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.summaries.microaggregation import microaggregate_by_group
from fedspan.algorithms.summaries.quantiles import countable
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, PerSite, Sum
from fedspan.core.types import Array, Json

QUARTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Tabulation:
    """Sums by group the prepared "numbers" (NaN for a gap) and "levels" (-1 for a gap).

    The prepared "group" is each row's group.

    Sums by group have one more entry than there are groups. A site whose terms are not masked
    puts all its rows of a column there, if any group's would rest on fewer than its floor.
    Any site puts there the values, though not the counts, of the groups that are `joined`.

    Args:
        numbers: The names of the columns of "numbers".
        levels: Each column of "levels", with its number of levels.
    """

    groups: int
    numbers: tuple[str, ...]
    levels: tuple[tuple[str, int], ...]

    @site_step(
        "Tabulation.tabulate",
        sends={
            "rows": Counts("the rows of each group"),
            "moments": Sum("by group, each column's rows, values, sum and sum of squares"),
            "histograms": Counts("by group, each column's values in fine bins"),
            "counts": Counts("by group, the rows of each level and gap"),
            "by_site": PerSite(
                "its own counts, means, deviations and quartiles", group="summaries"
            ),
        },
    )
    def tabulate(self, cohort: Cohort, means: Array, edges: Array, joined: Array) -> Reply:
        """Counts of levels and gaps, sums, squares and histograms by group, and its summary."""
        group, sites = cohort.rows["group"], cohort.site_numbers
        slots, floor = self.groups + 1, cohort.floors.level_count
        moments = np.zeros((len(means), 4, slots))
        histograms = np.zeros((len(means), slots, edges.shape[1] + 1), np.int64)
        counts, own = [np.zeros((0, slots), np.int64)], {}
        for j, name in enumerate(self.numbers):
            values = cohort.rows["numbers"][:, j]
            known = ~np.isnan(values)
            slot = self._slots(cohort, name, np.where(known, 0, -1), 1)
            deviations = np.where(known, values - means[j], 0)
            moments[j, :2] = [np.bincount(slot, weight, slots) for weight in (None, known)]
            slot = np.where(joined[j, group], self.groups, slot)
            moments[j, 2:] = [np.bincount(slot, deviations**power, slots) for power in (1, 2)]
            counted = countable(cohort, values, group)
            bins = np.where(np.isnan(counted), -1, np.searchsorted(edges[j], counted, "right"))
            histograms[j] = _crossed(slot, slots, bins, histograms.shape[2])[:, :-1]
            shown = microaggregate_by_group(values, sites + len(cohort) * group, floor)
            own[name] = _site_numbers(cohort, values, shown)
        for (name, size), codes in zip(self.levels, cohort.rows["levels"].T, strict=True):
            counts.append(_crossed(self._slots(cohort, name, codes, size), slots, codes, size).T)
            own[name] = [
                None if any(0 < rows < floor for rows in line[:-1]) else _site_levels(line)
                for line in _crossed(sites, len(cohort), codes, size).tolist()
            ]
        facts = {
            site: {name: cells[i] for name, cells in own.items() if cells[i] is not None}
            for i, site in enumerate(cohort.names)
        }
        rows = np.bincount(group, minlength=self.groups)
        sums = {"moments": moments, "histograms": histograms, "counts": np.concatenate(counts)}
        return Reply(send={"rows": rows, **sums}, facts=facts)

    def _slots(self, cohort: Cohort, name: str, codes: Array, size: int) -> Array:
        """Each row's group, or the extra one. Gaps hold no value, so their count has no floor."""
        group: Array = cohort.rows["group"]
        if cohort.secure or (floor := cohort.floors.level_count) <= 1:
            return group
        cells = cohort.site_numbers * self.groups + group
        counts = _crossed(cells, len(cohort) * self.groups, codes, size)[:, :-1]
        small = np.asarray(((counts > 0) & (counts < floor)).reshape(len(cohort), -1).any(axis=1))
        if small.any() and self.groups > 1:
            cohort.note(f"column {name!r} is not split by group: a cell has under {floor} rows")
        return np.where(cohort.spread(small), self.groups, group)


def _crossed(first: Array, count: int, codes: Array, size: int) -> Array:
    """(count, size + 1): the rows of each pair, with the gaps last."""
    places = first * (size + 1) + codes % (size + 1)
    return np.bincount(places, minlength=count * (size + 1)).reshape(count, size + 1)


def _site_levels(counts: list[int]) -> Json:
    return {"rows": sum(counts), "missing": counts[-1], "counts": counts[:-1]}


def _site_numbers(cohort: Cohort, values: Array, shown: Array) -> list[Json]:
    known = ~np.isnan(values)
    sizes = cohort.totals(known.astype(np.int64))
    means = cohort.totals(np.where(known, values, 0)) / sizes
    squares = cohort.totals(np.where(known, values - cohort.spread(means), 0) ** 2)
    ordered = shown[np.lexsort((shown, cohort.site_numbers))]
    last = np.maximum(cohort.totals((~np.isnan(shown)).astype(np.int64)) - 1, 0)
    places = last[:, None] * np.array(QUARTILES)
    low, high = (
        ordered[cohort.offsets[:-1, None] + f(places).astype(int)] for f in (np.floor, np.ceil)
    )
    figures = np.column_stack(
        [means, np.sqrt(squares / np.maximum(sizes - 1, 0)), low + places % 1 * (high - low)]
    )
    lines = np.where(np.isfinite(figures), figures, None).tolist()  # type: ignore[call-overload]
    return [
        None
        if 0 < size < cohort.floors.level_count
        else {"rows": rows, "missing": rows - size, "mean": mean, "sd": sd, "quartiles": quartiles}
        for rows, size, (mean, sd, *quartiles) in zip(
            cohort.sizes.tolist(), sizes.tolist(), lines, strict=True
        )
    ]
