"""Long-form ratings: the sites agree on the items, and each numbers its own users.

The rows' frame "X" holds the user and then the item, and "y" the rating.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.private import ragged
from fedspan.core.release import Counts, summed
from fedspan.core.rows import Grouping, Items, PreparedRows, Variable
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.reading import MIN_MAGNITUDE, RowNamer, number_column, refuse_rows, refuse_small

_COHORT_BYTES = 64 << 20


@dataclass(frozen=True)
class RatingEncoder(Workload):
    """Prepares "user", "item" (its place in `items`) and "y" = (rating − center) / scale."""

    items: tuple[str, ...]
    center: float
    scale: float

    cohort_bytes: ClassVar[int] = _COHORT_BYTES

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(_respelled(self.items), dtype=object)

    def find_items(self, column: pd.Series, describe_row: RowNamer) -> Array:
        """Each row's place in `items`, or -1."""
        codes, names = read_ids(column, "item", describe_row)
        return np.asarray(self._index.get_indexer(names)[codes])

    def prepare(self, cohort: Cohort) -> PreparedRows:
        column = cohort.rows["X"].iloc[:, 1]
        items = self.find_items(column, cohort.describe_row)
        refuse_rows(items < 0, column, cohort.describe_row, "the item is not in the catalogue")
        ratings = number_column(cohort.rows["y"], cohort.describe_row)
        scaled = (ratings - self.center) / self.scale
        return {
            "user": Grouping(_number_users(cohort)[0]),
            "item": Items(items),
            "y": Variable(scaled, "the rating"),
        }


@dataclass(frozen=True)
class RatingSurvey(Workload):
    list_items: bool

    cohort_bytes: ClassVar[int] = _COHORT_BYTES

    @site_step("RatingSurvey.survey", sends=summed("sum", "squares") | {"items": Counts()})
    def survey(self, cohort: Cohort, about: Array | None = None) -> Reply:
        """The sum and sum of squares of the ratings and, with no catalogue, each item's count."""
        ratings = number_column(cohort.rows["y"], cohort.describe_row)
        if about is not None:
            if abs(about) < MIN_MAGNITUDE and ratings.any():
                refuse_small(cohort.rows["y"].name)
            ratings = ratings - about
        tally = {}
        if self.list_items:
            codes, names = read_ids(cohort.rows["X"].iloc[:, 1], "item", cohort.describe_row)
            tally["items"] = dict(zip(names, np.bincount(codes).tolist(), strict=True))
        return Reply(
            keep={"ids": ragged([pack_ids(ids) for ids in _number_users(cohort)[1]])},
            send={"sum": ratings.sum(), "squares": ratings @ ratings},
            tally=tally,
        )


def agree_ratings(
    federation: Federation, catalogue: Sequence[str] | None, center: bool
) -> RatingEncoder:
    """Agree on the items and the ratings' scale, in one exchange or, if rounding needs it, two.

    It leaves each site's user ids in its private state, as "ids".
    """
    survey = RatingSurvey(list_items=catalogue is None).survey
    answer = federation.ask(survey)
    items = cells.sort_labels(list(answer.tally["items"])) if catalogue is None else catalogue
    mean = float(answer.total["sum"] / federation.n_rows) if center else 0.0
    mean_square = float(answer.total["squares"] / federation.n_rows)
    if (variance := mean_square - mean**2) < max(1e-10 * mean_square, MIN_MAGNITUDE**2):
        squares = federation.sum(survey, about=mean)["squares"]
        # Ratings that are all alike differ from their mean by its rounding.
        variance = max(float(squares) / federation.n_rows, 1e-28 * mean_square)
    return RatingEncoder(tuple(items), mean, variance**0.5 or 1.0)


def read_ids(column: pd.Series, role: str, describe_row: RowNamer) -> tuple[Array, list[str]]:
    """Each row's index among the distinct ids, and those ids. Any text is an id, even "NA"."""
    codes, names = cells.site_labels(column)
    if (codes < 0).any():
        raise DataError(f"{describe_row(int(codes.argmin()))}: the {role} is missing")
    return codes, names


def pack_ids(ids: Sequence[str]) -> Array:
    return np.frombuffer(json.dumps(ids).encode(), np.uint8)


def unpack_ids(packed: Array) -> list[str]:
    return _respelled(json.loads(packed.tobytes()))


def _respelled(ids: Sequence[str]) -> list[str]:
    """Stored ids as they are read today: an older run may hold 1e+05 for 100000."""
    if all(map(str.isdigit, ids)):
        return list(ids)
    spelled = list(map(cells.identifier, ids))
    return spelled if len(set(spelled)) == len(ids) else list(ids)


def _number_users(cohort: Cohort) -> tuple[Array, list[list[str]]]:
    """Each row's user, numbered within its site, and each site's user ids in that order."""
    codes, names = read_ids(cohort.rows["X"].iloc[:, 0], "user", cohort.describe_row)
    sites = np.arange(len(cohort) + 1) * len(names)
    keys, users = np.unique(cohort.spread(sites[:-1]) + codes, return_inverse=True)
    firsts = np.searchsorted(keys, sites)
    ids = [names[code] for code in (keys % len(names)).tolist()]
    return users - cohort.spread(firsts[:-1]), [ids[a:b] for a, b in pairwise(firsts.tolist())]
