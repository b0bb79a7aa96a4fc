"""The one way out of a site: an answer leaves only if its sums rest on enough people.

The screening has tested the file's own columns. The gate tests what a model makes of them, and the
levels that a step counts. Without secure sums the site's own people must reach the floors. With
them, a site that has too few waits for the counts of all sites, and answers if those are enough.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedspan.core.aggregate import Answer
from fedspan.core.errors import Refusal, listed
from fedspan.core.host import SiteHost
from fedspan.core.messages import Request
from fedspan.core.portable import class_id, to_json
from fedspan.core.release import GROUPS, NO_FLOORS, Counts, Floors, PerSite, declared, per_site
from fedspan.core.rows import Design, Weight
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Arrays, Json
from fedspan.disclosure.cells import Cell, Cells
from fedspan.disclosure.floors import Count, Pooled, table_of, weighted_rows
from fedspan.disclosure.prepared import (
    combination_refusal,
    is_classified,
    prepared_cells,
    saturation,
)
from fedspan.disclosure.repairs import repair
from fedspan.disclosure.screening import Screened


@dataclass(frozen=True)
class Policy:
    """What a site lets out."""

    floors: Floors = NO_FLOORS
    #: Whether its sums are masked. The floors then apply to the counts of all sites together.
    secure: bool = False
    #: The groups of values that may leave under the site's name in a secure study.
    per_site: Collection[str] = ()
    #: The ids of steps that are kept for another analysis of the plan.
    barred: frozenset[str] = frozenset()

    @property
    def withheld(self) -> frozenset[str]:
        """The groups of values that must not be found under the site's name."""
        return frozenset(GROUPS.keys() - self.per_site if self.secure else ())


@dataclass
class Passed:
    """An answer that has been through the gate. The other fields are for secure studies."""

    answer: Answer
    #: Values under the site's name that were taken out of the answer, by their declared name.
    withheld: dict[str, Json] = field(default_factory=dict)
    #: The site's term of the table of pooled counts.
    counts: dict[int, int] = field(default_factory=dict)
    #: Whether the answer must stay until the pooled counts are known to reach the floors.
    waiting: bool = False
    #: The reason for refusing, if a pooled count is too small. It does not name the site.
    refusal: str = ""
    #: For a census or the screening: the sites wait unless all have the same here.
    levels: str = ""


def _raise(refusal: Refusal) -> None:
    raise refusal


