"""The rounds of a neural fit, with their tests and callback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.core.scope import Budget
from fedspan.core.types import Arrays
from fedspan.neural.algorithm import Training
from fedspan.neural.search import Search

#: The loop's criterion, which is set to 0 when the callback asks to stop.
_GOES_ON = "goes on"


@dataclass(frozen=True)
class Rounds:
    """How many rounds run, on which sites and at what rates, and when they are tested."""

    rounds: int
    participation: float
    holdout: float
    evaluate_every: int | None
    last_rounds: int
    rates: Sequence[float]
    callback: Callable[[dict[str, float]], Any] | None
    #: None if the rate is given.
    search: Search | None
    #: Whether inputs and target are standardised where the module allows it.
    standardizes: bool
    headline: str | None
    #: Under differential privacy: its terms, and any norm that the user gave for a unit's term.
    budget: Budget | None
    clip_norm: float | None

    def is_tested(self, round: int) -> bool:
        due = self.evaluate_every is not None and round % self.evaluate_every == 0
        return due or round > self.rounds - self.last_rounds

    def run(self, training: Training, federation: Federation, tests: bool, **loop: Any) -> Result:
        """The round loop, with tests as they fall due and the callback after every round."""

        def monitor(federation: Federation, state: Arrays) -> dict[str, float]:
            due = tests and self.is_tested(federation.round)
            scores = training.mean_scores(federation, state) if due else {}
            measures = {name: float(value) for name, value in state.items() if value.ndim == 0}
            line = {"round": federation.round, **measures, **scores}
            if self.callback is None or self.callback(line) is not True:
                return scores
            last = training.mean_scores(federation, state) if tests and not due else scores
            return last | {_GOES_ON: 0}

        label, loop = type(training.method).__name__, {"rounds": self.rounds} | loop
        stopping: dict[str, Any] = {"tolerance": 0, "criterion": _GOES_ON, "monitor": monitor}
        result = run(
            training, federation, participation=self.participation, label=label, **stopping | loop
        )
        history = [{n: v for n, v in line.items() if n != _GOES_ON} for line in result.history]
        reason = "the callback stopped it" if result.converged else f"ran all {len(history)} rounds"
        return replace(result, history=history, converged=True, reason=reason)
