"""Imputation hides no collinear columns, and adds no noise to a column that others determine."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedCox, FederatedGLM, FederatedMixed, FedspanWarning, Sites, Study

FILES = Path(__file__).parents[1] / "fixtures" / "files"
pytestmark = pytest.mark.filterwarnings("ignore")


def whole_table(size=400):
    rng = np.random.default_rng(0)
    site, a = np.arange(size) % 4, rng.normal(50, 10, size)
    rows = pd.DataFrame(
        {"site": site, "a": a, "b": rng.normal(0.3 * a, 4), "near": rng.normal(a, 0.01)}
    )
    rows["district"] = rng.choice(list("pqrs"), size)
    rows["male"] = rng.integers(0, 2, size)
    signal = 0.05 * a + 0.5 * rows["male"]
    return rows.assign(
        inches=a / 2.54 + 3,
        total=a + rows["b"],
        difference=a - rows["near"],
        sex=np.where(rows["male"], "m", "f"),
        region=np.where(rows["district"] < "r", "north", "south"),
        beds=np.array([120, 340, 95, 610])[site],
        shifted=a + np.array([1, 7, -4, 2])[site],
        y=rng.normal(signal + 0.2 * site),
        time=rng.exponential(np.exp(-signal)),
        died=rng.binomial(1, 0.8, size),
    )


def with_gaps(rows, *groups):
    """A fifth of the rows lack each group of columns."""
    rows, rng = rows.copy(), np.random.default_rng(1)
    for group in groups:
        names = group.split()
        rows[names] = rows[names].mask(pd.Series(rng.random(len(rows)) < 0.2), axis=0)
    return rows


def fit(kind, terms, rows, **settings):
    if kind == "cox":
        model = FederatedCox(f"Surv(time, died) ~ {terms}", **settings)
    elif kind == "mixed":
        model = FederatedMixed(f"y ~ {terms}", **settings)
    else:
        model = FederatedGLM(formula=f"y ~ {terms}", site_effects=kind == "effects", **settings)
    return model.fit(rows, sites=rows["site"])


def assert_like_whole(kind, terms, rows, exactly):
    whole = fit(kind, terms, whole_table()).coef_table()
    with pytest.warns(FedspanWarning, match="collinear columns were left out"):
        table = fit(kind, terms, rows, impute=3, impute_cycles=2).coef_table()
    assert list(table.dropna().index) == list(whole.dropna().index)
    distances = ((table["coef"] - whole["coef"]) / whole["std_err"]).dropna().abs()
    ratios = (table["std_err"] / whole["std_err"]).dropna()
    assert distances.max() < (1e-6 if exactly else 2)
    assert ratios.to_numpy() == pytest.approx(1, abs=1e-6 if exactly else 0.8)


@pytest.mark.parametrize("kind", ["glm", "cox", "mixed"])
@pytest.mark.parametrize(
    ("terms", "gaps", "determined"),
    [
        ("a + inches", ["a"], True),
        ("a + inches", ["inches"], True),
        ("a + inches", ["a inches"], False),
        ("a + inches + b", ["a", "inches", "b"], False),
        ("a + b + total", ["a", "b", "total"], False),
        ("sex + male + a", ["sex"], True),
        ("sex + male + a", ["sex", "male"], False),
        ("region + district", ["region"], True),
        ("region + district", ["district"], False),
        ("region + district", ["region district"], False),
    ],
    ids=str,
)
def test_collinear_columns_are_left_out_as_without_gaps(kind, terms, gaps, determined):
    assert_like_whole(kind, terms, with_gaps(whole_table(), *gaps), determined)


def test_a_relation_between_columns_that_are_themselves_nearly_collinear():
    assert_like_whole("glm", "a + near + difference", with_gaps(whole_table(), "difference"), True)


@pytest.mark.parametrize("kind", ["effects", "cox"])
@pytest.mark.parametrize("column", ["beds", "shifted"])
def test_columns_that_are_collinear_with_the_sites(kind, column):
    rows = with_gaps(whole_table(), column)
    assert_like_whole(kind, f"a + {column}", rows, True)
    rows.loc[rows["site"] == 2, column] = np.nan
    assert_like_whole(kind, f"a + {column}", rows, True)


def test_a_level_that_the_complete_rows_lack_is_no_relation():
    rows = with_gaps(whole_table(), "district")
    rows["b"] = rows["b"].mask(rows["district"] == "s")
    assert fit("glm", "district + b", rows, impute=2).coef_table().notna().all(axis=None)


def test_a_height_in_two_units():
    """In R, lm(y ~ I(mm / 10)) gives these."""
    with pytest.warns(FedspanWarning, match="'mm' is a combination of 'cm'"):
        model = FederatedGLM(formula="y ~ cm + mm", impute=10)
        model.fit(Sites(FILES / "heights.csv", site="site"))
    found = model.coef_table().loc["cm", ["coef", "std_err"]]
    np.testing.assert_allclose(found, [0.09853198, 0.005448187], rtol=1e-6)


def test_nearly_collinear_columns_that_are_missing_together_keep_their_effect():
    """The complete rows give 0.0953 for a centimetre, with a standard error of 0.007."""
    rows = pd.read_csv(FILES / "heights.csv")
    rows["inches"] = (rows["cm"] / 2.54).round(1)
    model = fit("glm", "cm + inches", rows, impute=10)
    assert model.coef_ @ [1, 1 / 2.54] == pytest.approx(0.0953, abs=0.007)


def test_a_column_that_the_outcome_nearly_determines():
    """The complete rows give the error 7.4e-5, and the noise has a variance of 1e-4."""
    model = FederatedGLM(formula="y ~ cm", impute=10).fit(Sites(FILES / "tight.csv", site="site"))
    assert model.coef_table().loc["cm", "std_err"] == pytest.approx(7.4e-5, rel=0.2)
    assert model.dispersion_ == pytest.approx(1e-4, rel=0.2)


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
def test_a_study_keeps_the_relations_too(secure, tmp_path):
    with_gaps(whole_table(), "a inches", "b").to_csv(path := tmp_path / "rows.csv", index=False)
    settings = {"formula": "y ~ a + inches + b", "impute": 2, "impute_cycles": 1}
    entry = {"name": "fit", "model": "FederatedGLM", "settings": settings}
    study = Study({"secure": secure, "data": {"site": "site"}, "analysis": [entry]})
    assert study.run(path)["fit"].coef_table().loc["inches"].isna().all()
    # Under floors the draws are secret, and so differ from a direct fit's.
    results = study.run(path, min_level_count=1)
    direct = FederatedGLM(**settings).fit(Sites(path, site="site")).coef_table()
    assert direct.loc["inches"].isna().all()
    pd.testing.assert_frame_equal(results["fit"].coef_table(), direct, rtol=1e-7)
