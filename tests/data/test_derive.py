"""Derived variables, and the grammar that they share with formulas and filters, against R."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import FederatedCox, FederatedGLM, Sites
from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.data import cells

ROWS = """x,z,g,a,b
-1,1,I,2020-01-01,2020-01-31
0,,II,2020-02-28,2020-03-01
0.15,3,,,2020-05-05
2.5,0.5,III,2019-12-31,
50,8,IV,2021-03-01,2022-03-01
65,0,I,2020-06-15,2020-06-01
1000,100,II,2020-01-01,2020-01-01
,2,III,2024-02-29,2025-02-28
"""
#: Each text with what R's eval(parse(text = text), rows) gives, and the levels of a factor.
AS_IN_R = [
    ("ifelse(x > 2, z, -z)", [-1, None, -3, 0.5, 8, 0, 100, None], None),
    ("ifelse(is.na(x), 0, x)", [-1, 0, 0.15, 2.5, 50, 65, 1000, 0], None),
    ("ifelse(x > 60, NA, x)", [-1, 0, 0.15, 2.5, 50, None, None, None], None),
    ("is.na(x + z)", [0, 1, 0, 0, 0, 0, 0, 1], None),
    ("x > 2 | z > 1", [0, None, 1, 1, 1, 1, 1, 1], None),
    ("round(x)", [-1, 0, 0, 2, 50, 65, 1000, None], None),
    ("round(x, 1)", [-1, 0, 0.1, 2.5, 50, 65, 1000, None], None),
    ("round(x + z / 100, 2)", [-0.99, None, 0.18, 2.5, 50.08, 65, 1001, None], None),
    ("round(x * 1.5, -1)", [0, 0, 0, 0, 80, 100, 1500, None], None),
    ("floor(x)", [-1, 0, 0, 2, 50, 65, 1000, None], None),
    ("ceiling(x)", [-1, 0, 1, 3, 50, 65, 1000, None], None),
    ("floor(log(abs(x) + (x == 0), 10))", [0, 0, -1, 0, 1, 1, 3, None], None),
    (
        "log(z + 1, base = 3)",
        [0.630929753571457, None, 1.26185950714291, 0.369070246428543, 2, 0, 4.20086373003924, 1],
        None,
    ),
    ("pmin(x, z, 2)", [-1, None, 0.15, 0.5, 2, 0, 2, None], None),
    ("pmax(x, z, na.rm = TRUE)", [1, 0, 3, 2.5, 50, 65, 1000, 2], None),
    ("as.numeric(b - a)", [30, 2, None, None, 365, -14, 0, 365], None),
    (
        "as.numeric(difftime(b, a, units = 'weeks'))",
        [
            4.28571428571429,
            0.285714285714286,
            None,
            None,
            52.1428571428571,
            -2,
            0,
            52.1428571428571,
        ],
        None,
    ),
    (
        "as.numeric(pmin(a + 10, b, na.rm = TRUE) - as.Date('2020-01-01'))",
        [10, 60, 125, 9, 435, 152, 0, 1530],
        None,
    ),
    ("cut(x, c(0, 50, 65, Inf), labels = FALSE)", [None, None, 1, 1, 1, 2, 3, None], None),
    (
        "cut(x, c(0, 50, 65, Inf))",
        [None, None, "(0,50]", "(0,50]", "(0,50]", "(50,65]", "(65,Inf]", None],
        ["(0,50]", "(50,65]", "(65,Inf]"],
    ),
    (
        "cut(x, c(-Inf, 0, 1000, Inf), right = FALSE)",
        [
            "[-Inf,0)",
            "[0,1e+03)",
            "[0,1e+03)",
            "[0,1e+03)",
            "[0,1e+03)",
            "[0,1e+03)",
            "[1e+03, Inf)",
            None,
        ],
        ["[-Inf,0)", "[0,1e+03)", "[1e+03, Inf)"],
    ),
    (
        "cut(x, c(0, 2.5, 65), include.lowest = TRUE)",
        [None, "[0,2.5]", "[0,2.5]", "[0,2.5]", "(2.5,65]", "(2.5,65]", None, None],
        ["[0,2.5]", "(2.5,65]"],
    ),
    (
        "cut(x, c(0, 2.5, 65), include.lowest = TRUE, right = F)",
        [None, "[0,2.5)", "[0,2.5)", "[2.5,65]", "[2.5,65]", "[2.5,65]", None, None],
        ["[0,2.5)", "[2.5,65]"],
    ),
    (
        "cut(x, c(1001, 1000, -1.2345))",
        [
            "(-1.234,1000]",
            "(-1.234,1000]",
            "(-1.234,1000]",
            "(-1.234,1000]",
            "(-1.234,1000]",
            "(-1.234,1000]",
            "(-1.234,1000]",
            None,
        ],
        ["(-1.234,1000]", "(1000,1001]"],
    ),
    (
        "cut(x, c(seq(-0.1, 0.2, by = 0.1), 2000), dig.lab = 4)",
        [
            None,
            "(-0.1,0]",
            "(0.1,0.2]",
            "(0.2,2000]",
            "(0.2,2000]",
            "(0.2,2000]",
            "(0.2,2000]",
            None,
        ],
        ["(-0.1,0]", "(0,0.1]", "(0.1,0.2]", "(0.2,2000]"],
    ),
    (
        "cut(x, c(-5, 1, 60, Inf), c('out', 'in', 'out'))",
        ["out", "out", "out", "in", "in", "out", "out", None],
        ["out", "in"],
    ),
    (
        "factor(g, levels=c('IV', 'III', 'II', 'I'), labels=c('late', 'late', 'early', 'early'))",
        ["early", "early", None, "late", "late", "early", "early", "late"],
        ["late", "early"],
    ),
    ("factor(z, c(8, 1, 3))", ["1", None, "3", None, "8", None, None, None], ["8", "1", "3"]),
    (
        "factor(ifelse(x < 1, 'low', 'high'), levels = c('low', 'high'))",
        ["low", "low", "low", "high", "high", "high", "high", None],
        ["low", "high"],
    ),
    (
        "ifelse(g %in% c('I', 'II'), 'early', g)",
        ["early", "early", None, "III", "IV", "early", "early", "III"],
        None,
    ),
    (
        "ifelse(x < 0, 'a', ifelse(z > 2, 'b', NA))",
        ["a", None, "b", None, "b", None, "b", None],
        None,
    ),
]
GROUP = "cut(age, c(0, 50, 65, Inf))"
DERIVE = {"metres2": "h^2", "bmi": "w / metres2", "group": GROUP}
#: glm(died ~ cut(age, c(0, 50, 65, Inf)) + I(w/h^2), binomial, people, subset = w/h^2 < 38)
LOGISTIC = [0.15693884146783, 0.44805148337263, 0.01893781285255, 0.00546165905667]


def people():
    i = np.arange(120)
    columns = {"age": 30 + i * 37 % 55, "days": 20 + i * 53 % 401 + i / 200, "site": i % 3}
    columns |= {"died": 1 * (i * 7 % 5 < 3), "h": 1.5 + i * 11 % 13 / 30}
    return pd.DataFrame(columns | {"w": np.where(i % 11 == 0, np.nan, 55 + i * 29 % 47)})


@pytest.fixture
def path(tmp_path):
    people().to_csv(tmp_path / "people.csv", index=False)
    return tmp_path / "people.csv"


@pytest.fixture
def derive(tmp_path):
    (tmp_path / "t.csv").write_text(ROWS)
    return lambda **texts: Sites(tmp_path / "t.csv", derive=texts).load().columns["X"]


@pytest.mark.filterwarnings("ignore:the derived")
@pytest.mark.parametrize(("text", "expected", "levels"), AS_IN_R, ids=[c[0] for c in AS_IN_R])
def test_values_labels_and_missing_values_are_those_of_r(derive, text, expected, levels):
    column = derive(v=text)["v"]
    if not any(isinstance(value, str) for value in expected):
        np.testing.assert_allclose(column, np.array(expected, float), rtol=1e-14)
        return
    codes, labels = cells.labels(column)
    assert [[*labels, None][code] for code in codes] == expected
    assert levels is None or list(map(str, column.cat.categories)) == levels


def test_a_derived_date_is_a_date(derive):
    found = derive(end="pmin(a + 10, b)", days="end - a", late="end >= '2020-06-01'")
    assert found["end"][0] == pd.Timestamp("2020-01-11")
    np.testing.assert_array_equal(found["days"], [10, 2, np.nan, np.nan, 10, -14, 0, 10])
    np.testing.assert_array_equal(found["late"], [0, 0, np.nan, np.nan, 1, 1, 0, 1])


def test_a_factor_of_numbers_is_a_category(derive):
    assert cells.is_declared(derive(v="factor(z > 2)")["v"])


@pytest.mark.parametrize("text", ["cut(x, c(-1, 2000))", "sqrt(x)", "factor(g, c('II', 'IV'))"])
def test_a_value_that_is_lost_gets_a_warning(derive, text):
    with pytest.warns(FedspanWarning, match="the derived 'v' has no value in row 2 of"):
        derive(v=text)


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        ({"v": "__import__('os').getcwd()"}, "cannot be read"),
        ({"v": "eval('1')"}, "does not know"),
        ({"v": "x.__class__()"}, "does not know"),
        ({"v": "scale(x)"}, "does not know"),
        ({"v": "2 + 2"}, "uses no column"),
        ({"v": "cut(x, 3)"}, "takes its breaks"),
        ({"v": "cut(x, c(0, 1, 2), 'a')"}, "needs 2 labels"),
        ({"v": "cut(x, c(0, 1)) + 1"}, "computes with text"),
        ({"v": "factor(g, labels = c('a', 'b'))"}, "need their levels"),
        ({"v": "x + " * 2000 + "x"}, "limit"),
        ({"x": "x / 12"}, "a new name"),
        ({"v": "u + 1", "u": "x"}, "before it is derived"),
        ({"v": "x", "V": "z"}, "letter case"),
        ({"v": 3}, "takes an expression"),
        (["v = x"], "names with their expressions"),
    ],
)
def test_what_is_outside_the_grammar_is_refused_before_a_file_is_read(texts, words):
    with pytest.raises(SettingError, match=words):
        Sites("absent.csv", derive=texts)


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        ({"Z": "x + 1"}, "already has a column 'z'"),
        ({"v": "zz + 1"}, "derive 'v', has no column 'zz'; did you mean 'z'"),
        ({"v": "g * 2"}, "row 2 of .* column 'g' holds numbers, but this cell does not"),
        ({"v": "x - a"}, "'x' stands beside a date, but is none"),
        ({"v": "b - (z + 45000)"}, "'z' stands beside a date"),
        ({"v": "pmin(a, x)"}, "'x' stands beside a date"),
        ({"v": "difftime(x, a)"}, "column 'x' holds dates, but this cell does not"),
    ],
)
def test_a_variable_that_does_not_fit_the_file_says_why(derive, texts, words):
    with pytest.raises(DataError, match=words):
        derive(**texts)


def test_dates_that_one_file_writes_as_numbers_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("start,end\n2024-01-31,2024-02-01\n")
    (tmp_path / "b.csv").write_text("start,end\n20240131,20240201\n")
    with pytest.raises(DataError, match="dates in some files and numbers in others"):
        Sites(sorted(tmp_path.glob("*.csv")), derive={"days": "end - start"}).load()


def test_a_codebook_comes_first(tmp_path):
    (tmp_path / "t.csv").write_text("sex,cm\n1,150\n2,999\n")
    sex = {"name": "sex", "categories": [{"value": 1, "label": "m"}, {"value": 2, "label": "w"}]}
    fields = [sex | {"type": "integer"}, {"name": "cm", "type": "number", "missingValues": ["999"]}]
    texts = {"woman": "sex == 'w'", "code": "sex == 2", "metres": "cm / 100"}
    files = Sites(
        tmp_path / "t.csv", features=list(texts), codebook={"fields": fields}, derive=texts
    )
    np.testing.assert_array_equal(files.load().columns["X"], [[0, 0, 1.5], [1, 1, np.nan]])


def test_the_columns_of_a_derived_outcome_are_no_features_unless_they_are_listed(path):
    texts = {"long": "days > 200", "years": "days / 365.25", "bmi": "w / h^2"}
    features = Sites(path, "site", "long", derive=texts).load().columns["X"]
    assert list(features) == ["age", "died", "h", "w", "bmi"]


@pytest.mark.parametrize(
    ("formula", "data"),
    [
        ("died ~ group + bmi", {"derive": DERIVE | {"unused": "absent + 1"}, "where": "bmi < 38"}),
        (f"died ~ {GROUP} + I(w / h^2)", {"where": "w / h^2 < 38"}),
    ],
)
def test_a_stored_model_equals_r_and_predicts_from_raw_rows(path, tmp_path, formula, data):
    fitted = FederatedGLM(formula=formula, family="binomial").fit(Sites(path, "site", **data))
    np.testing.assert_allclose(fitted.coef_table()["coef"], LOGISTIC, rtol=1e-6)
    fitted.save(tmp_path / "run")
    model, rows = fedspan.load(tmp_path / "run"), pd.DataFrame({"age": [60], "w": 80, "h": 2}, [7])
    risk = 1 / (1 + np.exp(-np.dot(LOGISTIC, [1, 1, 0, 20])))
    assert model.predict(rows) == pytest.approx([risk])
    assert list(rows) == ["age", "w", "h"]
    with pytest.raises(DataError, match="no column 'age'"):
        model.predict(rows.drop(columns="age"))


@pytest.mark.parametrize("from_file", [False, True])
def test_surv_takes_expressions(path, from_file):
    """R's coxph of the same formula, with strata(site)."""
    model = FederatedCox(
        "survival::Surv(days / 365.25, died == 1 & days < 380) ~ "
        f"relevel({GROUP}, ref='(50,65]') + is.na(w) + ifelse(is.na(w), 0, log(w, 2))"
    )
    rows = people()
    model.fit(Sites(path, "site")) if from_file else model.fit(rows, sites=rows["site"])
    expected = [-0.3103725986107, -0.3854398480641, 0.5157017236366, 0.0378249795994]
    np.testing.assert_allclose(model.coef_, expected, rtol=1e-5)
    first, second = model.predict(pd.DataFrame({"age": [40, 60], "w": [np.nan, 64]}))
    assert np.log(first / second) == pytest.approx(np.dot(expected, [1, 0, 1, -6]), abs=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["PersonalizedRegressor", "NeuralRegressor", "FederatedPCA"])