class Gate:
    """Runs the steps of one site, and refuses any sum that would rest on too few of its people.

    Where a harmless repair avoids a refusal, it makes the repair and notes it.

    Args:
        refuse: Called with each refusal. A review collects them; by default the first is raised.
    """

    def __init__(
        self,
        data: SiteData,
        policy: Policy,
        screened: Screened | None = None,
        refuse: Callable[[Refusal], None] = _raise,
    ) -> None:
        self.host = SiteHost(data, policy.floors, policy.secure)
        self.policy, self._screened, self._refuse = policy, screened or Screened(), refuse
        self.rows = len(data.order)
        #: The counts that are too small here, and for which it has had to wait.
        self.doubts: list[Count] = []
        #: The prepared arrays that were last inspected, and what was found in them.
        self._inspected: Arrays | None = None
        self._prepared_cells: list[Cell] = []
        self._passes_alone = True

    def census(self, site: str) -> Passed:
        """Count the rows used and left out."""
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
        usable = Cells((), self.policy.floors.rows).cell("rows", np.arange(self.rows))
        passed = self._pass(answer, [] if self.policy.secure else [usable], Pooled({}))
        self._withhold(passed, "census", PerSite(group="rows"), not _exposed([usable]))
        return replace(passed, levels=self._screened.levels)

    def answer(self, request: Request, pooled: Mapping[int, int]) -> Passed:
        """Run the request's step, and hold its answer to the floors."""
        if request.info.id in self.policy.barred:
            raise Refusal(f"it refuses {request.info.id!r}, which only an earlier analysis may ask")
        self.prepare(request)
        answer, sends = self.host.answer(request), request.info.sends or {}
        cells = list(self._prepared_cells)
        for name, tally in answer.tally.items():
            release = declared(sends, "tally", name)
            if isinstance(release, Counts) and release.floored:
                cells += self._level_cells(tally)
        passed = self._pass(answer, cells, Pooled(pooled))
        name, by_site = per_site(sends) or ("facts", PerSite())
        is_safe = self._screened.passes_alone and self._passes_alone and not _exposed(cells)
        self._withhold(passed, name, by_site, is_safe)
        return passed

    def prepare(self, request: Request) -> None:
        """Prepare the rows for this request, and check them before any step sees them."""
        self.host.catch_up(request)
        if self.rows and self.host.prepared is not self._inspected:
            self._inspect(request)
            self._inspected = self.host.prepared
        if not self.policy.secure:
            self._require(self._prepared_cells)

    # Holding counts to the floors

    def _require(self, cells: Sequence[Cell]) -> None:
        """Refuse for each of these cells that is under its floor."""
        for cell in _exposed(cells):
            self._refuse(cell.at_fault.refusal())

    def _pass(self, answer: Answer, cells: list[Cell], pooled: Pooled) -> Passed:
        """Hold the site's own counts to the floors or, in a secure study, the pooled ones."""
        if not self.policy.secure:
            if self._screened.waiting:
                self._refuse(Refusal("it cannot answer unless the whole plan passes at every site"))
            self._require(cells)
            return Passed(answer)
        passed = Passed(answer, counts=table_of(cell.count for cell in cells))
        refusal, small = self._screened.refusal, [c for c in cells if not c.is_hidden(pooled)]
        # Once the counts are pooled, the table holds this site's own.
        if small and all(pooled.sizes(cell.count) for cell in small):
            refusal = refusal or small[0].at_fault.refusal(pooled)
        self.doubts += [cell.at_fault for cell in small]
        passed.waiting = bool(self._screened.waiting or small or refusal)
        if refusal:
            passed.refusal = refusal.public
            self.host.note(f"{refusal}; this is that site, which the coordinator is not told")
        return passed

    def _level_cells(self, tally: Mapping[str, Json]) -> Iterator[Cell]:
        """The cells of a tally `{column: {level: rows}}`, where a column may be "number:name"."""
        for key, levels in tally.items():
            number, colon, name = key.partition(":")
            column = name if colon and number.isdigit() else key
            if column.casefold() not in self._screened.columns:
                cells = Cells((column.casefold(),), self.policy.floors.level_count)
                for level, rows in levels.items():
                    yield cells.cell("level", np.arange(rows), column, level)

    def _withhold(self, passed: Passed, name: str, release: PerSite, is_safe: bool) -> None:
        """In a secure study, take the values under the site's name out of the answer.

        They stay in if the plan lists their group and the site's own rows reach the floors. Other
        sites' rows do not hide them, so pooled counts are no help.
        """
        may_leave = release.group in self.policy.per_site and not self._screened.waiting
        if not (self.policy.secure and passed.answer.facts) or (may_leave and is_safe):
            return
        (passed.withheld[name],) = passed.answer.facts.values()
        passed.answer.facts = {}
        if may_leave:
            self.host.note(
                f"{GROUPS[release.group]} stay here although the plan lists them, since its own "
                "rows fall under a floor"
            )

    # Inspecting the prepared rows

    def _inspect(self, request: Request) -> None:
        """Repair the prepared arrays, count the people behind them, and search their columns."""
        self._prepared_cells, self._passes_alone = [], True
        floors, rows = self.policy.floors, self.host.typed_rows()
        unknown = [key for key, array in rows.items() if not is_classified(array)]
        if unknown and floors != NO_FLOORS:
            message = f"it refuses {listed(unknown)}, since it cannot tell how that enters sums"
            self._refuse(Refusal(f"{message}: give each array a type from fedspan.core.rows"))
            return
        if not rows or floors.level_count < 2:
            return
        data, described = self.host.data, json.dumps(to_json(request.preparer, class_id))
        people = None if data.people is None else data.people[data.order]
        cells = Cells((hashlib.sha256(described.encode()).hexdigest(),), floors.level_count, people)
        # Each weighting gives sums of its own, over the rows that it does not set to zero.
        weightings = {
            key: weighted_rows(array.values)
            for key, array in rows.items()
            if isinstance(array, Weight)
        } or {"": np.ones(self.rows, bool)}
        weightings = {key: weighted for key, weighted in weightings.items() if weighted.any()}
        for weighted in weightings.values():
            self._repair(weighted)
        for key, weighted in weightings.items():
            self._check_weighted_rows(weighted, cells.within(key))

    def _repair(self, weighted: Array) -> None:
        rows, floor = self.host.typed_rows(), self.policy.floors.level_count
        # Designs come first, since a holdout is judged by the columns as they will be summed.
        for key in sorted(rows, key=lambda key: not isinstance(rows[key], Design)):
            if found := repair(self.host.typed_rows(), key, weighted, floor):
                self.host.prepared[key] = found.values
                self.host.note(found.note)

    def _check_weighted_rows(self, weighted: Array, cells: Cells) -> None:
        rows, secure, used = self.host.typed_rows(), self.policy.secure, np.flatnonzero(weighted)
        # Waiting costs an exchange, so what the screening has shown is not asked again.
        is_screened = secure and len(used) == self._screened.weighted_rows
        found = list(prepared_cells(rows, used, cells, as_read_too=not is_screened))
        sizes = [saturation(rows, used, cells)]
        if not weighted.all():
            sizes.append(replace(cells, floor=self.policy.floors.rows).cell("weighted", used))
        self._passes_alone &= not _exposed(sizes)
        known = self._screened.people if is_screened else 0
        self._prepared_cells += [size for size in sizes if size.count.floor > known] + found
        # A column that is itself too rare is refused by its own name, and needs no search.
        if (secure and not self.policy.per_site) or _exposed(self._prepared_cells):
            return
        if refusal := combination_refusal(rows, weighted, cells.floor):
            self._passes_alone = False
            if not secure:
                self._refuse(refusal)


def _exposed(cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if len(cell.exposed)]
