"""The coordinator of a secure study. Every site gets the same request, and masks its reply."""

from dataclasses import asdict, replace

import numpy as np

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census
from fedspan.core.errors import SettingError, SiteError
from fedspan.core.messages import Request
from fedspan.core.release import Counts
from fedspan.core.sitedata import Source
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Arrays, Json
from fedspan.protocol.coordinator import Coordinator
from fedspan.protocol.envelope import digest
from fedspan.protocol.exchange import BySite
from fedspan.protocol.reply_checks import read_census, read_facts
from fedspan.protocol.secure.guess import GUESS, identify, read_guesses
from fedspan.protocol.secure.terms import TermRequest
from fedspan.protocol.secure.totals import COUNT_CELLS, MAX_TRIES, TALLY_CELLS, Totals
from fedspan.protocol.transport import Message


class SecureCoordinator(Coordinator):
    """Adds the sites' masked terms, and passes on the pooled counts that their floors need."""

    secure = True

    #: The gate's counts over all sites, and digests of the preparers that they cover.
    _pooled: dict[int, int]
    _counted: list[str]
    #: By step, the window and the cells with which its last answer fitted.
    _served: dict[str, Json]
    #: How many sites have rows. The others send zeros, and nobody learns which they are.
    _size: int
    #: The answer that came with the census, by the request that all sites expected.
    _guessed: dict[str, Answer]

    def open(self, source: Source) -> Census:
        census = super().open(source)
        self.commit()
        return census

    def commit(self) -> None:
        super().commit()
        # A round that is cut short is asked again as it was, whatever it had shown.
        known = {"pooled": sorted(self._pooled.items()), "counted": list(self._counted)}
        self._known: dict[str, Json] = known | {"served": dict(self._served)}

    def save(self, store: ArrayStore) -> Json:
        return super().save(store) | self._known

    def restore(self, store: ArrayStore, saved: Json) -> None:
        super().restore(store, saved)
        self._pooled, self._counted = dict(saved["pooled"]), list(saved["counted"])
        self._served = dict(saved["served"])
        self.commit()

    def _census(self, sites: list[str]) -> tuple[Census, BySite]:
        self._pooled, self._counted, self._served = {}, [digest(None)], {}
        # The sites' rows are final only once the whole plan is screened.
        for tries in range(MAX_TRIES):
            self.channel.await_screening(tries)
            totals = Totals(TermRequest(tally=TALLY_CELLS))
            replies = self._gather(sites, totals, "census", {"tries": tries}, {}, "at the start")
            if not totals.waiting:
                break
        else:
            raise SiteError(
                "a site still waits for pooled counts, although the screening has ended"
            )
        self._guessed = read_guesses([r.arrays.get(GUESS, np.empty(0)) for r in replies.values()])
        named = Census.join(read_census(s, r) for s, r in replies.items() if r.details["facts"])
        rows, pooled = dict.fromkeys(sites) | dict(named.rows), totals.answer.tally
        census = Census(
            rows,
            pooled.get("dropped", {}),
            named.dropped_by_site,
            total=pooled["rows"],
            reasons=pooled.get("reasons", {}),
            with_rows=pooled["with_rows"],
            unusable=pooled["unusable"],
            cells=pooled.get("cells", {}),
            filter_tally=pooled.get("filter", {}),
        )
        self._size = pooled["with_rows"]
        return census, replies

    def _step(
        self, sites: list[str], request: Request, details: dict[str, Json]
    ) -> tuple[Answer, BySite]:
        if request.sample is not None or request.tolerant:
            raise SettingError("a secure sum needs every site in every round")
        if self._guessed and (answer := self._guessed.pop(identify(request), None)):
            return replace(answer, sites=self._size), dict.fromkeys(sites, Message({}))
        counts = [r for r in (request.info.sends or {}).values() if isinstance(r, Counts)]
        preparer = digest(details["request"]["preparer"])
        is_new = preparer not in self._counted
        wanted = TermRequest(tally=TALLY_CELLS if counts else 0)
        if request.label in self._served:
            wanted = TermRequest.from_json(self._served[request.label])
        if is_new or any(release.floored for release in counts):
            wanted = replace(wanted, counts=COUNT_CELLS)
        totals = Totals(wanted)
        replies = self._gather(sites, totals, "step", details, request.message, request.when)
        if is_new:
            self._counted.append(preparer)
        self._served[request.label] = asdict(replace(totals.served, counts=0))
        for site, reply in replies.items():
            totals.answer.facts |= read_facts(site, reply, request.when)
        return replace(totals.answer, sites=self._size), replies

    def _gather(
        self,
        sites: list[str],
        totals: Totals,
        kind: str,
        details: dict[str, Json],
        arrays: Arrays,
        when: str,
    ) -> BySite:
        """Repeat a request until `totals` has the whole answer, and return the last replies."""
        while True:
            assert totals.wanted is not None
            asked = {"wanted": asdict(totals.wanted), "pooled": sorted(self._pooled.items())}
            request = self._request(sites, kind, details | asked, arrays)
            replies = self._ask(dict.fromkeys(sites, request), when)
            layout = self._checker.layout(replies, when)
            totals.add([reply.arrays for reply in replies.values()], layout, when)
            self._pooled |= totals.pooled
            if totals.wanted is None or (totals.waiting and kind == "census"):
                return replies
