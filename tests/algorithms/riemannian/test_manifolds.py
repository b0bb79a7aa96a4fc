import numpy as np
import pymanopt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedspan.algorithms.riemannian import CustomManifold, Oblique, Sphere, Stiefel
from fedspan.core.errors import SettingError


def custom_stiefel(rows, columns):
    known = Stiefel(rows, columns)
    return CustomManifold(known.shape, known.project, known.project_tangent)


@st.composite
def cases(draw):
    """A manifold, three points on it, and a vector at each."""
    columns = draw(st.integers(1, 4))
    rows = columns + draw(st.integers(1, 4))
    make = draw(st.sampled_from([Stiefel, Oblique, custom_stiefel, lambda rows, _: Sphere(rows)]))
    manifold, rng = make(rows, columns), np.random.default_rng(draw(st.integers(0, 2**32)))
    arrays, vectors = rng.normal(size=(2, 3, *manifold.shape))
    return manifold, manifold.project(arrays), vectors


def for_all_cases(test):
    return settings(max_examples=60, deadline=None, derandomize=True)(given(cases())(test))


@for_all_cases
def test_points_have_unit_columns_and_project_to_themselves(case):
    manifold, points, _ = case
    assert_allclose(np.linalg.norm(points, axis=1), 1)
    assert_allclose(manifold.project(points), points, atol=1e-13)


@for_all_cases
def test_the_projection_is_the_nearest_point(case):
    manifold, others, arrays = case
    nearest = manifold.project(arrays)
    assert_allclose(manifold.project_tangent(nearest, arrays - nearest), 0, atol=1e-12)
    for array, near, other in zip(arrays, nearest, others, strict=True):
        assert np.linalg.norm(array - near) <= np.linalg.norm(array - other)


@for_all_cases
def test_the_tangent_projection_is_orthogonal_and_the_slope_of_the_projection(case):
    manifold, points, vectors = case
    tangent = manifold.project_tangent(points, vectors)
    assert_allclose(manifold.project_tangent(points, tangent), tangent, atol=1e-13)
    assert abs(np.vdot(tangent, vectors - tangent)) < 1e-12
    slope = (manifold.project(points + 1e-7 * vectors) - points) / 1e-7
    assert_allclose(slope, tangent, atol=1e-5)


@for_all_cases
def test_the_inverse_retraction_undoes_the_retraction(case):
    manifold, points, vectors = case
    tangent = 0.1 * manifold.project_tangent(points, vectors)
    targets = manifold.retract(points, tangent)
    assert_allclose(manifold.inverse_retract(points, targets), tangent, atol=1e-11)


@for_all_cases
def test_a_batch_is_its_points_one_by_one(case):
    manifold, points, vectors = case
    singly = [manifold.retract(*pair) for pair in zip(points, vectors, strict=True)]
    assert_allclose(manifold.retract(points, vectors), singly, atol=1e-13)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Stiefel(6, 3), pymanopt.manifolds.Stiefel(6, 3, retraction="polar")),
        (Oblique(6, 3), pymanopt.manifolds.Oblique(6, 3)),
        (Sphere(6), pymanopt.manifolds.Sphere(6)),
    ],
)
def test_the_geometry_is_pymanopts(ours, theirs):
    rng = np.random.default_rng(0)
    point, vector = ours.random_point(rng), rng.normal(size=ours.shape)
    tangent = ours.project_tangent(point, vector)
    assert_allclose(tangent, theirs.projection(point, vector), atol=1e-13)
    assert_allclose(ours.retract(point, tangent), theirs.retraction(point, tangent), atol=1e-13)


def test_impossible_shapes_are_named():
    with pytest.raises(SettingError, match="rows must be a whole number of at least 3, not 2"):
        Stiefel(2, 3)
    with pytest.raises(SettingError, match=r"projection returned shape \(2,\)"):
        CustomManifold((3,), lambda x: x[:2], lambda x, v: v).project(np.ones(3))
