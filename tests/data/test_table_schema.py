"""Each property of a Frictionless Table Schema is applied, or is refused where it would matter."""

import json

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from fedspan import FederatedGLM, Sites
from fedspan.core.errors import DataError, FedspanWarning, SettingError

DAY, HOUR = pd.Timedelta(days=1), pd.Timedelta(hours=1)


@pytest.fixture
def read(tmp_path):
    """The values that a field gives to these cells. Gaps are None."""

    def values(field, cells, features=("v",), **options):
        pd.DataFrame({"v": cells, "other": 1.5}).to_csv(tmp_path / "t.csv", index=False)
        codebook = {"fields": [{"name": "v", **field}]}
        data = Sites(tmp_path / "t.csv", features=features, codebook=codebook, **options).load()
        return [None if pd.isna(value) else value for value in data.columns["X"].iloc[:, 0]]

    return values


@pytest.fixture
def check(tmp_path, cli):
    def listing(codebook, text):
        (tmp_path / "t.csv").write_text(text)
        (tmp_path / "book.json").write_text(json.dumps(codebook))
        outcome = cli("check", tmp_path / "t.csv", "--codebook", tmp_path / "book.json", "--json")
        return json.loads(outcome.out)["files"][0] | {"code": outcome.code}

    return listing


def number(**properties):
    return {"type": "number", **properties}


@pytest.mark.parametrize(
    ("field", "cells", "meant"),
    [
        (number(groupChar="."), ["1.037", "2.000", "999"], [1037, 2000, 999]),
        (number(groupChar=".", decimalChar=","), ["1.234.567,5", "-0,25"], [1234567.5, -0.25]),
        (number(groupChar=","), ["1,037", "12,34,567.5", "1.5E3"], [1037, 1234567.5, 1500]),
        (number(groupChar=" ", decimalChar=","), ["1 037,5", "2\xa0000"], [1037.5, 2000]),
        ({"type": "integer", "groupChar": "'"}, ["1'037", ""], [1037, None]),
        (number(decimalChar=","), ["1,037", "2,500"], [1.037, 2.5]),
        (number(decimalChar="·"), ["1·037"], [1.037]),
        (number(bareNumber=False), ["95%", "€95", "EUR 9.5", "Rs.95"], [95, 95, 9.5, 95]),
        (number(bareNumber=False), ["-$5", "$-5", "$.5", "-.5", "3 m²"], [-5, -5, 0.5, -0.5, 3]),
        (number(bareNumber=False, missingValues=["<5"]), ["<5", "5 mg"], [None, 5]),
        (number(groupChar=".", missingValues=["99"]), ["99.000", "99"], [99000, None]),
        (number(groupChar=".", missingValues=["9.000"]), ["9.000", "9", "9000"], [None, 9, None]),
        (number(groupChar=".", constraints={"maximum": "2.000"}), ["1.999"], [1999]),
        ({"type": "integer", "groupChar": ".", "categories": [1, 1000]}, ["1.000"], ["1000"]),
        ({"type": "time"}, ["15:00:00", "06:30"], [15 * HOUR, 6.5 * HOUR]),
        (
            {"type": "time", "format": "%Hh%M", "constraints": {"minimum": "08h00"}},
            ["09h30"],
            [9.5 * HOUR],
        ),
        (
            {"type": "duration", "constraints": {"maximum": "P2Y"}},
            ["P1DT12H", "PT90M", "P1Y"],
            [1.5 * DAY, 1.5 * HOUR, 365.25 * DAY],
        ),
        (
            {"type": "yearmonth", "constraints": {"minimum": "2020-01"}},
            ["2024-03"],
            [pd.Timestamp("2024-03-01")],
        ),
        ({"type": "date", "format": "%b %Y"}, ["Mar 2024"], [pd.Timestamp("2024-03-01")]),
        (
            {"type": "date", "format": "%d/%m/%Y", "constraints": {"minimum": "01/02/2024"}},
            ["01/02/2024"],
            [pd.Timestamp("2024-02-01")],
        ),
        (
            {"type": "datetime", "format": "%FT%T%z"},
            ["2024-01-26T15:00:00+0100"],
            [pd.Timestamp("2024-01-26 14:00")],
        ),
        ({"type": "list", "itemType": "integer"}, ["1,2", "3"], ["1,2", "3"]),
        ({"type": "boolean", "trueValues": ["2"], "falseValues": ["1"]}, ["1", "2"], [0, 1]),
        ({"type": "string", "constraints": {"pattern": r"\w+ \d"}}, ["Zürich 1"], ["Zürich 1"]),
        ({"categories": [{"value": 1, "label": "N/A"}, 2]}, ["1", "N/A"], ["N/A (1)"] * 2),
    ],
)
def test_a_field_is_read_as_the_standard_says(read, field, cells, meant):
    assert read(field, cells) == meant


