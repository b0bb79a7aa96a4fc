"""Long-form ratings: the sites agree on the items, and each numbers its own users.

The rows' frame "X" holds the user and then the item, and "y" the rating.

Each item has sums over its raters. So under floors a site uses an item, and names it, only if the
floor's users there have rated it. With secure sums it also uses one that has enough raters in all.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
from fedspan.core.release import Counts, PerSite, summed
from fedspan.core.rows import Grouping, Items, PreparedRows, Variable
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.reading import MIN_MAGNITUDE, RowNamer, number_column, refuse_rows, refuse_small

_COHORT_BYTES = 64 << 20
#: Why a rating is left out.
FEW_RATERS = "an item with too few raters"


@dataclass(frozen=True)
class RatingEncoder(Workload):
    """Prepares "user", "item" (its place in `items`) and "y" = (rating − center) / scale.

    A rating that is left out has the item -1, and the rating 0.
    """

    items: tuple[str, ...]
    center: float
    scale: float
    #: The highest of the sites' floors, and the places of the items that reach it without any one.
    floor: int = 1
    common: tuple[int, ...] = ()
    #: Whether every item must be among `items`.
    is_catalogue: bool = True

    cohort_bytes: ClassVar[int] = _COHORT_BYTES

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(_respelled(self.items), dtype=object)

    def find_items(self, column: pd.Series, describe_row: RowNamer) -> Array:
        """Each row's place in `items`, or -1."""
        codes, names = read_ids(column, "item", describe_row)
        return np.asarray(self._index.get_indexer(names)[codes])

    def usable_items(self, cohort: Cohort) -> Array:
        """Each row's place in `items`, or -1 if it is left out."""
        column = cohort.rows["X"].iloc[:, 1]
        items = self.find_items(column, cohort.describe_row)
        if self.is_catalogue:
            refuse_rows(items < 0, column, cohort.describe_row, "the item is not in the catalogue")
        if (floor := max(self.floor, cohort.floors.level_count)) <= 1:
            return items
        usable = _raters(cohort, items, len(self.items)) >= floor
        usable[list(self.common)] |= cohort.secure
        return np.where(usable[items], items, -1)

    def prepare(self, cohort: Cohort) -> PreparedRows:
        items = self.usable_items(cohort)
        ratings = number_column(cohort.rows["y"], cohort.describe_row)
        scaled = np.where(items < 0, 0, (ratings - self.center) / self.scale)
        return {
            "user": Grouping(_number_users(cohort)[0]),
            "item": Items(items),
            "y": Variable(scaled, "the rating"),
        }


@dataclass(frozen=True)
class RatingSurvey(Workload):
    list_items: bool
    #: Under floors, once the items are known.
    encoder: RatingEncoder | None = None

    cohort_bytes: ClassVar[int] = _COHORT_BYTES

    @site_step("RatingSurvey.name_items", sends={"items": Counts("the sites that name each")})
    def name_items(self, cohort: Cohort, floor: Array) -> Reply:
        """With no catalogue, the ids of the items that at least the floor's users have rated."""
        codes, names = read_ids(cohort.rows["X"].iloc[:, 1], "item", cohort.describe_row)
        enough = _raters(cohort, codes, len(names)) >= max(int(floor), cohort.floors.level_count)
        named = np.flatnonzero(enough & self.list_items)
        return Reply(tally={"items": {names[code]: 1 for code in named}})

    @site_step("RatingSurvey.count_raters", sends={"raters": Counts()})
    def count_raters(self, cohort: Cohort) -> Reply:
        """With secure sums, the raters of each item that is already known, up to the floor."""
        encoder = self.encoder
        assert encoder is not None
        items = encoder.find_items(cohort.rows["X"].iloc[:, 1], cohort.describe_row)
        raters = _raters(cohort, items, len(encoder.items))
        return Reply(send={"raters": cohort.secure * raters.clip(max=encoder.floor)})

    @site_step(
        "RatingSurvey.survey",
        sends=summed("rows", "sum", "squares")
        | {"items": Counts("only without floors"), "used": PerSite("its ratings", group="rows")},
    )
    def survey(self, cohort: Cohort, about: Array | None = None) -> Reply:
        """The number, sum and sum of squares of the ratings that are used."""
        ratings = number_column(cohort.rows["y"], cohort.describe_row)
        if self.encoder is not None:
            ratings = ratings[self.encoder.usable_items(cohort) >= 0]
        if about is not None:
            if abs(about) < MIN_MAGNITUDE and ratings.any():
                refuse_small(cohort.rows["y"].name)
            ratings = ratings - about
        tally = {}
        if self.list_items and self.encoder is None and cohort.floors.level_count <= 1:
            codes, names = read_ids(cohort.rows["X"].iloc[:, 1], "item", cohort.describe_row)
            tally["items"] = dict(zip(names, np.bincount(codes).tolist(), strict=True))
        return Reply(
            keep={"ids": ragged([pack_ids(ids) for ids in _number_users(cohort)[1]])},
            send={"rows": len(ratings), "sum": ratings.sum(), "squares": ratings @ ratings},
            tally=tally,
            facts={} if cohort.secure or not self.encoder else {cohort.names[0]: len(ratings)},
        )


