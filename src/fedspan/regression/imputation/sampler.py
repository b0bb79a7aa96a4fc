"""Drawing a site's gaps, given the parameters of the analysis and of the columns' own models.

A row's missing values are drawn from

    f(x missing | x observed, y)  ∝  f(y | x, θ) · f(x₁ | complete columns) · f(x₂ | x₁, …) · …

The first factor is the analysis's own likelihood, through its formula, which is what makes the
imputation compatible with it (Bartlett et al. 2015). Each of the others is a linear or logistic
regression with a random intercept for the site. A category has one for each later level, among the
rows that have none of the later levels before it. A sweep draws, in turn:

    the sites' own effects, or their baseline hazards
    all of a row's numbers, among points on a line, which reaches every hump of a curved term
    those again by elliptical slice sampling (Murray et al. 2010), which suits a sharp likelihood
    each category, among its levels
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.private import ragged
from fedspan.core.ragged import Ragged
from fedspan.core.types import Array, Arrays
from fedspan.regression.generalized import GeneralizedLinear
from fedspan.regression.imputation.conditional import CONDITIONAL_SENDS, Conditional, part
from fedspan.regression.imputation.decoys import cells_to_draw
from fedspan.regression.imputation.relations import (
    COMPLETE_SENDS,
    TOLERANCE,
    Relations,
    complete_sums,
)
from fedspan.regression.imputation.table import (
    Copies,
    Table,
    Variable,
    indicators,
    table_of,
    weights,
)
from fedspan.regression.model import IMPOSSIBLE, Model, blocks
from fedspan.regression.rows import Rows, with_rows

#: The sweeps of the first cycle, which begins at the columns' means, and of each later one.
FIRST_SWEEPS, SWEEPS = 10, 2
#: The proposals for a row's numbers, in batches for the encoder. If it rejects all, it stays.
PROPOSALS = range(2), range(2, 8), range(8, 28)
#: The points on a line, their distance in standard deviations, and how many are encoded at once.
LINE_POINTS, LINE_SPACING, BATCH = 8, 1.0, 8
LINEAR, LOGISTIC = GeneralizedLinear("gaussian"), GeneralizedLinear("binomial")


@dataclass(frozen=True, eq=False)
class Sampler(Workload):
    """The steps of an imputation. Each parameter stands behind the number of its regression."""

    model: Model
    errors: str
    chains: int
    relations: Relations | None = None

    @property
    def cohort_bytes(self) -> int:
        return super().cohort_bytes // self.chains

    @site_step("imputation.start", sends=CONDITIONAL_SENDS | COMPLETE_SENDS)
    def start(self, cohort: Cohort, **parameters: Array) -> Reply:
        """Over the complete rows: the columns' products, and each regression's derivatives."""
        cohort, table = cohort.unprepared(), table_of(cohort)
        sums = Chains(self, table, cohort, 0, parameters).sums()
        return Reply(send=sums | complete_sums(cohort, table))

    @site_step("imputation.cycle", sends=CONDITIONAL_SENDS)
    def cycle(self, cohort: Cohort, number: Array, **parameters: Array) -> Reply:
        """For each imputation: the derivatives of the model, and of each incomplete column's."""
        chains = Chains(self, table_of(cohort), cohort.unprepared(), int(number), parameters)
        chains.draw()
        return Reply(send=chains.sums(), keep={"imputed": ragged(chains.imputed())})


