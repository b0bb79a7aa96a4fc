"""The shrunk form's mathematics, against dense formulas and outside solvers."""

import numpy as np
import pytest
from scipy.optimize import minimize, rosen, rosen_der
from scipy.special import log_softmax

from fedspan import SiteData, connect
from fedspan.models.personal.shrunk.evidence import Evidence
from fedspan.models.personal.shrunk.fedrep import adapt_heads
from fedspan.models.personal.shrunk.lbfgs import LBFGS
from fedspan.models.personal.shrunk.model import Shared
from fedspan.models.personal.shrunk.outcomes import Outcome
from fedspan.models.personal.shrunk.steps import ShrunkSteps
from tests.support.personal_cases import low_rank_case


def problem(classes):
    """Sites with fewer and with more rows than features, and an arbitrary shared part."""
    case = low_rank_case(sites=4, rows=np.array([1, 3, 8, 8]), features=3, classes=classes)
    X = np.column_stack([np.ones(len(case.X)), case.X])
    rng, outcome = np.random.default_rng(1), Outcome(classes)
    shared = Shared(rng.normal(size=(4, outcome.outputs)), rng.normal(size=(4, 2)), 0.7, 0.4, 0.3)
    data = SiteData.group({"X": X, "y": case.y}, case.sites, "abcd")
    sites = [(X[case.sites == site], case.y[case.sites == site]) for site in range(4)]
    return data, sites, shared, outcome, shared.factors @ shared.factors.T + 0.16 * np.eye(4)


def sums_at(federation, outcome, vector):
    sums = federation.sum(ShrunkSteps(outcome, "personal", 0).fit_heads, own=vector)
    return {name.removeprefix("own/"): value for name, value in sums.items()}


def test_a_regression_s_sums_are_those_of_the_marginal_gaussian():
    data, sites, shared, outcome, prior = problem(classes=0)
    misfit = log_determinant = 0
    offsets = []
    for X, y in sites:
        covariance, residuals = np.eye(len(X)) + X @ prior @ X.T, y - X @ shared.mean[:, 0]
        misfit += residuals @ np.linalg.solve(covariance, residuals) / 2
        log_determinant += np.linalg.slogdet(covariance)[1]
        offsets.append(prior @ X.T @ np.linalg.solve(covariance, residuals))
    with connect(data) as federation:
        totals = sums_at(federation, outcome, shared.flatten())["totals"]
        adapt_heads(federation, outcome, shared)
        np.testing.assert_allclose(federation.collect().values["personal"][:, 0], offsets)
    np.testing.assert_allclose(totals[:2], [misfit, log_determinant])


@pytest.mark.parametrize("classes", [2, 3])
def test_class_heads_are_the_posterior_modes_that_scipy_finds(classes):
    data, sites, shared, outcome, prior = problem(classes)

    def objective(flat, X, y):
        offset = flat.reshape(outcome.outputs, 4)
        scores = X @ (shared.mean + offset.T)
        scores = scores if classes > 2 else np.hstack([0 * scores, scores])
        penalty = (offset @ np.linalg.inv(prior) * offset).sum() / 2
        return penalty - log_softmax(scores, axis=1)[np.arange(len(y)), y].sum()

    modes = [minimize(objective, np.zeros(4 * outcome.outputs), site).x for site in sites]
    with connect(data) as federation:
        adapt_heads(federation, outcome, shared)
        offsets = federation.collect().values["personal"]
    np.testing.assert_allclose(offsets.reshape(4, -1), modes, atol=2e-3)


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_the_sums_give_the_objective_s_gradient(classes):
    data, _, shared, outcome, _ = problem(classes)
    with connect(data) as federation:
        survey = federation.sum(ShrunkSteps(outcome, "personal", 0).survey, intercept_spread=0.5)
        evidence = Evidence.of(survey, shared, 4, 20, not classes)

        def evaluate(vector):
            return evidence.evaluate(
                evidence.unflatten(vector), sums_at(federation, outcome, vector)
            )

        point = shared.flatten()
        steps = 1e-3 * np.eye(len(point))
        numeric = [(evaluate(point + h)[0] - evaluate(point - h)[0]) / 2e-3 for h in steps]
        np.testing.assert_allclose(evaluate(point)[1].flatten(), numeric, atol=3e-3)


def test_the_search_minimises_rosenbrock_s_function():
    search = LBFGS.starting_at(np.array([-1.2, 1.0, 0.5]))
    for _ in range(120):
        search = search.update(
            rosen(search.trial), rosen_der(search.trial), lambda v: v / 500, np.inf
        )
        if search.recent_gain < 1e-12:
            break
    np.testing.assert_allclose(search.point, 1, atol=1e-5)
