"""Beside a separation, the finite coefficients and their errors are the limiting model's."""

import numpy as np
import pytest
import statsmodels.formula.api as smf

from fedspan import FederatedGLM
from tests.support.glm_cases import FAMILIES, trial

pytestmark = pytest.mark.filterwarnings(
    "ignore:separation", "ignore::sklearn.exceptions.ConvergenceWarning"
)
#: The terms beside `age + time`, the rows without events, and the coefficients that stay finite.
SEPARATIONS = {
    "a level": ("arm", "arm == 'drug'", ["intercept", "age", "time"]),
    "the reference level": ("arm", "arm == 'control'", ["age", "time"]),
    "two levels": ("stage", "stage != 'I'", ["intercept", "age", "time"]),
    "a level and its slope": ("arm + arm:time", "arm == 'drug'", ["intercept", "age", "time"]),
    "a difference of columns": ("longer", "longer > time", ["intercept", "age"]),
}


def separated(family, where, size=480):
    """The rows, and those of them that are not predicted perfectly."""
    rows = trial(size)
    rows["longer"] = rows["time"] + (rows.index % 5 == 0) * rows["age"] / 50
    without_events = rows.eval(where)
    rows["y"] = rows[family].mask(without_events, 0)
    return rows, rows[~without_events]


def fit(family, terms, rows, **settings):
    model = FederatedGLM(family, formula=f"y ~ age + time + {terms}", **settings)
    return model.fit(rows, sites=rows["site"]).coef_table()[["coef", "std_err"]].dropna()


@pytest.mark.parametrize("kind", SEPARATIONS)
@pytest.mark.parametrize(("family", "cov_type"), [("binomial", "robust"), ("poisson", "classical")])
def test_the_finite_part_is_the_fit_to_the_other_rows(family, cov_type, kind):
    terms, where, finite = SEPARATIONS[kind]
    rows, others = separated(family, where)
    table = fit(family, terms, rows, cov_type=cov_type)
    limit = smf.glm("y ~ age + time", others, family=FAMILIES[family])
    limit = limit.fit(tol=1e-14, cov_type="HC0" if cov_type == "robust" else "nonrobust")
    names = [name.replace("intercept", "Intercept") for name in finite]
    assert list(table.index) == finite
    np.testing.assert_allclose(table, np.c_[limit.params[names], limit.bse[names]], rtol=1e-7)


@pytest.mark.parametrize(
    ("family", "errors"),
    [
        ("binomial", [0.969113012, 0.0145951191]),
        ("poisson", [0.421033912, 0.0061572928]),
        ("negbin", [0.655115079, 0.00976874105]),
    ],
)
def test_clustered_errors_count_all_rows_and_clusters_as_r_does(family, errors):
    """vcovCL(glm(y ~ age + arm + offset(time/10), weights=time), paste(site, patient), "HC1")"""
    rows, _ = separated(family, "arm == 'drug'")
    model = FederatedGLM(family, formula="y ~ age + arm + offset(time / 10)")
    model.fit(rows, sample_weight=rows["time"], sites=rows["site"], cluster=rows["patient"])
    np.testing.assert_allclose(model.coef_table()["std_err"], [*errors, np.nan], rtol=1e-5)


@pytest.mark.parametrize("family", ["binomial", "poisson", "negbin"])
def test_the_last_bit_of_the_data_does_not_matter(family):
    rows, _ = separated(family, "arm == 'drug'")
    table, rng = fit(family, "arm", rows), np.random.default_rng(0)
    for _ in range(3):
        nudged = np.nextafter(rows["age"], rng.choice([-np.inf, np.inf], len(rows)))
        np.testing.assert_allclose(fit(family, "arm", rows.assign(age=nudged)), table, rtol=1e-10)


@pytest.mark.parametrize("seed", range(4))
def test_a_separation_is_found_though_many_rows_round_its_curvature_away(seed):
    rows, others = separated("poisson", "arm == 'drug'", size=60_000 + seed)
    np.testing.assert_allclose(fit("poisson", "arm", rows), fit("poisson", "1", others), rtol=1e-7)
