"""A site's own run of the coordinator's computation: one more engine under the same `fit`."""

import warnings
from collections.abc import Callable, Collection
from contextvars import copy_context
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Engine
from fedspan.core.messages import Request
from fedspan.core.types import Array, Arrays, Json
from fedspan.protocol.coordinator import Channel
from fedspan.protocol.exchange import BySite
from fedspan.protocol.replay.coordinator import CheckedCoordinator, states_in
from fedspan.protocol.transport import Message

#: A shaken replica moves each number by up to this many units in its last place.
SHAKE = 32
#: Odd, and with no pattern in its bits, so that a product's leading bits depend on all the others.
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)

#: Fits one analysis of the plan on an engine.
Fit = Callable[[Engine], object]


class Replica(CheckedCoordinator):
    """Runs a fit on the signed replies, and says what the coordinator must send next.

    The fit waits in a greenlet between requests. With a `seed` other than 0 the replica is shaken:
    it changes the last digits of every total and state, and so shows what rounding can do.
    """

    def __init__(
        self, fit: Fit, analysis: Json, run: str, site: str, sites: Collection[str], seed: int
    ) -> None:
        nowhere: Any = SimpleNamespace(sites=sites)
        super().__init__(Channel(self._wait, nowhere, analysis, run, timeout=0))
        self._site, self._random = site, np.random.default_rng(seed) if seed else None
        self._salt = np.uint64(seed) * np.uint64(0xFFFFFFFB)
        self._fitting = greenlet(lambda replies: self._outcome(fit))
        self._fitting.gr_context = copy_context()

    def expect(self, replies: BySite | None, given: Arrays) -> Message | Exception:
        """The request or result that follows from the replies to the last, or why the fit fails.

        `given` are the arrays that the coordinator did send. The fit goes on from their states.
        """
        self._given = states_in(given)
        if self._fitting.dead:
            return RuntimeError("the fit has ended")
        self._fitting.parent = getcurrent()
        with warnings.catch_warnings(action="ignore"):  # the coordinator reports them
            expected: Message | Exception = self._fitting.switch(replies)
        return expected

    def stop(self) -> None:
        """Unwind a fit that still waits, so that it releases what it holds."""
        if self._fitting:
            self._fitting.parent = getcurrent()
            self._fitting.throw()

    def exchange(self, request: Request) -> Answer:
        answer = super().exchange(request)
        if (random := self._random) is None:
            return answer
        total = {
            name: shaken(array, random.integers(1 << 63, size=array.shape, dtype=np.uint64))
            for name, array in answer.total.items()
        }
        return replace(answer, total=total)

    def settled(self, state: Arrays) -> Arrays:
        given = self._given.get(str(len(states_in(self._states))), state) if state else state
        super().settled(state)
        return {name: self._adopted(array, state.get(name)) for name, array in given.items()}

    def _adopted(self, given: Array, own: Array | None) -> Array:
        if self._random is None or own is None or own.shape != given.shape:
            return given.copy()
        # What has not moved so far is a constant, with which the fit may compare exactly.
        return np.where(own == given, given, shaken(given, self._salt))

    def _outcome(self, fit: Fit) -> Message | Exception:
        try:
            fit(self)
        except Exception as error:
            return error
        return self.results[self._site]

    def _wait(self, requests: BySite) -> BySite:
        assert self._fitting.parent is not None
        replies: BySite = self._fitting.parent.switch(requests[self._site])
        return replies


def shaken(values: Array, salt: Array | np.uint64) -> Array:
    """The values with other last digits. Counts stay, and with one salt equal values stay equal."""
    if values.dtype.kind != "f":
        return values.copy()
    sizes = np.abs(values, dtype=np.float64)
    with np.errstate(all="ignore"):
        draws = ((sizes.view(np.uint64) ^ salt) * _SCRAMBLE >> np.uint64(11)) / 2.0**52 - 1
        moved = values * (1 + SHAKE * np.finfo(values.dtype).eps * draws)
        is_count = (sizes % 1 == 0) & (sizes < 2.0**53)
    return np.where(is_count, values, moved).astype(values.dtype)
