import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import least_squares, minimize
from sklearn.linear_model import ElasticNet as PooledElasticNet
from sklearn.linear_model import LogisticRegression

import fedspan
from fedspan.algorithms.convex import (
    AcceleratedFedSplit,
    ConvexLoss,
    ElasticNet,
    FederatedNewton,
    FedGD,
    FedProx,
    FedSplit,
    GradientProx,
    LeastSquares,
    Logistic,
    curvature_bounds,
    paper_step,
)
from fedspan.core.errors import SettingError
from fedspan.experiments.papers.fedsplit import kappa_methods, rounds_needed
from fedspan.experiments.papers.fedsplit_problems import isotropic, logistic, spiked
from tests.support.solo_engine import SoloEngine

SMALL = isotropic(sites=4, rows=12, width=5, seed=0)
STEP = paper_step(*SMALL.bounds)
POOLED = np.linalg.lstsq(np.vstack(SMALL.A), SMALL.b.ravel())[0]
CORRECT = {
    "exact": FedSplit(LeastSquares(), STEP),
    "damped": FedSplit(LeastSquares(), STEP, damping=0.5),
    "inexact": FedSplit(LeastSquares(), STEP, GradientProx(5, *SMALL.bounds)),
    "accelerated": AcceleratedFedSplit(LeastSquares()),
    "short memory": AcceleratedFedSplit(LeastSquares(), STEP, balanced=False, memory=2),
    "gradient descent": FedGD(LeastSquares(), 1 / SMALL.bounds[1]),
    "newton": FederatedNewton(LeastSquares()),
}


def solve(algorithm, sites=SMALL.sites, engine="local", rounds=400, **options):
    with fedspan.connect(sites, engine) as federation:
        return fedspan.run(algorithm, federation, rounds=rounds, **options)


def test_two_rounds_of_algorithm_1_worked_by_hand():
    # f₁ = (x − 1)²/2 and f₂ = (2x − 6)²/2, with s = 1: z = (1, 24/5), then (1, 21/5).
    sites = fedspan.SiteData.from_sites(
        {"a": {"X": np.array([[1.0]]), "y": [1.0]}, "b": {"X": np.array([[2.0]]), "y": [6.0]}}
    )
    after = [solve(FedSplit(LeastSquares(), 1.0), sites, rounds=n).state["x"][0] for n in (1, 2)]
    assert after == pytest.approx([(1 + 4.8) / 2, (1 + 4.2) / 2])


@pytest.mark.parametrize("name", CORRECT)
def test_correct_methods_reach_the_pooled_least_squares_fit(name):
    result = solve(CORRECT[name], tolerance=1e-10)
    assert result.converged
    np.testing.assert_allclose(result.state["x"], POOLED, atol=1e-9)


@pytest.mark.parametrize("epochs", [2, 10])
def test_fedgd_with_local_steps_stops_at_the_predicted_wrong_point(epochs):
    step = 1 / SMALL.bounds[1]
    x = solve(FedGD(LeastSquares(), step, epochs)).state["x"]
    np.testing.assert_allclose(x, SMALL.fedgd_limit(step, epochs), atol=1e-10)
    assert np.linalg.norm(x - POOLED) > 0.01


def test_fedprox_stops_at_the_predicted_wrong_point():
    x = solve(FedProx(LeastSquares(), STEP)).state["x"]
    np.testing.assert_allclose(x, SMALL.fedprox_limit(STEP), atol=1e-10)
    assert np.linalg.norm(x - POOLED) > 0.01


@pytest.mark.parametrize("method", [*CORRECT.values(), FedProx(LeastSquares(), STEP)])
def test_real_sites_compute_the_same(method):
    alone, batched = (solve(method, engine=e, rounds=5).state for e in (SoloEngine(), "local"))
    np.testing.assert_allclose(alone["x"], batched["x"], atol=1e-10)


def test_sampled_fedsplit_reaches_the_optimum_from_any_start():
    start = {"x": np.full(5, 7.0)}
    result = solve(CORRECT["exact"], participation=0.5, start=start)
    np.testing.assert_allclose(result.state["x"], POOLED, atol=1e-9)
    assert "residual" not in result.history[-1]


@pytest.mark.parametrize("name", ["accelerated", "newton"])
def test_methods_that_need_every_site_refuse_sampling(name):
    with pytest.raises(SettingError, match="needs every site"):
        solve(CORRECT[name], participation=0.5)


def test_rounds_on_the_spiked_ensemble():
    methods = kappa_methods(problem := spiked(10, 400, 100, 1e4, seed=0))
    np.testing.assert_allclose(problem.bounds, (1, 1e4))
    assert rounds_needed(problem, methods["FedSplit"]) <= 450
    assert rounds_needed(problem, methods["FedSplit, accelerated"]) <= 50


