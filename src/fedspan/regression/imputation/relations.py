"""Exact linear relations between a table's columns, which imputed values must keep.

If a height is given in centimetres and in millimetres, a draw that is off by any amount makes the
two columns look independent, and the model then splits one effect between them. So relations are
looked for in the complete rows, and confirmed in every row that has their columns. A gap that
they determine is computed, and a level that would break one is not drawn.
"""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.regression.collinear import independent, partners
from fedspan.regression.imputation.conditional import SPARE_ROWS
from fedspan.regression.imputation.table import Table, table_of

#: A row keeps a relation if it is off by fewer standard deviations than this.
TOLERANCE = 1e-5
COMPLETE_SENDS = summed("complete products", "complete freedom")


@dataclass(frozen=True, eq=False)
class Relations:
    """Combinations of the standardised columns that are 0, or with `by_site` a site's constant."""

    #: (relations, columns).
    matrix: Array
    by_site: Array

    @site_step("Relations.check", sends=summed("broken", "residual products"))
    def check(self, cohort: Cohort) -> Reply:
        """Whether a row breaks each relation between the columns, and the rounding left in it."""
        cohort, table = cohort.unprepared(), table_of(cohort)
        cells, gaps = table.read(cohort)
        values = table.standardised(cells)
        off = np.abs(values @ self.matrix.T - self.constants(cohort, values, gaps)) > TOLERANCE
        broken = cohort.totals(off & ~(gaps @ (self.matrix != 0).T)) > 0
        complete = _complete_rows(cohort, table)[1][self.by_site.astype(int)]
        products = np.einsum("krc,kr->kc", complete, np.vecdot(complete, self.matrix[:, None]))
        return Reply(send={"broken": broken.sum(axis=0), "residual products": products})

    def constants(self, cohort: Cohort, values: Array, gaps: Array) -> Array:
        """(rows, relations): what each must equal. If no row shows it, the first settles it."""
        found, known = values @ self.matrix.T, ~(gaps @ (self.matrix != 0).T)
        known |= (cohort.row_numbers == 0)[:, None] & cohort.spread(cohort.totals(known) == 0)
        return cohort.spread(cohort.totals(found * known) / cohort.totals(known)) * self.by_site

    def determined(self, table: Table, gaps: Array) -> Array:
        """The columns that a row with these gaps computes, once its other gaps are drawn."""
        columns = np.zeros(len(gaps), bool)
        # Any category gives a valid number, but few numbers give a valid category.
        for variable in sorted(table.incomplete, key=lambda v: (len(v.shares), -v.places.start)):
            tried = columns.copy()
            tried[variable.places] = gaps[variable.places]
            if np.linalg.matrix_rank(self.matrix[:, tried], tol=1e-9) == tried.sum():
                columns = tried
        return columns


def complete_sums(cohort: Cohort, table: Table) -> Arrays:
    """The complete rows' cross-products and degrees of freedom: overall, and within sites."""
    counts, rows = _complete_rows(cohort, table)
    freedom = np.array([counts.sum(), counts.sum() - np.count_nonzero(counts)])
    return {"complete products": rows.mT @ rows, "complete freedom": freedom}


def find_relations(federation: Federation, table: Table, sums: Arrays) -> Relations | None:
    """The relations that involve an incomplete column, given the total of `complete_sums`."""
    products, first = sums["complete products"], table.incomplete[0].places.start
    typical = float(products[0, 0, 0])
    overall, within = (independent(own, typical) for own in products)
    # Each is 1 if it holds only within sites, a column, and the earlier ones that determine that.
    found = [(0, c, sorted({0, *o})) for c, o in partners(products[0], overall, typical).items()]
    found += [(1, c, o) for c, o in partners(products[1], within, typical).items() if overall[c]]
    freedom = sums["complete freedom"]
    found = [(k, c, o) for k, c, o in found if c >= first and freedom[k] >= len(o) + SPARE_ROWS]
    if not found:
        return None
    matrix = np.eye(products.shape[1])[[column for _, column, _ in found]]
    by_site = np.array([own for own, _, _ in found], bool)

    def remove(overlaps: Array) -> None:
        """Take from each relation what its other columns explain of its residual."""
        for relation, overlap, (own, _, others) in zip(matrix, overlaps, found, strict=True):
            block = products[own][np.ix_(others, others)]
            relation[others] -= np.linalg.solve(block, overlap[others])

    remove(np.array([products[own][column] for own, column, _ in found]))
    total = ask_all(federation, Relations(matrix.copy(), by_site).check).total
    # A second pass leaves only the cells' own rounding, as the models' tests of collinearity need.
    remove(total["residual products"])
    kept = total["broken"] == 0
    return Relations(matrix[kept], by_site[kept]) if kept.any() else None


def _complete_rows(cohort: Cohort, table: Table) -> tuple[Array, Array]:
    """Each site's number of complete rows, and those rows: as they are, and centred by site."""
    cells, gaps = table.read(cohort)
    values, factor = table.standardised(cells), table.complete(cohort, cells, gaps)[:, None]
    means = cohort.totals(factor * values) / np.maximum(cohort.totals(factor), 1e-300)
    rows = np.sqrt(factor) * np.array([values, values - cohort.spread(means)])
    return cohort.totals(factor > 0), rows
