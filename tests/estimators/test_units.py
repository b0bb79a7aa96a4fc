"""Extreme units give a regression's usual answer, or a refusal that names the cause."""

import pytest

from fedspan import FederatedCox, FederatedGLM, FederatedMixed
from fedspan.core.errors import DataError
from tests.fixtures.r_values import table

ROWS = table().assign(y=table()["time"])
MODELS = {
    "GLM": lambda term: FederatedGLM(formula=f"y ~ z + {term}"),
    "Cox": lambda term: FederatedCox(f"Surv(y, status) ~ z + {term}"),
    "mixed": lambda term: FederatedMixed(f"y ~ z + {term}"),
}


def statistic(name, x=1, y=1, term="x", weight=None):
    rows = ROWS.assign(x=ROWS.x * x, y=ROWS.y * y)
    weights = weight and ROWS.weight * weight
    model = MODELS[name](term).fit(rows, sample_weight=weights, sites=rows.site)
    return model.coef_table()["statistic"].iloc[-1]


@pytest.mark.parametrize("name", MODELS)
def test_wide_units_change_nothing(name):
    found = [statistic(name, x=size, y=size) for size in (1e-130, 1e130)]
    assert found == pytest.approx([statistic(name)] * 2, rel=1e-6)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("size", "problem"), [(1e-170, "too small"), (1e170, "too large")])
def test_wider_units_are_refused(name, size, problem):
    for change in ({"x": size}, {"y": size}, {"term": f"I(x * {size})"}):
        with pytest.raises(DataError, match=problem):
            statistic(name, **change)


@pytest.mark.parametrize("name", ["GLM", "mixed"])
@pytest.mark.parametrize("size", [1e-100, 1e100])
def test_a_variance_beyond_floating_point_is_refused(name, size):
    with pytest.raises(DataError, match="nearer in size"):
        statistic(name, x=size, y=1 / size)


def test_tiny_weights():
    assert statistic("GLM", weight=1e-170) == pytest.approx(statistic("GLM", weight=1))
    with pytest.raises(DataError, match="weights are too small"):
        statistic("mixed", weight=1e-170)


@pytest.mark.filterwarnings("ignore:column .x. is always")
def test_one_site_may_hold_only_tiny_numbers():
    tiny, zero = (statistic("GLM", x=(ROWS.site != "s05") + size) for size in (1e-170, 0))
    assert tiny == pytest.approx(zero)
