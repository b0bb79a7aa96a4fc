import json

import numpy as np
import pandas as pd
import pytest

from fedspan.core.errors import DataError, FedspanWarning, Refusal, SettingError
from fedspan.core.portable import class_id, from_json, to_json
from fedspan.core.scope import Scope
from fedspan.core.storage import plain_json
from fedspan.data.agreement import TABLE_PARTS, agree_schema
from fedspan.data.formula import Formula, FormulaEncoder
from fedspan.data.sites import Sites
from fedspan.engines import connect
from fedspan.estimators.inputs import table_source
from fedspan.regression.formulas import (
    FORMULA_EXCHANGES,
    agree_formula,
    formula_parts,
    measured,
    select,
)

ROW = np.arange(40)
TABLE = pd.DataFrame(
    {
        "x": np.round(10 + 9 * np.sin(ROW * 1.7), 1),
        "z": ROW * 7 % 11,
        "g": np.array(["b", "a", "c"])[ROW % 3],
        "h": np.array(["u", "v"])[ROW // 2 % 2],
        "k": ROW * 3 % 4,
        "y": 1.0 + ROW % 5,
    }
)

#: cos(row) %*% model.matrix(formula), from R 4. Its splines were given the same quantiles.
FROM_R = {
    "x*g": [1.5154293, 24.852817, 0.66749517, 0.24773053, 9.90191, 9.2125075],
    "g*h": [1.5154293, 0.66749517, 0.24773053, -0.14020742, -0.00043784105, -0.10951618],
    "g + x:g": [1.5154293, 0.66749517, 0.24773053, 5.7383995, 9.90191, 9.2125075],
    "0 + g + h": [0.60020358, 0.66749517, 0.24773053, -0.14020742],
    "g/h": [1.5154293, 0.66749517, 0.24773053, -0.0302534, -0.00043784105, -0.10951618],
    "(x+z+h)^2 - x:z": [1.5154293, 24.852817, 5.4392585, -0.14020742, 5.5543927, 1.7043878],
    "z:x + log(x) + I(x^2 + z) + I(-z^2/3)": [
        1.5154293, 4.5902655, 397.51356, -11.81014, 58.007858
    ],
    "relevel(factor(k), ref='2') + I(x > 10 & g != 'a')": [
        1.5154293, 0.6629657, -0.54992658, 0.992671, 0.17103939
    ],
    "poly(z,2,raw=TRUE):h + scale(x) + pmin(z, 4) + I(g %in% c('a','c'))": [
        1.5154293, 1.4860571, 3.1149347, 0.84793411, 3.7348707, 20.742525, 1.7043878, 14.687897
    ],
    "ns(log(x), knots=c(2,2.5), Boundary.knots=c(1,2.8))*h": [
        1.5154293, -0.011345556, 1.0364498, 0.46109952, -0.14020742, -1.0786673, 1.2184192,
        -0.16351648,
    ],
    "ns(x, df=3)": [1.5154293, 0.12372751, 0.84130882, 0.2813145],
    "bs(x, df=5)": [1.5154293, 0.37178646, 0.38984437, 0.27959629, 0.24201736, 0.72472004],
}  # fmt: skip


def agreed(text, table=TABLE, **options):
    formula = Formula(text)
    X, y = select(formula, table)
    sites = None if isinstance(X, Sites) else np.arange(len(X)) % 3
    with connect(table_source(X, sites, {"y": y}, complete=True)) as federation:
        kind = formula.target and formula.target_kind("number")
        schema = agree_schema(federation, kind, formula.categorical)
        before = federation.traffic.exchanges
        options = {"intercept": formula.intercept, "center": formula.intercept} | options
        encoder = agree_formula(federation, formula, schema, **{"reference": {}} | options)
        encoder = measured(federation, encoder)
        return encoder, federation.traffic.exchanges - before


def unscaled(encoder, table=TABLE):
    return encoder.transform(table) * encoder.scales + encoder.centers


@pytest.mark.parametrize("terms", FROM_R)
def test_the_matrix_is_that_of_r(terms):
    encoder, exchanges = agreed(f"y ~ {terms}")
    assert np.cos(ROW) @ unscaled(encoder) == pytest.approx(FROM_R[terms], rel=1e-6)
    assert exchanges <= FORMULA_EXCHANGES
    if encoder.intercept:
        assert encoder.transform(TABLE)[:, 1:].mean(axis=0) == pytest.approx(0, abs=1e-12)
    assert encoder.transform(TABLE)[:, encoder.intercept :].std(axis=0) == pytest.approx(1)


def test_names_terms_and_references():
    encoder, _ = agreed("y ~ C(G, ref='b')*x + I( x^2 ) + ns(z,df=2) + h", reference={"H": "v"})
    assert encoder.feature_names == [
        "intercept", "g=a", "g=c", "x", "I(x^2)", "ns(z, df = 2)1", "ns(z, df = 2)2", "h=u",
        "g=a:x", "g=c:x",
    ]  # fmt: skip
    assert encoder.terms["g:x"] == [8, 9]
    assert encoder.references == {"g": "b", "h": "v"}


@pytest.mark.parametrize(
    "spelling",
    ["C(k, 2)", "C(k, ref=“2”)", "C(k, Treatment(reference=2))", "C(k, contr.treatment(base='2'))"],
)
def test_other_spellings_of_a_reference(spelling):
    assert agreed(f"y ~ {spelling}")[0].feature_names[1:] == ["k=0", "k=1", "k=3"]


def test_a_dot_stands_for_all_other_columns():
    names = agreed("y ~ . - z + C(k, ref=1)")[0].feature_names
    assert names == ["intercept", "x", "g=b", "g=c", "h=v", "k=0", "k=2", "k=3"]
    assert agreed("y ~ .^2", TABLE[["x", "z", "y"]])[0].feature_names[1:] == ["x", "z", "x:z"]


def test_plain_columns_cost_no_exchange():
    assert agreed("y ~ x + g + C(k) + offset(log(x))")[1] == 0
    assert agreed("y ~ 1")[0].transform(TABLE).tolist() == [[1.0]] * 40


def test_a_model_without_its_own_intercept_is_coded_as_with_one():
    assert agreed("y ~ g", intercept=False, center=True)[0].feature_names == ["g=b", "g=c"]


def test_offsets_and_computed_outcomes():
    encoder, _ = agreed("log(y) ~ g + offset(log(x)) + offset(z)")
    assert encoder.offset(TABLE) == pytest.approx(np.log(TABLE.x) + TABLE.z)
    assert encoder.outcome(TABLE.y).tolist() == np.log(TABLE.y).tolist()
    assert (encoder.target.name, encoder.target.mean) == ("log(y)", pytest.approx(np.log(120) / 5))
    assert agreed("y > 3 ~ x")[0].target.counts == (24, 16)
    assert agreed("I(g == 'a') ~ x")[0].outcome(TABLE.g).tolist() == (TABLE.g == "a").tolist()


def test_any_name_can_be_used():
    names = {"x": "ph.ecog", "z": "dose (mg)", "g": "class", "h": "größe", "k": "none"}
    table = TABLE.rename(columns=names)
    encoder, _ = agreed("y ~ log(ph.ecog) + sqrt(`dose (mg)`) + class + größe + none", table)
    assert unscaled(encoder, table)[:, 2] == pytest.approx(np.sqrt(TABLE.z))
    assert encoder.feature_names[2:] == ["sqrt(dose (mg))", "class=b", "class=c", "größe=v", "none"]


def test_a_large_mean_costs_no_digits():
    table = TABLE.assign(x=TABLE.x + 1e9)
    assert agreed("y ~ I(2*x)", table)[0].scales[1] == pytest.approx(2 * TABLE.x.std(ddof=0))


def test_files_are_read_and_dropped_by_the_formulas_columns_only(tmp_path):
    TABLE.assign(z=np.where(ROW < 9, np.nan, 1), x=TABLE.x.mask(ROW == 0)).to_csv(
        tmp_path / "t.csv", index=False
    )
    encoder, _ = agreed("y ~ log(x) + g", Sites(tmp_path / "t.csv", site="k"))
    assert (encoder.schema.names, encoder.schema.rows) == (["x", "g"], 39)


def test_it_survives_a_request_and_a_run_folder():
    encoder, _ = agreed("log(y) ~ ns(x, df=3) * g")
    sent = from_json(json.loads(json.dumps(to_json(encoder))))
    stored = FormulaEncoder.from_json(json.loads(json.dumps(encoder.to_json())))
    assert sent == stored == encoder
    assert np.array_equal(stored.transform(TABLE), encoder.transform(TABLE))


def test_a_site_takes_no_other_formula_than_its_plans():
    encoder, _ = agreed("y ~ x")
    request = plain_json(to_json(encoder, class_id))
    assert Scope({**TABLE_PARTS, **formula_parts(Formula("y ~ x"))}, 1).build(request) == encoder
    with pytest.raises(Refusal, match="formula"):
        Scope({**TABLE_PARTS, **formula_parts(Formula("y ~ z"))}, 1).build(request)


def test_an_unknown_level_counts_as_an_average_one():
    encoder, _ = agreed("y ~ g")
    with pytest.warns(FedspanWarning, match="not fitted on"):
        assert encoder.transform(pd.DataFrame({"g": ["d"]}))[0] == pytest.approx([1, 0, 0])


def test_an_undefined_value_can_be_left_unchecked():
    encoder, _ = agreed("y ~ log(x) + offset(sqrt(x))")
    rows = pd.DataFrame({"x": [-1.0, 4.0]})
    assert np.isnan(encoder.transform(rows, checked=False)[:, 1]).tolist() == [True, False]
    np.testing.assert_array_equal(encoder.offset(rows, checked=False), [np.nan, 2])
    with pytest.raises(DataError, match="is undefined"):
        encoder.offset(rows)


def test_specials():
    formula = Formula(
        "Surv(a, b, s == 2) ~ strata(g, h) + x + cluster(id) + (1 + x | `my site`) - 1",
        ("Surv", "strata", "cluster", "|"),
    )
    assert [factor.column for factor in formula.outcome] == ["a", "b", None]
    assert (formula.target, formula.columns, formula.intercept) == ("s", ["x"], False)
    assert [formula.named(n) for n in ("strata", "cluster", "|")] == [
        ["g", "h"], ["id"], ["my site"]
    ]  # fmt: skip
    assert formula.random == "1 + x"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ print(x)", "does not know"),
        ("y ~ x.sum()", "does not know"),
        ("y ~ I(log(x).real)", "cannot be read"),
        ("y ~ I(x[0])", "not made of"),
        ("y ~ I([x for x in z])", "cannot be read"),
        ("y ~ log(*x)", "not made of"),
        ("y ~ {x + 1}", "cannot be read"),
        ("y ~ I(1 < x < 3)", "not made of"),
        ("y ~ sqrt(x, 2)", "sqrt takes x"),
        ("y ~ I(3)", "no column"),
        ("y ~ C()", "no column"),
        ("y ~ x^2", "write I"),
        ("y ~ 2*x", "inside I"),
        ("y ~ x > 2", "inside I"),
        ("y ~ blood pressure", "backticks"),
        ("y ~ 2nd", "backticks"),
        ("y ~ x +", "out of place"),
        ("y ~ (x", "never closed"),
        ("y ~ x)", "out of place"),
        ("y ~ log(.)", "all other columns"),
        ("y ~", "one ~"),
        ("y ~ x ~ z", "one ~"),
        ("y ~ log(y)", "both sides"),
        ("ns(y, df=2) ~ x", "a column or computed"),
        ("cbind(a, b) ~ x", "share of successes"),
        ("y ~ poly(x, 2)", "raw=TRUE"),
        ("y ~ ns(x)", "df or knots"),
        ("y ~ ns(x, df=1e9)", "whole number"),
        ("y ~ x:offset(z)", "offset inside"),
        ("y ~ x + strata(g)", "Cox"),
        ("y ~ x + (1 | site)", "mixed"),
        ("y ~ (a+b+c+d+e+f+g+h)^6", "limit"),
        ("y ~ (a+b)^99999", "whole number"),
        ("y ~ " + "*".join(f"x{n}" for n in range(40)), "limit"),
        ("y ~ I(" + "-" * 500 + "x)", "limit"),
        ("y ~ " + "x + " * 2000 + "x", "limit"),
        (7, "must be text"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_is_outside_the_grammar_is_refused(text, message):
    with pytest.raises(SettingError, match=message):
        Formula(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ log(z)", r"row (0|11|22|33): log\(z\) is undefined"),
        ("y ~ I(log(z - 1) > 0)", "is undefined"),
        ("y ~ log(g)", "which is a category"),
        ("y ~ C(g, ref='d')", "no level 'd'"),
        ("y ~ ns(k, df=8)", "fewer df"),
        ("y ~ xx", "did you mean 'x'"),
    ],
)
def test_what_the_data_cannot_give_is_refused(text, message):
    with pytest.raises((DataError, SettingError), match=message):
        agreed(text)