def agree_ratings(
    federation: Federation, catalogue: Sequence[str] | None, center: bool
) -> RatingEncoder:
    """Agree on the items and the ratings' scale, in one exchange or, if rounding needs it, two.

    Floors take up to two more. It leaves each site's user ids in its private state, as "ids".
    """
    survey = RatingSurvey(list_items=catalogue is None)
    # An unfinished fit of an earlier release goes on with the items that it has.
    if federation.floors.level_count > 1 and not federation.has_recorded(survey.survey):
        survey = replace(survey, encoder=_agree_items(federation, survey, catalogue))
    answer = federation.ask(survey.survey)
    if (encoder := survey.encoder) is None:
        items = cells.sort_labels(list(answer.tally["items"])) if catalogue is None else catalogue
        encoder = RatingEncoder(tuple(items), 0.0, 1.0)
    elif not (rows := int(answer.total["rows"])):
        raise _too_few_raters(federation, catalogue)
    else:
        _account(federation, rows, answer.facts)
    mean = float(answer.total["sum"] / federation.n_rows) if center else 0.0
    mean_square = float(answer.total["squares"] / federation.n_rows)
    if (variance := mean_square - mean**2) < max(1e-10 * mean_square, MIN_MAGNITUDE**2):
        squares = federation.sum(survey.survey, about=mean)["squares"]
        # Ratings that are all alike differ from their mean by its rounding.
        variance = max(float(squares) / federation.n_rows, 1e-28 * mean_square)
    return replace(encoder, center=mean, scale=variance**0.5 or 1.0)


def _agree_items(
    federation: Federation, survey: RatingSurvey, catalogue: Sequence[str] | None
) -> RatingEncoder:
    """The items under floors, in an encoder that does not scale."""
    floor, items = federation.floors.level_count, catalogue
    if items is None:
        named = federation.ask(survey.name_items, floor=floor).tally.get("items", {})
        if not (items := cells.sort_labels(list(named))):
            raise _too_few_raters(federation, catalogue)
    encoder = RatingEncoder(tuple(items), 0.0, 1.0, floor, is_catalogue=catalogue is not None)
    if not federation.secure:
        return encoder
    # No site counts more than the floor, so twice that leaves the floor without any one site.
    raters = federation.sum(replace(survey, encoder=encoder).count_raters)["raters"]
    return replace(encoder, common=tuple(np.flatnonzero(raters >= 2 * floor).tolist()))


def _account(federation: Federation, used: int, by_site: Mapping[str, int]) -> None:
    """Put the ratings that the floors leave out into the run's counts of rows."""
    if lost := federation.n_rows - used:
        federation.n_rows = used
        federation.dropped[FEW_RATERS] = federation.reasons[FEW_RATERS] = lost
    for site, rows in by_site.items():
        if lost := (federation.rows[site] or 0) - rows:
            federation.rows[site] = rows
            federation.dropped_by_site.setdefault(site, {})[FEW_RATERS] = lost


def _too_few_raters(federation: Federation, catalogue: Sequence[str] | None) -> DataError:
    floor = federation.floors.level_count
    message = f"no item is rated by {floor} users at one site"
    if federation.secure and catalogue is not None:
        return DataError(f"{message}, or by {2 * floor} in all: join rare items into groups")
    return DataError(
        f"{message}: with secure sums and a catalogue (items), all sites' raters count"
    )


def _raters(cohort: Cohort, items: Array, count: int) -> Array:
    """How many of a real site's users have rated each item."""
    pairs = np.unique((_number_users(cohort)[0] * count + items)[items >= 0])
    return np.bincount(pairs % count, minlength=count)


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
