"""`MatrixCompletion`."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from fedspan.core.checks import check_integer
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Scope
from fedspan.core.sitedata import Source
from fedspan.core.storage import plain_json
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.reading import RowNamer, named_columns, number_column, row_number
from fedspan.data.sites import Sites
from fedspan.estimators.base import FederatedEstimator, Trained
from fedspan.estimators.inputs import as_series, check_order
from fedspan.models.completion import training
from fedspan.models.completion.pairs import as_catalogue, as_pairs, ratings_source
from fedspan.models.completion.result import FittedCompletion
from fedspan.models.completion.serving import RatingPredictor
from fedspan.models.completion.settings import CompletionSettings
from fedspan.models.completion.users import PRIVATE_NAMES

#: Without leading zeros, which would make two ids one.
_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]*")


class MatrixCompletion(CompletionSettings, RegressorMixin, FederatedEstimator):
    """Ratings as `intercept_` + a user's bias + an item's bias + the product of their factors.

    X holds a user and an item in each row, with ids of any kind, and y the rating. Items are
    shared. User ids, biases and factors stay at their sites.

    Attributes:
        item_ids_, item_biases_, item_factors_: The shared items.
        user_ids_, user_sites_, user_biases_, user_factors_: The users whose sites this run holds.

    Examples:
        >>> pairs = pd.DataFrame({"user": list("aabbc"), "item": ["tea", "jam"] * 2 + ["tea"]})
        >>> model = fedspan.MatrixCompletion(rank=1).fit(pairs, [5, 2, 4, 1, 5], pairs["user"])
        >>> model.recommend("c")["item"].tolist()
        ['jam']
    """

    _private_names = PRIVATE_NAMES
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"sites": True}
    __metadata_request__predict: ClassVar[dict[str, bool]] = {"sites": True}
    __metadata_request__score: ClassVar[dict[str, bool]] = {"sites": True}

    def fit(self, X: Any, y: Any = None, sites: Any = None) -> Self:
        """Fit the ratings y. `sites` names each row's site, and may be the user column."""
        self._check_settings()
        source, facts = ratings_source(X, y, sites)
        return self._fit(source, **facts)

    def predict(self, X: Any, sites: Any = None) -> Array:
        """The rating of each pair. An unknown user or item counts as average, with a warning.

        `sites` is needed only for a user id that several sites use.
        """
        check_order(X, sites=sites)
        pairs = self._pairs(X)
        return self._predictor.predict(pairs, sites, row_number)

    def score(self, X: Any, y: Any, sample_weight: Any = None, sites: Any = None) -> float:
        """R², as for any regressor."""
        check_order(X, y=y, sample_weight=sample_weight)
        return float(r2_score(y, self.predict(X, sites), sample_weight=sample_weight))

    def recommend(
        self, users: Any, n: int = 10, sites: Any = None, exclude_rated: bool = True
    ) -> pd.DataFrame:
        """For one user or several, the `n` items of highest predicted rating, best first.

        The columns are user, rank, item and prediction, after site if `sites` is given.
        """
        check_is_fitted(self)
        check_integer("n", n)
        asked = pd.Series(list(users) if pd.api.types.is_list_like(users) else [users])
        found = self._predictor.find_users(asked, sites, row_number)
        items, ratings = self._predictor.top(found, n, exclude_rated)
        row, place = np.nonzero(~np.isnan(ratings))
        site_column = {} if sites is None else {"site": np.broadcast_to(sites, len(asked))[row]}
        columns = {"user": asked.to_numpy()[row], "rank": place + 1}
        columns |= {"item": self.item_ids_[items[row, place]], "prediction": ratings[row, place]}
        return pd.DataFrame(site_column | columns)

    def adapt(self, X: Any, y: Any, sites: Any = None) -> Self:
        """Fit these users from these ratings alone, in place. The items do not move."""
        check_order(X, y=y, sites=sites)
        self._adapt(self._pairs(X), as_series(y, "y"), sites, row_number)
        return self

    def _settings(self) -> dict[str, Json]:
        return super()._settings() | {"items": as_catalogue(self.items)}

    def _source(self, files: Sites) -> Source:
        return ratings_source(files, None, None)[0]

    def _scope(self) -> Scope:
        self._check_settings()
        return training.scope(self)

    def _train(self, federation: Federation) -> Trained:
        return training.train(self, federation)

    def _expose(self, record: RunRecord) -> None:
        self._predictor = predictor = RatingPredictor(record, fit := FittedCompletion.of(record))
        user_table, encoder = predictor.user_table, predictor.encoder
        whole_users, whole_items = fit.whole_ids
        self.solver_: str = fit.solver
        self.n_features_in_ = 2
        self.intercept_ = encoder.center
        self.item_ids_ = _ids(encoder.items, whole_items)
        self.user_ids_, self.user_sites_ = _ids(user_table.ids, whole_users), user_table.sites
        self.item_biases_ = encoder.scale * predictor.items[:-1, 1]
        self.user_biases_ = encoder.scale * predictor.users[:-1, 1]
        self.item_factors_ = predictor.items[:-1, 2:]
        self.user_factors_ = encoder.scale * predictor.users[:-1, 2:]

    def _pairs(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        return as_pairs(X, self._predictor.fit.label_columns)

    def _adapt(
        self, pairs: pd.DataFrame, y: pd.Series, sites: Any, describe_row: RowNamer
    ) -> Mapping[str, int]:
        fitted = self._predictor.fit_users(pairs, y, sites, describe_row)
        user_table = self._predictor.user_table.updated(fitted)
        self._adopt(replace(self._record, private=user_table.to_private()))
        return Counter(fitted.sites[fitted.rated[:, 0]])

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        pairs = named_columns(frame, self._predictor.fit.label_columns, where)
        # A file's name stands for a site only if there is such a site.
        known = self._record.private.index
        if isinstance(sites, str) and cells.identifiers([sites], known)[0] not in known:
            sites = None
        return {"prediction": self._predictor.predict(pairs, sites, describe_row)}

    def _score_table(
        self, frame: pd.DataFrame, y: pd.Series, sites: Any, describe_row: RowNamer, where: str
    ) -> None:
        """Note in the record how well the table's ratings, of which it has some, are predicted."""
        ratings = number_column(y, describe_row)
        errors = self._predict_columns(frame, sites, describe_row, where)["prediction"] - ratings
        rated = ~np.isnan(ratings)
        scores = {
            "rmse": np.sqrt(np.mean(errors[rated] ** 2)),
            "rmse_of_mean": ratings[rated].std(),
        }
        test = plain_json({"rows": rated.sum(), **scores})
        self._adopt(replace(self._record, facts=self._record.facts | {"test": test}))

    def _adapt_table(
        self, frame: pd.DataFrame, y: pd.Series, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, int]:
        pairs = named_columns(frame, self._predictor.fit.label_columns, where)
        return self._adapt(pairs, y, sites, describe_row)


def _ids(labels: Any, whole: bool) -> Array:
    """Ids that came as whole numbers go back as whole numbers."""
    ids = np.array(labels, object)
    if whole and all(map(_WHOLE_NUMBER.fullmatch, labels)):
        with suppress(OverflowError):
            return ids.astype(np.int64)
    return ids
