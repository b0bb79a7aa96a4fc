"""All that a neural fit may ask of a real site."""

from dataclasses import fields
from typing import Any

from fedspan.core.scope import Scope
from fedspan.models.neural.rounds import Rounds
from fedspan.neural.algorithm import Training
from fedspan.neural.auto import EM_STEPS, Auto, Candidate, PriorMixture, ShrunkModels
from fedspan.neural.methods.base import Method
from fedspan.neural.methods.fedavg import FedAvg
from fedspan.neural.privacy import UNITS
from fedspan.neural.scaling import Scaling
from fedspan.neural.search import Trial
from fedspan.neural.survey import Preparation, PrivateSurvey, Survey
from fedspan.neural.trainer import Trainer
from fedspan.neural.tuning import Tuning


def scope(method: Method | Auto | None, trainer: Trainer, plan: Rounds, classify: bool) -> Scope:
    """What the plan states is fixed. The coordinator is free only in what the fit chooses."""
    fixed: dict[str, Any] = {"trainer": trainer}
    free, exchanges = ["task"], 2 * plan.rounds + 10
    parts: dict[type, dict[str, Any]] = {
        PrivateSurvey if plan.budget else Survey: {"trainer": trainer, "classify": classify},
        Preparation: {"holdout": plan.holdout, "is_private": bool(plan.budget)},
    }
    if plan.budget is not None:
        fixed |= {"method": method or FedAvg(), "budget": plan.budget}
        parts |= {Tuning: {}, UNITS[plan.budget.unit]: fixed}
        unused = ["Preparation.count", "Training.test"]
        return Scope(parts, exchanges, unused, budget=plan.budget)
    if plan.standardizes:
        parts[Scaling] = {}
        free += ["normalize", "target_scale"]
    if plan.search is None:
        fixed["rates"] = plan.rates
    else:
        parts[Trial] = fixed | ({"method": method} if isinstance(method, Method) else {})
        free += ["optimizer", "lr", "momentum"]
        exchanges += plan.search.exchanges * (1 if isinstance(method, Method) else 2)
    parts[Tuning] = {own.name: None for own in fields(Tuning) if own.name not in free}
    if not isinstance(method, Auto):
        parts[Training] = fixed | {"method": method or FedAvg()}
    if not isinstance(method, Method):
        # By default the head is whichever layer the sites find at the module's end.
        auto = method or Auto("")
        for own in (auto, auto.fedavg, auto.fedrep):
            parts[type(own)] = {n: v for n, v in vars(own).items() if method or n != "head"}
        parts |= {Candidate: fixed, ShrunkModels: fixed, PriorMixture: {}}
        exchanges += 2 * plan.rounds + EM_STEPS
    return Scope(parts, exchanges)
