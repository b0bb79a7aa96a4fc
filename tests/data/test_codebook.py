import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from fedspan import FederatedGLM, Sites
from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.core.portable import from_json, to_json

SEX = [{"value": 0, "label": "female"}, {"value": 1, "label": "male"}]
CODEBOOK = {
    "missingValues": ["", "-99"],
    "fields": [
        {"name": "age", "type": "integer", "constraints": {"minimum": 18, "required": True}},
        {"name": "sex", "type": "integer", "categories": SEX},
        {"name": "smoker", "type": "string", "categories": ["never", "former", "current"]},
        {"name": "temp", "type": "number", "unit": "°C", "constraints": {"maximum": 43}},
        {"name": "ill", "type": "boolean"},
    ],
}
OWN = """
[sex]
name = "Geschlecht"
codes = {1 = "male", 2 = "female"}
[smoker]
codes = {nie = "never", "früher" = "former", ja = "current"}
missingValues = ["k. A."]
[temp]
unit = "°F"
factor = 0.5555555555555556
offset = -17.77777777777778
"""
REDCAP = """\
"Variable / Field Name","Form Name","Section Header","Field Type","Field Label","Choices, Calculations, OR Slider Labels","Field Note","Text Validation Type OR Show Slider Number","Text Validation Min","Text Validation Max",Identifier?,"Required Field?"
record_id,base,,text,"Record ID",,,,,,,
intro,base,,descriptive,"Welcome",,,,,,,
weight,base,,text,"<b>Weight</b>",,kg,number_1dp,30,250,,y
arm,base,,radio,Arm,"2, Drug, high dose | 1, Placebo",,,,,,
seen,base,,text,Seen,,,date_dmy,2020-01-01,today,,
pain,base,,checkbox,Pain,"1, Head | 2, Back",,,,,,
ill,base,,yesno,Ill?,,,,,,,
"""  # noqa: E501


def patients(seed, rows=120):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": random.integers(18, 90, rows), "sex": random.integers(0, 2, rows)})
    frame["smoker"] = random.choice(["never", "former", "current"], rows)
    frame["temp"] = random.normal(37, 1, rows).round(1)
    frame["ill"] = (random.logistic(size=rows) + frame["sex"] > 0.5).astype(int)
    frame.loc[:2, ["smoker", "temp"]] = np.nan
    return frame


@pytest.fixture
def study(tmp_path):
    """Two sites' files, of which the south's is written in its own way, and the rows meant."""
    north, south = patients(0), patients(1)
    north.astype(object).fillna(-99).to_csv(tmp_path / "north.csv", index=False)
    own = south.assign(sex=2 - south["sex"], temp=south["temp"] * 1.8 + 32)
    german = {"never": "nie", "former": "Früher", "current": "ja", np.nan: "k. A."}
    own = own.assign(smoker=own["smoker"].map(german), ill=own["ill"].map({0: "nein", 1: "ja"}))
    own = own.rename(columns={"sex": "Geschlecht"}).fillna(-99)
    own.to_csv(tmp_path / "south.csv", index=False, sep=";", decimal=",")
    (tmp_path / "south.toml").write_text(OWN)
    mapping = Sites("x", codebook=CODEBOOK, mapping=tmp_path / "south.toml").mapping
    (tmp_path / "book.json").write_text(json.dumps(CODEBOOK | {"sites": {"south": mapping}}))
    return pd.concat([north, south], ignore_index=True)


def test_a_mapped_site_gives_the_pooled_fit(study, tmp_path):
    files = [tmp_path / "north.csv", tmp_path / "south.csv"]
    source = Sites(files, target="ill", codebook=tmp_path / "book.json")
    assert from_json(json.loads(json.dumps(to_json(source)))) == source
    table = FederatedGLM(family="binomial").fit(source).coef_table()
    levels = ["never", "former", "current"]
    study["smoker"] = pd.Categorical(study["smoker"], levels)
    pooled = smf.logit("ill ~ age + sex + smoker + temp", study).fit(disp=0).params
    names = {"sex=male": "sex", "smoker=former": "smoker[T.former]", "temp": "temp"}
    found = table.iloc[:, 0][list(names)]
    np.testing.assert_allclose(found, pooled[list(names.values())], rtol=1e-6)


