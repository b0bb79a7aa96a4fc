"""One woman smokes. What do a regression's second derivatives say about her?"""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedspan
from tests.support.totals import rehearsed

TERMS = "female + smoker + a + b"


def people(seed=0, rows=240):
    """The first row is the one woman who smokes."""
    rng = np.random.default_rng(seed)
    female = rng.random(rows) < 0.4
    smoker = ~female & (rng.random(rows) < 0.5)
    female[0] = smoker[0] = True
    a, b = rng.normal(size=(2, rows))
    eta = 0.5 * female - 0.4 * smoker + 0.8 * a - 0.5 * b
    columns = {"female": 1 * female, "smoker": 1 * smoker, "a": a, "b": b}
    return pd.DataFrame({"site": np.array(list("xyz"))[np.arange(rows) % 3], **columns}).assign(
        count=rng.poisson(np.exp(eta)),
        event=1 * (rng.random(rows) < expit(eta)),
        grade=np.digitize(eta + rng.logistic(size=rows), [-0.7, 0.8]),
        level=eta + rng.normal(size=rows),
        time=rng.exponential(np.exp(-eta)),
    )


def her_entry(total, name="information", block=0):
    """The entry for female × smoker of a matrix, as it would be for the uncentred columns."""
    reader = total.preparer
    to_own = reader.in_own_units(np.eye(len(total.sums[name])))
    matrix = np.linalg.inv(to_own).T @ total.sums[name] @ np.linalg.inv(to_own)
    female = reader.layout.blocks[block].start + reader.encoder.feature_names.index("female")
    return matrix[female, female + 1]


def rounds(totals):
    return [total for total in totals if total.step == "regression.terms"]


def coefficients(total):
    return total.preparer.in_own_units(total.message["theta"])


@pytest.mark.parametrize("secure", [True, False])
def test_successive_hessians_do_not_solve_for_her_columns(tmp_path, secure):
    def miss(seed, floor):
        table = people(seed)
        settings = {"family": "poisson", "formula": f"count ~ {TERMS}"}
        asked = rounds(
            rehearsed(table, tmp_path, floor=floor, plan={"secure": secure}, **settings)[1]
        )
        # Her entry is exp(η), and the unknowns in η are a and b.
        beta = np.array([coefficients(total) for total in asked])
        rest = np.log([her_entry(total) for total in asked]) - beta[:, :3].sum(axis=1)
        found = np.linalg.lstsq(beta[:, 3:], rest)[0]
        return np.abs(found - table.loc[0, ["a", "b"]].to_numpy(float)).max()

    assert miss(0, floor=1) < 1e-6
    assert np.median([miss(seed, floor=5) for seed in range(3)]) > 1


def test_nor_do_they_for_a_site_that_has_all_other_such_women_and_subtracts_them(tmp_path):
    table = people()
    theirs = (table["site"] == "y") & (table["smoker"] == 1) & (table.index < 90)
    table.loc[theirs, "female"] = 1
    columns = np.c_[np.ones(len(table)), table[["female", "smoker", "a", "b"]]]

    def miss(floor):
        settings = {"family": "poisson", "formula": f"count ~ {TERMS}"}
        asked = rounds(rehearsed(table, tmp_path, floor=floor, **settings)[1])
        beta = np.array([coefficients(total) for total in asked])
        hers = [her_entry(total) for total in asked] - np.exp(columns[theirs] @ beta.T).sum(axis=0)
        found = np.linalg.lstsq(beta[:, 3:], np.log(abs(hers)) - beta[:, :3].sum(axis=1))[0]
        return np.abs(found - columns[0, 3:]).max()

    assert theirs.sum() > 5
    assert miss(floor=1) < 1e-6
    assert miss(floor=5) > 1


def test_exact_errors_imply_her_predicted_mean(tmp_path):
    """That is why the last information is not blurred more: the covariance is its inverse."""
    table = people()
    fit = fedspan.FederatedGLM(family="poisson", formula=f"count ~ {TERMS}").fit(table)
    information = np.linalg.inv(fit._record.shared["covariance"])
    assert information[1, 2] == pytest.approx(fit.predict(table[:1])[0], rel=1e-3)


def test_the_scores_change_over_a_step_does_not_point_at_her(tmp_path):
    table = people()
    *_, before, after = rounds(
        rehearsed(table, tmp_path, family="poisson", formula=f"count ~ {TERMS}")[1]
    )
    step = after.message["theta"] - before.message["theta"]
    mean = (before.sums["information"] + after.sums["information"]) / 2
    surprise = after.sums["score"] - before.sums["score"] + mean @ step
    hers = after.preparer.encoder.transform(table[:1])[0]
    assert abs(surprise @ hers) < 0.95 * np.linalg.norm(surprise) * np.linalg.norm(hers)


def test_the_first_information_of_counts_does_not_hold_her_count(tmp_path):
    def entry(count, floor):
        table = people()
        table.loc[:3, "count"] = [count, 3, 3, 9 - count]
        totals = rehearsed(
            table, tmp_path, floor=floor, family="poisson", formula=f"count ~ {TERMS}"
        )[1]
        return her_entry(next(total for total in totals if total.step == "regression.start"))

    assert entry(7, floor=1) > entry(0, floor=1) + 1
    assert entry(7, floor=5) == pytest.approx(entry(0, floor=5))


