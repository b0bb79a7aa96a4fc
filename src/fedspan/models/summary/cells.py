"""From the pooled sums to the table's cells, less those that would show too few rows.

A cell is JSON: "rows" and "missing", with "counts" by level, or "mean", "sd" and "quartiles".
In a weighted table a category's cell holds another, "weighted", with sums of weights for counts.
None stands for whatever is hidden or undefined.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedspan.core.types import Array, Json
from fedspan.models.summary.suppression import hidden_cells, hidden_parts
from fedspan.models.summary.tabulation import number_cells

_FIGURES = ("mean", "sd", "quartiles")


@dataclass(frozen=True)
class Cells:
    """One column's cells."""

    overall: Json
    groups: Sequence[Json]
    sites: Mapping[str, Json]

    def suppressed(self, hidden_groups: Array, floor: int) -> "Cells":
        by_group = np.array([_lines(cell) for cell in self.groups]).T
        total = by_group.sum(axis=1)
        by_site = np.array([*map(_lines, self.sites.values()), 0 * total]).T
        # The sites that sent no summary are in the totals, so their sum could be worked out.
        by_site[:, -1] = total - by_site.sum(axis=1)
        in_groups, overall, in_sites = hidden_cells(by_group, by_site, hidden_groups, floor)
        # A mean says that its values reach the floor, which could settle a hidden count.
        unseen = [
            hidden_parts(values, floor) | hidden_parts(values - (hidden & (values == floor)), floor)
            for values, hidden in ((by_group[0], in_groups[0]), (by_site[0], in_sites[0]))
        ]
        groups = map(_hide, self.groups, in_groups.T, unseen[0] | hidden_groups, hidden_groups)
        sites = map(_hide, self.sites.values(), in_sites.T, unseen[1])
        return Cells(
            _hide(self.overall, overall, 0 < total[0] < floor),
            list(groups),
            dict(zip(self.sites, sites, strict=True)),
        )


def cells_from_moments(moments: Array, center: float, quartiles: Array) -> list[Json]:
    """A number's table cells, from (5, cells): rows, values, sums and squares about `center`, and
    the values' weight. With weights the variance is that of R's `svyvar`."""
    rows, values, sums, squares, weight = moments
    with np.errstate(all="ignore"):
        variances = np.maximum(0, squares / weight - (sums / weight) ** 2)
        # Below this, a variance is the rounding of the sums.
        variances[variances < 1e-14 * squares / weight] = 0
        variances *= values / (values - 1)
        figures = np.column_stack([center + sums / weight, np.sqrt(variances), quartiles])
    return number_cells(rows, values, figures)


def _lines(cell: Json) -> list[int]:
    """A cell's counts by level, with the gaps last. A number has one level: any value."""
    return [*cell.get("counts", [cell["rows"] - cell["missing"]]), cell["missing"]]


def _hide(cell: Json, lines: Array, figures: bool, rows: bool = False) -> Json:
    shown = dict(cell) | ({"rows": None} if rows else {})
    if "counts" in cell:
        shown["counts"] = [None if h else n for n, h in zip(cell["counts"], lines, strict=False)]
    elif figures:
        shown |= dict.fromkeys(_FIGURES)
    if lines[-1] or ("counts" not in cell and lines[0]):
        shown["missing"] = None
    if "weighted" in cell:
        shown["weighted"] = _hide(cell["weighted"], lines, figures, rows)
    return shown