@pytest.mark.parametrize(
    ("field", "cell", "problem"),
    [
        (number(groupChar="."), "1.5", "is not a number"),
        (number(groupChar="."), "0.125", "is not a number"),
        (number(bareNumber=True), "95%", "is not a number"),
        (number(bareNumber=False), "120/80", "is not a number"),
        (number(constraints={"exclusiveMinimum": 0, "minimum": -1}), "0", "is not above 0"),
        (number(constraints={"exclusiveMaximum": 9}), "9", "is not below 9"),
        ({"type": "date", "format": "%d/%m/%Y"}, "01/13/2024", "is not a date"),
        ({"type": "time"}, "25:00:00", "is not a time"),
        ({"type": "time", "constraints": {"maximum": "18:00:00"}}, "19:00", "maximum of 18:00:00"),
        ({"type": "duration"}, "P", "is not a duration"),
        ({"type": "boolean", "trueValues": ["1"], "falseValues": ["2"]}, "0", "not yes or no"),
        ({"type": "boolean", "constraints": {"enum": [True]}}, "no", "is not one of '1'"),
        ({"categories": ["a", "b"], "constraints": {"enum": ["a"]}}, "b", "is not one of 'a'"),
        (number(categories=[1, 9], constraints={"maximum": 5}), "9", "above its maximum"),
        ({"type": "string", "constraints": {"pattern": "[A-Z]+"}}, "ABc", "does not match"),
        ({"type": "string", "constraints": {"minLength": 3}}, "ab", "is shorter"),
        ({"type": "string", "constraints": {"maxLength": 1}}, "ab", "is longer"),
        ({"type": "string", "format": "email"}, "nobody", "format 'email'"),
    ],
)
def test_a_cell_that_breaks_a_rule_stops_the_fit(read, field, cell, problem):
    with pytest.raises(DataError, match=f"row 2 of .* column 'v' .*{problem}"):
        read(field, [cell])


@pytest.mark.parametrize(
    ("field", "named"),
    [
        ({"type": "object", "constraints": {"jsonSchema": {}}}, "jsonSchema"),
        ({"type": "array", "constraints": {"minLength": 2}}, "minLength"),
        ({"type": "string", "constraints": {"pattern": "[a-z-[aeiou]]"}}, "pattern"),
        ({"type": "string", "constraints": {"pattern": r"\i\c*"}}, "pattern"),
        ({"type": "integer", "trueValues": ["1"]}, "trueValues"),
        ({"groupChar": "."}, "groupChar"),
        (number(format="currency"), "currency"),
        ({"type": "date", "format": "%Q"}, "%Q"),
    ],
)
def test_what_cannot_be_applied_stops_only_an_analysis_of_that_field(read, check, field, named):
    assert read(field, ["1"], features=["other"]) == [1.5]
    with pytest.raises(SettingError, match=f"field 'v' .*{named}"):
        read(field, ["1"])
    (unchecked,) = check({"fields": [{"name": "v", **field}]}, "v,w\n1,2\n")["unchecked"]
    assert named in unchecked


def test_a_site_may_write_its_numbers_in_its_own_way(read):
    german = number(groupChar=".", decimalChar=",")
    assert read(german, ["1.037"], decimal="point") == [1.037]
    assert read(german, ["$1,037.5"], mapping={"v": {"groupChar": ",", "bareNumber": False}}) == [
        1037.5
    ]


def test_numbers_that_a_file_stores_as_numbers_have_no_groups(tmp_path):
    frame = pd.DataFrame({"v": [1.037, 2500.0]})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    for name in ("t.parquet", "t.xlsx"):
        source = Sites(tmp_path / name, codebook={"fields": [number(name="v", groupChar=".")]})
        assert source.load().columns["X"]["v"].tolist() == [1.037, 2500]