@pytest.mark.parametrize(("name", "power"), [("FedSplit", 0.5), ("FedGD, best step", 1.0)])
def test_rounds_grow_as_a_power_of_kappa(name, power):
    problems = [spiked(4, 30, 20, kappa, seed=0) for kappa in (100, 1000)]
    few, many = (rounds_needed(problem, kappa_methods(problem)[name]) for problem in problems)
    assert np.log10(many / few) == pytest.approx(power, abs=0.1)


@pytest.mark.parametrize("width", [3, 70], ids=["direct", "conjugate gradients"])
def test_logistic_regression_matches_scikit_learn(width):
    problem = logistic(3, 60, width, seed=1)
    pooled = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    expected = pooled.fit(np.vstack(problem.A), problem.b.ravel()).coef_[0]
    for method in (AcceleratedFedSplit, FederatedNewton):
        result = solve(method(Logistic(), penalty=ElasticNet(l2=1)), problem.sites, tolerance=1e-8)
        np.testing.assert_allclose(result.state["x"], expected, atol=1e-6)


@pytest.mark.parametrize("method", [AcceleratedFedSplit, FederatedNewton])
def test_elastic_net_matches_scikit_learn_with_exact_zeros(method):
    pooled = PooledElasticNet(1.0, l1_ratio=0.75, fit_intercept=False, tol=1e-14)
    expected = pooled.fit(np.vstack(SMALL.A), SMALL.b.ravel()).coef_
    x = solve(method(LeastSquares(), penalty=ElasticNet(36, 12)), tolerance=1e-10).state["x"]
    np.testing.assert_allclose(x, expected, atol=1e-9)
    assert 0 < (x == 0).sum() == (expected == 0).sum()


def test_newton_halves_steps_that_overshoot():
    problem = logistic(3, 60, 3, seed=1)
    start = {"x": np.array([4.0, -4.0, 4.0])}
    result = solve(FederatedNewton(Logistic()), problem.sites, start=start, tolerance=1e-9)
    objectives = [line["objective"] for line in result.history]
    assert 0 in np.diff(objectives[:5])
    np.testing.assert_allclose(result.state["x"], problem.optimum, atol=1e-9)


def test_the_safeguard_discards_a_mixed_point_that_is_worse():
    problem, resets = logistic(5, 20, 4, seed=0), []

    def watch(_, state):
        resets.append(np.count_nonzero(state["filled"]))
        return {}

    method, start = AcceleratedFedSplit(Logistic(), 30.0, balanced=False), {"x": np.full(4, 20.0)}
    result = solve(method, problem.sites, start=start, tolerance=1e-8, monitor=watch)
    assert (np.diff(resets) < 0).any()
    np.testing.assert_allclose(result.state["best"], problem.optimum, atol=1e-6)


@dataclass(frozen=True)
class SmoothDistance(ConvexLoss):
    """Its minimiser is nearly the geometric median, and it gives no Hessian."""

    def value_and_gradient(self, cohort, x):
        gaps = cohort.spread(x) - cohort.rows["X"]
        lengths = np.sqrt(1 + (gaps**2).sum(axis=1))
        return cohort.totals(lengths), cohort.totals(gaps / lengths[:, None])


@pytest.mark.parametrize("method", [AcceleratedFedSplit, FederatedNewton])
def test_a_loss_of_the_users_own(method):
    rows = np.vstack(SMALL.A)
    pooled = minimize(lambda x: np.sqrt(1 + ((x - rows) ** 2).sum(1)).sum(), np.zeros(5), tol=1e-10)
    loss = fedspan.Factory("tests.algorithms.convex.test_methods:SmoothDistance")
    result = solve(method(loss), engine=SoloEngine(), tolerance=1e-8)
    np.testing.assert_allclose(result.state["x"], pooled.x, atol=1e-6)


def test_the_papers_step_is_refused_without_strong_convexity():
    with fedspan.connect(isotropic(3, 2, 5, seed=0).sites) as federation:
        bounds = curvature_bounds(federation, LeastSquares())
    with pytest.raises(SettingError, match="use AcceleratedFedSplit"):
        paper_step(*bounds)


@pytest.mark.parametrize(
    ("name", "setting"),
    [("exact", {"step": 0}), ("exact", {"damping": 2}), ("accelerated", {"memory": 1})],
)
def test_bad_settings_are_named(name, setting):
    with pytest.raises(SettingError, match=next(iter(setting))):
        replace(CORRECT[name], **setting)


def test_the_example_loss_matches_scipys_robust_fit():
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "own_convex_loss.py")
    sites = example["laboratories"](np.array([2.0, -1.0]))
    X, y = sites.columns["X"], sites.columns["y"]
    pooled = least_squares(lambda x: X @ x - y, [0, 0], loss="soft_l1", f_scale=0.5, ftol=1e-14)
    result = example["fit"](example["PseudoHuber"](0.5), sites)
    np.testing.assert_allclose(result.state["best"], pooled.x, atol=1e-6)
