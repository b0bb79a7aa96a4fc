"""The one way out of a site: an answer leaves only if its sums rest on enough rows.

Without secure sums the coordinator sees the site's own sums, so the site's own counts of rows must
reach the floors. With secure sums it sees only totals. A site whose own count is too small then
waits until the counts of all sites have been added, and answers if that pooled count is enough.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedspan.core.aggregate import Answer
from fedspan.core.errors import Refusal, listed
from fedspan.core.host import SiteHost
from fedspan.core.messages import Request
from fedspan.core.portable import class_id, to_json
from fedspan.core.release import GROUPS, NO_FLOORS, Counts, Floors, PerSite, declared, per_site
from fedspan.core.rows import Design, Levels, PreparedRows, Variable, Weight
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Arrays, Json
from fedspan.disclosure.floors import (
    AT_CENSUS,
    Count,
    RawColumn,
    level_counts,
    raw_counts,
    weighted_rows,
)
from fedspan.disclosure.prepared import combination_refusal, is_classified, prepared_counts
from fedspan.disclosure.repairs import repair
from fedspan.disclosure.singling import ROWS_A_COLUMN

#: The counts of all sites together, by `Count.key`.
Pooled = Mapping[int, int]


@dataclass(frozen=True)
class Policy:
    """What a site lets out."""

    floors: Floors = NO_FLOORS
    #: Whether its sums are masked. The floors then apply to the counts of all sites together.
    secure: bool = False
    #: The groups of values that may leave under the site's name in a secure study.
    per_site: Collection[str] = ()


@dataclass
class Passed:
    """An answer that has been through the gate. The other fields are for secure studies."""

    answer: Answer
    #: Values under the site's name that were taken out of the answer, by their declared name.
    withheld: dict[str, Json] = field(default_factory=dict)
    #: The site's own counts of rows, by `Count.key`, to be added to the other sites'.
    counts: dict[int, int] = field(default_factory=dict)
    #: Whether the answer must stay until the pooled counts are known to reach the floors.
    waiting: bool = False
    #: The reason for refusing, if a pooled count is too small. It does not name the site.
    refusal: str = ""
    #: A census holds nothing but counts of rows, so it leaves even while the site is waiting.
    is_census: bool = False


def _raise(refusal: Refusal) -> None:
    raise refusal


class Gate:
    """Runs the steps of one site, and refuses any sum that would rest on too few of its rows.

    Where a harmless repair avoids a refusal, it makes the repair and notes it.

    Args:
        columns: The file's columns that the sums cover.
        weights: Each row's weight, if the analysis has any.
        refuse: Called with each refusal. A review collects them; by default the first is raised.
    """

    def __init__(
        self,
        data: SiteData,
        policy: Policy,
        columns: Sequence[RawColumn] = (),
        weights: Array | None = None,
        refuse: Callable[[Refusal], None] = _raise,
    ) -> None:
        self.host = SiteHost(data, policy.floors, policy.secure)
        self.policy, self._refuse = policy, refuse
        self.rows = len(data.order)
        #: The risks that a steward should judge, each once.
        self.cautions: dict[str, None] = {}
        self._weighted = np.ones(self.rows, bool) if weights is None else weighted_rows(weights)
        self._has_weights = weights is not None
        self._raw_counts = list(raw_counts(columns, self._weighted))
        #: The prepared arrays that were last inspected, and what was found in them.
        self._inspected: Arrays | None = None
        self._prepared_counts: list[Count] = []
        self._singles_out = False
        #: The columns about which the operator has been told that they depend on pooled counts.
        self._left_to_pool: set[str] = set()

    def census(self, site: str) -> Passed:
        """Count the rows used and left out. These are the first counts that a study pools."""
        data = self.host.data
        own = {
            "rows": self.rows,
            "dropped": {why: rows for why, rows in data.dropped.items() if rows},
            "reasons": dict(data.dropped_by_site.get(site, {})),
            "unusable": int(site in data.empty),
        }
        coding = {"filter": dict(data.filter_tally)} if data.filter_tally else {}
        if self.policy.secure:
            answer = Answer(tally=own | coding | {"with_rows": len(data.names)}, facts={site: own})
        else:
            answer = Answer(facts={site: own | coding})
        passed = self._pass(answer, self._raw_counts, {})
        passed.is_census = True
        is_safe = self.rows >= self.policy.floors.rows
        self._withhold(passed, "census", PerSite(group="rows"), is_safe)
        return passed

    def answer(self, request: Request, pooled: Pooled) -> Passed:
        """Run the request's step, and hold its answer to the floors."""
        self.prepare(request, pooled)
        answer, sends = self.host.answer(request), request.info.sends or {}
        counts = [*self._raw_counts, *self._prepared_counts]
        for name, tally in answer.tally.items():
            release = declared(sends, "tally", name)
            if isinstance(release, Counts) and release.floored:
                counts += level_counts(tally)
        passed = self._pass(answer, counts, pooled)
        name, by_site = per_site(sends) or ("facts", PerSite())
        self._withhold(passed, name, by_site, not (self._singles_out or self._too_small(counts)))
        return passed

    def prepare(self, request: Request, pooled: Pooled) -> None:
        """Prepare the rows for this request, and check them before any step sees them."""
        self.host.catch_up(request)
        if self.rows and self.host.prepared is not self._inspected:
            self._inspect(request, pooled)
            self._inspected = self.host.prepared
        if not self.policy.secure:
            self._require(self._prepared_counts)

    def caution(self, text: str) -> None:
        """Record a risk that no floor covers."""
        self.cautions[text] = None

    # Holding counts to the floors

    def _too_small(self, counts: Sequence[Count]) -> list[Count]:
        return [count for count in counts if count.is_under(self.policy.floors)]

    def _require(self, counts: Sequence[Count]) -> None:
        """Refuse for each of these counts that is under its floor."""
        for count in self._too_small(counts):
            self._refuse(count.refusal(self.policy.floors))

    def _pass(self, answer: Answer, counts: list[Count], pooled: Pooled) -> Passed:
        """Hold the site's own counts to the floors or, in a secure study, the pooled ones."""
        floors, passed = self.policy.floors, Passed(answer)
        if not self.policy.secure:
            self._require(counts)
            return passed
        # Pooling does not help a column of ids: each of its values is still one person's.
        self._require([count for count in counts if count.kind == "identifier"])
        counts = [*counts, *self._constant_values(counts, pooled)]
        pooled = {**pooled, **self._level_totals(counts, pooled)}
        for count in set(counts):
            passed.counts[count.key] = passed.counts.get(count.key, 0) + count.rows
        # A count that follows from the file's own needs no wait, unless weights leave rows out.
        counts = [c for c in counts if c.key in pooled or self._has_weights or not c.as_read]
        if self.rows < floors.level_count:
            # A column that is constant at so small a site may still be rare among all sites.
            passed.waiting = any(c.key not in pooled for c in counts if c.constant is not None)
        small = self._too_small(counts)
        if not_yet_pooled := [count for count in small if count.key not in pooled]:
            passed.waiting = True
            self._note_left_to_pool(not_yet_pooled)
        elif still_small := [count for count in small if pooled[count.key] < count.floor(floors)]:
            refusal = still_small[0].refusal(floors, pooled=True)
            passed.waiting, passed.refusal = True, refusal.public
            self.host.note(f"{refusal}; this is that site, which the coordinator is not told")
        return passed

    def _level_totals(self, counts: Sequence[Count], pooled: Pooled) -> dict[int, int]:
        """Let a level's two pooled counts stand for each other: a tally's, which is exact, and the
        census's, if that already reaches the floor."""
        totals = {}
        for early in (count for count in counts if count.among == AT_CENSUS):
            exact = replace(early, among="")
            if exact.key in pooled:
                totals[early.key] = pooled[exact.key]
            elif pooled.get(early.key, 0) >= early.floor(self.policy.floors):
                totals[exact.key] = pooled[early.key]
        return totals

    def _constant_values(self, counts: Sequence[Count], pooled: Pooled) -> list[Count]:
        """For each column that is constant here and hardly varies within any other site, count
        this site's rows under its value. Pooled, that shows a value that only a tiny site has."""
        floor = self.policy.floors.level_count
        return [
            replace(c, kind="value", rows=self.rows, level=f"{c.constant:.9g}", constant=None)
            for c in counts
            if c.constant is not None and pooled.get(c.key, floor) < floor
        ]

    def _note_left_to_pool(self, counts: Sequence[Count]) -> None:
        new = list(dict.fromkeys(c.column for c in counts if c.column not in self._left_to_pool))
        self._left_to_pool.update(new)
        # A count of all the rows belongs to no column.
        places = ["its number of rows"] if "" in new else []
        if columns := [column for column in new if column]:
            places.append(listed(columns))
        if places:
            self.host.note(
                f"alone it falls under a floor in {' and in '.join(places)}; it answers only if "
                "all sites together pass"
            )

    def _withhold(self, passed: Passed, name: str, release: PerSite, is_safe: bool) -> None:
        """In a secure study, take the values under the site's name out of the answer.

        They stay in if the plan lists their group and the site's own rows reach the floors. Other
        sites' rows do not hide them, so pooled counts are no help.
        """
        is_listed = release.group in self.policy.per_site
        if not (self.policy.secure and passed.answer.facts) or (is_listed and is_safe):
            return
        (passed.withheld[name],) = passed.answer.facts.values()
        passed.answer.facts = {}
        if is_listed:
            self.host.note(
                f"{GROUPS[release.group]} stay here although the plan lists them, since its own "
                "rows fall under a floor"
            )

    # Inspecting the prepared rows

    def _inspect(self, request: Request, pooled: Pooled) -> None:
        """Repair the prepared arrays, count the rows behind them, and search their combinations."""
        self._prepared_counts, self._singles_out = [], False
        floors, rows = self.policy.floors, self.host.typed_rows()
        unknown = [key for key, array in rows.items() if not is_classified(array)]
        if unknown and floors != NO_FLOORS:
            message = f"it refuses {listed(unknown)}, since it cannot tell how that enters sums"
            self._refuse(Refusal(f"{message}: give each array a type from fedspan.core.rows"))
            return
        self._caution_if_saturated(rows, pooled)
        if not rows or floors.level_count < 2:
            return
        preparer = hashlib.sha256(
            json.dumps(to_json(request.preparer, class_id)).encode()
        ).hexdigest()
        # Each weighting gives sums of its own, over the rows that it does not set to zero.
        weightings = {
            key: self._weighted & weighted_rows(array.values)
            for key, array in rows.items()
            if isinstance(array, Weight)
        } or {"": self._weighted}
        weightings = {key: weighted for key, weighted in weightings.items() if weighted.any()}
        for weighted in weightings.values():
            self._repair(weighted)
        for key, weighted in weightings.items():
            self._check_weighted_rows(weighted, among=f"{preparer}/{key}")

    def _caution_if_saturated(self, rows: PreparedRows, pooled: Pooled) -> None:
        width = sum(len(array.names) for array in rows.values() if isinstance(array, Design))
        has_outcome = any(isinstance(array, Variable | Levels) for array in rows.values())
        usable = pooled.get(Count("weighted", 0).key, int(self._weighted.sum()))
        if has_outcome and self._weighted.any() and ROWS_A_COLUMN * width > usable:
            self.caution(
                f"its {width:,} coefficients are more than a third of the rows, so the sums say "
                "much about each row"
            )

    def _repair(self, weighted: Array) -> None:
        rows, floor = self.host.typed_rows(), self.policy.floors.level_count
        # Designs come first, since a holdout is judged by the columns as they will be summed.
        for key in sorted(rows, key=lambda key: not isinstance(rows[key], Design)):
            if found := repair(self.host.typed_rows(), key, weighted, floor):
                self.host.prepared[key] = found.values
                self.host.note(found.note)

    def _check_weighted_rows(self, weighted: Array, among: str) -> None:
        rows = self.host.typed_rows()
        counts = list(prepared_counts(rows, weighted, among))
        if (weighted != self._weighted).any():
            counts = [replace(count, as_read=False) for count in counts]
            counts.append(Count("weighted", int(weighted.sum()), among=among))
        self._prepared_counts += counts
        is_seen_alone = not self.policy.secure or bool(self.policy.per_site)
        # A column that is itself too rare is refused by its own name, and needs no search.
        if not is_seen_alone or self._too_small(counts):
            return
        if refusal := combination_refusal(rows, weighted, self.policy.floors.level_count):
            self._singles_out = True
            if not self.policy.secure:
                self._refuse(refusal)
