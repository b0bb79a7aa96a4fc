"""The one way out of a site: each answer is held to its declaration and to the site's policy."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedspan.core import singling
from fedspan.core.aggregate import Answer
from fedspan.core.errors import Refusal, listed
from fedspan.core.floors import (
    Count,
    RawColumn,
    design_counts,
    level_counts,
    raw_counts,
    weighted_rows,
)
from fedspan.core.host import SiteHost
from fedspan.core.messages import Request
from fedspan.core.portable import to_json
from fedspan.core.release import NO_FLOORS, Counts, Floors, PerSite, per_site
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Arrays, Json

#: The counts of all sites together, by `Count.key`.
Pooled = Mapping[int, int]


@dataclass(frozen=True)
class Policy:
    """What a site lets out."""

    floors: Floors = NO_FLOORS
    #: Whether its terms are masked. The floors then apply to the counts of all sites together.
    secure: bool = False
    #: The groups of values under its name that leave even so.
    per_site: Collection[str] = ()


@dataclass
class Passed:
    """What the gate lets through."""

    answer: Answer
    #: Values under the site's name that stay, by their declared name.
    withheld: dict[str, Json] = field(default_factory=dict)
    #: In a secure study: the site's counts for pooling, and whether its answer waits for them.
    counts: dict[int, int] = field(default_factory=dict)
    waiting: bool = False
    #: A census holds nothing but counts of rows, so it leaves even then.
    is_census: bool = False


def _raise(refusal: Refusal) -> None:
    raise refusal


class Gate:
    """Runs the steps of one site, and refuses any sum that would rest on too few of its rows.

    Where there is a harmless way round, it takes that and notes it: it makes a preparer's
    `optional_columns` constant, and keeps rare rows out of a holdout.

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
        self.rows = int(data.sizes[0])
        #: What a steward should judge. `Floors.strict` refuses it.
        self.cautions: dict[str, None] = {}
        self._weighted = np.ones(self.rows, bool) if weights is None else weighted_rows(weights)
        self._raw = list(raw_counts(columns, self._weighted))
        self._design: list[Count] = []
        self._inspected: Arrays | None = None

    def census(self) -> Passed:
        """The rows used and left out. They are the first counts that a secure study pools."""
        data = self.host.data
        own = {
            "rows": self.rows,
            "dropped": {why: rows for why, rows in data.dropped.items() if rows},
            "reasons": dict(data.dropped_by_site.get(data.names[0], {})),
        }
        answer = Answer(tally=own if self.policy.secure else {}, facts={data.names[0]: own})
        passed = self._pass(answer, ("census", PerSite(group="rows")), self._raw, {})
        return replace(passed, is_census=True)

    def answer(self, request: Request, pooled: Pooled) -> Passed:
        self.prepare(request, pooled)
        answer, sends = self.host.answer(request), request.info.sends
        counts = [*self._raw, *self._design]
        for name, tally in answer.tally.items():
            release = (sends or {}).get(name, Counts(floored=name == "levels"))
            counts += level_counts(tally) if isinstance(release, Counts) and release.floored else []
        return self._pass(answer, per_site(sends) or ("facts", PerSite()), counts, pooled)

    def prepare(self, request: Request, pooled: Pooled) -> None:
        """Prepare the rows for this request, and check them before any step sees them."""
        self.host.catch_up(request)
        if self.host.prepared is not self._inspected:
            self._design = self._inspect(request, pooled) if self.host.prepared else []
            self._inspected = self.host.prepared
        if not self.policy.secure:
            self._hold(self._design, pooled)

    def caution(self, text: str) -> None:
        self.cautions[text] = None
        if self.policy.floors.strict:
            self._refuse(Refusal(f"it refuses under --strict, because {text}"))

    def _pass(
        self, answer: Answer, facts: tuple[str, PerSite], counts: list[Count], pooled: Pooled
    ) -> Passed:
        passed, policy = Passed(answer), self.policy
        passed.waiting = not self._hold(counts, pooled)
        if not policy.secure:
            return passed
        counts = [*counts, *self._constants(counts, pooled)]
        for count in set(counts):
            passed.counts[count.key] = passed.counts.get(count.key, 0) + count.rows
        may_leave = facts[1].group in policy.per_site and self.rows >= policy.floors.rows
        if answer.facts and not may_leave:
            (passed.withheld[facts[0]],) = answer.facts.values()
            answer.facts = {}
        return passed

    def _hold(self, counts: Sequence[Count], pooled: Pooled) -> bool:
        """Refuse what is under a floor. Returns False if only pooled counts can tell."""
        floors, secure, known = self.policy.floors, self.policy.secure, True
        if secure and self.rows < floors.level_count:
            # A column that is constant at so small a site may still be rare among all sites.
            known = all(c.key in pooled for c in counts if c.constant is not None)
            counts = [*counts, *self._constants(counts, pooled)]
        for count in counts:
            if not count.is_under(floors):
                continue
            if not secure or count.kind == "identifier":
                self._refuse(count.refusal(floors))
            elif count.key not in pooled:
                known = False
                self.host.notes[_left_to_pooled_counts(count, floors)] = None
            elif pooled[count.key] < count.floor(floors):
                self._refuse(count.refusal(floors, pooled=True))
        return known

    def _constants(self, counts: Iterable[Count], pooled: Pooled) -> list[Count]:
        """The rows that share this site's value, in each column that hardly varies at any site."""
        floor = self.policy.floors.level_count
        return [
            replace(c, kind="value", rows=self.rows, level=f"{c.constant:.9g}", constant=None)
            for c in counts
            if c.constant is not None and pooled.get(c.key, floor) < floor
        ]

    def _inspect(self, request: Request, pooled: Pooled) -> list[Count]:
        prepared, floor = self.host.prepared, self.policy.floors.level_count
        X = prepared.get("X")
        if X is None or X.ndim != 2 or X.dtype.kind != "f" or not self._weighted.any():
            self._secure_holdout(np.empty((self.rows, 0)))
            return []
        names = list(getattr(request.preparer, "feature_names", ()))
        if len(names) != X.shape[1]:
            names = [f"feature {number}" for number in range(1, X.shape[1] + 1)]
        rows = pooled.get(Count("weighted", 0).key, int(self._weighted.sum()))
        if "y" in prepared and singling.ROWS_A_COLUMN * X.shape[1] > rows:
            self.caution(
                f"its {X.shape[1]:,} coefficients are more than a third of the rows, so the sums "
                "say much about each row"
            )
        if floor < 2:
            return []
        X = prepared["X"] = self._without_optional(X, names, request)
        self._secure_holdout(X)
        design = X[self._weighted]
        among = hashlib.sha256(json.dumps(to_json(request.preparer)).encode()).hexdigest()
        counts = list(design_counts(design, names, among))
        # A formula can compute a rare outcome or offset from a column that is not rare.
        for name, label in (("y", "the outcome"), ("offset", "the offset")):
            if (own := prepared.get(name)) is not None and own.ndim == 1 and own.dtype.kind == "f":
                counts += design_counts(own[self._weighted, None], [label], among)
        if not self.policy.secure and not any(c.is_under(self.policy.floors) for c in counts):
            self._check_combinations(design, names)
        return counts

    def _without_optional(self, X: Array, names: list[str], request: Request) -> Array:
        optional = list(getattr(request.preparer, "optional_columns", ()))
        design, floor = X[self._weighted], self.policy.floors.level_count
        if not optional or not (columns := singling.columns_to_leave_out(design, optional, floor)):
            return X
        X, usual = X.copy(), singling.odd_design_cells(design[:, columns]).argmin(axis=0)
        X[:, columns] = design[usual, columns]
        self.host.notes[
            f"{listed([names[column] for column in columns])} would single out fewer than "
            f"{floor} rows, and {'are' if columns[1:] else 'is'} held constant at this site"
        ] = None
        return X

    def _check_combinations(self, design: Array, names: list[str]) -> None:
        floor = self.policy.floors.level_count
        if (rows := singling.singled_out(design, floor)) is not None:
            involved = [names[j] for j in np.flatnonzero(singling.combination(design, rows))]
            message = (
                f"it refuses to answer because {listed(involved)} together single out fewer than "
                f"{floor:,} rows: leave out one of these columns, or those rows"
            )
            self._refuse(Refusal(message, f"they single out {len(rows)}"))

    def _secure_holdout(self, X: Array) -> None:
        """A linear model marks its "training" rows. A network, which sends only its loss on the
        rest, marks those as "held_out"."""
        prepared, floor = self.host.prepared, self.policy.floors.level_count
        if "training" in prepared:
            name, before, y = "training", prepared["training"] == 0, prepared.get("y", X[:, :0])
            outcomes = y[:, None] == np.unique(y) if y.dtype.kind in "iu" else y
            after = singling.safe_holdout(np.c_[X, outcomes], before, floor)
        elif "held_out" in prepared:
            name, before = "held_out", prepared["held_out"] != 0
            after = before & (min(before.sum(), (~before).sum()) >= floor)
        else:
            return
        if floor > 1 and (moved := int(before.sum() - after.sum())):
            prepared[name] = (after == (name == "held_out")).astype(prepared[name].dtype)
            self.host.notes[
                f"{moved:,} of {before.sum():,} held-out rows are used for training instead, since "
                f"holding them out would single out fewer than {floor} rows"
            ] = None


def _left_to_pooled_counts(count: Count, floors: Floors) -> str:
    problem = count.refusal(floors).public.partition(":")[0].removeprefix("it refuses to answer ")
    return f"alone it would refuse {problem}; it answers only if all sites together pass that floor"
