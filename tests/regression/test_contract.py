"""Every option of the regression engine works for every model, or is refused with the reason."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import fedspan
from examples.own_regression import Weibull
from fedspan import FederatedCox, FederatedGLM, FederatedMixed, Sites, Study, report
from fedspan.core.errors import SettingError
from tests.fixtures.r_families import GRADES, table
from tests.support.agreement import assert_same_estimates
from tests.support.solo_engine import SoloEngine

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")

ROWS = table().query("site >= 's06'").reset_index(drop=True)
ROWS["gappy"] = ROWS["z"].mask(ROWS.index % 5 == 0)
ROWS["shift"] = 0.1 * ROWS["x"]
OWN = "examples.own_regression:Weibull"
#: By name: the estimator, the outcome and the settings.
MODELS = {
    "gaussian": (FederatedGLM, "y", {}),
    "logistic": (FederatedGLM, "sick", {"family": "binomial"}),
    "probit": (FederatedGLM, "sick", {"family": "binomial", "link": "probit"}),
    "poisson": (FederatedGLM, "count", {"family": "poisson"}),
    "negbin": (FederatedGLM, "count", {"family": "negbin"}),
    "gamma": (FederatedGLM, "cost", {"family": "gamma"}),
    "ordinal": (FederatedGLM, "grade", {"family": "ordinal", "levels": GRADES}),
    "multinomial": (FederatedGLM, "kind", {"family": "multinomial"}),
    "own": (FederatedGLM, "exact", {"family": OWN}),
    "cox": (FederatedCox, "Surv(exact, status)", {}),
    "linear mixed": (FederatedMixed, "y", {"reml": False}),
    "logistic mixed": (FederatedMixed, "sick", {"family": "binomial"}),
}
#: By name: the terms, and further settings.
OPTIONS = {
    "plain": ("x + z + g", {}),
    "formula": ("x * h + ns(z, knots=c(5), Boundary.knots=c(1.5, 8.5))", {}),
    "offset": ("x + z + offset(shift)", {}),
    "robust": ("x + z", {"cov_type": "robust"}),
    "by site": ("x + z", {"cov_type": "cluster"}),
    "clusters": ("x + z + cluster(id)", {}),
    "compared": ("x + z", {"by_site": "x"}),
    "validated": ("x + z", {"validate": "apparent"}),
    "left out": ("x + z", {"validate": "leave-site-out"}),
    "effect": ("h + x", {"effect": "h", "subgroups": "even"}),
    "weighted": ("h", {"propensity": "h ~ x + z", "effect": "h"}),
    "imputed": ("x + gappy", {"impute": 3, "impute_cycles": 2}),
}
_MIXED, _ERRORS = ("linear mixed", "logistic mixed"), ("robust", "by site", "clusters")
REFUSED = {
    **{(model, errors): "follow from its random effects" for model in _MIXED for errors in _ERRORS},
    **{(model, "weighted"): "cannot allow for propensity weights" for model in _MIXED},
    ("multinomial", "offset"): "offset, which this model cannot use",
}
every_model = pytest.mark.parametrize("model", MODELS)


def settings_of(model, terms, **more):
    _, outcome, settings = MODELS[model]
    return {"formula": f"{outcome} ~ {terms}"} | settings | more


def fit(model, terms, rows=ROWS, weight=None, **more):
    estimator = MODELS[model][0](**settings_of(model, terms, **more))
    return estimator.fit(rows, sample_weight=weight, sites=rows["site"])


@cache
def fitted(model, option):
    terms, settings = OPTIONS[option]
    return fit(model, terms, **settings)


def of_x(model):
    """The rows of a model's table that are coefficients of x."""
    found = model.coef_table()
    return found[found.index.str.fullmatch("(.*:)?x")]


@pytest.mark.parametrize("option", OPTIONS)
@every_model
def test_an_option_works_or_is_refused(model, option, tmp_path):
    if reason := REFUSED.get((model, option)):
        with pytest.raises(SettingError, match=reason):
            fitted(model, option)
        return
    found = fitted(model, option)
    assert found.converged_ and (found.coef_table()["std_err"] > 0).all()
    found.save(tmp_path / "run")
    loaded = fedspan.load(tmp_path / "run", **({"family": Weibull} if model == "own" else {}))
    assert loaded.summary() == found.summary()
    np.testing.assert_array_equal(loaded.predict(ROWS[1:5]), found.predict(ROWS[1:5]))
    assert report.summary(found._record)["coefficients"] and report.page(found._record).methods


