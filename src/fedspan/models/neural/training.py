"""The coordinator's side of a neural fit."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import nn

from fedspan.core.errors import NonFiniteError
from fedspan.core.federation import Federation
from fedspan.core.loop import run
from fedspan.core.runfolder import RunRecord
from fedspan.estimators.base import Trained
from fedspan.models.neural.choosing import choose_and_train
from fedspan.models.neural.result import FittedNetwork
from fedspan.models.neural.rounds import Rounds
from fedspan.neural.algorithm import Restoration, Training
from fedspan.neural.auto import Auto
from fedspan.neural.methods.base import Method
from fedspan.neural.methods.fedavg import FedAvg
from fedspan.neural.network import NOTHING
from fedspan.neural.saving import state_of, state_to_save, with_state
from fedspan.neural.survey import Preparation, Survey
from fedspan.neural.trainer import Trainer


def train(
    federation: Federation,
    method: Method | Auto,
    trainer: Trainer,
    plan: Rounds,
    classify: bool,
    earlier: RunRecord | None = None,
) -> Trained:
    """Fit from the trainer's module, or go on from an `earlier` fit."""
    before = None if earlier is None else FittedNetwork.of(earlier)
    if earlier is None and federation.checkpoint and isinstance(trainer.module, nn.Module):
        trainer = _as_first_started(federation, trainer)
    form = Survey(trainer, classify).agree(federation, before.classes if before else None)
    preparation = Preparation(
        before.columns if before else form.columns, form.classes, plan.holdout
    )
    federation.prepare(preparation)
    held_out = int(federation.sum(preparation.count)["held_out"])
    try:
        training: Training
        if isinstance(method, Auto):
            training, result, choice = choose_and_train(
                federation, method, trainer, plan, form.metric, held_out > 0
            )
            plan = replace(plan, last_rounds=1)  # only the final models have shrunk heads
        else:
            training, choice = Training(method, trainer, form.metric, plan.rates), None
            loop = {} if earlier is None else _going_on(federation, training, earlier)
            result = plan.run(training, federation, held_out > 0, **loop)
        shared, scores = training.weights(result.state), {}
        if held_out or training.method.personal != NOTHING:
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
        adapted=asdict(training.method.adapted),
        held_out_rows=held_out,
        score=float(np.mean(tested)) if tested else None,
        last_rounds=len(tested),
        scores=scores,
        per_site=["scores"],
        rebuilt=rebuilt,
        choice=choice,
    )
    return Trained(fitted.stored()[0], initial | shared, result)


def _going_on(federation: Federation, training: Training, earlier: RunRecord) -> dict[str, Any]:
    """Give the sites their private weights back, and return the loop's arguments."""
    if training.kept:
        federation.sum(Restoration(training, earlier.private).restore)
    start = {name: earlier.shared[name] for name in training.sent}
    return {"start": start, "earlier": earlier.training["history"], "keep_private": True}


def _as_first_started(federation: Federation, trainer: Trainer) -> Trainer:
    """The trainer with the checkpoint's initial weights: a resumed script draws others."""
    state = state_of(trainer.network.module)
    start = {name: values for name, values in state.items() if np.isfinite(values).all()}
    first = run(Training(FedAvg(), trainer), federation, rounds=0, start=start).state
    return with_state(trainer, state | first)
