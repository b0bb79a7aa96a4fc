"""A regression fitted to each imputation, and pooled by Rubin's rules."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.rows import Prepared
from fedspan.core.scope import Parts
from fedspan.regression.fit import Fit
from fedspan.regression.formulas import measured
from fedspan.regression.imputation import table
from fedspan.regression.imputation.rubin import Pooled
from fedspan.regression.imputation.table import Imputer, out_of_range
from fedspan.regression.newton import Solution
from fedspan.regression.reader import RowReader
from fedspan.regression.start import Problem

Stored = TypeVar("Stored", bound=Fit)


@dataclass(frozen=True, eq=False, kw_only=True)
class Completed(RowReader):
    """Prepares the rows once imputation `number` has filled their gaps."""

    imputer: Imputer
    number: int

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        view, frame = copy(cohort), next(self.imputer.frames(cohort, self.number))
        view.rows = ChainMap({"X": frame}, cohort.rows)  # type: ignore[arg-type]
        try:
            return super().prepare(view)
        except DataError as error:  # the imputer has already read all but the terms
            raise out_of_range(error) from None


def imputation_parts(chains: int, cycles: int) -> Parts:
    return {**table.imputation_parts(chains, cycles), Completed: {}}


def fit_imputations(
    federation: Federation,
    reader: RowReader,
    chains: int,
    cycles: int,
    begin: Callable[[Federation, RowReader], Problem],
    fit_rows: Callable[[Problem], tuple[Solution, Stored]],
) -> tuple[Solution, Stored]:
    """Impute the gaps, fit each completed table, and pool the fits."""
    reader = replace(reader, encoder=measured(federation, reader.encoder))
    imputer = Imputer(reader, chains, cycles).impute(federation)
    own = reader.model, reader.encoder, reader.shift
    completed = (Completed(*own, imputer=imputer, number=number) for number in range(chains))
    solutions, fits = zip(*(fit_rows(begin(federation, each)) for each in completed), strict=True)
    return min(solutions, key=lambda solution: solution.result.converged), _pooled(fits)


def _pooled(fits: Sequence[Stored]) -> Stored:
    first, count = fits[0], len(fits)
    if any(fit.unbounded or (fit.estimated != first.estimated).any() for fit in fits):
        raise DataError(
            "once the gaps are filled, a coefficient has no finite estimate in some imputations "
            "(separation), and such fits cannot be pooled: merge rare levels, or leave their "
            "columns out"
        )
    estimates = np.array([fit.coefficients for fit in fits])
    pooled = replace(
        first,
        coefficients=estimates.mean(axis=0),
        baseline=np.mean([fit.at_centre for fit in fits], axis=0),
        imputations=count,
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
