"""It is right, or it says why not."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

from fedspan import FederatedGLM, FedspanError, FedspanWarning
from fedspan.core.errors import DataError, SettingError
from fedspan.engines.local import LocalEngine
from tests.support.glm_cases import disagreement, generated

# The odd data of these tests also trips the checks across sites, which have tests of their own.
pytestmark = pytest.mark.filterwarnings("error", "ignore:column .* (varies|is always) .*at site")
solvers = pytest.mark.parametrize("solver", ["newton", "fedsplit"])


def fit_separated(case, message, **settings):
    with pytest.warns(ConvergenceWarning), pytest.warns(FedspanWarning, match=message):
        model = case.fit(**settings)
    assert not model.converged_
    return model


@solvers
def test_collinear_columns_are_named_and_the_rest_are_right(solver):
    case = generated("poisson")
    pooled = case.pooled()
    # As a file with 15 digits would hold it.
    case.X["sum"] = [float(f"{x:.15g}") for x in case.X["x0"] / 3 + case.X["x2"] + 100]
    case.X.insert(1, "same", 0.1)
    with pytest.warns(FedspanWarning, match="'same' is constant; 'sum' is a .* of 'x0', 'x2'$"):
        model = case.fit(solver=solver)
    table = model.coef_table()
    assert table.loc[["same", "sum"]].isna().all(axis=None)
    assert max(disagreement(table.dropna(), pooled)) < 1e-7
    np.testing.assert_allclose(model.predict(case.X), pooled.fittedvalues)


def test_a_column_that_is_nearly_another_is_kept():
    case, tame = generated("binomial"), generated("binomial")
    case.X["x3"] = case.X["x0"] + 1e-7 * case.X["x3"]
    tame.X["x3"] = (case.X["x3"] - case.X["x0"]) * 1e7
    assert max(disagreement(case.fit().coef_table().loc[["x3"]] / 1e7, tame.pooled())) < 1e-7


def test_more_columns_than_rows_keeps_as_many_as_can_be_fitted():
    case = generated("gaussian", (4, 6), width=30)
    with pytest.warns(FedspanWarning, match="'x9' is a combination"):
        model = case.fit()
    np.testing.assert_allclose(model.predict(case.X), case.y, atol=1e-9)
    assert "no more rows than coefficients" in model.summary()


def test_site_effects_absorb_a_column_that_describes_sites():
    case = generated("gaussian")
    case.X["beds"] = 0.1 * pd.factorize(case.sites)[0]
    with pytest.warns(FedspanWarning, match="'beds' does not vary within any site"):
        case.fit(site_effects=True)


@solvers
def test_complete_separation_names_its_cause(solver):
    case = generated("binomial", (30, 40))
    case.y = (case.X["x1"] > case.X["x1"].median()).to_numpy()
    model = fit_separated(case, "complete separation.*mainly by 'x1'", solver=solver)
    assert model.coef_table()["std_err"].isna().all()
    assert case.fit(solver=solver, alpha=0.01).converged_


@solvers
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_partial_separation_leaves_the_other_coefficients_right(family, solver):
    case = generated(family, (40, 60))
    rare = np.isin(np.arange(len(case.y)), np.flatnonzero(case.y == 0)[:3])
    case.X["rare"] = rare
    table = fit_separated(case, "predicted perfectly by 'rare'\\.", solver=solver).coef_table()
    case.X, case.y = case.X[~rare].drop(columns="rare"), case.y[~rare]
    assert np.isnan(table.loc["rare", "std_err"])
    assert max(disagreement(table.drop(index="rare"), case.pooled())) < 1e-7


@solvers
def test_a_far_outlier_is_not_taken_for_separation(solver):
    case = generated("binomial")
    pooled = case.pooled()
    # The row is predicted perfectly, so it adds nothing to the likelihood.
    case.X.loc[len(case.y)] = [1e7 * np.sign(pooled.params["x0"]), 0, 0, 0]
    case.y, case.sites = np.append(case.y, 1), np.append(case.sites, "s1")
    assert max(disagreement(case.fit(solver=solver).coef_table(), pooled)) < 1e-6


@solvers
def test_separated_one_outcome_and_tiny_sites_are_no_trouble(solver):
    case = generated("binomial", (1, 2, 40, 40, 200))
    case.y[case.sites == "s2"] = 1
    case.y[case.sites == "s3"] = case.X["x0"][case.sites == "s3"] > case.X["x0"].mean()
    assert max(disagreement(case.fit(solver=solver).coef_table(), case.pooled())) < 1e-7


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_with_site_effects_a_one_outcome_site_is_named(family):
    case = generated(family, (30, 40, 90))
    case.y[idle := case.sites == "s1"] = 0
    with pytest.warns(FedspanWarning, match="only one outcome.*: 's1'$"):
        model = case.fit(site_effects=True, solver="fedsplit")
    assert model.site_table().loc["s1", "coef"] == -np.inf
    assert not model.predict(case.X, sites=case.sites)[idle].any()
    case.X, case.y, case.sites = case.X[~idle], case.y[~idle], case.sites[~idle]
    assert max(disagreement(model.coef_table(), case.pooled(site_effects=True))) < 1e-7


def test_incomplete_rows_are_dropped_and_counted_and_a_lost_site_is_named():
    case = generated("gaussian")
    case.X.loc[case.sites == "s0", "x1"] = np.nan
    case.y[np.flatnonzero(case.sites == "s4")[:2]] = np.nan
    with pytest.warns(FedspanWarning, match="no complete row.*'s0'"):
        model = case.fit()
    assert model.dropped_rows_ == {"missing features": 3, "missing target": 2}
    with pytest.warns(FedspanWarning, match="3 of 373 rows lack a value"):
        assert np.isnan(model.predict(case.X)[case.sites == "s0"]).all()
    complete = (case.sites != "s0") & ~np.isnan(case.y)
    case.X, case.y = case.X[complete], case.y[complete]
    assert max(disagreement(model.coef_table(), case.pooled())) < 1e-9


@pytest.mark.parametrize(
    ("family", "column", "value", "message"),
    [
        ("poisson", "y", -1, "cannot be negative"),
        ("binomial", "y", 2, "third class beside '0' and '1'"),
        ("gamma", "y", 0, "must be above 0"),
        ("gaussian", "y", np.inf, "infinity"),
        ("poisson", "sample_weight", -1, "weight cannot be negative"),
        ("poisson", "exposure", 0, "exposure must be above 0"),
    ],
)
def test_a_bad_value_is_refused_by_row(family, column, value, message):
    case = generated(family, extras=[column] * (column != "y"))
    case.extras.get(column, case.y)[17] = value
    with pytest.raises(DataError, match=f"row 17: .*{message}"):
        case.fit()


@pytest.mark.parametrize(
    ("family", "message"), [("binomial", "one class"), ("poisson", "0 in every")]
)
def test_an_outcome_that_never_occurs_is_refused(family, message):
    case = generated(family)
    case.y[:] = 0
    with pytest.raises(DataError, match=message):
        case.fit()


@pytest.mark.parametrize(
    "settings",
    [
        {"family": "logit"},
        {"alpha": -1},
        {"l1_ratio": 2},
        {"solver": "sgd"},
        {"cov_type": "HC3"},
        {"cov_type": "cluster"},
        {"site_effects": "no"},
        {"reference": "a"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    case = generated("gaussian")
    with pytest.raises(SettingError, match=f"{next(iter(settings))}|two sites"):
        FederatedGLM(**settings).fit(case.X, case.y)


@solvers
def test_running_out_of_rounds_warns(solver):
    with pytest.warns(ConvergenceWarning, match="after 2 rounds.*raise max_rounds"):
        assert not generated("poisson").fit(solver=solver, max_rounds=2).converged_


@solvers
def test_an_exact_fit_never_goes_on_without_a_site(solver):
    class LosesASite(LocalEngine):
        def exchange(self, request):
            answer = super().exchange(request)
            answer.sites -= request.round == 2
            return answer

    with pytest.raises(FedspanError, match="only 4 of 5 sites answered"):
        generated("binomial").fit(solver=solver, engine=LosesASite())
