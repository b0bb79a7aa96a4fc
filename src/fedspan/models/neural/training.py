"""The coordinator's side of a neural fit."""

from dataclasses import asdict, replace

import numpy as np
from torch import nn

from fedspan.core.errors import DataError, NonFiniteError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.estimators.base import Trained
from fedspan.models.neural.cautions import cautions
from fedspan.models.neural.choosing import at_best_rate, candidates_of, choose_and_train, go_on
from fedspan.models.neural.private_fit import noise_cautions, private_training, scaling_of_bytes
from fedspan.models.neural.result import FittedNetwork, Headline
from fedspan.models.neural.rounds import Rounds
from fedspan.neural.accounting import noise_multiplier, spent
from fedspan.neural.algorithm import CHECKED_SHARE, CHECKED_SITES, Training
from fedspan.neural.auto import Auto
from fedspan.neural.ends import Ends
from fedspan.neural.methods.base import Method
from fedspan.neural.methods.fedavg import FedAvg
from fedspan.neural.privacy import PrivateTraining
from fedspan.neural.saving import state_of, state_to_save, with_state
from fedspan.neural.scaling import Scaling
from fedspan.neural.survey import Form, Preparation, PrivateSurvey, Survey
from fedspan.neural.tasks import ONE_CLASS
from fedspan.neural.trainer import Trainer
from fedspan.neural.tuning import Tuning


def train(
    federation: Federation,
    method: Method | Auto | None,
    trainer: Trainer,
    plan: Rounds,
    classify: bool,
    earlier: RunRecord | None = None,
) -> Trained:
    """Fit from the trainer's module, or go on from an `earlier` fit."""
    before = None if earlier is None else FittedNetwork.of(earlier)
    if earlier is None and federation.checkpoint and isinstance(trainer.module, nn.Module):
        trainer = _as_first_started(federation, trainer)
    is_private = plan.budget is not None
    survey = (PrivateSurvey if is_private else Survey)(trainer, classify)
    form = survey.agree(federation, before.classes if before else None)
    preparation = Preparation(
        before.columns if before else form.columns,
        form.classes,
        plan.holdout,
        form.task,
        is_private,
    )
    federation.prepare(preparation)
    held_out = 0 if is_private else int(federation.sum(preparation.count)["held_out"])
    try:
        if earlier is None:
            training, result, choice = _fit(federation, method, trainer, plan, form, held_out > 0)
        else:
            training, choice = _as_before(federation, method, trainer, plan, earlier)
            training, result = go_on(federation, training, plan, held_out > 0, earlier)
        message = training.weights(result.state) | {CHECKED_SHARE: CHECKED_SITES / federation.size}
        finished = federation.ask(training.finish, **message)
    except NonFiniteError as error:
        raise NonFiniteError(f"{error}: lower lr, or scale the inputs") from None
    if choice is not None:
        plan = replace(plan, last_rounds=1)  # only the final models have shrunk heads
    key, last = (
        f"test_{Headline.of(plan.headline or form.metric).name}",
        result.history[-plan.last_rounds :],
    )
    tested = [line[key] for line in last if key in line]
    initial, rebuilt = (
        (earlier.shared, before.rebuilt) if earlier and before else state_to_save(trainer)
    )
    fitted = FittedNetwork(
        row_shape=form.row_shape,
        columns=preparation.columns,
        classes=form.classes,
        metric=form.metric,
        ends=form.ends,
        own_headline=plan.headline,
        method="Auto" if choice else type(training.method).__name__,
        shared=training.shared,
        personal=training.personal,
        adapted=asdict(training.method.adapted),
        held_out_rows=held_out,
        score=float(np.mean(tested)) if tested else None,
        last_rounds=len(tested),
        scores=finished.facts,
        per_site=["scores"],
        rebuilt=rebuilt,
        choice=choice,
        tuning=training.tuning.chosen,
        privacy=_privacy(training, result),
        cautions=(
            noise_cautions(federation, training)
            if isinstance(training, PrivateTraining)
            else cautions(result.history, plan.rates, finished.total)
        ),
    )
    held = {name: result.state[name] for name in training.held}
    return Trained(fitted.stored()[0], initial | held, result)


def _fit(
    federation: Federation,
    method: Method | Auto | None,
    trainer: Trainer,
    plan: Rounds,
    form: Form,
    tests: bool,
) -> tuple[Training, Result, Json]:
    """The sites' final models, their rounds, and what `Auto` chose if it ran."""
    ends, tuning = Ends(**form.ends), Tuning()
    is_usual_loss = isinstance(trainer.loss, str)
    if plan.budget is not None:
        tuning = scaling_of_bytes(plan, form.has_bytes and ends.first is not None)
    elif plan.standardizes:
        is_free = ends.last is not None and is_usual_loss and form.metric == "rmse"
        scaling = Scaling(
            None if ends.first is None else form.row_shape, form.target_shape if is_free else None
        )
        tuning = scaling.choose(federation, form.columns is not None)
    if form.task != ONE_CLASS:
        tuning = replace(tuning, task=form.task)
    given = method if isinstance(method, Method) else FedAvg()
    training = Training(given, trainer, form.metric, plan.rates, tuning)
    if plan.budget is not None:
        training = private_training(federation, training, plan, plan.budget)
        return training, plan.run(training, federation, tests=False), None
    auto = method if isinstance(method, Auto) else None
    if method is None and ends.has_head and is_usual_loss and federation.size > 1:
        auto = Auto(str(ends.last))
    if auto is not None:
        candidates = candidates_of(auto, training)
        if rows := int(federation.sum(candidates[0].count)["rows"]):
            return choose_and_train(federation, candidates, rows, plan, tests)
        if method is not None:
            raise DataError("no site has enough rows to set some aside for Auto's validation")
    training = at_best_rate(federation, training, plan)
    return training, plan.run(training, federation, tests), None


def _privacy(training: Training, result: Result) -> Json:
    if not isinstance(training, PrivateTraining):
        return None
    return asdict(training.budget) | {
        "epsilon": spent(training.budget, result.n_rounds),
        "noise_multiplier": noise_multiplier(training.budget),
        "clip_norm": training.clip,
    }


def _as_before(
    federation: Federation,
    method: Method | Auto | None,
    trainer: Trainer,
    plan: Rounds,
    earlier: RunRecord,
) -> tuple[Training, Json]:
    """The training that an earlier fit ended with, and what `Auto` chose for it."""
    before = FittedNetwork.of(earlier)
    tuning = Tuning(**before.tuning)
    if plan.search is None:
        tuning = replace(tuning, optimizer=None, lr=None, momentum=None)
    given = method if isinstance(method, Method) else FedAvg()
    training = Training(given, trainer, before.metric, plan.rates, tuning)
    if before.choice is not None:
        auto = method if isinstance(method, Auto) else Auto(before.ends["last"])
        chosen = next(c for c in candidates_of(auto, training) if c.name == before.choice["body"])
        training = replace(chosen, on_trial=False)
    if list(training.shared) != list(before.shared):
        raise SettingError("other weights are shared than in the fit: restore head, and freeze")
    if (training.kept or before.choice) and federation.engine.portable_only:
        raise SettingError("real sites cannot be given back the private weights of a past run")
    return training, before.choice


def _as_first_started(federation: Federation, trainer: Trainer) -> Trainer:
    """The trainer with the checkpoint's initial weights: a resumed script draws others."""
    state = state_of(trainer.network.module)
    start = {name: values for name, values in state.items() if np.isfinite(values).all()}
    first = run(Training(FedAvg(), trainer), federation, rounds=0, start=start).state
    return with_state(trainer, state | first)
