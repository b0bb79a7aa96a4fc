"""How many exchanges a plan usually takes. benchmarks/hand_overs.py holds this to measured runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedspan.algorithms.summaries.quantiles import Quantiles
from fedspan.core.scope import Scope
from fedspan.data.survey import CellSurvey
from fedspan.estimators.registry import is_network
from fedspan.regression.reader import RowReader
from fedspan.study.analysis import Analysis
from fedspan.study.plan import Plan

#: The fewest and the most that are usual.
Span = tuple[int, int]
Settings = Mapping[str, Any]

#: By setting of a regression, the exchanges that it adds.
_ADDED = {
    "by_site": (1, 1),
    "validate": (1, 2),
    "impute": (3, 6),
    "effect": (1, 1),
    "subgroups": (0, 2),
    "propensity": (4, 8),
    "curves": (3, 4),
    "horizon": (1, 1),
}
_PCA = {"auto": (1, 1), "covariance": (1, 1), "krylov": (1, 12), "projected": (20, 90)}


def usual_hand_overs(plan: Plan, analysis: Analysis) -> Span | None:
    """Its usual exchanges, with the one that brings the results; None for a model of one's own."""
    scope, settings = analysis.scope, analysis.estimator().get_params(deep=False)
    if not (stages := list(_stages(analysis.model, settings, scope))):
        return None
    if CellSurvey in scope.parts:  # to agree on the columns
        compares_sites = not plan.is_secure(analysis) or "checks" in plan.per_site
        stages.append((2, 3) if compares_sites else (1, 2))
    if plan.secure and not analysis.secure:  # it waits for the whole plan's screening
        stages.append((1, 2))
    fewest, most = (min(sum(ends), scope.exchanges) + 1 for ends in zip(*stages, strict=True))
    return fewest, most


def _stages(model: str, settings: Settings, scope: Scope) -> Iterator[Span]:
    """The exchanges of each stage of the model's own work."""
    if RowReader in scope.parts:
        yield from _regression(model, settings, scope)
    elif model == "FederatedSummary":
        yield 2, 2
    elif model == "FederatedPCA":
        yield _capped(_PCA[settings["solver"]], settings["max_rounds"] + 1)
    elif model == "MatrixCompletion":
        yield _capped((12, 60), settings["max_rounds"] + 4)
    elif model.startswith("Personalized"):
        yield _capped((15, 38), settings["max_rounds"] + 15)
        if settings["holdout"] or settings["baselines"]:
            yield 20, 50
        if settings["validate"]:
            yield 15, 30
    elif is_network(model):
        yield from _network(settings, scope)


def _regression(model: str, settings: Settings, scope: Scope) -> Iterator[Span]:
    fit = (3, 5)
    if model == "FederatedMixed":
        fit = (3, 7)
    elif settings.get("solver") == "fedsplit":
        fit = (8, 30)
    elif settings.get("family") == "negbin" or settings.get("correlation") == "exchangeable":
        fit = (5, 9)
    elif settings.get("family") == "gaussian":
        fit = (2, 3)
    yield fit
    yield from (added for name, added in _ADDED.items() if settings.get(name))
    if settings["validate"] == "leave-site-out":
        yield fit
    if Quantiles in scope.parts:  # for a spline's knots
        yield 2, 3


def _network(settings: Settings, scope: Scope) -> Iterator[Span]:
    rounds = settings["rounds"]
    yield rounds + 3, rounds + 7
    if scope.budget:
        return
    if "Trial.train" in scope.steps:  # six to twelve short runs, and a pilot
        tries = min(rounds, max(3, rounds // 20)) + 1
        yield 6 * tries + min(rounds, 20) // 2, 12 * tries + min(rounds, rounds // 2 + 12)
    if settings["holdout"]:
        due = rounds // (settings["evaluate_every"] or rounds)
        yield due, due + min(rounds, settings["last_rounds"] or 10)
    if "Trial.train" in scope.steps:  # short runs at several rates, and then a pilot run
        short_run = max(3, rounds // 20) + 1
        yield 6 * short_run, 14 * short_run + rounds
    if "Candidate.validate" in scope.steps:  # two methods each run half of the rounds
        yield rounds // 2, rounds // 2 + 20


def _capped(span: Span, most: int) -> Span:
    return min(span[0], most), min(span[1], most)