def test_a_sites_own_mapping_equals_the_one_in_the_codebook(study, tmp_path):
    listed = Sites(tmp_path / "south.csv", codebook=tmp_path / "book.json")
    own = Sites(tmp_path / "south.csv", codebook=CODEBOOK, mapping=tmp_path / "south.toml")
    pd.testing.assert_frame_equal(own.load().columns["X"], listed.load().columns["X"])


def test_sites_in_one_file_each_get_their_mapping(tmp_path):
    (tmp_path / "t.csv").write_text("s,sex,temp\na,1,37\nB,1,3.7\na,0,36\nB,2,3.6\n")
    own = {"sex": {"codes": {"1": 0, "2": 1}}, "temp": {"factor": 10}}
    X = (
        Sites(tmp_path / "t.csv", "s", codebook=CODEBOOK | {"sites": {"b": own}})
        .load()
        .columns["X"]
    )
    assert X.to_numpy().tolist() == [["male", 37], ["female", 37], ["female", 36], ["male", 36]]


def test_a_mapping_for_no_site_gets_a_warning(study, tmp_path):
    source = Sites(tmp_path / "north.csv", target="age", codebook=tmp_path / "book.json")
    with pytest.warns(FedspanWarning, match="maps site 'south'"):
        FederatedGLM().fit(source)


def test_predictions_are_made_through_the_codebook(study, tmp_path, cli):
    files, run = [tmp_path / "north.csv", tmp_path / "south.csv"], tmp_path / "run"
    options = ("--target", "age", "--drop", "smoker,temp", "--codebook", tmp_path / "book.json")
    assert cli("glm", *files, *options, "--out", run).code == 0
    assert cli("predict", run, files[1], "--out", tmp_path / "p.csv").code == 0
    written = pd.read_csv(tmp_path / "p.csv", sep=";", decimal=",")
    pooled = smf.ols("age ~ sex + ill", study).fit().fittedvalues[120:]
    np.testing.assert_allclose(written["prediction"], pooled)
    assert set(written["Geschlecht"]) == {1, 2}


DEPARTING = (
    "age,sex,temp,ill,extra\n17,1,37,1,a\n20.5,2,warm,0,a\n,Male,44,maybe,a\n30,0,-99.0,no,a\n"
)


def test_check_lists_every_departure_by_row(tmp_path, cli):
    (tmp_path / "t.csv").write_text(DEPARTING)
    (tmp_path / "book.json").write_text(json.dumps(CODEBOOK))
    command = ("check", tmp_path / "t.csv", "--codebook", tmp_path / "book.json")
    (listing,) = json.loads(cli(*command, "--json").out)["files"]
    assert [tuple(departure.values()) for departure in listing["departures"]] == [
        (2, "age", "17", "is below its minimum of 18"),
        (3, "age", "20.5", "is not a whole number"),
        (3, "sex", "2", "is not one of '0', '1'"),
        (3, "temp", "warm", "is not a number"),
        (4, "age", "", "is empty, but required"),
        (4, "temp", "44", "is above its maximum of 43 °C"),
        (4, "ill", "maybe", "is not yes or no"),
    ]
    assert (listing["absent"], listing["undeclared"]) == (["smoker"], ["extra"])
    outcome = cli(*command)
    assert outcome.code == 1
    assert "7 cells of its 4 rows depart" in outcome.out


def test_check_passes_a_mapped_file(study, tmp_path, cli):
    outcome = cli("check", tmp_path / "south.csv", "--codebook", tmp_path / "book.json")
    assert (outcome.code, outcome.err) == (0, "")


def test_a_fit_stops_at_a_departure_in_the_rows_and_columns_that_it_uses(tmp_path):
    (tmp_path / "t.csv").write_text(DEPARTING)

    def load(**options):
        return Sites(tmp_path / "t.csv", codebook=CODEBOOK, **options).load()

    with pytest.raises(DataError, match=r"row 3 of .* column 'sex' is not one of") as caught:
        load(features=["sex"])
    assert caught.value.value == "2"
    assert list(load(where="age >= 21").order) == [3]
    assert list(load(features=["extra"]).order) == [0, 1, 2, 3]
    with pytest.raises(DataError, match="column 'temp' is not a number"):
        load(features=["extra"], where="temp < 40")


