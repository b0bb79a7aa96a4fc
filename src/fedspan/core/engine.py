"""The contract between the coordinator and a place where site steps run."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

from fedspan.core.aggregate import Answer, add_tally
from fedspan.core.messages import Request
from fedspan.core.private import PrivateState
from fedspan.core.release import NO_FLOORS, Floors
from fedspan.core.runfolder import RunRecord
from fedspan.core.sitedata import SiteData, Source
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Arrays, Json


@dataclass(frozen=True)
class Census:
    """Who takes part: usable rows by site, and rows left out by reason."""

    about: ClassVar[str] = (
        "The site's number of usable rows, how many it left out and why, and how its file codes "
        "the columns that a row filter tests."
    )

    #: None where a secure study withholds a site's number.
    rows: Mapping[str, int | None]
    dropped: Mapping[str, int]
    dropped_by_site: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    #: The rows of all sites, if any site's are withheld.
    total: int | None = None
    #: `dropped_by_site` summed over the sites, if it is withheld.
    reasons: Mapping[str, int] = field(default_factory=dict)
    #: How many sites have rows, if it is withheld which.
    with_rows: int | None = None
    #: How many real sites lost all their rows to missing values. A study does not name them.
    unusable: int = 0
    #: Each column's counts of numbers, dates and words, if the sites sent them along.
    cells: Mapping[str, Json] = field(default_factory=dict)
    #: The total of `SiteData.filter_tally`. It is here because a site with no row left counts too.
    filter_tally: Mapping[str, Json] = field(default_factory=dict)

    @classmethod
    def of(cls, data: SiteData) -> Self:
        rows = dict(zip(data.names, data.sizes.tolist(), strict=True))
        rows = dict.fromkeys(data.empty, 0) | rows
        return cls(rows, data.dropped, data.dropped_by_site, filter_tally=data.filter_tally)

    @classmethod
    def join(cls, parts: Iterable["Census"]) -> Self:
        rows: dict[str, int | None] = {}
        dropped: Counter[str] = Counter()
        by_site: dict[str, Mapping[str, int]] = {}
        filter_tally: dict[str, Json] = {}
        unusable = 0
        for part in parts:
            rows.update(part.rows)
            dropped.update(part.dropped)
            by_site.update(part.dropped_by_site)
            add_tally(filter_tally, part.filter_tally)
            unusable += part.unusable
        return cls(rows, dict(dropped), by_site, unusable=unusable, filter_tally=filter_tally)


class Engine(ABC):
    """A place where the sites' data is read and their steps run."""

    #: The most work that a crash may lose, in seconds.
    checkpoint_seconds: float = 5.0
    #: Whether a user's code must come as a `Factory`, because a live object cannot travel.
    portable_only: bool = False
    #: Whether the coordinator gets totals alone, and nothing under a site's name unless listed.
    secure: bool = False
    #: The groups of values that must not be found under a site's name: see `Column.sites`.
    withheld: frozenset[str] = frozenset()
    #: The ids of steps that the sites would refuse, and that the fit must do without.
    barred: frozenset[str] = frozenset()
    #: Whether an exchange costs people's time, so that a fit should trade computing for fewer.
    costly_exchanges: bool = False
    #: The highest of the sites' floors, once it is open, for a model that suppresses small cells.
    floors: Floors = NO_FLOORS

    @abstractmethod
    def open(self, source: Source) -> Census:
        """Have the sites read their data."""

    @abstractmethod
    def fingerprint(self) -> int:
        """The sum of `SiteData.fingerprint` over all sites."""

    @abstractmethod
    def exchange(self, request: Request) -> Answer:
        """Run one step, and combine the replies in an order that depends only on the sites."""

    @abstractmethod
    def commit(self) -> None:
        """Make final what the sites have kept since the last commit."""

    @abstractmethod
    def roll_back(self) -> None:
        """Undo what the sites kept since the last commit."""

    @abstractmethod
    def save(self, store: ArrayStore) -> Json:
        """Checkpoint the committed private state. `["files"]` lists what it needs in the store."""

    @abstractmethod
    def restore(self, store: ArrayStore, saved: Json) -> None:
        """Return the private state to what `save` described."""

    @abstractmethod
    def collect(self, names: Sequence[str] | None) -> PrivateState:
        """The named private arrays (None: all) of simulated sites. Real sites give none."""

    def settled(self, state: Arrays) -> Arrays:
        """The state from which the fit goes on; see `Federation.settled`."""
        return state

    def deliver(self, record: RunRecord, private: Sequence[str] | None) -> None:  # noqa: B027
        """Let each real site store the result, along with these private arrays of its own."""

    def close(self) -> None:  # noqa: B027
        """Release whatever `open` took, even if it failed halfway."""
