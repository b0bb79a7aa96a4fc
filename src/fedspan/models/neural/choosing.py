"""The coordinator's side of `Auto`."""

from dataclasses import replace

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result
from fedspan.core.types import Json
from fedspan.models.neural.rounds import Rounds
from fedspan.neural.auto import TRIAL_SHARE, Auto, Candidate, PriorMixture, ShrunkModels
from fedspan.neural.heads import PRIORS
from fedspan.neural.trainer import Trainer


def choose_and_train(
    federation: Federation, auto: Auto, trainer: Trainer, plan: Rounds, metric: str, tests: bool
) -> tuple[ShrunkModels, Result, Json]:
    """The sites' final models, the rounds of the chosen candidate, and what was chosen."""
    methods = auto.candidates(trainer.network)
    candidates = [Candidate(m, trainer, metric, plan.rates, auto=auto) for m in methods]
    first = candidates[0]
    if not (rows := int(federation.sum(first.count)["rows"])):
        raise DataError("no site has enough rows to set some aside for Auto's validation")
    trial, results, least = max(1, round(TRIAL_SHARE * plan.rounds)), [], np.inf
    for own in candidates:
        results.append(
            plan.run(own, federation, tests, rounds=trial, keep_private=own is not first)
        )
        losses = federation.sum(own.validate, **own.weights(results[-1].state))["losses"]
        least = min(least, losses.min() / rows)

    # Cross-entropy is a negative log-likelihood, and squared error is one after division by 2σ².
    noise = 1.0 if metric == "accuracy" else max(2 * least, 1e-30)
    names = [own.name for own in candidates]
    mixtures, losses, best = PriorMixture(names).estimate(federation, noise)
    chosen, result = replace(candidates[best], on_trial=False), results[best]
    if result.n_rounds == trial:  # or else the callback stopped it
        loop = {"start": result.state, "earlier": result.history, "keep_private": True}
        result = plan.run(chosen, federation, tests, **loop)
    weights = chosen.weights(result.state)
    federation.sum(chosen.shrink, mixture=mixtures[best], noise=noise, **weights)

    final = ShrunkModels(chosen.method, trainer, metric, plan.rates, auto=auto)
    if tests:
        last = result.history[-1] | final.mean_scores(federation, weights)
        result = replace(result, history=[*result.history[:-1], last])
    keys = ("trained_head", "bias_variance", "weight_variance", "share")
    shares = sorted(zip(mixtures[best], PRIORS, strict=True), reverse=True)
    choice = {
        "body": chosen.name,
        "validation_rows": rows,
        "validation_loss": dict(zip(names, losses / rows, strict=True)),
        "priors": [dict(zip(keys, (*prior, share), strict=True)) for share, prior in shares],
    }
    return final, result, choice
