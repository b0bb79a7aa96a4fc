"""The sums behind a descriptive table: counts, moments and histograms, by group and by site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.summaries.blurred_search import BlurredSearch
from fedspan.algorithms.summaries.blurring import Blur
from fedspan.algorithms.summaries.histograms import WEIGHT_ROUNDING
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, PerSite, Sum
from fedspan.core.types import Array, Arrays, Json

QUARTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Tabulation:
    """Sums by group the prepared "numbers" (NaN for a gap) and "levels" (-1 for a gap).

    The prepared "group" is each row's group, and "weight" its weight. Counts and floors are of
    people, whatever their weights, but a row of weight 0 is in no cell.

    Args:
        numbers: The names of the columns of "numbers".
        levels: Each column of "levels", with its number of levels.
        weighted: Whether the rows have weights of their own, and not all 1.
    """

    groups: int
    numbers: tuple[str, ...]
    levels: tuple[tuple[str, int], ...]
    weighted: bool = False

    @site_step(
        "Tabulation.tabulate",
        sends={
            "rows": Counts("the rows of each group"),
            "moments": Sum("by group, each column's rows, values, sum, sum of squares and weight"),
            "histograms": Counts("by group, each column's values in fine bins"),
            "counts": Counts("by group, the rows of each level, and those with no value"),
            "bin_weights": Sum("with weights, their sums in those bins, in place of the counts"),
            "level_weights": Sum("with weights, their sums by group for each level, and for none"),
            "by_site": PerSite(
                "its own counts, means, deviations and quartiles", group="summaries"
            ),
        },
    )
    def tabulate(
        self, cohort: Cohort, means: Array, edges: Array, blur: Array | None = None
    ) -> Reply:
        """By group: counts of levels, sums, squares and blurred histograms. And its own summary."""
        number_sums, numbers = self._sum_numbers(cohort, means, edges, Blur.of(cohort, blur))
        level_sums, levels = self._sum_levels(cohort)
        own = numbers | levels
        facts = {
            site: {name: cells[i] for name, cells in own.items() if cells[i] is not None}
            for i, site in enumerate(cohort.names)
        }
        rows = np.bincount(cohort.rows["group"][_is_used(cohort)], minlength=self.groups)
        return Reply(send={"rows": rows, **number_sums, **level_sums}, facts=facts)

    def _sum_numbers(
        self, cohort: Cohort, centers: Array, edges: Array, blur: Blur | None
    ) -> tuple[Arrays, dict[str, list[Json]]]:
        """The sums by group, and by column each site's own cell."""
        group, weight, used = cohort.rows["group"], cohort.rows["weight"], _is_used(cohort)
        groups, size = self.groups, edges.shape[1] + 1
        moments = np.zeros((len(centers), 5, groups))
        kind = float if self.weighted or blur else np.int64
        histograms, own = np.zeros((len(centers), groups, size + bool(blur)), kind), {}
        for j, name in enumerate(self.numbers):
            values = np.where(used, cohort.rows["numbers"][:, j], np.nan)
            known = ~np.isnan(values)
            deviations = np.where(known, values - centers[j], 0)
            terms = used, known, weight * deviations, weight * deviations**2, weight * known
            moments[j] = [np.bincount(group, term, groups) for term in terms]
            if blur is None:
                bins = np.where(known, np.searchsorted(edges[j], values, "right"), -1)
                histograms[j] = _crossed(group, groups, bins, size, weight)[:, :-1]
                quartiles = self._site_quartiles(cohort, values)
            else:
                for number in range(groups):
                    part = np.where(group == number, values, np.nan)
                    histograms[j, number] = blur.histogram(f"{j} {number}", edges[j], part, weight)
                quartiles = _blurred_quartiles(blur, name, edges[j], values)
            own[name] = _site_numbers(cohort, values, quartiles)
        return {
            "moments": moments,
            "bin_weights" if self.weighted else "histograms": histograms,
        }, own

    def _sum_levels(self, cohort: Cohort) -> tuple[Arrays, dict[str, list[Json]]]:
        """The sums by group, and by column each site's own cell."""
        group, groups, floor = cohort.rows["group"], self.groups, cohort.floors.level_count
        used, weight = _is_used(cohort), cohort.rows["weight"]
        counts, weights = [np.zeros((0, groups), np.int64)], [np.zeros((0, groups))]
        own: dict[str, list[Json]] = {}
        for (name, size), codes in zip(self.levels, cohort.rows["levels"].T, strict=True):
            counts.append(_crossed(group, groups, codes, size, used).T)
            weights.append(_crossed(group, groups, codes, size, weight).T)
            site_counts, site_weights = (
                _crossed(cohort.site_numbers, len(cohort), codes, size, each).tolist()
                for each in (used, weight)
            )
            own[name] = [
                None
                if any(0 < rows < floor for rows in line[:-1])
                else level_cell(line, sums if self.weighted else None)
                for line, sums in zip(site_counts, site_weights, strict=True)
            ]
        sums = {"counts": np.concatenate(counts)}
        if self.weighted:
            sums["level_weights"] = np.concatenate(weights)
        return sums, own

    def _site_quartiles(self, cohort: Cohort, values: Array) -> Array:
        """(sites, 3), by the rules that `Search` has for the pooled rows."""
        order = np.lexsort((values, cohort.site_numbers))
        ordered, starts, wanted = values[order], cohort.offsets[:-1, None], np.array(QUARTILES)
        known = ~np.isnan(ordered)
        if self.weighted:
            weight = cohort.rows["weight"][order] * known
            shares = np.nan_to_num(weight / cohort.spread(cohort.totals(weight)))
            reached = np.cumsum(shares)
            reached -= cohort.spread((reached - shares)[cohort.offsets[:-1]])
            is_below = known[:, None] & (reached[:, None] < wanted - WEIGHT_ROUNDING)
            return np.asarray(ordered[starts + cohort.totals(is_below.astype(np.int64))])
        places = np.maximum(cohort.totals(known.astype(np.int64)) - 1, 0)[:, None] * wanted
        low, high = (ordered[starts + f(places).astype(int)] for f in (np.floor, np.ceil))
        return np.asarray(low + places % 1 * (high - low))


