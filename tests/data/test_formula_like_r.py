"""Formulas and row filters against R 4, on rows with gaps and in single precision."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedCox, FederatedGLM, FederatedMixed, Sites, Study
from fedspan.core.errors import DataError, FedspanWarning, SettingError

FILE = Path(__file__).parents[1] / "fixtures" / "formulas" / "gaps.csv"
#: In R: d <- read.csv(FILE, na.strings = ""); d$lg <- as.logical(d$lg)
ROWS = pd.read_csv(FILE)
EITHER = "I(xm > 0 | b == 1)"

#: m <- lm(formula, d); c(nobs(m), m$rank, deviance(m), tail(coef(m), 1))
FROM_LM = {
    "y ~ I(xm > 0 | b == 1)": (225, 2, 168.14242, 0.018712476),
    "y ~ I(xm > 0 & b == 1)": (216, 2, 172.50766, 0.12792262),
    "y ~ I(!(xm > 0 | b == 1))": (225, 2, 168.14242, -0.018712476),
    "y ~ I(!xm > 0 & b == 1)": (216, 2, 172.92336, -0.068210857),
    "y ~ I(xm > 0 | bm == 1)": (212, 2, 153.69184, 0.043547256),
    "y ~ I(xm > 0 | bm == 1 & gm == 'u')": (190, 2, 142.57175, 0.02121093),
    "y ~ I((xm > 0 | bm == 1) & gm != 'u')": (188, 2, 148.32548, 0.093240041),
    "y ~ I(pmax(xm, 0) | b)": (225, 2, 168.14242, 0.018712476),
    "y ~ I(gm == 'u' | x > 0)": (212, 2, 164.70019, 0.079397586),
    "y ~ I('u' == gm | yn == 'yes')": (210, 2, 170.98861, -0.043113121),
    "y ~ I(xm > 0 | lg) + x": (224, 3, 168.32151, -0.027452149),
    "y ~ I(xm > 0 | lg == FALSE) * g": (217, 6, 170.04611, 0.60168618),
    "y ~ I(xm > 0 | b == 1) + xm": (201, 3, 152.89674, -0.010157663),
    "y ~ I(xm > 0 | b == 1) + I(xm < 1 & age > 50)": (214, 3, 157.24703, 0.084572051),
    "y ~ I(xm > 0 | b == 1):x + gm": (177, 5, 135.03029, 0.025723434),
    "y ~ I(age * (xm > 0 | b == 1))": (225, 2, 168.13284, 0.00035790218),
    "y ~ I((xm > 0) + (b == 1))": (201, 2, 152.51014, 0.069254617),
    "y ~ I(log(sm) > 1 | b == 1)": (227, 2, 171.74907, -0.024284249),
    "y ~ x + offset(0.5 * (xm > 0 | b == 1))": (225, 2, 175.75596, -0.093348384),
    "y ~ I(gm %in% c('u', 'v'))": (240, 2, 187.81408, 0.09589693),
    "y ~ I(!gm %in% c('u', 'v'))": (240, 2, 187.81408, -0.09589693),
    "y ~ I(gm %in% 'u') + gm:x": (187, 5, 153.87524, 0.00061431461),
    "y ~ I(gm %in% 'u') + I(gm %in% 'v')": (240, 3, 187.75548, 0.11559527),
    "y ~ I(sm %in% c(1, 10))": (240, 2, 187.56435, -0.11517962),
    "y ~ I(sm %in% 2:3)": (240, 2, 186.58429, 0.17350113),
    "y ~ I(bm %in% 0) + I(bm %in% 1)": (240, 3, 187.8194, 0.15071538),
    "y ~ I(sm %in% c('1', '2'))": (240, 2, 188.34599, 0.01438058),
    "y ~ I(sm %in% c(1, 2) == FALSE)": (240, 2, 188.34599, -0.01438058),
    "y ~ I(dose * stage %in% c(1, 2))": (240, 2, 188.16854, -0.030786517),
    "y ~ I(dose * sm %in% c(1, 2))": (240, 2, 188.26299, -0.022680505),
    "y ~ I(k + stage %in% c(1, 2))": (240, 2, 188.10126, 0.022758899),
    "y ~ I((k + sm) %in% c(3, 4))": (240, 2, 188.1873, -0.058489874),
    "y ~ I(-sm %in% c(-1, -2))": (240, 2, 188.34599, 0.01438058),
    "y ~ I(sm^2 %in% c(1, 4))": (240, 2, 188.34599, 0.01438058),
    "y ~ I(age / 2 %in% c(2, 3) + xm)": (201, 2, 152.74786, 0.0017614877),
    "y ~ I(-x^2 + 2^-k)": (240, 2, 188.31703, -0.0096382557),
    "y ~ I(2^b^2 - age - k - 1)": (240, 2, 188.24295, 0.0010677831),
    "y ~ I(age / 2 / (k + 1) * 3)": (240, 2, 187.98088, -0.0015516218),
    "y ~ I(x + !b)": (240, 2, 188.3581, 0.00089184042),
    "y ~ I(!b + k > 2)": (240, 2, 187.68554, -0.10626294),
    "y ~ I(x * !b | k > 2)": (240, 2, 188.32928, 0.022589423),
    "y ~ pmax(xm, 0) + pmin(sm, k)": (179, 3, 132.8994, 0.07902722),
    "y ~ x %in% g": (240, 4, 188.15948, -0.037123395),
    "y ~ x %in% gm": (187, 4, 153.90449, 0.00020112851),
    "y ~ g + x %in% g": (240, 6, 187.80457, -0.03743008),
    "y ~ (x + age) %in% g": (240, 7, 187.29308, -0.0021775217),
    "y ~ x %in% (g + yn)": (240, 7, 186.13542, -0.098238916),
    "y ~ yn + g %in% yn": (240, 6, 187.874, -0.0024810458),
    "y ~ age * x %in% g": (240, 8, 187.80175, 0.0019134792),
    "y ~ age:x %in% g + k": (240, 5, 187.97393, -0.00035140799),
    "y ~ (g + yn) / x": (240, 10, 185.66794, -0.098932091),
    "y ~ g / yn / x": (240, 12, 185.56426, -0.098594209),
    "y ~ (xm + age + g)^2 - age:g": (201, 8, 151.71549, -0.069682401),
    "y ~ (x + age)^2 %in% yn": (240, 7, 185.41335, -0.0001710692),
    "y ~ -1 + gm + x": (187, 4, 153.83969, 0.010602888),
    "y ~ x * g - x - 1": (240, 6, 187.80457, -0.03743008),
    "y ~ 0 + x + 1": (240, 2, 188.35834, 0.00016289934),
    "y ~ x - (age - 1) + age": (240, 3, 188.21946, -0.0011753195),
    "I(sm %in% c(1, 2)) ~ x": (240, 2, 59.64924, -0.019013217),
    "gm %in% c('u', 'v') ~ xm": (201, 2, 49.324527, -0.027679853),
    "I(xm > 1 | xm < -1) ~ age": (201, 2, 43.07126, -0.0015019163),
    "I(1 - bm) ~ x": (214, 2, 52.846885, 0.040248088),
}


def fit(model, from_file):
    return model.fit(Sites(FILE, "site")) if from_file else model.fit(ROWS, sites=ROWS["site"])


def coefficients(model):
    return model.coef_table()["coef"].to_numpy()


@pytest.mark.parametrize("from_file", [True, False])
@pytest.mark.parametrize("formula", FROM_LM)
def test_a_linear_model_is_that_of_lm(formula, from_file):
    model = fit(FederatedGLM(formula=formula), from_file)
    found = model.n_obs_, len(coefficients(model)), model.deviance_, coefficients(model)[-1]
    assert found == pytest.approx(FROM_LM[formula], rel=1e-6)


@pytest.mark.parametrize("from_file", [True, False])
@pytest.mark.parametrize(
    ("model", "rows", "expected"),
    [
        # glm(formula, binomial, d)
        (
            FederatedGLM(formula=f"I(gm %in% c('u', 'v')) ~ {EITHER}", family="binomial"),
            225,
            [0.451985124, -0.252495763],
        ),
        (
            FederatedGLM(formula="I(1 - bm) ~ I(xm > 0 | k > 1)", family="binomial"),
            194,
            [-0.087011377, -0.0212022076],
        ),
        # coxph(update(formula, ~ . + strata(site)), d)
        (FederatedCox(formula=f"Surv(time, sm %in% c(1, 2)) ~ {EITHER}"), 225, [-0.0583203672]),
        # d$c <- d$xm > 0 | d$b == 1; lmer(y ~ c + I(gm %in% 'u') + (1 | site), d)
        (
            FederatedMixed(formula=f"y ~ {EITHER} + I(gm %in% 'u') + (1 | site)"),
            225,
            [0.0800857454, 0.0182305393, 0.0449515191],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning")
def test_every_model_keeps_the_rows_that_r_keeps(model, rows, expected, from_file):
    fit(model, from_file)
    assert model.n_obs_ == rows
    assert coefficients(model) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("secure", [False, True])
def test_a_study_keeps_them_too(secure):
    formulas = [f"y ~ {EITHER}", "y ~ I(gm %in% c('u', 'v'))", "I(sm %in% c(1, 2)) ~ x"]
    # In one plan, the few rows in which they differ would be left out of all.
    for formula in formulas:
        plan = {"model": "FederatedGLM", "data": {"site": "site"}, "settings": {"formula": formula}}
        (model,) = Study(plan | {"secure": secure}).run([FILE]).values()
        rows, _, _, last = FROM_LM[formula]
        assert (model.n_obs_, coefficients(model)[-1]) == pytest.approx((rows, last), rel=1e-6)


@pytest.mark.parametrize(
    "model",
    [FederatedGLM(formula=f"y ~ {EITHER}"), FederatedCox(formula=f"Surv(time, lg) ~ {EITHER}")],
)
@pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning")
def test_a_row_gets_a_prediction_if_its_terms_have_values(model):
    model.fit(ROWS.dropna())
    new = pd.DataFrame({"xm": [np.nan, 1, np.nan], "b": [1, 0, 0]})
    with pytest.warns(FedspanWarning, match="1 of 3 rows lack a value") as caught:
        found = model.predict(new)
    assert len(caught) == 1
    assert found[0] == found[1] and np.isnan(found[2])


def test_a_lost_row_is_put_down_to_the_gap_that_lost_it():
    model = fit(FederatedGLM(formula=f"y ~ {EITHER} + I(gm %in% 'u')"), from_file=True)
    reasons = pd.DataFrame(model._record.training["dropped_by_site"]).sum(axis=1)
    assert reasons.to_dict() == {"missing 'xm'": 15}


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        # nrow(subset(d, where))
        ("xm > 0 | b == 1", 171),
        ("!(xm > 0 & b == 1)", 168),
        ("!(gm %in% c('u', 'v'))", 106),
        ("!sm %in% 1:2 & (bm == 1 | lg == TRUE)", 99),
        ("gm != 'u' | xm <= -0.5", 156),
        # SQL's spelling keeps SQL's rule, by which the 53 gaps are in no list, nor out of it.
        ("gm not in ('u', 'v')", 53),
    ],
)
def test_a_filter_keeps_the_rows_of_subset(where, rows):
    assert len(Sites(FILE, "site", where=where).load().order) == rows


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ I(k %in% stage)", "list of numbers or texts"),
        ("y ~ I(k %in% c())", "list of numbers or texts"),
        ("y ~ I(scale(x) > 0 | xm > 0)", r"scale\(\) in a condition"),
        ("y ~ x %in%", "out of place"),
        ("y ~ I(g == 'z')", "no level 'z'"),
    ],
)
def test_what_would_not_be_r_is_refused(formula, words):
    with pytest.raises((SettingError, DataError), match=words):
        FederatedGLM(formula=formula).fit(ROWS)


def test_a_listed_text_that_no_row_holds_matches_nothing():
    with pytest.warns(FedspanWarning, match="'gm' has no level 'z'"):
        model = fit(FederatedGLM(formula="y ~ I(gm %in% c('u', 'z', 'v'))"), from_file=True)
    assert coefficients(model)[-1] == pytest.approx(FROM_LM["y ~ I(gm %in% c('u', 'v'))"][-1])


def test_a_y_that_is_not_the_formulas_outcome_is_refused():
    with pytest.raises(SettingError, match="y holds other values"):
        FederatedGLM(formula="y ~ x").fit(ROWS, ROWS["age"])
    with pytest.raises(SettingError, match="y holds other values"):
        FederatedGLM(formula="I(g == 'u') ~ x").fit(ROWS, ROWS["yn"])
    assert FederatedGLM(formula="xm ~ x").fit(ROWS, ROWS["xm"].to_numpy()).n_obs_ == 201


def lab(dtype):
    values = pd.Series(np.tile([0.3, 0.7, 1.1, np.nan], 10)).astype(dtype)
    return pd.DataFrame({"lab": values, "y": np.sin(np.arange(40)), "x": np.cos(np.arange(40))})


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]", "float16"])
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ I(lab >= 0.7)",
        "y ~ I(lab > 0.3)",
        "y ~ I(lab == 0.7)",
        "y ~ I(lab %in% c(0.3, 1.1))",
        "y ~ I(lab <= 0.3 | x > 0)",
        "y ~ I(x * (lab < 0.7))",
        "I(lab >= 0.7) ~ x",
    ],
)
def test_a_single_precision_cell_meets_its_cut_off(formula, dtype, tmp_path):
    double = FederatedGLM(formula=formula).fit(lab(float))
    lab(dtype).to_parquet(tmp_path / "lab.parquet")
    for rows in (lab(dtype), Sites(tmp_path / "lab.parquet")):
        single = FederatedGLM(formula=formula).fit(rows)
        assert coefficients(single) == pytest.approx(coefficients(double))
    assert double.predict(lab(dtype)[:3]) == pytest.approx(double.predict(lab(float)[:3]))


@pytest.mark.parametrize(
    ("where", "rows"),
    [("lab >= 0.7", 20), ("lab <= 0.3", 10), ("lab == 1.1", 10), ("lab %in% c(0.3, 0.7)", 20)],
)
def test_a_filter_on_single_precision(where, rows, tmp_path):
    lab("float32").to_parquet(tmp_path / "lab.parquet")
    assert len(Sites(tmp_path / "lab.parquet", where=where).load().order) == rows


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ scale(z) + x",
        "y ~ I(scale(z)^2)",
        "y ~ poly(z, 2, raw=TRUE)",
        "y ~ ns(log(z), df=2)",
        "y ~ bs(z, df=4)",
        "scale(z) ~ x",
    ],
)
def test_a_constant_column_is_named_and_no_row_is_blamed(formula):
    with pytest.raises(DataError, match=r"^column 'z' has the same value in every row"):
        FederatedGLM(formula=formula).fit(ROWS.assign(z=3.7), sites=ROWS["site"])


@pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning")
def test_a_site_with_no_row_changes_no_term():
    formula = f"I(sm %in% 1:2) ~ ns(log(age), df=2) + poly(x, 2, raw=TRUE):g + scale(k) + {EITHER}"
    data = {"site": "site", "where": "site != 'a'"}
    plan = {"model": "FederatedGLM", "data": data, "settings": {"formula": formula}, "secure": True}
    # Under a floor, the knots would come from blurred histograms.
    (model,) = Study(plan).run([FILE], min_level_count=1).values()
    direct = FederatedGLM(formula=formula).fit(Sites(FILE, **data))
    assert coefficients(model) == pytest.approx(coefficients(direct))


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning")
def test_a_study_scales_a_column_that_is_constant_at_each_site(secure, tmp_path):
    rows = ROWS.assign(z=100.0 * (ROWS["site"].rank(method="dense") ** 2))
    if secure:
        rows.loc[0, "site"] = "alone"
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    settings = {"formula": "y ~ scale(z) + scale(x)"}
    plan = {"model": "FederatedGLM", "data": {"site": "site"}, "settings": settings}
    # With floors the lone row is left out, since only one other site shares its z.
    (model,) = (
        Study(plan | {"secure": secure}).run([path], min_level_count=1 if secure else 5).values()
    )
    scaled = (rows[["z", "x"]] - rows[["z", "x"]].mean()) / rows[["z", "x"]].std()
    expected = np.linalg.lstsq(np.c_[np.ones(len(rows)), scaled], rows["y"])[0]
    assert coefficients(model) == pytest.approx(expected)
