from dataclasses import replace

import numpy as np
import pymanopt
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import polar

import fedspan
from fedspan.algorithms.riemannian import (
    KPCA,
    CustomObjective,
    Oblique,
    ProjectedGradient,
    RFedAvg,
    RFedProx,
    RFedSVRG,
    Sphere,
    Stiefel,
    check_gradient,
    step_control,
)
from fedspan.algorithms.subspace import principal_angle_distance
from fedspan.core.errors import NonFiniteError, SettingError
from fedspan.experiments.papers import manifolds_problems as problems
from tests.support.solo_engine import SoloEngine

BLOCKS = [
    block[:rows]
    for block, rows in zip(problems.unlike_sites(4, 60, 8, 0), (60, 60, 45, 5), strict=True)
]
PROBLEM = problems.kpca(BLOCKS, 2)
STIEFEL = Stiefel(8, 2)
STEP = 0.2 / PROBLEM.smoothness


def solve(method, rounds, engine="local", data=PROBLEM.data, **options):
    with fedspan.connect(data, engine) as federation:
        return fedspan.run(method, federation, rounds=rounds, **options)


def distance(result, truth=PROBLEM.truth):
    return principal_angle_distance(truth, result.state["point"])


def riemannian_gradient(block, point):
    gradient = -block.T @ block @ point
    return gradient - point @ (point.T @ gradient + gradient.T @ point) / 2


def test_the_rounds_are_the_papers_listing():
    x = start = np.eye(8, 2)
    steps, server_step, corrections = 3, 1.5, np.zeros((4, 8, 2))
    for _ in range(6):
        p, sent, means = polar(x)[0], [], []
        for block, correction in zip(BLOCKS, corrections, strict=True):
            free, gradients = p, []
            for _ in range(steps):
                gradients.append(riemannian_gradient(block, polar(free)[0]))
                free = free - STEP * (gradients[-1] + correction)
            sent.append(free)
            means.append(np.mean(gradients, axis=0))
        x = p + server_step * (np.mean(sent, axis=0) - p)
        corrections = (p - x) / (server_step * STEP * steps) - np.array(means)

    method = ProjectedGradient(
        KPCA(), STIEFEL, step=STEP, local_steps=steps, server_step=server_step, initial=start
    )
    assert_allclose(solve(method, 6).state["x"], x, atol=1e-12)


@pytest.mark.parametrize("kind", [ProjectedGradient, RFedAvg, RFedSVRG])
def test_one_local_step_is_pooled_gradient_descent(kind):
    point = start = np.eye(8, 2)
    for _ in range(5):
        point = polar(point - STEP * riemannian_gradient(np.vstack(BLOCKS), point) / 4)[0]
    method = kind(KPCA(), STIEFEL, step=STEP, local_steps=1, initial=start)
    assert_allclose(solve(method, 5).state["point"], point, atol=1e-12)


def test_one_matrix_goes_each_way_and_svrg_sends_two():
    def matrices(method, direction):
        before, after = solve(method, 2).history
        return (after[direction] - before[direction]) // (4 * 8 * 16)

    projected = ProjectedGradient(KPCA(), STIEFEL)
    assert matrices(projected, "bytes_up") == matrices(projected, "bytes_down") == 1
    assert matrices(RFedSVRG(KPCA(), STIEFEL, step=STEP), "bytes_up") == 2


def test_corrected_methods_converge_where_plain_ones_rest_at_a_wrong_point():
    options = {"rounds": 200, "tolerance": 1e-8}
    for kind in (ProjectedGradient, RFedSVRG):
        assert distance(solve(kind(KPCA(), STIEFEL, step=2 * STEP), **options)) < 1e-6
    averaging = RFedAvg(KPCA(), STIEFEL, step=2 * STEP)
    plain = solve(averaging, **options)
    held = solve(RFedProx(KPCA(), STIEFEL, step=2 * STEP, pull=PROBLEM.smoothness), **options)
    assert distance(plain) == pytest.approx(distance(solve(averaging, 100)), rel=0.01)
    assert 1e-3 < distance(held) < distance(plain)


def test_the_automatic_step_keeps_every_iterate_orthonormal():
    history = problems.race(PROBLEM, "ProjectedGradient", {}, 100, 1e-6, 0)
    assert history[-1]["distance"] <= 1e-6
    assert max(line["skew"] for line in history) <= 1e-12


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_the_automatic_step_does_not_depend_on_units(unit):
    data = problems.kpca([unit * block for block in BLOCKS], 2).data
    assert distance(solve(ProjectedGradient(KPCA(), STIEFEL), 100, data=data)) < 1e-6


def test_a_step_that_stalls_is_shortened(monkeypatch):
    monkeypatch.setattr(step_control, "_REACH", 16)
    result = solve(ProjectedGradient(KPCA(), STIEFEL), 400, tolerance=1e-9)
    assert result.history[-1]["step"] <= result.history[0]["step"] / 4
    assert distance(result) < 1e-6