def test_a_probit_models_information_does_not_hold_her_outcome(tmp_path):
    from scipy.stats import norm

    def explanations(floor):
        """Whether her entry is that of a non-event, of an event, and of neither."""
        settings = {"family": "binomial", "link": "probit", "formula": "event ~ female + smoker"}
        last = rounds(rehearsed(people(), tmp_path, floor=floor, **settings)[1])[-1]
        eta = coefficients(last).sum()
        down, up = norm.pdf(eta) / norm.sf(eta), norm.pdf(eta) / norm.cdf(eta)
        candidates = [down * (down - eta), up * (up + eta), up * down]
        return np.isclose(candidates, her_entry(last), rtol=1e-3).tolist()

    assert explanations(floor=1)[people().loc[0, "event"]]
    assert explanations(floor=5) == [False, False, True]


def test_an_ordinal_models_information_does_not_hold_her_grade(tmp_path):
    def grades(floor):
        settings = {"family": "ordinal", "formula": "grade ~ female + smoker"}
        last = rounds(rehearsed(people(), tmp_path, floor=floor, **settings)[1])[-1]
        beta = coefficients(last)
        below = np.r_[0, expit(beta[2:] - beta[:2].sum()), 1]
        density = below * (1 - below)
        return np.flatnonzero(np.isclose(density[1:] + density[:-1], her_entry(last), rtol=1e-3))

    assert grades(floor=1).tolist() == [people().loc[0, "grade"]]
    assert grades(floor=5).tolist() == []


def test_a_sandwich_does_not_hold_her_residual(tmp_path):
    table, settings = people(), {"formula": "level ~ female + smoker", "cov_type": "robust"}
    table.loc[0, "level"] = 3.0

    def guess(floor):
        results, totals = rehearsed(table, tmp_path, floor=floor, **settings)
        fitted = results["fit"].predict(table[:1])[0]
        return results["fit"], fitted + her_entry(rounds(totals)[-1], "meat") ** 0.5

    (exact, plain), (guarded, hidden) = guess(floor=1), guess(floor=5)
    assert plain == pytest.approx(3.0)
    assert abs(hidden - 3.0) > 1
    np.testing.assert_allclose(
        guarded.coef_table()["std_err"], exact.coef_table()["std_err"], rtol=0.05
    )
    assert "are approximate" in guarded.summary()
    assert "are approximate" not in exact.summary()


@pytest.mark.parametrize(
    ("model", "settings", "most"),
    [
        ("FederatedGLM", {"family": "binomial", "formula": f"event ~ {TERMS}"}, 7),
        ("FederatedGLM", {"family": "poisson", "formula": f"count ~ {TERMS}"}, 7),
        ("FederatedGLM", {"family": "multinomial", "formula": f"grade ~ {TERMS}"}, 7),
        ("FederatedCox", {"formula": f"Surv(time, event) ~ {TERMS}"}, 7),
        (
            "FederatedGLM",
            {"family": "binomial", "link": "probit", "formula": f"event ~ {TERMS}"},
            9,
        ),
        ("FederatedGLM", {"family": "negbin", "formula": f"count ~ {TERMS}"}, 9),
    ],
)
def test_the_answer_is_still_the_direct_fits(tmp_path, model, settings, most):
    results, totals = rehearsed(people(), tmp_path, model, **settings)
    with warnings.catch_warnings(action="ignore"):
        direct = getattr(fedspan, model)(**settings).fit(
            fedspan.Sites(tmp_path / "rows.csv", site="site")
        )
    found, expected = results["fit"].coef_table(), direct.coef_table()
    assert "blur" in rounds(totals)[-1].message
    assert (abs(found["coef"] - expected["coef"]) < 1e-6 * expected["std_err"]).all()
    np.testing.assert_allclose(found["std_err"], expected["std_err"], rtol=1e-4)
    assert results.n_exchanges <= most


def test_columns_that_single_out_a_row_only_among_all_sites_do_not_pass(tmp_path):
    table = people()
    # At her site nothing else varies in c, so only the pooled rows show that b − c marks her.
    table.loc[table["site"] == "x", "site"] = "y"
    table.loc[[0, 3], "site"] = "x"
    table["c"] = table["b"] + table["a"] + (table.index == 0)
    settings = {"formula": "level ~ a + b + c"}
    assert rehearsed(table, tmp_path, floor=1, **settings)[0]["fit"].predict(table[:1])[
        0
    ] == pytest.approx(table.loc[0, "level"])
    assert rehearsed(table, tmp_path, **settings)[0]["fit"].n_obs_ == len(table) - 1
    # No site of eight can state the relation, so only the first sums show it.
    table = table[:48].assign(site=np.arange(48) % 6)
    why = rehearsed(table, tmp_path, **settings)[0].failures["fit"]
    assert "'a', 'b', 'c' single out one row" in why.replace(" and", ",")
