"""The coordinator's side of a neural fit."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from fedspan.core.errors import NonFiniteError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Arrays
from fedspan.estimators.base import Trained
from fedspan.estimators.neural.result import FittedNetwork
from fedspan.neural.algorithm import Restoration, Training
from fedspan.neural.methods.base import Method
from fedspan.neural.network import NOTHING
from fedspan.neural.saving import state_of, state_to_save, with_state
from fedspan.neural.survey import Preparation, Survey
from fedspan.neural.trainer import Trainer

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


def train(
    federation: Federation,
    method: Method,
    trainer: Trainer,
    plan: Rounds,
    classify: bool,
    earlier: RunRecord | None = None,
) -> Trained:
    """Fit from the trainer's module, or go on from an `earlier` fit."""
    before = None if earlier is None else FittedNetwork.of(earlier)
    if earlier is None and federation.checkpoint and isinstance(trainer.module, nn.Module):
        trainer = _as_first_started(federation, method, trainer)
    form = Survey(trainer, classify).agree(federation, before.classes if before else None)
    preparation = Preparation(
        before.columns if before else form.columns, form.classes, plan.holdout
    )
    federation.prepare(preparation)
    training = Training(method, trainer, form.metric, plan.rates)
    held_out = int(federation.sum(preparation.count)["held_out"])
    try:
        loop = {} if earlier is None else _going_on(federation, training, earlier)
        result = plan.run(training, federation, held_out > 0, **loop)
        shared, scores = training.weights(result.state), {}
        if held_out or method.personal != NOTHING:
            scores = federation.facts(training.finish, **shared)
    except NonFiniteError as error:
        raise NonFiniteError(f"{error}: lower lr, or scale the inputs") from None
    key, last = f"test_{form.metric}", result.history[-plan.last_rounds :]
    tested = [line[key] for line in last if key in line]
    initial, rebuilt = (
        (earlier.shared, before.rebuilt) if earlier and before else state_to_save(trainer)
    )
    fitted = FittedNetwork(
        **asdict(replace(form, columns=preparation.columns)),
        method=type(method).__name__,
        shared=training.shared,
        personal=training.personal,
        adapted=asdict(method.adapted),
        held_out_rows=held_out,
        score=float(np.mean(tested)) if tested else None,
        last_rounds=len(tested),
        scores=scores,
        per_site=["scores"],
        rebuilt=rebuilt,
    )
    return Trained(fitted.stored()[0], initial | shared, result)


def _going_on(federation: Federation, training: Training, earlier: RunRecord) -> dict[str, Any]:
    """Give the sites their private weights back, and return the loop's arguments."""
    if training.kept:
        federation.sum(Restoration(training, earlier.private).restore)
    start = {name: earlier.shared[name] for name in training.sent}
    return {"start": start, "earlier": earlier.training["history"], "keep_private": True}


def _as_first_started(federation: Federation, method: Method, trainer: Trainer) -> Trainer:
    """The trainer with the checkpoint's initial weights: a resumed script draws others."""
    state = state_of(trainer.network.module)
    start = {name: values for name, values in state.items() if np.isfinite(values).all()}
    first = run(Training(method, trainer), federation, rounds=0, start=start).state
    return with_state(trainer, state | first)
