"""A mixed model's solution, and the fields of its `MixedFit`."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedspan.core.loop import run
from fedspan.core.types import Array, Arrays
from fedspan.data.columns import match_column
from fedspan.models.mixed.fit import to_own_units
from fedspan.models.mixed.generalized import GeneralizedMixed, covariance_root
from fedspan.models.mixed.linear import joint_freedom, satterthwaite
from fedspan.models.mixed.method import TOLERANCE, MixedMethod, covariance_of, newton_step
from fedspan.models.mixed.model import Mixed
from fedspan.regression.collinear import partners
from fedspan.regression.inference import changed_covariance, estimates
from fedspan.regression.newton import Solution
from fedspan.regression.start import Problem

#: Once the likelihood has converged, a standardised coefficient that moves this far is infinite.
STILL_MOVING = 0.01


def solve(problem: Problem, method: MixedMethod, tolerance: float, rounds: int) -> Solution:
    """The solution's `sums` are the method's last state. Sites keep their effects."""
    federation = problem.federation
    if isinstance(method, GeneralizedMixed) and isinstance(problem.model, Mixed):
        shows_events = bool(problem.model.patients) and _has_only_categories(problem)
        method = replace(method, shows_events=shows_events)
    result = run(method, federation, rounds=rounds, tolerance=tolerance, keep_private=True)
    state = method.finish(federation, result.state)
    collinear = partners(state["gram"], state["kept"], float(state["weight"]))
    return Solution(replace(problem, first=state, collinear=collinear), state["x"], state, result)


def _has_only_categories(problem: Problem) -> bool:
    encoder = problem.reader.encoder
    numbers = [c.name for c in encoder.schema.columns if not (c.levels or c.two_codes)]
    factors = (f for f in encoder.formula.over(encoder.schema.names).factors if not f.is_condition)
    return not any(match_column(numbers, name) for factor in factors for name in factor.columns)


def conclude(solution: Solution, reml: bool, laplace: bool) -> dict[str, Any]:
    problem, state = solution.problem, solution.sums
    assert isinstance(problem.model, Mixed)
    slopes, patients = problem.model.slopes, problem.model.patients
    fields, encoder = estimates(problem, solution.theta), problem.reader.encoder
    change = problem.reader.in_own_units(np.eye(len(solution.theta)))
    is_linear, size = problem.model.quadratic, len(slopes) + 1
    own = (
        _linear(problem, state, change, reml)
        if is_linear
        else _generalized(problem, state, change, laplace)
    )
    effects, likelihood = to_own_units(encoder, slopes), own["log_likelihood"]
    covariance = state.get("variance", 1) * covariance_of(state)
    if patients:
        # Their variance is the last, and the only one unless they are nested in the sites.
        own |= patients.facts() | {"patient_variance": float(covariance[-1, -1])}
        own["sizes_joined"] &= is_linear
        size = len(covariance) - 1
    parameters = int(state["kept"].sum()) + size * (size + 1) // 2 + is_linear + bool(patients)
    effects = effects[:size, :size]
    return {
        **fields,
        **own,
        "cov_type": "classical",
        "df_resid": fields["n_obs"] - parameters,
        "aic": None if likelihood is None else 2 * (parameters - likelihood),
        "n_sites": problem.federation.size,
        "slopes": list(slopes),
        "effect_covariance": effects @ covariance[:size, :size] @ effects.T,
        "effect_rank": int(np.count_nonzero(state["spread"][:size])),
    }


def _linear(problem: Problem, state: Arrays, change: Array, reml: bool) -> dict[str, Any]:
    encoder, kept, likelihood = problem.reader.encoder, state["kept"], -float(state["objective"])
    tested = {term: [j for j in places if kept[j]] for term, places in encoder.terms.items()}
    own: dict[str, Any] = {
        "method": "REML" if reml else "ML",
        "covariance": changed_covariance(change, state["covariance"]),
        "residual_variance": float(state["variance"]),
        "freedom": satterthwaite(state, change),
        "term_freedom": {term: joint_freedom(state, change[j]) for term, j in tested.items() if j},
        "log_likelihood": None if reml else likelihood,
    }
    if reml:
        # Unlike a likelihood, this depends on the columns' units.
        own["restricted_log_likelihood"] = likelihood - float(np.log(encoder.scales[kept]).sum())
    return own


def _generalized(problem: Problem, state: Arrays, change: Array, laplace: bool) -> dict[str, Any]:
    encoder, kept, step = problem.reader.encoder, state["kept"], np.zeros(len(change))
    if state["residual"] <= TOLERANCE:
        step[kept] = newton_step(state)[0][: kept.sum()]
    moving = np.abs(change @ step * encoder.scales) > STILL_MOVING
    # Squared last, since an infinite coefficient's huge entries must cancel in the others.
    root = change @ covariance_root(state)
    return {
        "method": "Laplace" if laplace or len(state["spread"]) > 1 else "quadrature",
        "covariance": root @ root.T,
        "unbounded": [encoder.feature_names[j] for j in np.flatnonzero(moving)],
        "residual_variance": None,
        "log_likelihood": float(state["saturated"] - state["objective"]),
    }
