"""Exact linear relations between a table's columns, which imputed values must keep.

If a height is given in centimetres and in millimetres, a draw that is off by any amount makes the
two columns look independent, and the model then splits one effect between them. So relations are
looked for in the complete rows, and confirmed in every row that has their columns. A gap that
they determine is computed, and not drawn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.regression.collinear import independent, partners
from fedspan.regression.imputation.regression import Variable

#: A row keeps a relation if it is off by fewer standard deviations than this.
TOLERANCE = 1e-5
#: A relation needs this many more complete rows than it has columns, or it may be chance.
SPARE_ROWS = 5
COMPLETE_SUMS = summed("complete products", "complete freedom")


@dataclass(frozen=True)
class Relations:
    """Combinations of a table's columns that are 0 in every row, or constant within each site.

    The table is standardised, and its first column is ones. `gaps` has a column for each variable.
    """

    variables: tuple[Variable, ...]
    #: For each relation, a coefficient for each column.
    coefficients: tuple[tuple[float, ...], ...]
    #: For each relation, whether every site has a constant of its own in place of 0.
    by_site: tuple[bool, ...]

    @site_step("Relations.check", sends=summed("broken", "residual products"))
    def check(self, cohort: Cohort) -> Reply:
        """Whether a row breaks each relation between the columns, and the rounding left in it."""
        table = cohort.rows["table"][:, : self._matrix.shape[1]]
        usable = self._unknown(cohort.rows["gaps"]) @ (self._matrix != 0).T == 0
        broken = cohort.totals(self.broken(cohort, table, usable).astype(int)) > 0
        weighted = _complete_rows(cohort)[0][:, :, : table.shape[1]]
        products = [
            (weighted[int(own)] @ relation) @ weighted[int(own)]
            for relation, own in zip(self._matrix, self.by_site, strict=True)
        ]
        return Reply(send={"broken": broken.sum(axis=0), "residual products": np.array(products)})

    def broken(self, cohort: Cohort, table: Array, usable: Array | bool = True) -> Array:
        """(rows, relations): where the table does not keep a relation, among the usable cells."""
        values = table @ self._matrix.T
        usable = np.broadcast_to(usable, values.shape)
        constants = _first_known(cohort, values, usable)[0] * self.by_site
        return np.asarray(usable & (np.abs(values - constants) > TOLERANCE))

    def for_drawing(self, cohort: Cohort, table: Array, gaps: Array) -> tuple[Array, Array]:
        """The table with what the relations determine filled in, and the gaps left to draw.

        A variable that follows from the others is blanked. Beside them it would only hold each
        draw to the one before.
        """
        table, unknown = self._deduce(cohort, table, self._unknown(gaps))
        for variable in self._derived:
            table[:, variable.columns], unknown[:, variable.columns] = 0, False
        return table, np.column_stack([unknown[:, v.columns].any(axis=1) for v in self.variables])

    def complete(self, cohort: Cohort, table: Array, gaps: Array, drawn: Array) -> Array:
        """Fill the gaps one variable at a time: by the relations if they tell, or else as drawn."""
        table, unknown = self._deduce(cohort, table, self._unknown(gaps))
        # A site's first row settles any constant that the site still lacks.
        for rows in (cohort.row_numbers == 0, np.ones(cohort.n_rows, bool)):
            for variable in self._categories_first:
                if variable not in self._derived:
                    taken = rows & unknown[:, variable.columns].any(axis=1)
                    table[taken, variable.columns] = drawn[taken, variable.columns]
                    unknown[taken, variable.columns] = False
                    if taken.any() and self._matrix[:, variable.columns].any():
                        table, unknown = self._deduce(cohort, table, unknown)
        return table

    def _deduce(self, cohort: Cohort, table: Array, unknown: Array) -> tuple[Array, Array]:
        """Copies of both, with every cell filled in that the known cells determine."""
        table, unknown = table.copy(), unknown.copy()
        involved = self._matrix != 0
        while True:
            before = np.count_nonzero(unknown)
            usable = unknown @ involved.T == 0
            constants, found = _first_known(cohort, table @ self._matrix.T, usable)
            holding = found | ~np.array(self.by_site)
            missing = unknown & involved.any(axis=0)
            residuals = (table * ~missing) @ self._matrix.T - constants * self.by_site
            gappy = np.flatnonzero(missing.any(axis=1))
            kinds = np.c_[missing, holding][gappy]
            _, firsts, kind = np.unique(kinds, axis=0, return_index=True, return_inverse=True)
            for number, first in enumerate(gappy[firsts]):
                rows, held = gappy[kind.ravel() == number], holding[first]
                columns, inverse = _solvable(self._matrix[held], missing[first])
                table[np.ix_(rows, columns)] = -residuals[np.ix_(rows, held)] @ inverse.T
                unknown[np.ix_(rows, columns)] = False
            for variable in self.variables:
                if variable.shares:
                    table[:, variable.columns] = table[:, variable.columns] > 0.5
            if np.count_nonzero(unknown) == before:
                return table, unknown

    def _unknown(self, gaps: Array) -> Array:
        """The gaps by column, and not by variable."""
        unknown = np.zeros((len(gaps), self._matrix.shape[1]), bool)
        for variable, own in zip(self.variables, gaps.T, strict=True):
            unknown[:, variable.columns] = own[:, None]
        return unknown

    @cached_property
    def _matrix(self) -> Array:
        return np.array(self.coefficients)

    @cached_property
    def _categories_first(self) -> list[Variable]:
        """Any category gives a valid number, but few numbers give a valid category."""
        return sorted(self.variables, key=lambda variable: not variable.shares)

    @cached_property
    def _derived(self) -> list[Variable]:
        """Variables that can all be computed from the rest, at any site."""
        everywhere = self._matrix[~np.array(self.by_site)]
        derived, columns = [], np.zeros(self._matrix.shape[1], bool)
        for variable in reversed(self._categories_first):
            tried = columns.copy()
            tried[variable.columns] = True
            if len(_solvable(everywhere, tried)[0]) == tried.sum():
                derived.append(variable)
                columns = tried
        return derived


def complete_sums(cohort: Cohort) -> Arrays:
    """The complete rows' cross-products and degrees of freedom: overall, and within sites."""
    weighted, counts = _complete_rows(cohort)
    freedom = np.array([counts.sum(), counts.sum() - np.count_nonzero(counts)])
    return {"complete products": weighted.mT @ weighted, "complete freedom": freedom}


