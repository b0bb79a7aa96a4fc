"""Fits that each leave out a group of sites, run side by side in the same exchanges."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fedspan.core.aggregate import Answer
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.messages import Preparer, Reply, check_declared, find_step, site_step
from fedspan.core.release import Sum
from fedspan.core.types import Array, Arrays

Value = TypeVar("Value")
Groups = Sequence[Sequence[str]]

MAX_FOLDS = 10
NOT_SECURE = (
    "leave-site-out cannot run with secure sums: a total without a site, taken from the total "
    "with it, would show that site's own term"
)


def site_groups(federation: Federation) -> list[list[str]]:
    """Each site alone, or `MAX_FOLDS` groups of about equal size if there are more sites."""
    if federation.secure:
        raise SettingError(NOT_SECURE)
    if federation.size < 2:
        raise SettingError("leave-site-out needs at least two sites")
    by_size = sorted(federation.names, key=lambda name: federation.rows[name] or 0)
    return [by_size[first::MAX_FOLDS] for first in range(min(MAX_FOLDS, len(by_size)))]


def fold_of_rows(cohort: Cohort, groups: Groups) -> Array:
    """For each row, the number of its site's group."""
    numbers = {name: number for number, group in enumerate(groups) for name in group}
    return cohort.spread(np.array([numbers[name] for name in cohort.names]))


def without_each(
    federation: Federation, groups: Groups, fit: Callable[[Federation], Value]
) -> list[Value]:
    """What `fit` returns on the sites outside each group. It gets sums, of the rows as prepared.

    Each fit runs in a thread, and an exchange carries the next step of all that are not done.
    """
    folds = [_Fold(federation, group) for group in groups]

    def run(fold: _Fold) -> Value:
        try:
            return fit(fold)
        finally:
            fold.requests.put(None)

    with ThreadPoolExecutor(len(folds)) as pool:
        futures = [pool.submit(run, fold) for fold in folds]
        try:
            _serve(federation, groups, folds)
        finally:
            for fold in folds:
                fold.answers.put(None)
    return [future.result() for future in futures]


class _Request(NamedTuple):
    step: Callable[..., Reply]
    message: Arrays
    stage: int
    round: int


def _serve(federation: Federation, groups: Groups, folds: list["_Fold"]) -> None:
    active, stages = list(range(len(folds))), None
    while asked := {n: r for n in active if (r := folds[n].requests.get()) is not None}:
        # The sites' caches last for a stage, and must not fill up with those of past ones.
        if stages != (stages := [request.stage for request in asked.values()]):
            federation.begin_stage()
        steps = [(n, r.step.__self__, r.step.__name__, r.round) for n, r in asked.items()]  # type: ignore[attr-defined]
        message = {
            f"{n}/{k}": v for n, request in asked.items() for k, v in request.message.items()
        }
        total = federation.sum(FoldSteps(groups, steps).run, **message)
        for number in (active := list(asked)):
            folds[number].answers.put(_part(total, number))


def _part(arrays: Arrays, fold: int) -> Arrays:
    prefix = f"{fold}/"
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


@dataclass(frozen=True)
class FoldSteps:
    """One step for each leave-site-out refit, carried by a single exchange."""

    groups: Groups
    #: For each fold that is not done: its number, its step's owner and name, and its round.
    steps: Sequence[tuple[int, Any, str, int]]

    cohort_bytes: ClassVar[int] = 1 << 20

    @site_step("FoldSteps.run", sends={"*/*": Sum()})
    def run(self, cohort: Cohort, **message: Array) -> Reply:
        """The sums of one of the model's own steps for each refit, or zeros if it is left out."""
        folds = fold_of_rows(cohort, self.groups)[cohort.offsets[:-1]]
        send: dict[str, ArrayLike] = {}
        keep: Arrays = {}
        for fold, owner, name, round in self.steps:
            inside, step = folds != fold, find_step(owner, name)
            # All sites must send the same shapes. One that is left out runs the step to learn them.
            sites = inside | ~inside.any()
            reply = step(_FoldCohort(cohort, sites, fold, round), **_part(message, fold))
            check_declared(step.step_info, reply)  # type: ignore[attr-defined]
            if not inside.any():
                reply = Reply(send={key: np.zeros_like(value) for key, value in reply.send.items()})
            send |= {f"{fold}/{key}": value for key, value in reply.send.items()}
            for key, value in reply.keep.items():
                keep[f"{fold}/{key}"] = np.zeros((len(cohort), *np.shape(value)[1:]))
                keep[f"{fold}/{key}"][inside] = value
        return Reply(send=send, keep=keep)


class _FoldCohort(Cohort):
    """Some of a cohort's sites, with private state and a cache for this fold alone."""

    def __init__(self, cohort: Cohort, inside: Array, fold: int, round: int) -> None:
        super().__init__(cohort._host, cohort._sites[inside], cohort._seed, round)
        self._fold = fold

    def private(self, name: str, default: ArrayLike) -> Array:
        return super().private(f"{self._fold}/{name}", default)

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        return super().cached((self._fold, key), compute)


class _Fold(Federation):
    """The federation without a group. The whole one commits and journals each exchange."""

    def __init__(self, whole: Federation, group: Sequence[str]) -> None:
        vars(self).update(vars(whole), checkpoint=None, progress=False)
        self.traffic = copy.deepcopy(whole.traffic)
        self.rows = {name: whole.rows[name] for name in sorted(whole.rows.keys() - set(group))}
        self.names, self.size = tuple(self.rows), len(self.rows)
        self.n_rows = sum(filter(None, self.rows.values()))
        self.requests: SimpleQueue[_Request | None] = SimpleQueue()
        self.answers: SimpleQueue[Arrays | None] = SimpleQueue()

    def prepare(self, preparer: Preparer | None) -> None:
        raise RuntimeError("folds share one preparation of the rows")

    @contextmanager
    def transaction(self, round: int = 0) -> Iterator[None]:
        self._in_transaction, self.round = True, round
        try:
            yield
        finally:
            self._in_transaction, self.round = False, 0

    def _exchange(self, step: Callable[..., Reply], message: Arrays) -> Answer:
        self.requests.put(_Request(step, message, self._stage, self.round))
        if (total := self.answers.get()) is None:
            raise CancelledError
        return Answer(total, sites=self.size)
