"""The coordinator's side of a neural fit."""

from dataclasses import asdict, dataclass

import numpy as np
from torch import nn

from fedspan.core.errors import NonFiniteError
from fedspan.core.federation import Federation
from fedspan.core.loop import run
from fedspan.core.types import Arrays
from fedspan.estimators.base import Trained
from fedspan.estimators.neural.result import FittedNetwork
from fedspan.neural.algorithm import Training
from fedspan.neural.methods.base import Method
from fedspan.neural.network import NOTHING
from fedspan.neural.site_models import state_of, with_state
from fedspan.neural.survey import Preparation, Survey
from fedspan.neural.trainer import Trainer


@dataclass(frozen=True)
class Rounds:
    """How many rounds run, on which sites, and when they are tested."""

    rounds: int
    participation: float
    holdout: float
    evaluate_every: int | None
    last_rounds: int

    def is_tested(self, round: int) -> bool:
        due = self.evaluate_every is not None and round % self.evaluate_every == 0
        return due or round > self.rounds - self.last_rounds


def train(
    federation: Federation, method: Method, trainer: Trainer, plan: Rounds, classify: bool
) -> Trained:
    if federation.checkpoint is not None and isinstance(trainer.module, nn.Module):
        trainer = _as_first_started(federation, method, trainer)
    form = Survey(trainer, classify).agree(federation)
    preparation = Preparation(form.columns, form.classes, plan.holdout)
    federation.prepare(preparation)
    training = Training(method, trainer, form.metric)
    held_out = int(federation.sum(preparation.count)["held_out"])

    def test(federation: Federation, state: Arrays) -> dict[str, float]:
        if not held_out or not plan.is_tested(federation.round):
            return {}
        total = federation.sum(training.test, **training.weights(state))
        sites = int(total.pop("sites"))
        return {f"test_{name}": float(value) / sites for name, value in total.items() if sites}

    try:
        result = run(
            training,
            federation,
            rounds=plan.rounds,
            participation=plan.participation,
            monitor=test,
            label=type(method).__name__,
        )
        shared, scores = training.weights(result.state), {}
        if held_out or method.personal != NOTHING:
            scores = federation.facts(training.finish, **shared)
    except NonFiniteError as error:
        raise NonFiniteError(f"{error}: lower lr, or scale the inputs") from None
    key, last = f"test_{form.metric}", result.history[-plan.last_rounds :]
    tested = [line[key] for line in last if key in line]
    fitted = FittedNetwork(
        **asdict(form),
        method=type(method).__name__,
        shared=training.shared,
        personal=training.personal,
        adapted=asdict(method.adapted),
        held_out_rows=held_out,
        score=float(np.mean(tested)) if tested else None,
        last_rounds=len(tested),
        scores=scores,
        per_site=["scores"],
    )
    return Trained(fitted.stored()[0], state_of(trainer.network.module) | shared, result)


def _as_first_started(federation: Federation, method: Method, trainer: Trainer) -> Trainer:
    """The trainer with the checkpoint's initial weights: a resumed script draws others."""
    state = state_of(trainer.network.module)
    start = {name: values for name, values in state.items() if np.isfinite(values).all()}
    first = run(Training(method, trainer), federation, rounds=0, start=start).state
    return with_state(trainer, state | first)
