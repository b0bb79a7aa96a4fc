import warnings
from contextlib import nullcontext

import pandas as pd
import pytest

from fedspan import FederatedGLM, Sites, Study
from fedspan.core.errors import DataError, FedspanWarning, SettingError

ROWS = """site;age;sex;blood pressure;smoker;seen;dx;usual
a;17;male;120,5;yes;2023-12-31;007;120
a;18;Female;;no;2024-01-01 09:30;250;120
a;40;female;140,5;Y;2024-06-30;007;150
b;;male;150;N;;E11;140
b;65;;90;no;2025-01-01;250;100
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "t.csv").write_text(ROWS)
    return lambda where, **more: Sites(tmp_path / "t.csv", "site", where=where, **more).load()


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("age >= 18", [1, 2, 4]),
        ("18 <= AGE < 65", [1, 2]),
        ("age between 18 and 40 AND sex = 'female'", [1, 2]),
        ("age not between 18 and 40", [0, 4]),
        ("not age >= 18", [0]),
        ("age≥18 & !(sex == “male”)", [1, 2]),
        ("age < 18 or age > 60 and site == 'b'", [0, 4]),
        ("age > 17 and age < 20 or site == 'b' or age == 17", [0, 1, 3, 4]),
        ("(age < 18 or age > 60) and site <> 'b'", [0]),
        ("age > 60 or sex == 'male'", [0, 3, 4]),
        ("sex != 'male'", [1, 2]),
        ("age is missing", [3]),
        ("sex is not null and age in (17, 65)", [0]),
        ("`blood pressure` > 140.25", [2, 3]),
        ("`blood pressure` > usual", [0, 3]),
        ("smoker == 1", [0, 2]),
        ("smoker == 'no'", [1, 3, 4]),
        ("seen >= '2024-01-01' and seen <= 2024-06-30", [1, 2]),
        ("seen == '2024-01-01'", [1]),
        ("dx not in ['007', 'E11']", [1, 4]),
        ("dx == 250", [1, 4]),
        ("age > -1e1", [0, 1, 2, 4]),
        ("`blood pressure` / usual^0.5 > 11.4", [2, 3]),
        ("floor(age / 10) in (1, 6) and !is.na(sex)", [0, 1]),
        ("age + 1 between 19 and 41", [1, 2]),
        ("seen - 2024-01-01 > 180", [2, 4]),
        ("cut(age, c(0, 17, 64, Inf)) == '(17,64]'", [1, 2]),
    ],
)
def test_the_rows_that_a_filter_keeps(load, where, rows):
    assert sorted(load(where).order) == rows


@pytest.mark.parametrize(
    "where",
    [
        "__import__('os').getcwd() == 1",
        "age.__class__.mro() > 1",
        "age + 1",
        "age == 17 or 18",
        "age >",
        "age",
        "1 < 2",
        "age > 1,5",
        "sex == 'male",
        "@limit > 1",
        "",
        "(" * 31 + "age > 1" + ")" * 31,
        "age > 1 and " * 1000 + "age > 1",
        18,
    ],
)
def test_what_is_outside_the_grammar_is_refused_before_a_file_is_read(where):
    with pytest.raises(SettingError, match="where"):
        Sites("absent.csv", where=where)


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("agee > 1", "did you mean 'age'"),
        ("sex == male", "put a text in quotes"),
        ("sex > 'f'", "list the levels"),
        ("sex > 1", "row 2 of .* column 'sex'"),
    ],
)
def test_a_filter_that_does_not_fit_the_file_says_why(load, where, words):
    with pytest.raises(DataError, match=words):
        load(where)


def test_a_text_that_no_row_holds_gets_a_warning(load):
    with pytest.warns(FedspanWarning, match="'mael' in column 'sex'"):
        load("sex != 'mael'")


@pytest.mark.parametrize("other", [["F", "M"], ["W", "Male"], ["F", "F"]])
def test_a_site_that_spells_the_word_otherwise_is_not_lost(tmp_path, other):
    table = pd.DataFrame(
        {"site": list("aabbcc"), "sex": ["Female", "Male", *other, "male", "Male"]}
    )
    table.to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(DataError, match=r"no row of 'b' holds.*found '[FM]") as refused:
        Sites(path, "site", where="sex == 'Female'").load()
    assert "found" not in refused.value.public and f"'{other[0]}'" not in refused.value.public
    with warnings.catch_warnings(action="error"):
        both = Sites(path, "site", where=f"sex in ('Female', '{other[0]}')").load()
        meant = Sites(path, "site", where=f"sex == 'Female' and sex != '{other[0]}'").load()
    assert sorted(both.names) == ["a", "b"] and list(meant.names) == ["a"]


def test_a_site_with_none_of_the_labels_that_the_others_share_is_not_lost(tmp_path):
    sexes = [*["Female", "Male"] * 2, "Weiblich", "Herr", "divers"]
    pd.DataFrame({"site": list("aaccbbb"), "sex": sexes}).to_csv(path := tmp_path / "t.csv")
    with pytest.raises(DataError, match="no row of 'b' holds") as refused:
        Sites(path, "site", where="sex == 'Female'").load()
    assert "Weiblich" not in refused.value.public
    assert len(Sites(path, "site", where="sex in ('Female', 'Weiblich')").load().names) == 3


@pytest.mark.parametrize(
    ("at_b", "where", "is_refused"),
    [
        (["current", "former smoker", "never"], "smoker in ('current', 'former')", True),
        (["current", "former", "never"], "smoker not in ('current', 'fromer')", True),
        (["current", "former smoker", "former"], "smoker in ('current', 'former')", False),
        (["c", "current?", "never"], "smoker in ('current', 'c', 'former')", False),
    ],
)
def test_each_word_of_a_list_is_looked_for(tmp_path, at_b, where, is_refused):
    table = pd.DataFrame({"site": list("aaabbb"), "smoker": ["current", "former", "never", *at_b]})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(DataError, match="spell it otherwise") if is_refused else nullcontext():
        assert len(Sites(path, "site", where=where).load().names) == 2


@pytest.mark.parametrize("secure", [True, False])
def test_a_coordinator_is_told_that_a_word_lost_a_site(tmp_path, secure):
    for site, sexes in enumerate([*[["Female", "Male"]] * 3, ["Weiblich", "Herr"]]):
        table = pd.DataFrame({"sex": sexes * 20, "x": range(40)}).eval("y = (x + 1) ** 0.5")
        table.to_csv(tmp_path / f"{site}.csv", index=False)
    analysis = {"name": "a", "model": "FederatedGLM", "settings": {"formula": "y ~ x"}}
    plan = {"secure": secure, "data": {"where": "sex == 'Female'"}, "analysis": [analysis]}
    with pytest.warns(FedspanWarning) as caught:
        Study(plan).run(sorted(tmp_path.glob("*.csv")))
    said = " ".join(str(each.message) for each in caught)
    assert "leaves no row at 1 of the sites" in said and "Weiblich" not in said


def test_a_site_with_other_levels_altogether_gets_only_a_warning(tmp_path):
    table = pd.DataFrame({"site": list("aabbb"), "ward": ["ICU", "eyes", "skin", "day", "bones"]})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.warns(FedspanWarning, match="no row of 'b' holds"):
        assert list(Sites(path, "site", where="ward == 'ICU'").load().names) == ["a"]


def test_f_is_not_false_in_a_column_of_zeros_and_ones(tmp_path):
    table = pd.DataFrame({"sex": [0, 1, 1, 0], "ill": [True, False] * 2, "y": [1, 2, 4, 8]})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(
        DataError, match="'sex' is compared with 'F', but the data has only numbers"
    ):
        Sites(path, where="sex == 'F'").load()
    with pytest.raises(SettingError, match="'sex' has no level 'F'"):
        FederatedGLM(formula="y ~ I(sex == 'F')").fit(table)
    assert list(Sites(path, where="ill == 'F'").load().order) == [1, 3]


def test_every_row_is_accounted_for(load):
    data = load("age >= 18 and site == 'a'", features=["blood pressure"], complete=True)
    assert {why: rows for why, rows in data.dropped.items() if rows} == {
        "not meeting the filter": 3,
        "missing features": 1,
    }
    assert data.dropped_by_site == {
        "a": {"not age >= 18": 1, "missing 'blood pressure'": 1},
        "b": {"unknown whether age >= 18": 1, "not site == 'a'": 1},
    }
    assert (data.names, data.empty) == (("a",), ())


def test_a_command_filters_its_training_and_test_rows(cli, tmp_path):
    frame = pd.DataFrame({"s": ["a", "b"] * 40, "x": range(80)})
    frame["y"] = frame["x"].where(frame["x"] >= 20, 1000) + frame["x"] % 3
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    frame[20:].to_csv(cut := tmp_path / "cut.csv", index=False)
    common = ("--site", "s", "--target", "y", "--overwrite", "--out", tmp_path / "run")
    filtered = cli("fit", path, "--test", path, "--where", "x >= 20", *common)
    assert "Dropped 20 rows for not meeting the filter" in filtered.out
    assert (
        filtered.out.splitlines()[:8]
        == cli("fit", cut, "--test", cut, *common).out.splitlines()[:8]
    )
