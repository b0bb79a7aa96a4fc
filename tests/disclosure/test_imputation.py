"""One person lacks a value. What do the sums of many imputations say about their other columns?"""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedspan
from tests.support.totals import rehearsed

SETTINGS = {"formula": "y ~ a + b + x", "impute": 20}


def people(missing=(0,), rows=300, level=False):
    rng = np.random.default_rng(1)
    a, b, x = rng.normal(size=(3, rows))
    a[0], b[0], x = 1.5, -2.0, 1.0 * (x > 0) if level else x
    table = pd.DataFrame(
        {"site": np.array(list("xyz"))[np.arange(rows) % 3], "a": a, "b": b, "x": x}
    )
    table = table.assign(y=rng.normal(a + x), event=1 * (rng.random(rows) < expit(a - b + x)))
    table.loc[list(missing), "x"] = np.nan
    return table


@pytest.mark.parametrize(("secure", "level"), [(True, False), (False, False), (True, True)])
def test_the_imputations_differences_do_not_give_the_row(tmp_path, secure, level):
    def miss(floor):
        table = people(level=level)
        totals = rehearsed(table, tmp_path, floor=floor, plan={"secure": secure}, **SETTINGS)[1]
        last = next(total for total in totals if total.step == "FoldSteps.run")
        encoder = last.preparer.encoder
        # The products of x with 1, a and b differ between imputations by a multiple of her row.
        products = np.array([last.sums[f"{k}/information"][3, :3] for k in range(20)])
        direction = np.linalg.svd(products - products.mean(axis=0))[2][0]
        found = direction / direction[0] * encoder.scales[:3] + encoder.centers[:3]
        return np.abs(found[1:] - [1.5, -2.0]).max()

    assert miss(floor=1) < 1e-6
    assert miss(floor=5) > 0.3


def test_the_complete_rows_sums_taken_from_all_rows_do_not_give_the_row(tmp_path):
    def miss(floor):
        table = people()
        totals = rehearsed(table, tmp_path, floor=floor, **SETTINGS)[1]
        start = next(total for total in totals if total.step == "imputation.start")
        # Standardised, a and b sum to 0 over all rows.
        centres, scales = (part[3:5] for part in start.preparer.moments)
        found = centres - start.sums["complete products"][0, 0, 3:5] * scales
        return np.abs(found - [1.5, -2.0]).max()

    assert miss(floor=1) < 1e-6
    assert miss(floor=5) > 1


@pytest.mark.parametrize("secure", [True, False])
@pytest.mark.parametrize("own", [{}, {"family": "binomial", "formula": "event ~ a + b + x"}])
def test_a_few_missing_values_are_imputed_in_few_exchanges(tmp_path, secure, own):
    table, settings = people(missing=[0, 1, 4]), SETTINGS | own
    results = rehearsed(table, tmp_path, plan={"secure": secure}, **settings)[0]
    direct = fedspan.FederatedGLM(**settings).fit(fedspan.Sites(tmp_path / "rows.csv", site="site"))
    found, expected = results["fit"].coef_table(), direct.coef_table()
    assert results["fit"].n_obs_ == 300
    assert (abs(found["coef"] - expected["coef"]) < 0.25 * expected["std_err"]).all()
    np.testing.assert_allclose(found["std_err"], expected["std_err"], rtol=0.08)
    assert results.n_exchanges <= 12


def test_a_rehearsal_repeats_its_secret_draws(tmp_path):
    first, second = (rehearsed(people(), tmp_path, **SETTINGS | {"impute": 2})[0] for _ in range(2))
    assert (first["fit"].coef_ == second["fit"].coef_).all()
