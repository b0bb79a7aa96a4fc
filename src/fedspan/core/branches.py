"""One fit, run side by side on several views of the rows, in shared exchanges.

A view may leave sites out, as cross-validation does, or replace some of the prepared arrays, as an
imputation does. The fit needs no code for either: it is given a federation, and its steps a cohort.
"""

import copy
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fedspan.core.aggregate import Answer
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.lockstep import in_lockstep
from fedspan.core.messages import Preparer, Reply, check_declared, find_step, site_step, step_info
from fedspan.core.release import Sum
from fedspan.core.types import Array, Arrays

Value = TypeVar("Value")

OPT_OUT = "Say `secure = false` for this analysis, and the coordinator sees each site's sums for it"
NOT_SECURE = (
    "leave-site-out cannot run with secure sums: a total without a site, taken from the total "
    f"with it, would show that site's own term. {OPT_OUT}"
)


class View:
    """What the steps of one branch see. A subclass is a dataclass, since it travels to the sites.

    A `Scope` that lists a view also allows the step that carries the branches.
    """

    def left_out(self) -> Collection[str]:
        """The names of the sites that add nothing to this branch's sums."""
        return ()

    def rows(self, cohort: Cohort) -> Arrays:
        """Arrays to stand in place of those in `cohort.rows`, with an entry for every row.

        `cohort` is the one outside the branch, with what its sites kept before the branches began.
        """
        return {}

    def following(self, preparer: Preparer | None) -> "View | None":
        """A view of the rows at hand that is what this preparer would make, if there is one."""
        return None


def side_by_side(
    federation: Federation,
    views: Sequence[View],
    fit: Callable[[Federation], Value],
    average: bool = False,
    among: int | None = None,
) -> list[Value]:
    """Call `fit` once for each view, and return the results in the order of the views.

    One exchange carries the next step of every branch that is not done. A branch sees the rows
    as they are prepared now, and has private state and a cache of its own. It gets only what its
    steps put in `Reply.send`. With `average`, the sites also keep the mean of what the branches
    keep, or the first `among` of them, as if one fit had kept it.

    A branch that prepares the rows anew waits until all have done so alike, unless its view can
    follow. The first one's preparer is then used.
    """
    if federation.secure and any(view.left_out() for view in views):
        raise SettingError(NOT_SECURE)
    stages: list[int] = []

    def run(number: int, ask: Callable[[_Question], Arrays]) -> Value:
        return fit(_BranchFederation(federation, views[number], ask))

    def exchange(questions: dict[int, _Question]) -> dict[int, Arrays]:
        going_on = {n: question for n, question in questions.items() if not question.preparer}
        if not going_on:
            if len(questions) < len(views):
                raise RuntimeError("branches share one preparation of the rows")
            federation.prepare(questions[0].preparer)
        questions = going_on or questions
        # The sites' caches last for a stage, and must not fill up with those of past ones.
        if stages != (now := [question.stage for question in questions.values()]):
            stages[:] = now
            federation.begin_stage()
        asked = [(number, *question.step) for number, question in questions.items()]
        steps = Branches(asked, (among or len(views)) if average else 0)
        message = {
            f"{number}/{name}": array
            for number, question in questions.items()
            for name, array in question.message.items()
        }
        total = federation.sum(steps.run, **message)
        return {number: _part(total, number) for number in questions}

    programs = {number: partial(run, number) for number in range(len(views))}
    return list(in_lockstep(programs, exchange).values())


#: Tells a branch's private state from what it kept before a `forget`, and from what an earlier
#: branch of the same number kept: the stage in which it began, and its generation.
Lifetime = tuple[int, int]


@dataclass(frozen=True)
class Branches(Workload):
    """The next step of each branch, carried by a single exchange."""

    #: For each branch: its number, view, step's owner and name, round, and lifetime.
    steps: Sequence[tuple[int, View, Any, str, int, Lifetime]]
    #: The sites keep the mean of what this many of the first branches keep.
    averaged: int = 0

    cohort_bytes: ClassVar[int] = 1 << 20

    @site_step("FoldSteps.run", sends={"*/*": Sum()})
    def run(self, cohort: Cohort, **message: Array) -> Reply:
        """The sums of one of the model's own steps for each refit, or zeros if it is left out."""
        send: dict[str, ArrayLike] = {}
        keep: Arrays = {}
        kept_names: dict[str, None] = {}
        for number, view, owner, name, round, lifetime in self.steps:
            left_out, step = set(view.left_out()), find_step(owner, name)
            inside = np.array([site not in left_out for site in cohort.names], bool)
            # All sites must send the same shapes. One that is left out runs the step to learn them.
            sites = inside if inside.any() else ~inside
            branch = _BranchCohort(cohort, sites, view.rows(cohort), number, round, lifetime)
            reply = step(branch, **_part(message, number))
            check_declared(step_info(owner, name), reply)
            for key, value in reply.send.items():
                send[f"{number}/{key}"] = value if inside.any() else np.zeros_like(value)
            keep |= branch.outer_keep(reply)
            kept_names |= dict.fromkeys(reply.keep if number < self.averaged else ())
        for name in kept_names:
            keys = [f"{number}/{name}" for number in range(self.averaged)]
            zeros = next(np.zeros(keep[key].shape[1:]) for key in keys if key in keep)
            keep[name] = np.mean([keep.get(key, cohort.private(key, zeros)) for key in keys], 0)
        return Reply(send=send, keep=keep)


