"""The coordinator's end of the screening: it pools the sites' counts until no site waits for them.

That rides along with the analyses' first exchanges, so a plan in which every site passes the floors
by itself takes no exchange for it.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from fedspan.core.errors import SiteError
from fedspan.core.storage import write_json
from fedspan.core.types import Json
from fedspan.protocol.coordinator import checked_replies
from fedspan.protocol.envelope import PROTOCOL, digest
from fedspan.protocol.exchange import SCREENING, Ask, BySite, Exchanger
from fedspan.protocol.reply_checks import ReplyChecker
from fedspan.protocol.secure.terms import TermRequest
from fedspan.protocol.secure.totals import MAX_TRIES, Totals
from fedspan.protocol.transport import Message


@dataclass(frozen=True)
class Progress:
    """How far the screening has come. A site that checks the coordinator works it out too."""

    attempt: int
    #: The exchanges so far, and the cells of the table to ask for next; 0 once no site waits.
    exchanges: int = 0
    cells: int = 8_192
    #: Each table of pooled counts so far, as pairs.
    tables: list[Json] = field(default_factory=list)

    def request(self, run: str) -> Message:
        details = {"protocol": PROTOCOL, "kind": "screening", "analysis": None}
        details |= {"run": f"{run}-screening", "attempt": self.attempt}
        return Message(details | {"progress": digest(vars(self)), "wanted": asdict(self._wanted)})

    def after(self, replies: BySite) -> Self:
        """The progress once all sites have answered its request."""
        layout, totals = ReplyChecker().layout(replies, "at the start"), Totals(self._wanted)
        totals.add([reply.arrays for reply in replies.values()], layout, "at the start")
        if self.exchanges + 1 == MAX_TRIES:
            raise SiteError("the sites never agree that the plan passes their floors")
        return replace(
            self,
            exchanges=self.exchanges + 1,
            cells=totals.wanted.counts if totals.wanted else 0,
            tables=[*self.tables, sorted(totals.pooled.items())] if totals.pooled else self.tables,
        )

    @property
    def _wanted(self) -> TermRequest:
        return TermRequest(window=None, counts=self.cells)


class PlanScreening:
    """Makes a study's exchanges, with the screening's part and its results in them.

    Args:
        attempt: Counts the failures in this run. After one, a site's file may have been corrected.
        file: Keeps its progress.
    """

    def __init__(self, exchanger: Exchanger, attempt: int, file: Path | None) -> None:
        self._exchanger, self._file, self._progress = exchanger, file, Progress(attempt)
        self._error: Exception | None = None
        if (
            file
            and file.exists()
            and (saved := json.loads(file.read_bytes()))["attempt"] == attempt
        ):
            self._progress = Progress(**saved)
        exchanger.pooled = self._progress.tables

    def __call__(self, asked: Mapping[str, BySite]) -> dict[str, BySite]:
        exchanger = self._exchanger
        if self._error or not self._progress.cells:
            return exchanger(asked)
        request = self._progress.request(exchanger.run)
        requests = dict.fromkeys(sorted(exchanger.transport.sites), request)
        replies = exchanger({SCREENING: requests, **asked})
        try:
            arrived = checked_replies(requests, replies.pop(SCREENING), exchanger.timeout)
            self._progress = self._progress.after(arrived)
        except SiteError as error:
            self._error = error
            return replies
        exchanger.pooled = self._progress.tables
        if self._file:
            write_json(self._file, vars(self._progress))
        return replies

    def wait(self, ask: Ask, exchanges: int = MAX_TRIES) -> None:
        """Let an analysis sit out until the screening has had this many exchanges, or has ended."""
        while self._progress.cells and self._progress.exchanges < exchanges:
            if self._error:
                raise self._error
            ask({})
