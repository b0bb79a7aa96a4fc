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
from fedspan.core.release import GROUPS, NO_FLOORS, Counts, Floors, PerSite, per_site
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
    #: Why it refuses, now that it knows those counts. The coordinator must not learn who says so.
    refusal: str = ""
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
        self.rows = len(data.order)
        #: What a steward should judge. `Floors.strict` refuses it.
        self.cautions: dict[str, None] = {}
        self._weighted = np.ones(self.rows, bool) if weights is None else weighted_rows(weights)
        self._raw = list(raw_counts(columns, self._weighted))
        self._design: list[Count] = []
        self._inspected: Arrays | None = None
        #: In a secure study: whether its columns together single out some of its own rows, and
        #: those that it has said that it leaves to the pooled counts.
        self._singles_out = False
        self._left_to_pool: set[str] = set()

    def census(self, site: str) -> Passed:
        """The rows used and left out. They are the first counts that a secure study pools."""
        data = self.host.data
        own = {
            "rows": self.rows,
            "dropped": {why: rows for why, rows in data.dropped.items() if rows},
            "reasons": dict(data.dropped_by_site.get(site, {})),
            "unusable": int(site in data.empty),
        }
        tally = own | {"with_rows": len(data.names)} if self.policy.secure else {}
        answer = Answer(tally=tally, facts={site: own})
        passed = replace(self._pass(answer, self._raw, {}), is_census=True)
        is_safe = self.rows >= self.policy.floors.rows
        return self._withhold(passed, "census", PerSite(group="rows"), is_safe)

    def answer(self, request: Request, pooled: Pooled) -> Passed:
        self.prepare(request, pooled)
        answer, sends = self.host.answer(request), request.info.sends
        counts = [*self._raw, *self._design]
        for name, tally in answer.tally.items():
            release = (sends or {}).get(name, Counts(floored=name == "levels"))
            counts += level_counts(tally) if isinstance(release, Counts) and release.floored else []
        passed = self._pass(answer, counts, pooled)
        if not (self.policy.secure and answer.facts):
            return passed
        is_safe = not (self._singles_out or any(c.is_under(self.policy.floors) for c in counts))
        name, release = per_site(sends) or ("facts", PerSite())
        return self._withhold(passed, name, release, is_safe)

    def prepare(self, request: Request, pooled: Pooled) -> None:
        """Prepare the rows for this request, and check them before any step sees them."""
        self.host.catch_up(request)
        if self.rows and self.host.prepared is not self._inspected:
            self._design = self._inspect(request, pooled) if self.host.prepared else []
            self._inspected = self.host.prepared
        if not self.policy.secure:
            self._hold(self._design)

    def caution(self, text: str) -> None:
        self.cautions[text] = None
        if self.policy.floors.strict:
            self._refuse(Refusal(f"it refuses under --strict, because {text}"))

    def _pass(self, answer: Answer, counts: list[Count], pooled: Pooled) -> Passed:
        if not self.policy.secure:
            self._hold(counts)
            return Passed(answer)
        self._hold([count for count in counts if count.kind == "identifier"])
        floors, passed = self.policy.floors, Passed(answer)
        constants = self._constants(counts, pooled)
        for count in {*counts, *constants}:
            passed.counts[count.key] = passed.counts.get(count.key, 0) + count.rows
        if self.rows < floors.level_count:
            # A column that is constant at so small a site may still be rare among all sites.
            passed.waiting = any(c.key not in pooled for c in counts if c.constant is not None)
        few = [count for count in (*counts, *constants) if count.is_under(floors)]
        if unknown := [count for count in few if count.key not in pooled]:
            passed.waiting = True
            self._note_left_to_pool(unknown)
        elif short := [count for count in few if pooled[count.key] < count.floor(floors)]:
            refusal = short[0].refusal(floors, pooled=True)
            passed.waiting, passed.refusal = True, refusal.public
            self.host.notes[f"{refusal}; this is that site, which the coordinator is not told"] = (
                None
            )
        return passed

    def _hold(self, counts: Sequence[Count]) -> None:
        for count in counts:
            if count.is_under(self.policy.floors):
                self._refuse(count.refusal(self.policy.floors))

    def _withhold(self, passed: Passed, name: str, release: PerSite, is_safe: bool) -> Passed:
        """Values under the site's name are not hidden among others', so its own floors apply."""
        is_listed = release.group in self.policy.per_site
        if self.policy.secure and passed.answer.facts and not (is_listed and is_safe):
            (passed.withheld[name],) = passed.answer.facts.values()
            passed.answer.facts = {}
            if is_listed:
                self.host.notes[
                    f"{GROUPS[release.group]} stay here although the plan lists them, since its "
                    "own rows fall under a floor"
                ] = None
        return passed

    def _note_left_to_pool(self, counts: Sequence[Count]) -> None:
        columns = dict.fromkeys(count.column for count in counts)
        if new := [column for column in columns if column not in self._left_to_pool]:
            self._left_to_pool.update(new)
            what = ["its number of rows"] * ("" in new) + [listed(list(filter(None, new)))]
            self.host.notes[
                f"alone it falls under a floor in {' and in '.join(filter(None, what))}; it "
                "answers only if all sites together pass"
            ] = None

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
        # A formula can compute a rare outcome or offset from a column that is not rare. And sums
        # hold their products with every column, so they take part in combinations too.
        for name, label in (("y", "the outcome"), ("offset", "the offset")):
            if (own := prepared.get(name)) is not None and own.ndim == 1 and own.dtype.kind == "f":
                counts += design_counts(own[self._weighted, None], [label], among)
                design, names = np.c_[design, own[self._weighted]], [*names, label]
        is_seen_alone = not self.policy.secure or bool(self.policy.per_site)
        if is_seen_alone and not any(c.is_under(self.policy.floors) for c in counts):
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
        rows = singling.singled_out(design, floor)
        self._singles_out = rows is not None
        if rows is not None and not self.policy.secure:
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
