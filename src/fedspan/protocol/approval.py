"""What the protocol asks of whoever holds a site's copy of the plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from fedspan.core.aggregate import Answer
from fedspan.core.messages import Request
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Scope
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Json
from fedspan.disclosure.gate import Passed, Policy
from fedspan.disclosure.screening import Screened
from fedspan.protocol.replay.checker import Replayed


@dataclass(frozen=True)
class Approved:
    """One analysis as a site has worked it out from its own copy of the plan."""

    load: Callable[[], SiteData]
    policy: Policy
    #: None lets any step run, for sites that the coordinator's own user holds.
    scope: Scope | None = None
    seed: int | None = None
    #: What its review found that the site's own report should hold.
    notes: Sequence[str] = ()
    screened: Screened | None = None
    #: If the screening has changed its rows, a digest of them as they were. The coordinator must
    #: not see the digest change, which would show at which site people were left out.
    fingerprint: str | None = None
    #: The request that would follow the census, if all sites' files are written like its own.
    expected: Request | None = None
    #: None if the coordinator is trusted for it. Its replies are then not signed, nor passed on.
    replayed: Replayed | None = None


@dataclass(frozen=True)
class OwnResult:
    """A site's record of one analysis, and the values under its name that it never sent."""

    record: RunRecord
    withheld: dict[str, Json]


class Approver(Protocol):
    """Decides which analyses the site takes part in, and keeps their results."""

    def checks_coordinator(self) -> bool:
        """Whether the sites sign their replies, and work out the pooled counts themselves."""
        return False

    def basis(self) -> str:
        """Names the run under way, with the invitation and the data that it is said to rest on."""
        return ""

    def screen(self, pooled: Sequence[Json], begins: bool) -> Passed:
        """Test the whole plan, given the tables of pooled counts so far, and return its own counts.

        `begins` says that an analysis begins, for which a file that has changed is read again.
        """
        return Passed(Answer())  # Without a plan there is nothing to test.

    def approve(self, name: str, analysis: Json) -> Approved:
        """Raises `Refusal` if this is not an analysis that the site takes part in."""

    def finish(self, results: Mapping[str, OwnResult], study: Json) -> None:
        """Keep the results. `study` lists all the analyses, and those that failed."""
