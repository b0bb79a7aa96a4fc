"""What a step declares that it sends, and the floors that a site sets on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar

from fedspan.core.checks import check_integer


@dataclass(frozen=True)
class Release:
    """One named part of a reply. `about` says what it is, in words for a data steward."""

    about: str = ""

    #: The fields of `Reply` in which it may stand.
    fields: ClassVar[tuple[str, ...]]
    label: ClassVar[str]


@dataclass(frozen=True)
class Sum(Release):
    """An array in `Reply.send`, added over the sites."""

    fields = ("send",)
    label = "sum"


@dataclass(frozen=True)
class Extreme(Release):
    """An array in `Reply.low` or `Reply.high`, of which the coordinator needs only the extreme."""

    fields = ("low", "high")
    label = "extreme"


@dataclass(frozen=True)
class Counts(Release):
    """Nested counts in `Reply.tally`, or an array of counts in `Reply.send`.

    With `floored`, the tally is `{column: {level: rows}}`, and each level is held to the floor.
    """

    floored: bool = False

    fields = ("tally", "send")
    label = "counts"


@dataclass(frozen=True)
class PerSite(Release):
    """The JSON in `Reply.facts`, which goes out under the site's name. A step has at most one.

    A secure study withholds it unless the plan lists its `group` in `per_site`. So a model must
    work without it, or say that it is `required`.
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
    """The least that a site's sums may rest on.

    Args:
        rows: The fewest usable rows of non-zero weight.
        level_count: The fewest rows that any sum, or difference of two sums, may single out.
        strict: Also refuse what a review only cautions about.
    """

    rows: int = 10
    level_count: int = 5
    strict: bool = False

    def __post_init__(self) -> None:
        check_integer("--min-rows", self.rows)
        check_integer("--min-level-count", self.level_count)


NO_FLOORS = Floors(1, 1)
