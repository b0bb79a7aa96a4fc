"""Personalised classification."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from fedspan.core.errors import DataError
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.reading import RowNamer
from fedspan.estimators.inputs import check_order
from fedspan.estimators.personal.model import PersonalizedModel


class PersonalizedClassifier(ClassifierMixin, PersonalizedModel):
    """A logistic model for each site. The parameters are those of `PersonalizedModel`.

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
