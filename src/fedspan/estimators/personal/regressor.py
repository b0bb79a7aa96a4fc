"""Personalised regression."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from fedspan.core.checks import check_number
from fedspan.core.types import Array
from fedspan.data.reading import RowNamer, row_number
from fedspan.estimators.inputs import check_order
from fedspan.estimators.personal.model import PersonalizedModel
from fedspan.estimators.personal.prediction import Heads, interval_margins


class PersonalizedRegressor(RegressorMixin, PersonalizedModel):
    """A regression for each site. The parameters are those of `PersonalizedModel`.

    Examples:
        >>> X, sites = np.arange(40.0)[:, None] % 10, np.repeat(["north", "south"], 20)
        >>> y = X[:, 0] + 5 * (sites == "south") + np.sin(np.arange(40)) / 10
        >>> model = fedspan.PersonalizedRegressor().fit(X, y, sites=sites)
        >>> model.predict([[3.0], [3.0]], sites=["north", "south"]).round().tolist()
        [3.0, 8.0]
    """

    _target_kind = "number"

    def predict(self, X: Any, sites: Any = None) -> Array:
        """A site with no head gets the population model, and a warning."""
        check_order(X, sites=sites)
        return self._predict_columns(self._frame(X), sites, row_number, "X")["prediction"]

    def predict_interval(self, X: Any, sites: Any = None, level: float = 0.9) -> Array:
        """(rows, 2): bounds that a new row's target lies within, with probability `level`.

        They are wider at a site with few rows, and widest at one with no head.
        """
        columns = self._interval_columns(self._frame(X), sites, row_number, "X", level)
        return np.column_stack([columns["lower"], columns["upper"]])

    def score(self, X: Any, y: Any, sample_weight: Any = None, sites: Any = None) -> float:
        """R² over all rows."""
        check_order(X, y=y, sample_weight=sample_weight)
        return float(r2_score(y, self.predict(X, sites), sample_weight=sample_weight))

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        target = self._fitted.target
        scores = self._scores(frame, sites, describe_row, where)[:, 0]
        return {"prediction": np.asarray(target.mean + target.scale * scores)}

    def _interval_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str, level: float
    ) -> Mapping[str, Array]:
        check_number("the interval's level", level, above=0, below=1)
        X, codes, names = self._encoded(frame, sites, describe_row, where)
        own = Heads.find(self._record.private, "margins", codes, names)
        margins = interval_margins(self._fitted, X, own, self._record.n_sites, level)
        target = self._fitted.target
        middle = target.mean + target.scale * self._personal_scores(X, codes, names)[:, 0]
        return {"prediction": middle, "lower": middle - margins, "upper": middle + margins}
