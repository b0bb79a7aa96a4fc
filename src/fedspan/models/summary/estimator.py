"""`FederatedSummary`."""

from typing import Any, ClassVar, Self

from fedspan.algorithms.summaries.histograms import EXTRA_EXCHANGES
from fedspan.core.federation import Federation
from fedspan.core.loop import Result
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Scope
from fedspan.core.sitedata import Source
from fedspan.data.codebook.draft import with_findings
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


class FederatedSummary(SummarySettings, FederatedEstimator):
    """The Table 1 of a paper: each column's counts, moments, quartiles and gaps.

    It gives them for all rows, for each level of the target if there is one, and for each site.
    With weights, the figures are weighted as R's survey package does, and counts are of people.

    Attributes:
        table_: A line for each column, level and part of the rows. Hidden figures are NaN.
            A weighted table also has the columns `weighted_count` and `weighted_by`.
        differences_: By column, the largest standardised difference between two groups, and
            between a site and all rows.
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
        source = inputs.table_source(X, sites, {"y": y, "weight": sample_weight})
        self._grouped, self._weight = y is not None, None
        if isinstance(X, Sites):
            self._grouped, self._weight = X.target is not None, X.roles.get("weight")
        elif sample_weight is not None:
            self._weight = inputs.as_series(sample_weight, "weight").name
        return self._fit(source)

    def _source(self, files: Sites) -> Source:
        return inputs.table_source(files, None, {"weight": None})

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
        fitted = describe(federation, self._grouped, floor, self._weight)
        return Trained(*fitted.stored(), Result({}, [], True, "the sums are exact"))

    def _expose(self, record: RunRecord) -> None:
        fitted = FittedSummary.of(record)
        self.table_, self.differences_ = fitted.table(), fitted.differences()
        self.codebook_ = with_findings(fitted.codebook, record.training["findings"])
