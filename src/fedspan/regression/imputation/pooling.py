"""The coordinator's part: the sampler's cycles, and a fit to each completed table, pooled.

One exchange starts every regression from the complete rows. In each further one the coordinator
draws all chains' parameters, and the sites draw their gaps and send the sums for the next. The
last draw needs no exchange, since the sites make it as they prepare their rows for the fits.

Weights that are trials, exposures or precisions enter the draws. Others, such as a survey's, only
weigh the estimates. A Cox model's draws use Breslow's hazard of the row's own stratum.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core import seeding
from fedspan.core.branches import View, side_by_side
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.rows import Imputed, Prepared
from fedspan.core.scope import Parts
from fedspan.core.types import Array, Arrays
from fedspan.data.formula.encoding import names_sites
from fedspan.regression.augmented import Augmented
from fedspan.regression.by_site import SiteFits
from fedspan.regression.fit import Fit
from fedspan.regression.imputation.conditional import SPARE_ROWS, Posterior, part
from fedspan.regression.imputation.relations import Relations, find_relations
from fedspan.regression.imputation.rubin import Pooled
from fedspan.regression.imputation.sampler import Chains, Sampler
from fedspan.regression.imputation.table import Table
from fedspan.regression.newton import Solution
from fedspan.regression.reader import RowReader
from fedspan.regression.rows import with_rows
from fedspan.regression.small_cells import IMPUTED_BLUR
from fedspan.regression.start import Problem

Stored = TypeVar("Stored", bound=Fit)

#: While the chains still drift, they get up to this many cycles more than were asked for.
EXTRA_CYCLES = 25
#: The most columns that one is imputed from. Each chain sends a square matrix of them.
MAX_PREDICTORS = 500
#: The prior on a category's log odds has a deviation of 2.5.
RIDGE = 2.5**-2
_IMPUTED = "imputed "


@dataclass(frozen=True, eq=False, kw_only=True)
class Completed(Augmented):
    """Makes the last draw, and prepares the rows of every imputation.

    The first has the usual names and types, so that the gate checks it like any regression's.
    """

    table: Table
    sampler: Sampler
    cycle: int
    parameters: Arrays

    threaded = False
    least_blur = IMPUTED_BLUR

    @property
    def cohort_bytes(self) -> int:
        return self.table.cohort_bytes

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        with np.errstate(all="ignore"):
            chains = Chains(self.sampler, self.table, cohort, self.cycle, self.parameters)
            chains.draw()
        each = [Augmented.prepare(self, with_rows(cohort, X=frame)) for frame in chains.frames()]
        copies = {
            f"{_IMPUTED}{number}/{name}": Imputed(array.values)
            for number, rows in enumerate(each)
            for name, array in rows.items()
            if number and name in ("X", "Z", "y", "offset", "changes")
        }
        return each[0] | copies


@dataclass(frozen=True)
class Imputation(View):
    """One of the completed tables."""

    number: int

    def rows(self, cohort: Cohort) -> Arrays:
        prefix = f"{_IMPUTED}{self.number}/"
        return {n.removeprefix(prefix): cohort.rows[n] for n in cohort.rows if n.startswith(prefix)}


@dataclass(frozen=True)
class PooledSiteFits(SiteFits):
    """Each site fits each of its completed tables alone, and pools those fits by Rubin's rules."""

    def fit(self, cohort: Cohort, theta: Array, contrasts: Array) -> tuple[Array, Array]:
        assert isinstance(cohort.preparer, Completed)
        count = cohort.preparer.table.chains
        tables = (with_rows(cohort, **Imputation(number).rows(cohort)) for number in range(count))
        fits = [SiteFits.fit(self, own, theta, contrasts) for own in tables]
        estimates, variances = np.swapaxes(fits, 0, 1)
        between = estimates.var(axis=0, ddof=1)
        return estimates.mean(axis=0), variances.mean(axis=0) + (1 + 1 / count) * between


def imputation_parts(chains: int) -> Parts:
    """What an imputation's requests may hold; see `Scope`."""
    fixed = {"chains": chains}
    return {Table: fixed, Sampler: fixed, Relations: {}, Completed: {}, Imputation: {}}


def fit_imputations(
    federation: Federation,
    table: Table,
    errors: str,
    cycles: int,
    begin: Callable[[Federation, RowReader], Problem],
    fit_rows: Callable[[Problem], tuple[Solution, Stored]],
) -> tuple[Solution, Stored]:
    """Impute the gaps, fit each completed table, and pool the fits."""
    if naming := [column.name for column in table.schema.columns if column.sites]:
        raise names_sites(naming[0], "an imputation would give their own means")
    completed, settled = _impute(federation, table, errors, cycles)
    # The first imputation settles the start and the collinear columns for all.
    problem = begin(federation, completed)
    views = [Imputation(number) for number in range(table.chains)]
    found = side_by_side(
        federation, views, lambda own: fit_rows(replace(problem, federation=own)), average=True
    )
    solutions, fits = zip(*found, strict=True)
    solution = min(solutions, key=lambda solution: solution.result.converged)
    result, cycles = solution.result, completed.cycle + 1
    if not settled:
        reason = f"the imputations still drift after {cycles} cycles; raise impute_cycles"
        result = replace(result, converged=False, reason=reason)
    problem = replace(solution.problem, federation=federation)
    return replace(solution, problem=problem, result=result), _pooled(fits, cycles)