class Chains:
    """A cohort's completed tables in one cycle. In cycle 0, only the complete rows have weight."""

    def __init__(
        self, sampler: Sampler, table: Table, cohort: Cohort, cycle: int, parameters: Arrays
    ) -> None:
        self.sampler, self.model, self.table, self.cycle = sampler, sampler.model, table, cycle
        self.parameters, self.first = parameters, table.incomplete[0].places.start
        self.copies = copies = Copies(cohort, sampler.chains, cycle)
        cells, gaps = table.read(cohort)
        filled = with_rows(cohort, X=table.frame(cells))
        factor = np.ones(len(cells))
        if cycle == 0:
            factor = table.complete(cohort, cells, gaps)
            filled = with_rows(filled, weight=pd.Series(weights(cohort) * factor))
        prepared = table.reader.prepare(filled)
        copies.rows = {name: array.values[copies.source] for name, array in prepared.items()}
        self.site = copies.site_numbers
        self.cells, self.factor = cells[copies.source], factor[copies.source]
        self.gaps = cells_to_draw(table, cohort, gaps)[copies.source, copies.chain[self.site]]
        self.replicates = self.model.replicates(Rows(copies, by_site=True), sampler.errors)
        #: The offset, less any part that the formula computes from the columns.
        self.offset = copies.rows["offset"] - self._encoded(cells)[1][copies.source]
        #: The standardised cells, which the draws change.
        self.values = table.standardised(self.cells)
        if cycle > 1:
            by_site = cohort.private("imputed", default=np.array(None))
            self.values[self.gaps] = np.concatenate([[], *by_site])

    def imputed(self) -> list[Array]:
        """Each site's values for its gaps, in all its chains."""
        counts = self.copies.totals(self.gaps.sum(axis=1)).reshape(-1, self.sampler.chains)
        return Ragged(counts.sum(axis=1)).split(self.values[self.gaps])

    def completed(self, rows: Array | slice, values: Array) -> Array:
        """These rows' cells with the values in their gaps. No observed cell is rounded."""
        centers, scales = self.table.moments
        return np.asarray(np.where(self.gaps[rows], values * scales + centers, self.cells[rows]))

    def frames(self) -> list[pd.DataFrame]:
        """Each chain's completed table."""
        cells, chain = self.completed(slice(None), self.values), self.copies.chain[self.site]
        return [self.table.frame(cells[chain == number]) for number in range(self.sampler.chains)]

    def sums(self) -> Arrays:
        regressions = enumerate([self._analysis(), *self._column_models()])
        sums = ((k, own.sums(self.sampler.errors, self.cycle == 0)) for k, own in regressions)
        return {f"{k}/{name}": value for k, own in sums for name, value in own.items()}

    def draw(self) -> None:
        """Make this cycle's sweeps."""
        for sweep in range(FIRST_SWEEPS if self.cycle == 1 else SWEEPS):
            self.sweep = sweep
            self._draw_intercepts()
            centre, noise = self._normal_model()
            if relations := self.sampler.relations:
                self.constants = relations.constants(self.copies, centre, self.gaps)
                self._settle(np.arange(len(centre)), self.values)
            self._draw_site_effects()
            self._draw_along_line(noise)
            self._draw_on_ellipse(centre, noise)
            for variable in self.table.incomplete:
                if variable.shares:
                    self._draw_category(variable)
        gappy = np.flatnonzero(self.gaps.any(axis=1))
        if (failed := self._log_likelihood(gappy, self.values[gappy]) == -np.inf).any():
            raise DataError(
                f"{self.copies.describe_row(gappy[failed][0])}: no values could be imputed "
                "at which every term is defined, and collinear columns stay so: leave out any "
                "column that others determine"
            )

    # The regressions, on the tables as they now stand.

    def _analysis(self) -> Conditional:
        X, offset = self._encoded(self.completed(slice(None), self.values))
        rows = {"X": X, "offset": self.offset + offset}
        if (slopes := self.model.random_slopes) is not None:
            rows["Z"] = np.column_stack([np.ones(len(X)), X[:, list(slopes)]])
        return self._regression(0, self.model, rows)

    def _column_models(self, used: Array | None = None) -> Iterator[Conditional]:
        """One for each incomplete column of the table, over its `used` cells or else all."""
        values, counted = self.values, self.copies.rows["weight"] > 0
        applies = self._applies(values) & (True if used is None else used[:, self.first :])
        for variable in self.table.incomplete:
            start, model = variable.places.start, LOGISTIC if variable.shares else LINEAR
            for place in range(start, variable.places.stop):
                rows = {"X": values[:, :start], "y": values[:, place], "Z": values[:, :1]}
                rows["weight"] = self.factor * counted * applies[:, place - self.first]
                rows["offset"] = np.zeros(len(values))
                yield self._regression(place - self.first + 1, model, rows)

    def _regression(self, number: int, model: Model, rows: Arrays) -> Conditional:
        return Conditional(model, with_rows(self.copies, **rows), part(self.parameters, number))

    def _encoded(self, cells: Array) -> tuple[Array, Array]:
        """The formula's columns and offset, which are not finite where a term is undefined."""
        encoder, frame = self.table.reader.encoder, self.table.frame(cells)
        return encoder.transform(frame, checked=False), encoder.offset(frame, checked=False)

    # The density of some rows' values.

    def _log_likelihood(self, rows: Array, values: Array) -> Array:
        """log f(y | x), or −∞ for values that cannot be. It fills in those that others fix."""
        possible = self._settle(rows, values) if self.sampler.relations else True
        X, offset = self._encoded(self.completed(rows, values))
        offset += self.offset[rows] + self.own_offset[rows]
        theta, kinds = self.theta[self.site[rows]], self.model.predictors
        predictors = np.column_stack(
            [
                theta[:, block.start] if kind.constant else np.vecdot(X, theta[:, block]) + offset
                for kind, block in zip(kinds, blocks(kinds, X.shape[1]), strict=True)
            ]
        )
        found = self.model.derivatives(predictors, self.copies.rows["y"][rows])[0]
        found = np.fmax(found * self.power[rows], IMPOSSIBLE)
        return np.where(possible & np.isfinite(predictors).all(axis=1), found, -np.inf)

    def _log_prior(self, rows: Array, values: Array) -> Array:
        """log f(x), by the columns' own models."""
        by_site = Ragged(np.bincount(self.site[rows], minlength=len(self.copies)))
        own, expected = values[:, self.first :], by_site.matmul(values, self.coefficients)
        normal = -(((own - expected) / self.deviations[self.site[rows]]) ** 2) / 2
        logistic = self._applies(values) * (own * expected - np.logaddexp(0, expected))
        return np.asarray(np.where(self._is_number, normal, logistic).sum(axis=1))

    def _applies(self, values: Array) -> Array:
        """For each incomplete column, the rows that have no earlier indicator of its category."""
        parts = (values[:, variable.places] for variable in self.table.incomplete)
        return np.hstack([own.cumsum(axis=1) == own for own in parts])

    def _settle(self, rows: Array, values: Array) -> Array:
        """Compute the values that the relations determine, and say which rows then keep them."""
        assert self.sampler.relations
        matrix, constants = self.sampler.relations.matrix, self.constants[rows]
        for has_pattern, columns, inverse in self._determined:
            own = np.flatnonzero(has_pattern[rows])
            values[np.ix_(own, columns)] = 0
            values[np.ix_(own, columns)] = (constants[own] - values[own] @ matrix.T) @ inverse.T
        levels = self.first + np.flatnonzero(~self._is_number)
        values[:, levels] = values[:, levels] > 0.5
        return np.asarray((np.abs(values @ matrix.T - constants) < TOLERANCE).all(axis=1))

    # The draws of one sweep.

    def _draw_intercepts(self) -> None:
        """The columns' models at each site. At first, only observed cells tell its intercepts."""
        is_first = (self.cycle, self.sweep) == (1, 0)
        models = list(self._column_models(~self.gaps if is_first else None))
        self.coefficients = np.zeros((len(self.copies), self.values.shape[1], len(models)))
        self.deviations = np.sqrt(np.transpose([model.own("dispersion") for model in models]))
        for k, model in enumerate(models):
            drawn = model.own("drawn")
            drawn[:, :1] += model.draw_effects(f"intercept {self.sweep} {k}")
            self.coefficients[:, : drawn.shape[1], k] = drawn

    def _draw_site_effects(self) -> None:
        """The analysis at each site: its coefficients, and what it adds to each row's offset."""
        analysis, copies, purpose = self._analysis(), self.copies, f"effects {self.sweep}"
        self.theta, rows = analysis.own("drawn"), Rows(analysis.copies, by_site=True)
        self.power = self.replicates / copies.spread(analysis.own("dispersion"))
        if (slopes := self.model.random_slopes) is None:
            given = self.theta, analysis.own("variance"), copies.uniform(purpose)
            self.own_offset = self.model.draw_baseline(rows, *given)
        else:
            effects = analysis.draw_effects(purpose)
            self.own_offset = copies.spread(effects[:, 0])
            self.theta[:, list(slopes)] += effects[:, 1:]

    def _normal_model(self) -> tuple[Array, Array]:
        """The missing numbers' mean given their row's other cells, and a draw of their noise."""
        centre, noise = self.values.copy(), np.zeros_like(self.values)
        numbers, chains = np.flatnonzero(self._is_number), slice(self.sampler.chains)
        # By chain, how the standardised residuals change with each cell.
        change = np.eye(centre.shape[1])[:, self.first :] - self.coefficients[chains]
        change = (change / self.deviations[chains, None])[:, :, numbers]
        residuals = centre[:, self.first :] - self.copies.matmul(centre, self.coefficients)
        residuals = (residuals / self.deviations[self.site])[:, numbers]
        for rows, columns in self._missing_numbers:
            root = np.linalg.pinv(change[:, columns])[self.copies.chain[self.site[rows]]].mT
            normal = self.copies.normal(f"noise {self.sweep}", rows, len(numbers))
            centre[np.ix_(rows, columns)] -= np.vecdot(root, residuals[rows, None])
            noise[np.ix_(rows, columns)] = np.vecdot(root, normal[:, None])
        return centre, noise

    def _draw_on_ellipse(self, centre: Array, noise: Array) -> None:
        """Try points on an ellipse through the present values, ever nearer to them."""
        rows, draw = np.flatnonzero(noise.any(axis=1)), self.copies.uniform
        if not len(rows):
            return
        present = self._log_likelihood(rows, self.values[rows])
        least = np.maximum(present + np.log(draw(f"slice {self.sweep}", rows)), 2 * IMPOSSIBLE)
        angle = 2 * np.pi * draw(f"angle {self.sweep}", rows)
        low, high = angle - 2 * np.pi, angle
        for attempts in PROPOSALS:
            angles = np.empty((len(rows), len(attempts), 1))
            for k, attempt in enumerate(attempts):
                angles[:, k, 0] = angle
                low, high = np.where(angle < 0, angle, low), np.where(angle < 0, high, angle)
                angle = low + (high - low) * draw(f"angle {self.sweep} {attempt}", rows)
            tried = centre[rows, None] + np.sin(angles) * noise[rows, None]
            tried += np.cos(angles) * (self.values[rows] - centre[rows])[:, None]
            found = self._log_likelihood(
                rows.repeat(len(attempts)), tried.reshape(-1, noise.shape[1])
            )
            accepted = found.reshape(len(rows), -1) >= least[:, None]
            done = accepted.any(axis=1)
            self.values[rows[done]] = tried[done, accepted[done].argmax(axis=1)]
            if done.all():
                break
            rows, least, angle, low, high = (own[~done] for own in (rows, least, angle, low, high))

    def _draw_along_line(self, noise: Array) -> None:
        """Choose among evenly spaced points that include the present one, at a random place."""
        rows = np.flatnonzero(noise.any(axis=1))
        place = np.floor(LINE_POINTS * self.copies.uniform(f"place {self.sweep}", rows))
        step = LINE_SPACING * noise[rows]
        first = self.values[rows] - place[:, None] * step
        self._choose("point", rows, (first + k * step for k in range(LINE_POINTS)))

    def _draw_category(self, variable: Variable) -> None:
        places, count = variable.places, len(variable.shares)
        rows = np.flatnonzero(self.gaps[:, places.start])
        before, _, after = np.hsplit(self.values[rows], [places.start, places.stop])
        cells = (np.tile(indicators(level, count), (len(rows), 1)) for level in range(count))
        self._choose(variable.column.name, rows, (np.hstack([before, own, after]) for own in cells))

    def _choose(self, purpose: str, rows: Array, candidates: Iterator[Array]) -> None:
        """Each row takes one in proportion to its density: the highest, after Gumbel's noise."""
        best, numbered = np.full(len(rows), -np.inf), enumerate(candidates)
        while len(rows) and (batch := dict(islice(numbered, BATCH))):
            tried, each = np.stack(list(batch.values()), axis=1), rows.repeat(len(batch))
            flat = tried.reshape(len(each), -1)
            found = self._log_likelihood(each, flat) + self._log_prior(each, flat)
            draws = [self.copies.uniform(f"choice {self.sweep} {k} {purpose}", rows) for k in batch]
            found = found.reshape(len(rows), -1) - np.log(-np.log(draws)).T
            better = found.max(axis=1) > best
            self.values[rows[better]] = tried[better, found[better].argmax(axis=1)]
            best = np.maximum(best, found.max(axis=1))

    # Which cells are missing.

    @cached_property
    def _is_number(self) -> Array:
        """For each incomplete column, whether it is a number and not an indicator."""
        variables = self.table.incomplete
        widths = [variable.places.stop - variable.places.start for variable in variables]
        return np.repeat([not variable.shares for variable in variables], widths)

    @cached_property
    def _missing_numbers(self) -> list[tuple[Array, Array]]:
        """The rows and the columns of each pattern of missing numbers."""
        numbers = self.first + np.flatnonzero(self._is_number)
        return [(rows, numbers[gaps]) for gaps, rows in _patterns(self.gaps[:, numbers])]

    @cached_property
    def _determined(self) -> list[tuple[Array, Array, Array]]:
        """By pattern of gaps: a mask of its rows, the columns that they compute, and how."""
        assert self.sampler.relations
        relations, found = self.sampler.relations, []
        for gaps, rows in _patterns(self.gaps & relations.matrix.any(axis=0)):
            columns = np.flatnonzero(relations.determined(self.table, gaps))
            has_pattern = np.bincount(rows, minlength=len(self.gaps)) > 0
            found.append((has_pattern, columns, np.linalg.pinv(relations.matrix[:, columns])))
        return found


def _patterns(gaps: Array) -> Iterator[tuple[Array, Array]]:
    """Each pattern of gaps, with the rows that have it."""
    gappy = np.flatnonzero(gaps.any(axis=1))
    if len(gappy):
        for rows in pd.DataFrame(gaps[gappy]).groupby([*range(gaps.shape[1])]).indices.values():
            yield gaps[gappy[rows[0]]], gappy[rows]