@pytest.mark.parametrize("where", ["sex == 'male'", "sex == 1", "sex > 0", "sex != 'female'"])
def test_a_filter_takes_labels_or_codes(study, tmp_path, where):
    data = Sites(tmp_path / "south.csv", codebook=tmp_path / "book.json", where=where).load()
    assert list(data.order) == list(np.flatnonzero(study["sex"][120:]))


@pytest.mark.parametrize(
    "export",
    [
        "record_id,weight,arm,seen,pain___1,pain___2,ill\n1,70.5,2,2024-02-01,1,0,0\n",
        'Record ID,Weight,Arm,Seen,Pain (choice=Head),Pain (choice=Back),Ill?\n1,70.5,"Drug, '
        'high dose",2024-02-01,Checked,Unchecked,No\n',
    ],
)
def test_a_redcap_dictionary_reads_both_kinds_of_export(tmp_path, export):
    (tmp_path / "dictionary.csv").write_text(REDCAP)
    (tmp_path / "t.csv").write_text(export)
    source = Sites(tmp_path / "t.csv", drop=["record_id"], codebook=tmp_path / "dictionary.csv")
    assert source.codebook["fields"][1] == {
        "name": "weight",
        "title": "Weight",
        "type": "number",
        "unit": "kg",
        "constraints": {"minimum": 30, "maximum": 250, "required": True},
    }
    X = source.load().columns["X"]
    assert list(X["arm"].cat.categories) == ["Placebo", "Drug, high dose"]
    assert X.iloc[0].to_dict() == {
        "weight": 70.5,
        "arm": "Drug, high dose",
        "seen": pd.Timestamp("2024-02-01"),
        "pain___1": 1,
        "pain___2": 0,
        "ill": 0,
    }


def test_a_redcap_limit_that_a_spreadsheet_has_spoiled_is_refused(tmp_path):
    (tmp_path / "dictionary.csv").write_text(REDCAP.replace("2020-01-01", "01/02/2020"))
    with pytest.raises(SettingError, match=r"'seen' .* needs a date such as"):
        Sites("absent.csv", codebook=tmp_path / "dictionary.csv")


def test_the_codebook_of_other_files_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    with pytest.raises(DataError, match="none of the codebook's fields"):
        Sites(tmp_path / "t.csv", codebook=CODEBOOK).load()


def test_a_targets_second_declared_level_is_the_event(study, tmp_path):
    levels = [{"value": 0, "label": "well"}, {"value": 1, "label": "ill"}]
    codebook = {"fields": [{"name": "ill", "type": "integer", "categories": levels}]}
    options = {"target": "ill", "features": ["sex"]}
    coded, labelled = (
        FederatedGLM(family="binomial").fit(Sites(tmp_path / "north.csv", **options, codebook=book))
        for book in (None, codebook)
    )
    np.testing.assert_allclose(labelled.coef_, coded.coef_)


def test_declared_codes_texts_and_dates_are_read_as_declared(tmp_path):
    (tmp_path / "t.csv").write_text("land,zip,seen\nNA,1010,01/02/2024\nZA,2020,03/02/2024\n")
    fields = [
        {"name": "land", "type": "string", "constraints": {"enum": ["NA", "ZA"]}},
        {"name": "zip", "type": "string"},
        {"name": "seen", "type": "date", "format": "%d/%m/%Y"},
    ]
    package = {"resources": [{"schema": {"fields": fields}}]}
    data = Sites(tmp_path / "t.csv", codebook=package, complete=True).load()
    assert list(data.order) == [0, 1]
    assert data.columns["X"].iloc[0].tolist() == ["NA", "1010", pd.Timestamp("2024-02-01")]


