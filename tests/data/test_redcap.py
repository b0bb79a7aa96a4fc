"""REDCap's exports, raw and labelled, as projects with several forms and events give them."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from fedspan import FederatedGLM, Sites
from fedspan.core.errors import DataError, FedspanWarning

HEADER = "field_name,form_name,field_type,field_label,select_choices_or_calculations,field_note,"
HEADER += "text_validation_type_or_show_slider_number,branching_logic,required_field\n"
DICTIONARY = """\
id,intake,text,Record ID,,,,,
seen,intake,text,Date,,,date_dmy,,
age,intake,text,Age,,optional,integer,,y
sex,intake,radio,Sex,"0, Female | 1, Male | 9, Unknown",,,,
pregnant,intake,yesno,Pregnant?,,,,[sex] = '0',y
visited,blood_pressure,text,Date,,,date_dmy,,
sbp,blood_pressure,text,Systolic,,mmHg,number,,y
pain,blood_pressure,checkbox,Pain,"1, Head | 2, Back",,,,
hb,labs,text,Haemoglobin,,(g/dL),number,,
"""


@pytest.fixture
def export(tmp_path):
    def source(text, dictionary=DICTIONARY, **options):
        (tmp_path / "dictionary.csv").write_text(HEADER + dictionary)
        (tmp_path / "t.csv").write_text(text)
        return Sites(tmp_path / "t.csv", codebook=tmp_path / "dictionary.csv", **options)

    return source


@pytest.fixture
def check(export, tmp_path, cli):
    def departures(text, dictionary=DICTIONARY):
        export(text, dictionary)
        command = ("check", tmp_path / "t.csv", "--codebook", tmp_path / "dictionary.csv", "--json")
        (listing,) = json.loads(cli(*command).out)["files"]
        assert not listing["undeclared"]
        return [(found["row"], found["column"]) for found in listing["departures"]]

    return departures


def rows(source):
    data = source.load()
    frame = data.columns["X"].iloc[np.sort(data.order)].astype(object)
    return frame.where(frame.notna(), None).to_numpy().tolist()


RAW = """\
id,seen,age,sex,pregnant,intake_complete,visited,sbp,pain___1,pain___2,pain___unk,blood_pressure_complete
NI,2024-01-01,UNK,9,NASK,2,2024-02-01,120,0,0,1,0
2,NAVU,40,ASKU,,1,2024-02-02,NI,1,0,0,2
"""
LABELLED = """\
Record ID,Date,Age,Sex,Pregnant?,Complete?,Date,Systolic,Pain (choice=Head),Pain (choice=Back),\
Pain (choice=Unknown),Complete?
NI,2024-01-01,Unknown,Unknown,Not asked (NASK),Complete,2024-02-01,120,Unchecked,Unchecked,Checked,Incomplete
2,Not available,40,Asked but unknown,,Unverified,2024-02-02,NI,Checked,Unchecked,Unchecked,Complete
"""  # noqa: E501


@pytest.mark.parametrize("text", [RAW, LABELLED], ids=["raw", "labelled"])
def test_both_exports_of_several_forms_give_the_same_rows(export, check, text):
    source = export(text)
    assert source.load().columns["X"].columns.tolist() == [
        name for name in RAW.partition("\n")[0].split(",") if name != "pain___unk"
    ]
    jan, feb, later = map(pd.Timestamp, ("2024-01-01", "2024-02-01", "2024-02-02"))
    assert rows(source) == [
        ["NI", jan, None, "Unknown", None, "Complete", feb, 120, None, None, "Incomplete"],
        ["2", None, 40, None, None, "Unverified", later, None, 1, 0, "Complete"],
    ]
    assert check(text) == []


def test_a_label_that_two_fields_share_is_not_guessed(export):
    with pytest.raises(DataError, match="no column 'seen'"):
        export("Record ID,Date,Haemoglobin\n1,2024-01-01,14\n", features=["seen"]).load()


def test_a_label_is_not_taken_for_another_fields_name(export):
    dictionary = "id,f,text,Id,,,,,\nage,f,text,Age at entry,,,,,\nnow,f,text,Age,,,,,\n"
    assert rows(export("Id,Age at entry,Age\n1,30,35\n", dictionary, features=["age"])) == [[30]]


def test_labels_that_are_numbers_are_not_taken_for_codes(export):
    dictionary = 'id,f,text,Id,,,,,\nfalls,f,radio,Falls,"1, 0 | 2, 1 | 3, 2 or more",,,,\n'
    for text in ("id,falls\n1,2\n2,2\n", "Id,Falls\n1,1\n2,1\n"):
        assert rows(export(text, dictionary, features=["falls"])) == [["1"], ["1"]]


def test_two_choices_with_one_label_stay_two_levels(export):
    dictionary = 'id,f,text,Id,,,,,\nq,f,radio,Q,"1, never | 2, .. | 3, ..",,,,\n'
    source = export("id,q\n1,1\n2,2\n3,3\n", dictionary, features=["q"])
    assert rows(source) == [["never"], [".. (2)"], [".. (3)"]]
    with pytest.raises(DataError, match=r"row 3 .* a label that several codes have"):
        export("Id,Q\n1,never\n2,..\n", dictionary, features=["q"]).load()


def test_a_note_is_no_unit_unless_it_names_one(export):
    units = {field["name"]: field.get("unit") for field in export("").codebook["fields"]}
    assert (units["age"], units["sbp"], units["hb"]) == (None, "mmHg", "g/dL")


@pytest.mark.parametrize(
    ("logic", "shown"),
    [
        ("", [2, 3, 4]),
        ("[sex] = '0'", [2]),
        ("[sex]<>\"0\" AND ([age] >= '50' or [pain(2)] = '1')", [3, 4]),
        ("[age] = ''", [4]),
        ("[age] <> '' and [pain(2)] = 0", [2, 3]),
        ("datediff([age], 'today', 'y') > 1", []),
        ("[baseline_arm_1][sex] = '0'", []),
        ("__import__('os').getcwd()", []),
    ],
)
def test_a_field_is_required_only_where_its_logic_shows_it(check, logic, shown):
    dictionary = DICTIONARY.replace("[sex] = '0'", '"' + logic.replace('"', '""') + '"')
    text = "id,age,sex,pregnant,pain___2\n1,30,0,,0\n2,60,1,,0\n3,,1,,1\n"
    assert [row for row, column in check(text, dictionary) if column == "pregnant"] == shown


REPEATS = """\
id,redcap_repeat_instrument,redcap_repeat_instance,age,sbp,hb
1,,,30,,
1,blood_pressure,1,,120,
1,blood_pressure,2,,125,
1,labs,1,,,14
2,,,40,,
3,,,50,,
3,blood_pressure,1,,,
"""
LABELLED_REPEATS = "Record ID,Repeat Instrument,Repeat Instance,Age,Systolic,Haemoglobin\n"
LABELLED_REPEATS += REPEATS.partition("\n")[2].replace("blood_pressure", "Vital signs")


@pytest.mark.parametrize("text", [REPEATS, LABELLED_REPEATS], ids=["raw", "labelled"])
def test_an_analysis_takes_the_rows_of_its_own_forms(export, check, text):
    assert rows(export(text, features=["age"])) == [[30], [40], [50]]
    assert rows(export(text, features=["age", "hb"])) == [[30, 14]]
    assert rows(export(text, features=["sbp"], where="age > 35")) == [[None]]
    with pytest.warns(FedspanWarning, match="one instance of the repeating form"):
        assert rows(export(text, features=["age", "sbp"])) == [[30, 120], [30, 125], [50, None]]
    with pytest.raises(DataError, match=r"repeating forms .*'labs'"):
        export(text, features=["sbp", "hb"]).load()
    assert [row for row, _ in check(text)] == [8]


def test_repeats_are_found_in_any_order_and_case_of_the_columns(export):
    lines = [",".join(line.split(",")[::-1]) for line in REPEATS.splitlines()]
    text = "\n".join([lines[0].upper(), *lines[1:]])
    assert rows(export(text, features=["age", "hb"])) == [[30, 14]]
    with pytest.raises(DataError, match="no id that tells its records apart"):
        export("\n".join(line.rpartition(",")[0] for line in lines), features=["age"]).load()


def test_two_sites_in_one_file_may_use_the_same_ids(export):
    header, *lines = REPEATS.splitlines()
    south = [f"{line.replace('30', '33')},south" for line in lines]
    text = "\n".join([f"{header},site", *(f"{line},north" for line in lines), *south])
    assert rows(export(text, site="site", features=["age", "hb"])) == [[30, 14], [33, 14]]
    with pytest.raises(DataError, match="--site"):
        export(text, features=["age", "hb"]).load()


def test_repeating_forms_need_no_dictionary(tmp_path):
    (tmp_path / "t.csv").write_text(REPEATS)
    assert rows(Sites(tmp_path / "t.csv", features=["age"])) == [[30], [40], [50]]


def test_a_copied_cell_that_departs_is_named_by_its_own_row(export):
    with pytest.raises(DataError, match=r"row 2 of .* 'age' is not a number"):
        export(REPEATS.replace("30", "old"), features=["age", "hb"]).load()


EVENTS = """\
id,redcap_event_name,age,sex,sbp,hb
1,start,30,0,120,
1,middle,,,125,
1,end,,,130,14
2,start,40,1,140,
2,end,,,,12
3,start,50,1,,
"""


def test_events_are_joined_by_record(export, check):
    assert rows(export(EVENTS, features=["age", "hb"])) == [[30, 14], [40, 12], [50, None]]
    last = "redcap_event_name == 'end'"
    assert rows(export(EVENTS, features=["age"], where=last)) == [[30], [40]]
    assert rows(export(EVENTS, features=["age", "sbp"], where=last)) == [[30, 130], [40, None]]
    assert check(EVENTS) == [(6, "sbp"), (7, "sbp")]


def test_a_site_that_is_named_once_holds_all_of_its_records_rows(export):
    data = export(EVENTS, site="sex", features=["id", "sbp"]).load()
    assert dict(zip(data.names, data.sizes, strict=True)) == {"Female": 3, "Male": 3}


def test_a_regression_on_visits_equals_that_of_the_joined_forms(export):
    random = np.random.default_rng(0)
    people = pd.DataFrame({"id": range(40), "age": random.integers(20, 80, 40)})
    visits = pd.DataFrame({"id": np.repeat(range(40), 2), "sbp": random.normal(130, 9, 80)})
    visits = visits.assign(redcap_repeat_instrument="blood_pressure")
    text = pd.concat([people, visits])[["id", "redcap_repeat_instrument", "age", "sbp"]]
    with pytest.warns(FedspanWarning, match="'age' counts again"):
        fitted = FederatedGLM(formula="sbp ~ age").fit(export(text.to_csv(index=False)))
    joined = smf.ols("sbp ~ age", people.merge(visits)).fit().params
    np.testing.assert_allclose(fitted.coef_table().iloc[:, 0], joined)


@pytest.mark.parametrize("text", [RAW, LABELLED, REPEATS, EVENTS], ids=range(4))
def test_a_site_may_export_no_record(export, tmp_path, text):
    source = export(text.partition("\n")[0] + "\n", features=["age", "sbp"])
    assert not len(source.with_files({"north": tmp_path / "t.csv"}).load().order)