def test_other_models_derive_again_too(path, kind):
    settings = {"n_components": 1} if kind == "FederatedPCA" else {}
    if kind == "NeuralRegressor":
        module = pytest.importorskip("torch").nn.Linear(2, 1)
        settings = {"module": module, "rounds": 1, "lr": 0.1, "method": "FedAvg"}
    target = None if kind == "FederatedPCA" else "days"
    files = Sites(path, "site", target, ["metres2", "age"], derive=DERIVE)
    model, rows = getattr(fedspan, kind)(**settings).fit(files), people()[["age", "h"]]
    apply = model.transform if target is None else partial(model.predict, sites="0")
    ready = pd.DataFrame({"metres2": rows["h"] ** 2, "age": rows["age"]})
    np.testing.assert_array_equal(apply(rows), apply(ready))


def test_an_outcome_of_two_columns_and_a_spline_by_its_package():
    """R's lm of the same formula."""
    spline = "splines::ns(h, knots=1.7, Boundary.knots=c(1.5, 1.9))"
    model = FederatedGLM(formula=f"I(days / age) ~ {spline} + round(age / 10)").fit(people())
    expected = [8.355135028170, 0.401003813821, 0.399370503940, -0.771687013289]
    np.testing.assert_allclose(model.coef_table()["coef"], expected, rtol=1e-8)


def test_the_commands_derive_and_predict(cli, path, tmp_path):
    options = [part for name, text in DERIVE.items() for part in ("--derive", f"{name} = {text}")]
    options += ["--derive", "dead = died == 1", "--where", "bmi < 38", "--family", "binomial"]
    run, new, out = (tmp_path / name for name in ("run", "new.csv", "out.csv"))
    cli("glm", path, "--site", "site", "--formula", "dead ~ group + bmi", *options, "--out", run)
    new.write_text("age,w,h\n70,160,2\n")
    cli("predict", run, new, "--out", out)
    found = pd.read_csv(out)
    assert list(found) == ["age", "w", "h", "prediction"]
    risk = 1 / (1 + np.exp(-np.dot(LOGISTIC, [1, 0, 1, 40])))
    assert found["prediction"][0] == pytest.approx(risk)
