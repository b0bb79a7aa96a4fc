"""Using a fitted completion: predictions, recommendations and new users."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, FedspanWarning, listed
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data.grouping import site_codes
from fedspan.data.ratings import RatingEncoder, read_ids
from fedspan.data.reading import RowNamer, number_column
from fedspan.models.completion.factors import FactorModel, Prior
from fedspan.models.completion.observed import Observed
from fedspan.models.completion.result import FittedCompletion
from fedspan.models.completion.user_regression import predict
from fedspan.models.completion.users import UserTable

#: The scores that `top` holds at once.
_SCORES_AT_ONCE = 4_000_000


@dataclass(frozen=True)
class RatingPredictor:
    """A fitted completion, applied to users and items.

    Each side's vectors (1, bias, factors) end with an average member's, so -1 means unknown.
    """

    record: RunRecord
    fit: FittedCompletion

    @cached_property
    def model(self) -> FactorModel:
        return factor_model(self.record.settings)

    @cached_property
    def encoder(self) -> RatingEncoder:
        return RatingEncoder(tuple(self.fit.item_ids), self.fit.center, self.fit.scale)

    @cached_property
    def user_table(self) -> UserTable:
        return UserTable.from_private(self.record.private, self.model.rank)

    @cached_property
    def items(self) -> Array:
        return _with_average(self.fit.items[:, 1 : self.model.width], self.fit.item_average)

    @cached_property
    def users(self) -> Array:
        return _with_average(self.user_table.factors, self.fit.user_average)

    def predict(self, pairs: pd.DataFrame, sites: Any, describe_row: RowNamer) -> Array:
        user = self.find_users(pairs.iloc[:, 0], sites, describe_row)
        item = self.encoder.find_items(pairs.iloc[:, 1], describe_row)
        _warn_of_unknown(pairs.iloc[:, 1], item < 0, "item", "they count as an average item")
        return self._as_ratings(predict(self.users, self.items, user, item))

    def find_users(self, column: pd.Series, sites: Any, describe_row: RowNamer) -> Array:
        found = self.user_table.find(*self._identify(column, sites, describe_row))
        advice = "they count as an average user until adapt has their ratings"
        if not len(self.user_table.ids):
            advice += ". A coordinator's model holds no users: use a site's own run folder"
        _warn_of_unknown(column, found < 0, "user", advice)
        return found

    def top(self, users: Array, count: int, exclude_rated: bool) -> tuple[Array, Array]:
        """(users, count) items, best first, and their ratings: NaN once the items run out."""
        items, count = self.items[:-1], min(count, len(self.items) - 1)
        partner = items[:, np.r_[1, 0, 2 : self.model.width]].T
        best, scores = np.empty((len(users), count), int), np.empty((len(users), count))
        stride = max(1, _SCORES_AT_ONCE // len(items))
        for start in range(0, len(users), stride):
            part = slice(start, start + stride)
            losses = -self.users[users[part]] @ partner
            if exclude_rated:
                losses[self.user_table.rated_by(users[part], len(items)).nonzero()] = np.nan
            chosen = np.sort(np.argpartition(losses, count - 1)[:, :count])
            order = np.argsort(np.take_along_axis(losses, chosen, 1), kind="stable")
            best[part] = np.take_along_axis(chosen, order, 1)
            scores[part] = -np.take_along_axis(losses, best[part], 1)
        return best, self._as_ratings(scores)

    def fit_users(
        self, pairs: pd.DataFrame, y: pd.Series, sites: Any, describe_row: RowNamer
    ) -> UserTable:
        """The users of these ratings, fitted as those in training were."""
        if len(y) != len(pairs):
            raise DataError(f"y has {len(y)} rows, but X has {len(pairs)}")
        ids, user_sites = self._identify(pairs.iloc[:, 0], sites, describe_row)
        user_sites = self._default_sites(ids) if user_sites is None else user_sites
        ratings = (number_column(y, describe_row) - self.encoder.center) / self.encoder.scale
        item = self.encoder.find_items(pairs.iloc[:, 1], describe_row)
        if not (usable := (item >= 0) & ~np.isnan(ratings)).any():
            raise DataError("no row has both a rating and an item that the model knows")
        _warn_of_unknown(pairs.iloc[:, 1], item < 0, "item", "their ratings are left out")

        user, members = pd.MultiIndex.from_arrays([user_sites[usable], ids[usable]]).factorize()
        fit, model = self.fit, self.model
        observed = Observed.of(user, item[usable], ratings[usable], len(fit.items))
        equations = observed.user_equations(model, fit.items)
        prior = Prior(fit.user_mean, fit.user_ridge, fit.user_noise)
        factors = model.solve(equations, prior)[:, 1 : model.width]
        user_sites, ids = (members.get_level_values(level).to_numpy(object) for level in (0, 1))
        return UserTable(user_sites, ids, factors, np.c_[user, item[usable]])

    def _identify(
        self, users: pd.Series, sites: Any, describe_row: RowNamer
    ) -> tuple[Array, Array | None]:
        """Each row's user id, and its site's name if sites are given."""
        codes, ids = read_ids(users, "user", describe_row)
        if sites is None:
            return np.array(ids, object)[codes], None
        user_sites, names = site_codes(sites, len(users), self.record.private.index)
        if (user_sites < 0).any():
            raise DataError(f"{describe_row(int(user_sites.argmin()))}: the site is missing")
        return np.array(ids, object)[codes], np.array(names, object)[user_sites]

    def _default_sites(self, ids: Array) -> Array:
        """A known user's site; for a new one the only site, or else a site of their own."""
        only, known = self.record.default_site(), self.user_table.find(ids, None)
        user_sites = np.append(self.user_table.sites, only or "")[known]
        return np.asarray(user_sites if only else np.where(known < 0, ids, user_sites))

    def _as_ratings(self, scaled: Array) -> Array:
        ratings = self.encoder.center + self.encoder.scale * scaled
        bounds = self.record.settings["bounds"]
        return ratings if bounds is None else np.clip(ratings, bounds[0], bounds[1])


def factor_model(settings: dict[str, Any]) -> FactorModel:
    ridge = None if settings["ridge"] == "auto" else settings["ridge"]
    return FactorModel(settings["rank"], bool(settings["biases"]), ridge)


def _with_average(factors: Array, average: Array) -> Array:
    return np.column_stack([np.ones(len(factors) + 1), np.vstack([factors, average])])


def _warn_of_unknown(column: pd.Series, unknown: Array, role: str, outcome: str) -> None:
    if unknown.any():
        ids = column[unknown].unique()
        warnings.warn(
            f"{unknown.sum():,} of {len(unknown):,} rows have {role}s that the model does not "
            f"know ({listed(ids, 5)}); {outcome}",
            FedspanWarning,
            stacklevel=4,
        )
