"""`PersonalizedRegressor` and `PersonalizedClassifier`."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score

from fedspan.core.checks import check_number
from fedspan.core.errors import DataError
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.reading import RowNamer, row_number
from fedspan.estimators.inputs import check_order
from fedspan.models.personal.base import PersonalizedModel
from fedspan.models.personal.prediction import Heads, interval_margins
from fedspan.models.personal.task import warn_if_codes


class PersonalizedRegressor(RegressorMixin, PersonalizedModel):
    """A regression for each site.

    Attributes:
        rank_, components_: The number of shared directions, and those as orthonormal rows over the
            intercept and the standardised terms.
        intercept_, coef_, terms_: The shared model in the columns' own units, and its terms. With
            curves, it is the least-squares line through the model's scores, and `predict` does not
            use it.
        comparison_, site_scores_: The comparison with the baselines, overall and by site.
        validation_, leave_site_out_: The validation, with each site's under "sites".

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

    def _target_facts(self, y: pd.Series | None) -> dict[str, Json]:
        if y is not None:
            warn_if_codes(cells.read(y)[0], "use PersonalizedClassifier")
        return {}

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


class PersonalizedClassifier(ClassifierMixin, PersonalizedModel):
    """A logistic model for each site.

    It has the attributes of `PersonalizedRegressor`, and `classes_`.

    Examples:
        >>> X, sites = np.arange(40.0)[:, None] % 10, np.repeat(["north", "south"], 20)
        >>> model = fedspan.PersonalizedClassifier().fit(X, X[:, 0] > 4, sites=sites)
        >>> model.predict([[1.0], [8.0]], sites="north").tolist()
        [False, True]
    """

    _target_kind = "category"

    __metadata_request__predict_proba: ClassVar = {"sites": True}
    __metadata_request__decision_function: ClassVar = {"sites": True}

    def predict(self, X: Any, sites: Any = None) -> Array:
        """The most likely class. A site with no head gets the population model, and a warning."""
        check_order(X, sites=sites)
        probabilities = self._probabilities(self._scores(self._frame(X), sites))
        return np.asarray(self.classes_[probabilities.argmax(axis=1)])

    def predict_proba(self, X: Any, sites: Any = None) -> Array:
        """A column for each of `classes_`."""
        check_order(X, sites=sites)
        return self._probabilities(self._scores(self._frame(X), sites))

    def decision_function(self, X: Any, sites: Any = None) -> Array:
        """The log-odds of the second of two classes, or a score for each of more."""
        check_order(X, sites=sites)
        scores = self._class_scores(self._scores(self._frame(X), sites))
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def score(self, X: Any, y: Any, sample_weight: Any = None, sites: Any = None) -> float:
        """Accuracy over all rows."""
        check_order(X, y=y, sample_weight=sample_weight)
        return float(accuracy_score(y, self.predict(X, sites), sample_weight=sample_weight))

    def site_coefficients(self) -> pd.DataFrame:
        """Each site's `intercept_` and `coef_`: for the second of two classes, or by class."""
        table = super().site_coefficients()
        if len(self.classes_) == 2:
            return -table if self._order[0] else table
        levels = np.array(self._fitted.target.levels)[self._order]
        return table.rename(index=dict(zip(levels, self.classes_, strict=True)), level="class")

    def _target_facts(self, y: pd.Series | None) -> dict[str, Json]:
        """The value behind each label, so that predictions come back in y's own type."""
        if y is None:
            return {}
        codes, labels = cells.labels(y)
        present, first = np.unique(codes, return_index=True)
        values = np.array(y.iloc[first[present >= 0]].tolist())
        if (
            values.dtype.kind == "f"
            and not (np.isfinite(values) & (values == values.round())).all()
        ):
            raise DataError("Unknown label type: y is continuous; use PersonalizedRegressor")
        if values.dtype.kind == "O":
            return {}
        return {"classes": dict(zip(labels, values.tolist(), strict=True))}

    def _expose(self, record: RunRecord) -> None:
        super()._expose(record)
        levels = self._fitted.target.levels
        if self._fitted.classes:
            values = np.array([self._fitted.classes[level] for level in levels])
        elif all(re.fullmatch(r"0|-?[1-9][0-9]*", level) for level in levels):
            values = np.array([int(level) for level in levels])
        else:
            values = np.array(levels)
        # scikit-learn's metrics take the columns of probabilities to be in sorted order.
        self._order = np.argsort(values)
        self.classes_ = values[self._order]
        if len(levels) > 2:
            self.intercept_, self.coef_ = self.intercept_[self._order], self.coef_[self._order]
        elif self._order[0]:
            self.intercept_, self.coef_ = -self.intercept_, -self.coef_

    def _class_scores(self, scores: Array) -> Array:
        if len(self.classes_) == 2:
            scores = np.hstack([np.zeros_like(scores), scores])
        return scores[:, self._order]

    def _probabilities(self, scores: Array) -> Array:
        scores = self._class_scores(scores)
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        probabilities = self._probabilities(self._scores(frame, sites, describe_row, where))
        names = (f"probability_{value}" for value in self.classes_)
        columns = dict(zip(names, probabilities.T, strict=True))
        return {"prediction": self.classes_[probabilities.argmax(axis=1)], **columns}
