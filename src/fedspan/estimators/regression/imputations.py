"""A Cox or mixed model fitted to each imputation in turn, and pooled by Rubin's rules."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from fedspan.algorithms.imputation.rubin import Pooled
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result
from fedspan.core.types import Arrays
from fedspan.estimators.glm.imputing import TableImputer, out_of_range
from fedspan.estimators.regression.result import FittedRegression

Fit = TypeVar("Fit", bound=FittedRegression)


@dataclass(frozen=True)
class Completed:
    """Prepares the rows by `design`, once imputation `number` has filled their gaps."""

    design: Any
    imputer: TableImputer
    number: int

    @property
    def feature_names(self) -> list[str]:
        return list(self.design.feature_names)

    @property
    def cohort_bytes(self) -> int:
        return int(self.design.cohort_bytes)

    def prepare(self, cohort: Cohort) -> Arrays:
        view, frame = copy(cohort), next(self.imputer.frames(cohort, self.number))
        view.rows = ChainMap({"X": frame}, cohort.rows)  # type: ignore[arg-type]
        try:
            return dict(self.design.prepare(view))
        except DataError as error:  # the imputer has already read all but the terms
            raise out_of_range(error) from None


def fit_imputations(
    federation: Federation,
    design: Any,
    imputer: TableImputer,
    fit: Callable[[int], tuple[Fit, Result]],
) -> tuple[Fit, Result]:
    """Impute the gaps, call `fit` with each imputation's number, and pool the fits."""
    imputer = imputer.impute(federation)
    found = []
    for number in range(imputer.chains):
        federation.prepare(Completed(design, imputer, number))
        found.append(fit(number))
    fits, results = zip(*found, strict=True)
    return _pooled(fits), min(results, key=lambda result: result.converged)


def _pooled(fits: Sequence[Fit]) -> Fit:
    first, count = fits[0], len(fits)
    if any(fit.unbounded or (fit.estimated != first.estimated).any() for fit in fits):
        raise DataError(
            "once the gaps are filled, a coefficient has no finite estimate in some imputations, "
            "and such fits cannot be pooled: merge rare levels, or leave their columns out"
        )
    estimates = np.array([fit.coefficients for fit in fits])
    between = np.atleast_2d(np.cov(estimates, rowvar=False))
    total = np.mean([fit.covariance for fit in fits], axis=0) + (1 + 1 / count) * between
    complete = None if first.freedom is None else np.mean([np.asarray(f.freedom) for f in fits], 0)
    freedom = Pooled(estimates.mean(axis=0), total, between, count, complete).freedom
    return replace(
        first,
        coefficients=estimates.mean(axis=0),
        covariance=total,
        between=between,
        imputations=count,
        freedom=np.where(first.estimated, freedom, 1),
        log_likelihood=None,
        aic=None,
        **first.averaged(fits),
    )