@pytest.mark.parametrize("step", [None, STEP])
def test_sampled_sites_reach_the_pooled_answer(step):
    method = ProjectedGradient(KPCA(), STIEFEL, step=step, local_steps=3)
    assert distance(solve(method, 3000, tolerance=1e-8, participation=0.5)) < 1e-5


def test_larger_minibatches_end_nearer_and_a_full_one_is_exact():
    method = ProjectedGradient(KPCA(), STIEFEL, step=STEP)
    small, large, full = (solve(replace(method, batch_size=size), 150) for size in (2, 50, 60))
    assert distance(large) < distance(small) / 2
    assert_allclose(full.state["point"], solve(method, 150).state["point"], atol=1e-10)


@pytest.mark.parametrize("participation", [1, 0.5])
@pytest.mark.parametrize(
    "method",
    [
        ProjectedGradient(KPCA(), STIEFEL),
        ProjectedGradient(KPCA(), STIEFEL, batch_size=7),
        RFedAvg(KPCA(), STIEFEL, step=STEP, batch_size=7),
        RFedProx(KPCA(), Oblique(8, 2), step=STEP, pull=30),
        RFedSVRG(KPCA(), Sphere(8), step=STEP, batch_size=7),
    ],
)
def test_real_sites_give_the_same_points(method, participation):
    alone = solve(method, 5, SoloEngine(), participation=participation)
    together = solve(method, 5, participation=participation)
    assert_allclose(alone.state["point"], together.state["point"], atol=1e-8)


def robust_cost(point, rows):
    return np.log(np.cosh(rows["X"] @ point - rows["y"])).sum()


def robust_gradient(point, rows):
    return rows["X"].T @ np.tanh(rows["X"] @ point - rows["y"])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Stiefel(5, 2), pymanopt.manifolds.Stiefel(5, 2)),
        (Oblique(5, 2), pymanopt.manifolds.Oblique(5, 2)),
        (Sphere(5), pymanopt.manifolds.Sphere(5)),
    ],
)
def test_a_custom_objective_reaches_pymanopts_optimum(ours, theirs):
    rng = np.random.default_rng(1)
    site = np.repeat([0, 1, 2], [50, 30, 10])
    X, truth = rng.normal(size=(90, 5)) + rng.normal(size=(3, 5))[site], ours.random_point(rng)
    pooled = {"X": X, "y": 1.3 * X @ truth + rng.normal(size=(X @ truth).shape)}
    wrap = pymanopt.function.numpy(theirs)
    problem = pymanopt.Problem(
        theirs,
        wrap(lambda point: robust_cost(point, pooled)),
        euclidean_gradient=wrap(lambda point: robust_gradient(point, pooled)),
    )
    best = pymanopt.optimizers.ConjugateGradient(verbosity=0).run(problem, initial_point=truth)

    objective = CustomObjective(robust_cost, robust_gradient)
    with fedspan.connect(fedspan.SiteData.group(pooled, site, "abc")) as federation:
        assert check_gradient(objective, ours, federation) < 1e-7
        method = ProjectedGradient(objective, ours)
        result = fedspan.run(method, federation, rounds=300, tolerance=1e-10)
    assert_allclose(result.state["point"], best.point, atol=1e-6)
    assert 3 * result.state["cost"] == pytest.approx(best.cost, rel=1e-10)


def test_faults_in_a_custom_objective_are_named():
    def squares(point, rows):
        return np.sum((rows["X"] @ point) ** 2)

    def half_gradient(point, rows):
        return rows["X"].T @ rows["X"] @ point

    def broken_at_the_small_site(point, rows):
        return half_gradient(point, rows) * (np.nan if len(rows["X"]) == 5 else 2)

    with fedspan.connect(PROBLEM.data) as federation:
        with pytest.raises(SettingError, match="gradient does not match the cost"):
            check_gradient(CustomObjective(squares, half_gradient), STIEFEL, federation)
        with pytest.raises(SettingError, match=r"gradient has shape \(2, 8\)"):
            check_gradient(CustomObjective(squares, lambda x, _: x.T), STIEFEL, federation)
    method = ProjectedGradient(CustomObjective(squares, broken_at_the_small_site), STIEFEL, step=1)
    with pytest.raises(NonFiniteError, match="site '3'"):
        solve(method, 1)


def test_factories_take_the_place_of_live_objects_on_real_sites():
    objective = fedspan.Factory("fedspan.algorithms.riemannian:KPCA")
    manifold = fedspan.Factory("fedspan.algorithms.riemannian:Stiefel", {"rows": 8, "columns": 2})
    named = solve(ProjectedGradient(objective, manifold, step=STEP), 3, SoloEngine())
    live = solve(ProjectedGradient(KPCA(), STIEFEL, step=STEP), 3)
    assert_allclose(named.state["point"], live.state["point"], atol=1e-12)


def test_a_manifold_that_does_not_fit_the_columns_is_refused():
    data = fedspan.SiteData.from_sites({"a": {"X": np.eye(3)}})
    with fedspan.connect(data) as federation, pytest.raises(SettingError, match="X has 3 columns"):
        fedspan.run(ProjectedGradient(KPCA(), Stiefel(6, 1)), federation, rounds=1)
