"""The coordinator's end of the screening: it pools the sites' counts until no site waits for them.

That rides along with the analyses' first exchanges, so a plan in which every site passes the floors
by itself takes no exchange for it.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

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


@dataclass
class _Progress:
    attempt: int
    #: The exchanges so far, and the cells of the table to ask for next; 0 once no site waits.
    exchanges: int = 0
    cells: int = 8_192
    #: Each table of pooled counts so far, as pairs.
    tables: list[Json] = field(default_factory=list)


class PlanScreening:
    """Makes a study's exchanges, with the screening's part and its results in them.

    Args:
        attempt: Counts the failures in this run. After one, a site's file may have been corrected.
        file: Keeps its progress.
    """

    def __init__(self, exchanger: Exchanger, attempt: int, file: Path | None) -> None:
        self._exchanger, self._file, self._progress = exchanger, file, _Progress(attempt)
        self._error: Exception | None = None
        if (
            file
            and file.exists()
            and (saved := json.loads(file.read_bytes()))["attempt"] == attempt
        ):
            self._progress = _Progress(**saved)
        exchanger.pooled = self._progress.tables

    def __call__(self, asked: Mapping[str, BySite]) -> dict[str, BySite]:
        progress, sites = self._progress, sorted(self._exchanger.transport.sites)
        if self._error or not progress.cells:
            return self._exchanger(asked)
        wanted = TermRequest(window=None, counts=progress.cells)
        details = {
            "protocol": PROTOCOL,
            "kind": "screening",
            "analysis": None,
            "run": f"{self._exchanger.run}-screening",
            "progress": digest(asdict(progress)),
            "wanted": asdict(wanted),
        }
        requests = dict.fromkeys(sites, Message(details))
        replies = self._exchanger({SCREENING: requests, **asked})
        try:
            arrived = checked_replies(requests, replies.pop(SCREENING), self._exchanger.timeout)
            layout = ReplyChecker().layout(arrived, "at the start")
            totals = Totals(wanted)
            totals.add([reply.arrays for reply in arrived.values()], layout, "at the start")
            self._take(totals)
        except SiteError as error:
            self._error = error
        return replies

    def wait(self, ask: Ask, exchanges: int = MAX_TRIES) -> None:
        """Let an analysis sit out until the screening has had this many exchanges, or has ended."""
        while self._progress.cells and self._progress.exchanges < exchanges:
            if self._error:
                raise self._error
            ask({})

    def _take(self, totals: Totals) -> None:
        progress = self._progress
        if progress.exchanges + 1 == MAX_TRIES:
            raise SiteError("the sites never agree that the plan passes their floors")
        progress.exchanges += 1
        progress.cells = totals.wanted.counts if totals.wanted else 0
        if totals.pooled:
            progress.tables.append(sorted(totals.pooled.items()))
        if self._file:
            write_json(self._file, asdict(progress))