def _impute(
    federation: Federation, table: Table, errors: str, cycles: int
) -> tuple[Completed, bool]:
    """Run the cycles. Returns the reader of the completed tables, and if the chains settled."""
    reader, sampler = table.reader, Sampler(table.reader.model, errors, table.chains)
    table = replace(table, reader=_about_a_typical_row(reader))
    regressions = [[copy(own) for _ in range(table.chains)] for own in _regressions(table, errors)]

    def parameters() -> Arrays:
        return {
            f"{k}/{name}": np.array([chain.parameters()[name] for chain in chains])
            for k, chains in enumerate(regressions)
            for name in chains[0].parameters()
        }

    federation.prepare(table)
    total = ask_all(federation, sampler.start, **parameters()).total
    sampler = replace(sampler, relations=find_relations(federation, table, total))
    for cycle in range(1, cycles + EXTRA_CYCLES + 1):
        # What the complete rows say is only a start, which noise would make no better.
        generator = seeding.generator(federation.seed, "imputation", cycle) if cycle > 1 else None
        for k, chains in enumerate(regressions):
            sums = part(total, k)
            for number, chain in enumerate(chains):
                chain.update({name: own[number] for name, own in sums.items()}, generator)
        ratio = _pearson_ratio(part(total, 0)) if cycle > 1 else 1.0
        model = sampler.model.rescaled(ratio, errors)
        is_rescaled = model != sampler.model and abs(ratio - 1) > 0.1
        sampler, drifting = replace(sampler, model=model), any(map(_drifts, regressions))
        # The start counts as one of the cycles that were asked for.
        settled = cycle >= max(cycles - 1, 2) and not (drifting or is_rescaled)
        if settled or cycle == cycles + EXTRA_CYCLES:
            break
        total = ask_all(federation, sampler.cycle, number=cycle, **parameters()).total
    own = reader.model, reader.encoder, reader.shift
    additions = reader.additions if isinstance(reader, Augmented) else ()
    last = Completed(
        *own,
        additions=additions,
        table=table,
        sampler=sampler,
        cycle=cycle,
        parameters=parameters(),
    )
    return last, settled


def _about_a_typical_row(reader: RowReader) -> RowReader:
    """A study has not measured computed columns yet, and must draw what a direct fit does."""
    raw = replace(reader.encoder, moments=())
    typical = np.nan_to_num(raw.transform(raw.typical_row(), checked=False)[0], posinf=0, neginf=0)
    moments = tuple((value, 1.0) for value in typical[int(raw.intercept) :].tolist())
    return RowReader(reader.model, replace(raw, moments=moments), reader.shift)


def _regressions(table: Table, errors: str) -> list[Posterior]:
    """One chain's start: the analysis, and then a model for each incomplete column."""
    reader, model = table.reader, table.reader.model
    assert reader.encoder.target is not None
    spread = (reader.encoder.target.scale**2 or 1.0) if model.quadratic else 1.0
    effects = 0 if model.random_slopes is None else len(model.random_slopes) + 1
    own = spread if model.is_dispersed(errors) else None
    found = [Posterior(reader.start, model.quadratic, own, effects)]
    for column, places, shares in table.incomplete:
        present, width = table.schema.rows - column.missing, places.start
        if present < width + SPARE_ROWS:
            raise DataError(
                f"column {column.name!r} is filled in {present:,} rows, too few to impute it from "
                f"{width:,} other columns: leave it out"
            )
        if width > MAX_PREDICTORS:
            raise DataError(
                f"imputing {column.name!r} needs {width:,} coefficients, and the limit is "
                f"{MAX_PREDICTORS}: group levels, or use fewer columns"
            )
        if not shares:
            found.append(Posterior(np.zeros(width), True, 1.0, 1))
        for level in range(1, len(shares)):
            odds = shares[level] / (shares[0] + sum(shares[level + 1 :]))
            found.append(Posterior(np.log(odds) * np.eye(width)[0], False, None, 1, RIDGE))
    return found


def _pearson_ratio(sums: Arrays) -> float:
    """The outcome's variance over what its model expects, on average over the chains."""
    squares = sums.get("pearson", sums["rows"])
    return float(np.mean(squares / sums["rows"] * sums["replicates"] / sums["weight"]))


def _drifts(chains: Sequence[Posterior]) -> bool:
    """Whether the chains' last steps went one way by more than their own noise explains."""
    steps = [chain.moved for chain in chains if chain.moved is not None]
    if len(steps) < len(chains):
        return True
    noise = np.std(steps, axis=0, ddof=1).clip(0.5, 1.5) / np.sqrt(len(steps))
    return bool((np.abs(np.mean(steps, axis=0)) > 0.4 + 3 * noise).any())


def _pooled(fits: Sequence[Stored], cycles: int) -> Stored:
    first, count = fits[0], len(fits)
    if any(fit.unbounded or (fit.estimated != first.estimated).any() for fit in fits):
        raise DataError(
            "once values are imputed, a coefficient has no finite estimate in some imputations "
            "(separation), and such fits cannot be pooled: merge rare levels, or leave their "
            "columns out"
        )
    estimates = np.array([fit.coefficients for fit in fits])
    pooled = replace(
        first,
        coefficients=estimates.mean(axis=0),
        baseline=np.mean([fit.at_centre for fit in fits], axis=0),
        imputations=count,
        cycles=cycles,
        log_likelihood=None,
        aic=None,
        **first.averaged(fits),
    )
    covariances = [fit.covariance for fit in fits if fit.covariance is not None]
    if len(covariances) < count:
        return pooled
    between = np.atleast_2d(np.cov(estimates, rowvar=False))
    total = np.mean(covariances, axis=0) + (1 + 1 / count) * between
    complete = None if first.freedom is None else np.mean([np.asarray(f.freedom) for f in fits], 0)
    freedom = Pooled(pooled.coefficients, total, between, count, complete).freedom
    return replace(
        pooled, covariance=total, between=between, freedom=np.where(first.estimated, freedom, 1)
    )
