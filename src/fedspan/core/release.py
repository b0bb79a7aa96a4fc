"""What a step declares that it sends, and the floors that a site sets on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar

from fedspan.core.checks import as_whole, check_integer


@dataclass(frozen=True)
class Release:
    """One named part of a reply. `about` says what it is, in words for a data steward."""

    about: str = ""

    #: The fields of `Reply` in which it may stand.
    fields: ClassVar[tuple[str, ...]]
    label: ClassVar[str]


@dataclass(frozen=True)
class Sum(Release):
    """Declares an array in `Reply.send`, which is added over the sites.

    Args:
        about: What it is, in words for a data steward.

    Examples:
        >>> sends = {"gradient": fedspan.Sum("the gradient of the site's loss")}
    """

    fields = ("send",)
    label = "sum"


@dataclass(frozen=True)
class Extreme(Release):
    """Declares an array in `Reply.low` or `Reply.high`, of which only the extreme is needed.

    Args:
        about: What it is, in words for a data steward.

    Examples:
        >>> sends = {"largest": fedspan.Extreme("the largest eigenvalue")}
    """

    fields = ("low", "high")
    label = "extreme"


@dataclass(frozen=True)
class Counts(Release):
    """Declares nested counts in `Reply.tally`, or an array of counts in `Reply.send`.

    Args:
        about: What it is, in words for a data steward.
        floored: The tally is `{column: {level: rows}}`, and each level is held to the floor.

    Examples:
        >>> sends = {"levels": fedspan.Counts("the rows of each level", floored=True)}
    """

    floored: bool = False

    fields = ("tally", "send")
    label = "counts"


@dataclass(frozen=True)
class PerSite(Release):
    """Declares the JSON in `Reply.facts`, which goes out under the site's name.

    A step has at most one. A secure study withholds it unless the plan lists its `group` in
    `per_site`.

    Args:
        about: What it is, in words for a data steward.
        group: "rows", "scores", "effects", "summaries" or "checks".
        required: Whether the model cannot work without it.

    Examples:
        >>> sends = {"error": fedspan.PerSite("its error on held-out rows", group="scores")}
    """

    group: str = "scores"
    required: bool = False

    fields = ("facts",)
    label = "by site"


#: The groups of values under a site's name that a secure plan may list, and what each holds.
GROUPS = {
    "rows": "its numbers of rows",
    "scores": "its scores on held-out rows",
    "effects": "its own estimates",
    "summaries": "its own column of a descriptive table",
    "checks": "its summaries of each column, to compare with other sites'",
}
#: The step that counts a survival curve's events exactly, on a grid of times. Only one analysis of
#: a plan may run it, since the difference of two grids could show the few between two close times.
GRID_STEP = "FollowUp.sum_intervals"
#: By name, or by a pattern such as "rank */pulls".
Sends = Mapping[str, Release]


def summed(*names: str) -> dict[str, Release]:
    """The declaration of a step that sends these sums."""
    return dict.fromkeys(names, Sum())


def declared(sends: Sends, field: str, name: str) -> Release | None:
    """The declaration that covers this entry of a reply's field."""
    if (exact := sends.get(name)) is not None and field in exact.fields:
        return exact
    found = (r for key, r in sends.items() if field in r.fields and fnmatchcase(name, key))
    return next(found, None)


def per_site(sends: Sends | None) -> tuple[str, PerSite] | None:
    """The name and declaration of a step's values by site, if it has any."""
    return next(((name, r) for name, r in (sends or {}).items() if isinstance(r, PerSite)), None)


@dataclass(frozen=True)
class Floors:
    """The fewest rows that a site lets its sums rest on.

    Args:
        rows: The fewest usable rows of non-zero weight.
        level_count: The fewest rows that any sum, or difference of two sums, may single out.
    """

    rows: int = 10
    level_count: int = 5

    def __post_init__(self) -> None:
        vars(self).update(rows=as_whole(self.rows), level_count=as_whole(self.level_count))
        check_integer("--min-rows", self.rows)
        check_integer("--min-level-count", self.level_count)

    def at_least(self, floor: int) -> "Floors":
        return Floors(max(self.rows, floor), max(self.level_count, floor))


NO_FLOORS = Floors(1, 1)
#: The one name of all the levels of a column that are too rare for their own names to be shown.
OTHER_LEVELS = "(rare levels)"
#: Stands for every value of a column that names the sites, where those must stay at the sites.
THE_SITE = "(the site)"
#: What `--strict` raises both floors to. ACRO and the ONS have the same.
STRICT_FLOOR = 10