@pytest.mark.parametrize(
    ("field", "own", "words"),
    [
        (number(), {"format": "%d.%m.%Y"}, "cannot be applied"),
        ({"type": "date"}, {"groupChar": "."}, "cannot be applied"),
        ({"type": "string"}, {"format": "email"}, "no numbers or dates"),
        ({"type": "boolean"}, {"codes": {"9": "no"}, "missingValues": ["9"]}, "both"),
    ],
)
def test_a_mapping_that_would_do_nothing_is_refused(field, own, words):
    with pytest.raises(SettingError, match=words):
        Sites("t.csv", codebook={"fields": [{"name": "v", **field}]}, mapping={"v": own})


def test_check_holds_a_file_to_its_keys(check):
    codebook = {
        "fields": [{"name": name, "type": "integer"} for name in "abc"],
        "primaryKey": ["a", "b"],
        "uniqueKeys": [["c"]],
        "foreignKeys": [{"fields": "c", "reference": {"resource": "wards", "fields": "id"}}],
    }
    found = check(codebook, "a,b,c\n1,1,\n1,2,\n1,2,7\n2,,7\n")
    assert [(d["row"], d["column"], d["problem"]) for d in found["departures"]] == [
        (4, "a", "repeats an earlier row's, together with 'b'"),
        (5, "b", "is empty, but required"),
        (5, "c", "repeats an earlier row's"),
    ]
    assert found["unchecked"] == ["the foreign key of 'c'"]


@pytest.mark.parametrize(
    ("match", "passing"),
    [
        ("exact", ["ab"]),
        ("equal", ["ab", "ba"]),
        ("subset", ["ab", "ba", "abc"]),
        ("superset", ["ab", "ba", "a"]),
        ("partial", ["ab", "ba", "abc", "a"]),
    ],
)
def test_check_holds_a_file_to_fields_match(check, match, passing):
    codebook = {"fields": [{"name": "a"}, {"name": "b"}], "fieldsMatch": match}
    files = {h: f"{','.join(h)}\n{','.join('1' * len(h))}\n" for h in ("ab", "ba", "abc", "a")}
    assert [header for header in files if check(codebook, files[header])["code"] == 0] == passing


def test_a_resources_dialect_is_applied_or_refused(tmp_path):
    (tmp_path / "t.csv").write_text("v,w\n-1,1\n2,1\n")
    resource = {"schema": {"fields": [number(name="v")]}}
    source = Sites(tmp_path / "t.csv", codebook=resource | {"dialect": {"nullSequence": "-1"}})
    np.testing.assert_array_equal(source.load().columns["X"]["v"], [np.nan, 2])
    with pytest.raises(SettingError, match="header"):
        Sites("t.csv", codebook=resource | {"dialect": {"header": False}})
    with pytest.warns(FedspanWarning, match="--encoding"):
        Sites("t.csv", codebook=resource | {"encoding": "cp1250"})


@pytest.mark.parametrize(
    "field",
    [
        {"type": "boolean"},
        {"categories": [{"value": 0, "label": "alive"}, {"value": 1, "label": "dead"}]},
    ],
)
def test_a_labelled_outcome_means_the_same_at_every_site(tmp_path, field):
    random = np.random.default_rng(0)
    x = random.normal(size=200)
    dead = (x + random.logistic(size=200) > 0).astype(float)
    for site, rows, labels in (("n", slice(100), (0, 1)), ("s", slice(100, None), (1, 0))):
        frame = pd.DataFrame({"x": x[rows], "y": np.abs(labels[0] - dead[rows])})
        named = {"y": dict(zip(labels, ("alive", "dead"), strict=True))}
        pyreadstat.write_sav(frame, str(tmp_path / f"{site}.sav"), variable_value_labels=named)
    book = {"fields": [{"name": "y", **field}]}
    source = Sites([tmp_path / "n.sav", tmp_path / "s.sav"], target="y", codebook=book)
    fitted = FederatedGLM(family="binomial", positive="dead").fit(source)
    pooled = FederatedGLM(family="binomial").fit(x[:, None], dead)
    np.testing.assert_allclose(fitted.coef_, pooled.coef_)


def test_two_columns_of_one_name_fail_only_an_analysis_that_uses_it(tmp_path):
    (tmp_path / "t.csv").write_text("note,x,note\na,1,b\nc,2,d\n")
    for options in ({"features": ["x"]}, {"drop": ["note"]}):
        assert Sites(tmp_path / "t.csv", **options).load().columns["X"].columns.tolist() == ["x"]
    for options in ({}, {"features": ["Note"]}, {"features": ["x"], "where": "note == 'a'"}):
        with pytest.raises(DataError, match="two columns called 'note'"):
            Sites(tmp_path / "t.csv", **options).load()
