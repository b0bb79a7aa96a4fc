"""The coordinator's choices: the rate, and under `Auto` the method."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from fedspan.core.federation import Federation
from fedspan.core.loop import Result
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array, Json
from fedspan.models.neural.result import FittedNetwork
from fedspan.models.neural.rounds import Rounds
from fedspan.neural.algorithm import Restoration, Training
from fedspan.neural.auto import TRIAL_SHARE, Auto, Candidate, PriorMixture, ShrunkModels
from fedspan.neural.heads import PRIORS
from fedspan.neural.search import Trial

Own = TypeVar("Own", bound=Training)

_PRIOR_KEYS = ("trained_head", "bias_variance", "weight_variance")


def at_best_rate(federation: Federation, training: Own, plan: Rounds) -> Own:
    if plan.search is None:
        return training
    trial = _on_trial(training)
    trial = replace(trial, tuning=plan.search.fastest(federation, trial))
    return replace(training, tuning=plan.search.tempered(federation, trial))


def candidates_of(auto: Auto, training: Training) -> list[Candidate]:
    """The ways to train the body, with all else as `training` has it."""
    own = training.trainer, training.metric, training.rates, training.tuning
    return [Candidate(m, *own, auto=auto) for m in auto.candidates(training.trainer.network)]


def choose_and_train(
    federation: Federation, candidates: list[Candidate], rows: int, plan: Rounds, tests: bool
) -> tuple[ShrunkModels, Result, Json]:
    """The sites' final models, the rounds of the chosen candidate, and what was chosen.

    `rows` is the number of validation rows.
    """
    first, *others = candidates
    first = at_best_rate(federation, first, plan)
    if plan.search is not None:
        # FedRep's heads overfit early, but are fitted anew at the end, so its rate is not tempered.
        search = replace(plan.search, optimizers=[(first.tuned.optimizer, first.tuned.momentum)])
        others = [replace(c, tuning=search.fastest(federation, _on_trial(c))) for c in others]
    candidates = [first, *others]
    trial, results, least = max(1, round(TRIAL_SHARE * plan.rounds)), [], np.inf
    for own in candidates:
        results.append(
            plan.run(own, federation, tests, rounds=trial, keep_private=own is not first)
        )
        losses = federation.sum(own.validate, **own.weights(results[-1].state))["losses"]
        least = min(least, losses.min() / rows)

    noise = _noise(first, least)
    names = [own.name for own in candidates]
    mixtures, losses, best = PriorMixture(names).estimate(federation, noise)
    chosen, result = replace(candidates[best], on_trial=False), results[best]
    if result.n_rounds == trial:  # or else the callback stopped it
        loop = {"start": result.state, "earlier": result.history, "keep_private": True}
        result = plan.run(chosen, federation, tests, **loop)
    shares = sorted(zip(mixtures[best], PRIORS, strict=True), reverse=True)
    choice = {
        "body": chosen.name,
        "validation_rows": rows,
        "validation_loss": dict(zip(names, losses / rows, strict=True)),
        "priors": [dict(zip(_PRIOR_KEYS, p, strict=True)) | {"share": s} for s, p in shares],
    }
    return *_shrunk(federation, chosen, result, mixtures[best], noise, tests), choice


def go_on(
    federation: Federation, training: Training, plan: Rounds, tests: bool, earlier: RunRecord
) -> tuple[Training, Result]:
    """More rounds after an `earlier` fit, whose choices hold."""
    others = [training.losses_name] if isinstance(training, Candidate) else []
    if training.kept or others:
        federation.sum(Restoration(training, earlier.private, others).restore)
    start = {name: earlier.shared[name] for name in training.held}
    loop = {"start": start, "earlier": earlier.training["history"], "keep_private": True}
    result = plan.run(training, federation, tests, **loop)
    if not isinstance(training, Candidate):
        return training, result
    choice = FittedNetwork.of(earlier).choice
    shares = {
        tuple(prior[key] for key in _PRIOR_KEYS): prior["share"] for prior in choice["priors"]
    }
    mixture = np.array([shares[prior] for prior in PRIORS])
    noise = _noise(training, min(choice["validation_loss"].values()))
    return _shrunk(federation, training, result, mixture, noise, tests)


def _on_trial(training: Training) -> Trial:
    return Trial(training.method, training.trainer, training.metric, tuning=training.tuning)


def _noise(training: Training, loss: float) -> float:
    """Cross-entropy is a negative log-likelihood, and squared error is one once divided by 2σ²."""
    return max(2 * loss, 1e-30) if training.metric == "rmse" else 1.0


def _shrunk(
    federation: Federation,
    chosen: Candidate,
    result: Result,
    mixture: Array,
    noise: float,
    tests: bool,
) -> tuple[ShrunkModels, Result]:
    """Have the sites fit their heads, and put those models' scores in the last round's place."""
    weights = chosen.weights(result.state)
    federation.sum(chosen.shrink, mixture=mixture, noise=noise, **weights)
    own = chosen.trainer, chosen.metric, chosen.rates, chosen.tuning
    final = ShrunkModels(chosen.method, *own, auto=chosen.auto)
    if tests:
        last = result.history[-1] | final.mean_scores(federation, weights)
        result = replace(result, history=[*result.history[:-1], last])
    return final, result