def _part(arrays: Arrays, number: int) -> Arrays:
    """One branch's arrays, without its number before their names."""
    prefix = f"{number}/"
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


class _BranchCohort(Cohort):
    """The sites of the `outer` cohort that are `inside` a branch, with some arrays replaced."""

    def __init__(
        self,
        outer: Cohort,
        inside: Array,
        replaced: Arrays,
        number: int,
        round: int,
        lifetime: Lifetime,
    ) -> None:
        super().__init__(outer._host, outer._sites[inside], outer._seed, round)
        self._outer, self._inside, self._number, self._lifetime = outer, inside, number, lifetime
        if isinstance(outer, _BranchCohort):
            replaced = outer._replaced | replaced
        rows = slice(None) if inside.all() else outer.spread(inside)
        self._replaced: Arrays = {name: array[rows] for name, array in replaced.items()}
        self.rows = ChainMap(self._replaced, self.rows)  # type: ignore[arg-type]

    def take(self, name: str, rows: Array) -> Any:
        return self._replaced[name][rows] if name in self._replaced else super().take(name, rows)

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        return self._outer.cached((self._number, key), compute)

    def private(self, name: str, default: ArrayLike) -> Array:
        values = self._outer.private(f"{self._number}/{name}", default)
        kept_in = self._outer.private(f"lifetime {self._number}/{name}", self._lifetime)
        if (forgotten := (kept_in != self._lifetime).any(axis=1)).any():
            values[forgotten] = default
        return np.asarray(values[self._inside])

    def outer_keep(self, reply: Reply) -> Arrays:
        """What the reply keeps, as the outer cohort stores it: with an entry for each site."""
        keep = {}
        for name, own in reply.keep.items():
            own = np.asarray(own)
            values = np.zeros((len(self._outer), *own.shape[1:]), own.dtype)
            values[self._inside] = own
            keep[f"{self._number}/{name}"] = values
            keep[f"lifetime {self._number}/{name}"] = np.tile(self._lifetime, (len(values), 1))
        return keep


@dataclass(frozen=True)
class _Question:
    """What one branch asks of the next exchange."""

    #: As in `Branches.steps`, less the number.
    step: tuple[View, Any, str, int, Lifetime]
    message: Arrays
    stage: int
    #: The branch's new preparer, in the first question that needs it.
    preparer: Preparer | None


class _BranchFederation(Federation):
    """What a branch's fit is given. The outer federation commits and journals each exchange."""

    def __init__(self, outer: Federation, view: View, ask: Callable[[_Question], Arrays]) -> None:
        vars(self).update(vars(outer), checkpoint=None, progress=False)
        self.traffic = copy.deepcopy(outer.traffic)
        self._outer, self._view, self._ask, self._first_stage = outer, view, ask, outer._stage
        self._new_preparer: Preparer | None = None
        if left_out := set(view.left_out()):
            self.rows = {name: rows for name, rows in outer.rows.items() if name not in left_out}
            self.names, self.size = tuple(self.rows), len(self.rows)
            self.n_rows = sum(filter(None, self.rows.values()))

    def prepare(self, preparer: Preparer | None) -> None:
        if view := self._view.following(preparer):
            self._view = view
        elif preparer is not self._preparer:
            self._preparer = self._new_preparer = preparer

    def settled(self, state: Arrays) -> Arrays:
        return self._outer.settled(state)

    @contextmanager
    def transaction(self, round: int = 0) -> Iterator[None]:
        self._in_transaction, self.round = True, round
        try:
            yield
        finally:
            self._in_transaction, self.round = False, 0

    def _exchange(self, step: Callable[..., Reply], message: Arrays) -> Answer:
        owner, lifetime = step.__self__, (self._first_stage, self._generation)  # type: ignore[attr-defined]
        described = (self._view, owner, step.__name__, self.round, lifetime)
        question = _Question(described, message, self._stage, self._new_preparer)
        self._new_preparer = None
        return Answer(self._ask(question), sites=self.size)