def find_relations(
    federation: Federation, variables: Sequence[Variable], sums: Arrays, width: int
) -> Relations | None:
    """The relations among the first `width` columns that involve an incomplete variable.

    `sums` is the total of `complete_sums`. The sites are asked only if that shows a relation.
    """
    products = sums["complete products"][:, :width, :width]
    incomplete = np.zeros(width, bool)
    for variable in variables:
        incomplete[variable.columns] = True
    candidates = [
        (by_site, column, others)
        for by_site, column, others in _dependent_columns(products)
        if incomplete[[column, *others]].any()
        and sums["complete freedom"][by_site] >= len(others) + SPARE_ROWS
    ]
    if not candidates:
        return None
    matrix = np.eye(width)[[column for _, column, _ in candidates]]
    by_site = np.array([bool(own) for own, _, _ in candidates])

    def remove(overlaps: Array) -> None:
        """Take from each relation what its other columns explain of its residual."""
        for relation, overlap, (own, _, others) in zip(matrix, overlaps, candidates, strict=True):
            block = products[own][np.ix_(others, others)]
            relation[others] -= np.linalg.solve(block, overlap[others])

    remove(np.array([products[own][column] for own, column, _ in candidates]))
    relations = Relations(tuple(variables), _as_tuples(matrix), tuple(by_site.tolist()))
    total = ask_all(federation, relations.check).total
    # A second pass leaves only the cells' own rounding, as the models' tests of collinearity need.
    remove(total["residual products"])
    if not (kept := total["broken"] == 0).any():
        return None
    return replace(
        relations, coefficients=_as_tuples(matrix[kept]), by_site=tuple(by_site[kept].tolist())
    )


def _dependent_columns(products: Array) -> list[tuple[int, int, list[int]]]:
    """Each column that earlier ones determine: 1 if only within sites, the column, and those."""
    typical = float(products[0, 0, 0])
    overall, within = (independent(own, typical) for own in products)
    everywhere = partners(products[0], overall, typical).items()
    in_sites = partners(products[1], within, typical).items()
    found = [(0, column, sorted({0, *others})) for column, others in everywhere]
    return found + [(1, column, others) for column, others in in_sites if overall[column]]


def _complete_rows(cohort: Cohort) -> tuple[Array, Array]:
    """The table's complete rows, as they are and centred by site; and each site's number of them.

    Other rows are zeros. Uneven weights change no relation, but keep these sums from being
    subtracted from others to leave those of a few rows.
    """
    complete = cohort.rows["counted"] & ~cohort.rows["gaps"].any(axis=1)
    counts = cohort.totals(complete.astype(int))
    if not cohort.secure:
        counts[counts < cohort.floors.level_count] = 0
    uneven = 1 + cohort.row_numbers * np.sqrt(2) % 1
    weight, table = (uneven * complete * cohort.spread(counts > 0))[:, None], cohort.rows["table"]
    means = cohort.totals(weight * table) / np.maximum(cohort.totals(weight), 1)
    return np.sqrt(weight) * np.array([table, table - cohort.spread(means)]), counts


def _first_known(cohort: Cohort, values: Array, known: Array) -> tuple[Array, Array]:
    """For each cell, its site's first known value in that column, and whether there is one."""
    earlier = np.cumsum(known, axis=0) - known
    first = known & (earlier == cohort.spread(earlier[cohort.offsets[:-1]]))
    found = cohort.totals(first.astype(int)) > 0
    return cohort.spread(cohort.totals(values * first)), cohort.spread(found)


def _solvable(relations: Array, missing: Array) -> tuple[Array, Array]:
    """The missing columns that the relations determine, and the map from residuals to them."""
    inverse = np.linalg.pinv(relations[:, missing], rtol=1e-9)
    determined = (inverse @ relations[:, missing]).diagonal() > 1 - 1e-12
    return np.flatnonzero(missing)[determined], inverse[determined]


def _as_tuples(matrix: Array) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, matrix.tolist()))
