"""`FederatedSummary`."""

import warnings
from dataclasses import replace
from typing import Any, ClassVar, Self

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from fedspan.algorithms.summaries.histograms import EXTRA_EXCHANGES
from fedspan.core.errors import FedspanWarning, SettingError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Scope
from fedspan.core.sitedata import Source
from fedspan.data.codebook.draft import with_findings
from fedspan.data.columns import match_column
from fedspan.data.formula import Formula
from fedspan.data.schema import Column, Schema
from fedspan.data.sites import Sites
from fedspan.data.survey import CellSurvey, LabelSurvey, SpreadSurvey
from fedspan.estimators import inputs
from fedspan.estimators.base import FederatedEstimator, Trained
from fedspan.models.summary.result import FittedSummary
from fedspan.models.summary.settings import SummarySettings
from fedspan.models.summary.steps import Described, HistogramSurvey
from fedspan.models.summary.tabulation import Tabulation
from fedspan.models.summary.training import describe
from fedspan.regression.sums import LikelihoodSums
from fedspan.regression.weighting import report as weights
from fedspan.regression.weighting.balance import Balance
from fedspan.regression.weighting.propensity import WEIGHTING_EXCHANGES, Propensity


class FederatedSummary(SummarySettings, FederatedEstimator):
    """The Table 1 of a paper: each column's counts, moments, quartiles and missing values.

    It gives them for all rows, for each level of the target if there is one, and for each site.
    With weights, the figures are weighted as R's survey package does, and counts are of people.

    For n people, a weighted SD is the root of Σw(x − m)² / Σw × n / (n − 1). A weighted quantile is
    the least value at which the weight reaches its share, and is not interpolated.

    Attributes:
        table_: A line for each column, level and part of the rows. Hidden figures are NaN.
            A weighted table also has the columns `weighted_count` and `weighted_by`.
        differences_: By column, the largest standardised difference between two groups, and
            between a site and all rows.
        tests_: With `tests`, by column, the test's name and its p_value.
        codebook_: The draft of a codebook, as a Frictionless Table Schema.

    Examples:
        >>> table = pd.DataFrame({"age": np.arange(20, 60) // 2 + 0.5})
        >>> model = fedspan.FederatedSummary().fit(table, sites=["a", "b"] * 20)
        >>> model.table_.set_index("part")["mean"].to_dict()
        {'all': 20.0, 'a': 20.0, 'b': 20.0}
    """

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"sites": True}
    _fit_type = FittedSummary
    _restarts_on_upgrade = True

    def fit(self, X: Any, y: Any = None, sites: Any = None, *, sample_weight: Any = None) -> Self:
        """Describe X. `y` names each row's group, and `sites` its site.

        A `Sites` has the groups as its target, and any weight in `roles`.
        """
        self._check_settings()
        source = self._rows(X, y, sites, sample_weight)
        self._grouped, self._weight = y is not None, None
        if isinstance(X, Sites):
            self._grouped, self._weight = X.target is not None, X.roles.get("weight")
        elif sample_weight is not None:
            self._weight = inputs.as_series(sample_weight, "weight").name
        self._check_tests(self._grouped, self._weight is not None)
        self._fit(source)
        for message in weights.cautions(FittedSummary.of(self._record).weighting):
            warnings.warn(message, FedspanWarning, stacklevel=2)
        return self

    def balance_table(self) -> pd.DataFrame:
        """By column of `propensity`, the arms' standardised difference before and after."""
        check_is_fitted(self)
        return weights.balance_table(FittedSummary.of(self._record).weighting)

    @property
    def _propensity(self) -> Propensity | None:
        return None if self.propensity is None else Propensity(self)

    def _source(self, files: Sites) -> Source:
        return self._rows(files, None, None, None)

    def _rows(self, X: Any, y: Any, sites: Any, weight: Any) -> Source:
        """With `propensity`, its columns are described too, and a row must have them all."""
        others = {"y": y, "weight": weight}
        if (propensity := self._propensity) is None:
            return inputs.table_source(X, sites, others)
        by = X.target if isinstance(X, Sites) else getattr(y, "name", None)
        is_grouped = bool(match_column([str(by)], propensity.treatment_and_level()[0]))
        needed = propensity.formula if is_grouped else Formula(propensity.terms)
        X = inputs.with_derived(X, needed.derived)
        if isinstance(X, Sites):
            listed = X.features or ()
            added = [name for name in needed.columns if not match_column(listed, name)]
            features = X.features and [*listed, *added]
            X = replace(X, features=features, formula=None if X.complete else needed)
        return inputs.table_source(X, sites, others, complete=True, formula=needed)

    def _check_tests(self, grouped: bool, weighted: bool) -> None:
        if self.tests and not grouped:
            raise SettingError("tests compare groups: name their column with --by (y in Python)")
        if self.tests and (weighted or self.propensity is not None):
            raise SettingError(
                "tests do not hold for weighted rows: read the standardised differences, or fit "
                "a weighted regression"
            )

    def _scope_for(self, files: Sites) -> Scope:
        self._check_tests(files.target is not None, "weight" in files.roles)
        scope = self._scope()
        if (propensity := self._propensity) is None:
            return scope
        own = {**propensity.parts(), LikelihoodSums: {"errors": "classical"}, Balance: {}}
        return replace(
            scope,
            parts={**scope.parts, **own},
            exchanges=scope.exchanges + WEIGHTING_EXCHANGES,
            categorical=propensity.formula.categorical,
            formulas=[propensity.crossed()],
        )

    def _scope(self) -> Scope:
        self._check_settings()
        parts = (
            CellSurvey,
            LabelSurvey,
            HistogramSurvey,
            SpreadSurvey,
            Described,
            Schema,
            Column,
            Tabulation,
        )
        free: dict[type, Any] = {part: {} for part in parts}
        return Scope(free, 6 + EXTRA_EXCHANGES, target_kind="category", one_by_one=True)

    def _train(self, federation: Federation) -> Trained:
        floor = max(self.min_level_count, federation.floors.level_count)
        fitted = describe(
            federation, self._grouped, floor, self._weight, self._propensity, self.tests
        )
        return Trained(*fitted.stored(), Result({}, [], True, "the sums are exact"))

    def _expose(self, record: RunRecord) -> None:
        fitted = FittedSummary.of(record)
        self.table_, self.differences_ = fitted.table(), fitted.differences()
        if fitted.with_tests:
            self.tests_ = fitted.tests()
        self.codebook_ = with_findings(fitted.codebook, record.training["findings"])