def _site_numbers(cohort: Cohort, values: Array, quartiles: Array) -> list[Json]:
    """Each site's own cell of a column of numbers, or None if it has too few values."""
    known, floor = ~np.isnan(values), cohort.floors.level_count
    weight = cohort.rows["weight"] * known
    rows, sizes = (cohort.totals(mask.astype(np.int64)) for mask in (_is_used(cohort), known))
    means = cohort.totals(weight * np.where(known, values, 0)) / cohort.totals(weight)
    deviations = np.where(known, values - cohort.spread(means), 0)
    squares = cohort.totals(weight * deviations**2) / cohort.totals(weight)
    variances = np.where(sizes > 1, squares * sizes / (sizes - 1), np.nan)
    cells = number_cells(rows, sizes, np.column_stack([means, np.sqrt(variances), quartiles]))
    return [None if 0 < size < floor else cell for size, cell in zip(sizes, cells, strict=True)]


def _blurred_quartiles(blur: Blur, name: str, edges: Array, values: Array) -> Array:
    """(sites, 3), for a real site. Under its name, no other site's noise helps."""
    cohort = blur.cohort
    if np.isnan(values).all():
        return np.full((len(cohort), 3), np.nan)
    total = replace(blur, sharing=1).histogram(f"own {name}", edges, values, cohort.rows["weight"])
    search = BlurredSearch.start(QUARTILES, edges[:1], np.zeros(1), 1)
    search = search.narrowed(total[None], edges[None])
    # The pooled edges may be too far apart for this site's values.
    return np.where(search.loose()[:, None], np.nan, search.clear_quantiles)


def number_cells(rows: Array, values: Array, figures: Array) -> list[Json]:
    """A number's cells, from each one's rows, its values, and a line of mean, SD and quartiles."""
    lines = np.where(np.isfinite(figures), figures, None).tolist()  # type: ignore[call-overload]
    return [
        {"rows": round(n), "missing": round(n - known), "mean": mean, "sd": sd, "quartiles": rest}
        for n, known, (mean, sd, *rest) in zip(rows.tolist(), values.tolist(), lines, strict=True)
    ]


def level_cell(counts: Sequence[float], weights: Sequence[float] | None = None) -> Json:
    """A category's cell, from the people at each level and then in gaps, and from their weights."""
    cell: Json = {"rows": sum(counts), "missing": counts[-1], "counts": counts[:-1]}
    return cell if weights is None else cell | {"weighted": level_cell(weights)}


def _is_used(cohort: Cohort) -> Array:
    return np.asarray(cohort.rows["weight"] > 0)


def _crossed(first: Array, count: int, codes: Array, size: int, weights: Array) -> Array:
    """(count, size + 1): the weight of each pair, with the gaps last. A mask counts its rows."""
    places = first * (size + 1) + codes % (size + 1)
    sums = np.bincount(places, weights, count * (size + 1)).reshape(count, size + 1)
    return sums.astype(np.int64 if weights.dtype == bool else float)