@every_model
def test_a_secure_study_gives_the_direct_fits(model, tmp_path):
    ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
    options = [o for o in OPTIONS if (model, o) not in REFUSED and o != "left out"]

    def study(options, **floors):
        entries = [
            {"name": option, "model": MODELS[model][0].__name__}
            | {"settings": settings_of(model, OPTIONS[option][0], **OPTIONS[option][1])}
            for option in options
        ]
        plan = {"secure": True, "data": {"site": "site"}, "analysis": entries}
        results = Study(plan).run(path, allow="examples", **floors)
        assert results.failures == {}
        return dict(results)

    # Under a floor, an imputation's draws are secret.
    results = study(options) | study(["imputed"], min_level_count=1)
    for option in options:
        assert_same_estimates(results[option].coef_table(), fitted(model, option).coef_table())
    assert results["plain"].n_exchanges_ <= {"own": 8, "logistic mixed": 9}.get(model, 7)


@pytest.mark.parametrize("option", ["formula", "compared", "imputed"])
@every_model
def test_sites_that_share_nothing_give_the_same_fit(model, option):
    terms, settings = OPTIONS[option]
    found = fit(model, terms, engine=SoloEngine(), **settings).coef_table()
    pd.testing.assert_frame_equal(found, fitted(model, option).coef_table(), rtol=1e-6)


@every_model
def test_a_file_gives_what_its_frame_does(model, tmp_path):
    ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
    found = MODELS[model][0](**settings_of(model, "x + z + g")).fit(Sites(path, site="site"))
    pd.testing.assert_frame_equal(found.coef_table(), fitted(model, "plain").coef_table())


@pytest.mark.parametrize("model", [model for model in MODELS if model != "multinomial"])
def test_an_offset_moves_its_columns_coefficient(model):
    moved, plain = of_x(fitted(model, "offset")), of_x(fit(model, "x + z"))
    np.testing.assert_allclose(
        moved[["coef", "std_err"]], plain[["coef", "std_err"]] - [0.1, 0], 1e-5
    )


# A linear mixed model's weights are precisions, and Efron's rule takes a row's copies for ties.
@pytest.mark.parametrize("model", [m for m in MODELS if m not in ("linear mixed", "cox")])
def test_whole_weights_give_the_estimates_of_repeated_rows(model):
    weight = ROWS["trials"] % 3
    weighted = fit(model, "x + z", weight=weight)
    repeated = fit(model, "x + z", ROWS.loc[ROWS.index.repeat(weight)])
    np.testing.assert_allclose(weighted.coef_, repeated.coef_, rtol=1e-5)


@pytest.mark.parametrize("model", [model for model in MODELS if model not in _MIXED])
def test_clustered_errors_are_not_shrunk_by_copies_of_a_row(model):
    rows = ROWS.assign(row=ROWS.index)
    doubled = fit(model, "x + z + cluster(row)", pd.concat([rows, rows], ignore_index=True))
    ratio = of_x(doubled)["std_err"] / of_x(fitted(model, "robust"))["std_err"]
    # Only the small-sample factor, and Efron's rule for the ties, differ.
    np.testing.assert_allclose(ratio, 1, atol=0.02)


@pytest.mark.parametrize("model", [m for m in MODELS if m not in (*_MIXED, "negbin")])
def test_a_sites_own_estimate_is_the_fit_to_its_rows(model):
    alone = of_x(fit(model, "x + z", ROWS.query("site == 's11'")))
    for name, expected in alone.iterrows():
        own = fitted(model, "compared").by_site_table(name).loc["s11"]
        np.testing.assert_allclose(own[["coef", "std_err"]], expected[["coef", "std_err"]], 1e-5)


@every_model
def test_a_collinear_column_is_left_out(model):
    found = fit(model, "x + z + g + total", ROWS.assign(total=ROWS["x"] - ROWS["z"])).coef_table()
    left_out = found.index.str.endswith("total")
    assert found["coef"][left_out].isna().all()
    assert_same_estimates(found[~left_out], fitted(model, "plain").coef_table())


@every_model
def test_the_likelihood_ratio_test_is_near_walds(model):
    larger = fitted(model, "plain")
    test = fedspan.likelihood_ratio_test(fit(model, "x + z"), larger)
    wald = larger.joint_tests().loc["g"]
    chi_squared = wald["statistic"] * (1 if pd.isna(wald["df_denominator"]) else wald["df"])
    assert test.df == wald["df"] and test.statistic == pytest.approx(chi_squared, rel=0.1)


def test_a_model_of_ones_own_equals_rs():
    # survreg(Surv(exact) ~ x + z + g, rows), whose log scale is minus the log shape
    found = fitted("own", "plain").coef_table()
    np.testing.assert_allclose(
        found["coef"],
        [3.2200771, -0.0643701, 0.0360857, -0.3442517, -0.1502392, 0.1136725],
        atol=1e-7,
    )
    np.testing.assert_allclose(
        found["std_err"],
        [0.1051645, 0.0379968, 0.0165945, 0.0934563, 0.0963381, 0.0351104],
        atol=1e-7,
    )
