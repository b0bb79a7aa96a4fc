"""The one round loop: sampling, stopping, progress, history, finiteness and checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedspan.core import seeding
from fedspan.core.checkpoint import Entry
from fedspan.core.checks import check_integer, check_number
from fedspan.core.errors import FedspanError, NonFiniteError
from fedspan.core.federation import Federation
from fedspan.core.messages import as_arrays
from fedspan.core.progress import progress_bar
from fedspan.core.types import Arrays

Monitor = Callable[[Federation, Arrays], Mapping[str, float]]


class Algorithm(Protocol):
    """What `run` needs of a method: a first state, and a round that returns the next.

    All that the coordinator remembers between rounds is in the state, which is read-only.
    Checkpoints know it by its class's name.
    """

    def start(self, federation: Federation) -> Arrays: ...

    def round(self, federation: Federation, state: Arrays) -> Arrays: ...


@dataclass(frozen=True)
class Result:
    """The last state of a round loop, its history, and how it ended."""

    state: Arrays
    #: For each round: its number, the exchanges and bytes so far, the state's scalars, and
    #: whatever the monitor returned.
    history: list[dict[str, float]]
    converged: bool
    #: Why the loop stopped.
    reason: str

    @property
    def n_rounds(self) -> int:
        return len(self.history)


def run(
    algorithm: Algorithm,
    federation: Federation,
    *,
    rounds: int,
    tolerance: float | None = None,
    criterion: str = "residual",
    participation: float = 1.0,
    start: Arrays | None = None,
    monitor: Monitor | None = None,
    keep_private: bool = False,
    label: str | None = None,
    earlier: Sequence[dict[str, float]] = (),
) -> Result:
    """Run an algorithm's rounds over a federation, until it converges or the rounds run out.

    Args:
        algorithm: An object with `start(federation)` and `round(federation, state)`.
        federation: The sites, from `fedspan.connect`.
        rounds: The most rounds.
        tolerance: Stop once `criterion` is at most this. With None, running every round counts
            as converged.
        criterion: The name of a scalar of the state or of the monitor.
        participation: The share of the sites that is sampled afresh for each round.
        start: A first state, in place of `algorithm.start`.
        monitor: Called with the federation and the state after each round. It can ask all sites,
            and its numbers join the history.
        keep_private: Let the sites begin with the private state that they have, and not none.
        label: The name beside the progress bar.
        earlier: A history from which the rounds are counted on.

    Returns:
        A result with `state`, `history`, `n_rounds`, `converged` and `reason`.

    Examples:
        >>> from fedspan.algorithms.convex import FederatedNewton, LeastSquares
        >>> data = fedspan.SiteData.from_sites({"a": {"X": np.eye(2), "y": np.array([1.0, 2.0])}})
        >>> with fedspan.connect(data) as federation:
        ...     method = FederatedNewton(LeastSquares())
        ...     fedspan.run(method, federation, rounds=5, tolerance=1e-9).state["x"]
        array([1., 2.])
    """
    check_integer("rounds", rounds, minimum=0)
    check_number("participation", participation, above=0, maximum=1)
    name = type(algorithm).__name__
    checkpoint = federation.checkpoint
    federation.begin_stage()
    if not keep_private:
        federation.forget()

    def reached() -> bool:
        last = history[-1].get(criterion) if history else None
        return tolerance is not None and last is not None and last <= tolerance

    def unfinished() -> bool:
        return len(history) < rounds and not reached()

    def record() -> None:
        if checkpoint is not None:
            checkpoint.record(Entry(name, history, state, finished=not unfinished()))

    history = list(earlier)
    if checkpoint is not None and (entry := checkpoint.replay(name)):
        state, history = entry.arrays, entry.details
    else:
        with federation.transaction():
            state = _checked(algorithm.start(federation) if start is None else start, 0)
            state = federation.settled(state)
        record()

    federation.tolerant = participation < 1
    with progress_bar(label or name, len(history), rounds, federation.progress) as advance:
        while unfinished():
            try:
                state, line = _round(
                    algorithm, federation, state, len(history) + 1, participation, monitor
                )
            except FedspanError:
                if checkpoint is not None:
                    checkpoint.save()
                raise
            history.append(line)
            record()
            advance()

    if tolerance is None:
        return Result(dict(state), list(history), True, f"ran all {rounds} rounds")
    after = f"after {len(history)} round{'' if len(history) == 1 else 's'} the {criterion}"
    reason = f"{after} has not been measured, so it cannot meet the tolerance"
    if history and criterion in history[-1]:
        verdict = "within" if reached() else "still above"
        reason = f"{after} is {history[-1][criterion]:.2g}, {verdict} the tolerance {tolerance:.2g}"
    return Result(dict(state), list(history), reached(), reason)


def _round(
    algorithm: Algorithm,
    federation: Federation,
    state: Arrays,
    number: int,
    participation: float,
    monitor: Monitor | None,
) -> tuple[Arrays, dict[str, float]]:
    with federation.transaction(number):
        federation.sample = _sample(federation, number, participation)
        state = federation.settled(_checked(algorithm.round(federation, state), number))
        federation.sample = None
        observed = monitor(federation, state) if monitor else {}
    traffic = federation.traffic
    scalars = {name: float(value) for name, value in state.items() if value.ndim == 0}
    return state, {
        "round": number,
        "exchanges": traffic.exchanges,
        "bytes_up": traffic.bytes_up,
        "bytes_down": traffic.bytes_down,
        **scalars,
        **{name: float(value) for name, value in observed.items()},
    }


def _sample(federation: Federation, number: int, participation: float) -> tuple[str, ...] | None:
    count = max(1, round(participation * federation.size))
    if count == federation.size:
        return None
    generator = seeding.generator(federation.seed, "sample", number)
    chosen = np.sort(generator.choice(federation.size, count, replace=False))
    return tuple(federation.names[site] for site in chosen)


def _checked(state: Arrays, number: int) -> Arrays:
    # Sorted, as a checkpoint returns it.
    state = as_arrays(dict(sorted(state.items())))
    if broken := [name for name, array in state.items() if not np.isfinite(array).all()]:
        raise NonFiniteError(
            f"the shared state ({', '.join(broken)}) became non-finite in round {number}"
        )
    return state