@pytest.mark.parametrize(
    ("codebook", "mapping", "words"),
    [
        ({"fields": []}, None, "list of fields"),
        ({"columns": []}, None, "list of fields"),
        ({"fields": [{"name": "a"}, {"name": "a"}]}, None, "two fields"),
        ({"fields": [{"name": "a", "type": "float"}]}, None, "type 'float'"),
        ({"fields": [{"name": "a", "minimum": 0}]}, None, "range as constraints"),
        ({"fields": [{"name": "a", "missing_values": [0]}]}, None, "missingValues"),
        ({"fields": [{"name": "a", "categories": "x, y"}]}, None, "needs a list"),
        ({"fields": [{"name": "a", "constraints": {"minimum": 0}}]}, None, "needs the type"),
        (None, {}, "needs the codebook"),
        (CODEBOOK, {"gender": {}}, "no field"),
        (CODEBOOK, {"sex": {"codes": {"2": "woman"}}}, "none of its levels"),
        (CODEBOOK, {"temp": {"unit": "°F"}}, "give the factor"),
        (CODEBOOK, {"temp": {"factor": "2"}}, "as its factor"),
        (CODEBOOK, {"temp": {"scale": 2}}, "may hold only"),
    ],
)
def test_a_faulty_codebook_or_mapping_is_refused(codebook, mapping, words):
    with pytest.raises(SettingError, match=words):
        Sites("absent.csv", codebook=codebook, mapping=mapping)


HEART = [
    {"name": "sex", "type": "integer", "categories": SEX},
    {"name": "exang", "type": "boolean", "missingValues": ["9"]},
    *({"name": name, "type": "number"} for name in ("trestbps", "chol", "thalach", "oldpeak")),
]
INITIALS = {"sex": {"codes": {"M": "male", "F": "female"}}}


@pytest.mark.filterwarnings("ignore:column .* holds 0")
@pytest.mark.parametrize(
    ("folder", "sites"),
    [
        ("sex-codes", {"hungarian": {"sex": {"codes": {"1": "male", "2": "female"}}}}),
        ("missing-codes", {}),
        ("units", {"hungarian": {"chol": {"factor": 38.67}}}),
        ("spellings", {"cleveland": INITIALS, "hungarian": INITIALS}),
    ],
)
def test_a_codebook_mends_the_altered_hospitals(shared_data, folder, sites):
    files = sorted((shared_data.parent / "cases" / "unlike" / folder).glob("*.csv"))
    codebook = {"fields": HEART, "missingValues": ["-99"], "sites": sites}
    source = Sites(files, target="disease", codebook=codebook)
    found = FederatedGLM(family="binomial", site_effects=True).fit(source).coef_table().iloc[:, 0]
    rows = pd.read_csv(shared_data / "tables" / "heart_disease.csv", na_values="?")
    formula = "I(1 * (num > 0)) ~ age + sex + C(cp) + trestbps + chol + thalach + exang + oldpeak"
    pooled = smf.logit(f"{formula} + site", rows[rows["site"] != "switzerland"]).fit(disp=0).params
    # The cholesterols in mmol/L were rounded.
    tolerance = 1e-2 if folder == "units" else 1e-6
    expected = pooled[["sex", "chol", "oldpeak"]]
    np.testing.assert_allclose(found[["sex=male", "chol", "oldpeak"]], expected, rtol=tolerance)
    assert np.exp(found[["sex=male", "oldpeak"]]).round(2).tolist() == [4.19, 2.07]


def test_a_factor_left_blank_is_no_conversion():
    with pytest.raises(SettingError, match="give the factor"):
        Sites("t.csv", codebook=CODEBOOK, mapping={"temp": {"unit": "°F", "factor": None}})


@pytest.mark.parametrize(
    ("field", "top", "meant"),
    [
        ({"missingValue": ["-99"]}, {}, "missingValues"),
        ({"constraints": {"minimun": 0}}, {}, "minimum"),
        ({}, {"missing_values": ["-99"]}, "missingValues"),
    ],
)
def test_a_misspelled_rule_is_refused(field, top, meant, files):
    book = {"fields": [{"name": "x0", "type": "number", **field}], **top}
    with pytest.raises(SettingError, match=f"did you mean '{meant}'"):
        Sites(files["s0"], codebook=book).load()


def test_a_misspelled_field_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("age,chol\n50,200\n60,-99\n")
    book = {"fields": [{"name": "age"}, {"name": "chl", "missingValues": ["-99"]}]}
    with pytest.warns(FedspanWarning, match="'chol' is not in the codebook.*'chl'"):
        Sites(tmp_path / "a.csv", codebook=book).load()
