"""The files of Stata, SPSS and SAS."""

import warnings
from datetime import date

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from fedspan import FederatedGLM, FederatedSummary, FedspanWarning, Sites
from fedspan.core.errors import DataError
from fedspan.data import cells
from fedspan.data.tables import read_table
from tests.data.support import assert_same, clinics, encoded, schema_of, table_of

pytestmark = pytest.mark.filterwarnings("error::fedspan.FedspanWarning")

FRAME = clinics().replace({"clinic": {"NA": "north", "Zürich": "south"}})
DATED = FRAME.assign(visit=list(map(date.fromisoformat, FRAME.visit)))
WRITERS = {
    "Stata": pyreadstat.write_dta,
    "Stata 10": lambda frame, path: FRAME.to_stata(path, write_index=False, version=114),
    "Stata floats": lambda frame, path: FRAME.astype({"score": "f4"}).to_stata(
        path, write_index=False
    ),
    "SPSS": pyreadstat.write_sav,
    "SPSS compressed": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "SPSS portable": pyreadstat.write_por,
    "SAS transport": pyreadstat.write_xport,
    "SAS transport 5": lambda frame, path: pyreadstat.write_xport(
        frame, path, file_format_version=5
    ),
}


def labels_of(column):
    positions, names = cells.labels(column)
    return [[*names, ""][position] for position in positions]


def with_format(folder, kind, display, values):
    """The column as it is read from a file that holds these numbers under this format."""
    write = {"Stata": pyreadstat.write_dta, "SPSS": pyreadstat.write_sav}.get(kind)
    frame = pd.DataFrame({"t": np.array(values, float), "x": 1.0})
    (write or pyreadstat.write_xport)(frame, str(folder / "t"), variable_format={"t": display})
    return read_table(folder / "t").column("t")


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_rows_as_csv(name, tmp_path):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    WRITERS[name](DATED, str(tmp_path / "t.bin"))
    assert_same(encoded(tmp_path / "t.csv"), encoded(tmp_path / "t.bin"))


def test_four_hospitals_in_four_formats_give_the_fit_of_csv(shared_data):
    if not (paths := sorted((shared_data.parent / "cases" / "exports").glob("*"))):
        pytest.skip("the exports are not in ../shared/cases")
    warnings.filterwarnings("ignore", ".* seems to mark a missing value")
    rows = pd.read_csv(shared_data / "tables" / "heart_disease.csv", na_values="?")
    rows["sex"] = rows.sex.map({0: "female", 1: "male"})
    features = ["age", "sex", "trestbps", "chol", "thalach", "oldpeak"]
    expected = FederatedGLM(family="binomial").fit(rows[features], rows.num > 0, sites=rows.site)
    model = FederatedGLM(family="binomial").fit(Sites(paths, target="disease", features=features))
    pd.testing.assert_frame_equal(model.coef_table(), expected.coef_table(), rtol=1e-8)


def test_labels_and_missing_values_of_spss(tmp_path):
    frame = pd.DataFrame({"sex": [1, 2, 9], "age": [50, -99, 998], "ward": ["e", "x", "w"]})
    pyreadstat.write_sav(
        frame,
        str(tmp_path / "t.sav"),
        variable_value_labels={
            "sex": {1: "male", 2: "female", 9: "unknown"},
            "age": {-99: "refused"},
            "ward": {"e": "east"},
        },
        missing_ranges={"sex": [9], "age": [-99, {"lo": 990, "hi": 999}], "ward": ["x"]},
    )
    read = read_table(tmp_path / "t.sav").typed()
    assert (labels_of(read.sex), labels_of(read.ward)) == (
        ["male", "female", ""],
        ["east", "", "w"],
    )
    np.testing.assert_array_equal(read.age, [50, np.nan, np.nan])


def test_labels_and_missing_values_of_stata(tmp_path):
    pyreadstat.write_dta(
        pd.DataFrame({"sex": [1, 2, "a"], "age": [50.5, "b", 60.0]}),
        str(tmp_path / "t.dta"),
        variable_value_labels={"sex": {1: "male", 2: "female", "a": "refused"}},
        missing_user_values={"sex": ["a"], "age": ["b"]},
    )
    read = read_table(tmp_path / "t.dta").typed()
    assert labels_of(read.sex) == ["male", "female", ""]
    np.testing.assert_array_equal(cells.numbers(read.age)[0], [50.5, np.nan, 60])


def test_a_label_on_some_values_is_announced(tmp_path):
    frame, labels = pd.DataFrame({"age": [50, 90], "x": 1}), {"age": {90: "90 or over"}}
    pyreadstat.write_sav(frame, str(tmp_path / "t.sav"), variable_value_labels=labels)
    with pytest.warns(FedspanWarning, match=r"'age' .* label for 90 \('90 or over'\)"):
        FederatedSummary().fit(Sites(tmp_path / "t.sav"))
    FederatedSummary().fit(Sites(tmp_path / "t.sav", drop=["age"]))


def test_a_number_that_is_labelled_as_no_value_is_not_averaged(tmp_path):
    frame, labels = pd.DataFrame({"age": [50, 60, -99]}), {"age": {-99: "Refused"}}
    pyreadstat.write_sav(frame, str(path := tmp_path / "t.sav"), variable_value_labels=labels)
    with pytest.raises(DataError, match=r"'age' .* is no value.*-99 = Refused"):
        schema_of(Sites(path))
    codebook = {"fields": [{"name": "age", "type": "number"}], "missingValues": ["", "-99"]}
    assert schema_of(Sites(path, codebook=codebook)).columns[0].mean == 55


@pytest.mark.parametrize(
    ("labels", "sign"),
    [({0: "no disease", 1: "disease"}, 1), ({0: "Yes", 1: "No"}, -1), ({1: "yes", 2: "no"}, -1)],
)
def test_the_event_is_yes_or_else_the_code_1(labels, sign, tmp_path):
    frame = pd.DataFrame({"x": range(8), "y": np.array([0, 0, 1, 0, 1, 0, 1, 1]) + min(labels)})
    pyreadstat.write_dta(frame, str(tmp_path / "t.dta"), variable_value_labels={"y": labels})
    model = FederatedGLM(family="binomial").fit(Sites(tmp_path / "t.dta", target="y"))
    assert model.coef_[0] == pytest.approx(sign * 0.59408, rel=1e-4)


@pytest.mark.parametrize("name", ["Stata", "SPSS", "SAS transport"])
def test_a_file_that_is_cut_short_is_refused(name, tmp_path):
    WRITERS[name](DATED, str(tmp_path / "whole"))
    for size in (30, 500, -700):
        with pytest.raises(DataError, match="truncated or damaged"):
            table_of(tmp_path, (tmp_path / "whole").read_bytes()[:size])


# From R: as.numeric(as.Date("2021-03-10") - as.Date(origin)), for 1960-01-01 and 1582-10-14.
DAYS, SPSS_SECONDS = 22_349, 160_124 * 86_400
AFTERNOON = 13 * 3600 + 30 * 60
DATES = [
    ("Stata", "%td %-td %d %dD_m_Y %tdnn/dd/YY %tddd-Mon-YY %tdCCYY", DAYS, "2021-03-10"),
    ("Stata", "%tc %tC %tcHH:MM", (DAYS * 86_400 + AFTERNOON) * 1000, "2021-03-10 13:30"),
    ("Stata", "%tw", 61 * 52 + 9, "2021-03-05"),
    ("Stata", "%tm %tmMon_CCYY", 61 * 12 + 2, "2021-03-01"),
    ("Stata", "%tq", -1, "1959-10-01"),
    ("Stata", "%th", 61 * 2 + 1, "2021-07-01"),
    ("SPSS", "DATE11 ADATE10 EDATE8 JDATE7 SDATE10 QYR8 MOYR8 WKYR10", SPSS_SECONDS, "2021-03-10"),
    ("SPSS", "DATETIME20 DATETIME23.2 YMDHMS20", SPSS_SECONDS + AFTERNOON, "2021-03-10 13:30"),
    ("SAS", "DATE9. WORDDATE. WORDDATX. MONYY7. MMYY. YEAR4. JULIAN. YYQ6.", DAYS, "2021-03-10"),
    ("SAS", "EURDFDD10. DEUDFDE. NLDATE. YYMMDDC10. DDMMYY10. WEEKV.", DAYS, "2021-03-10"),
    ("SAS", "DTDATE9. E8601DN10. DATETIME22.3 NLDATM. TOD8.", DAYS * 86_400, "2021-03-10"),
]


@pytest.mark.parametrize(("kind", "displays", "stored", "moment"), DATES)
def test_every_family_of_date_formats(kind, displays, stored, moment, tmp_path):
    for display in displays.split():
        read = with_format(tmp_path, kind, display, [stored, np.nan])
        assert read[0] == pd.Timestamp(moment) and pd.isna(read[1]), display


@pytest.mark.parametrize(
    ("kind", "displays"),
    [("SPSS", "TIME8 DTIME11 MTIME5"), ("SAS", "TIME8. HHMM. HOUR. MMSS. E8601TM. TOD.")],
)
def test_a_duration_keeps_its_whole_days(kind, displays, tmp_path):
    for display in displays.split():
        read = with_format(tmp_path, kind, display, [6 * 3600, 54 * 3600, -12 * 3600])
        assert read.tolist() == [0.25, 2.25, -0.5], display


@pytest.mark.parametrize(
    ("kind", "displays"),
    [
        ("Stata", "%9.0g %ty %tg"),
        ("SPSS", "F8.2 WKDAY3 MONTH3"),
        ("SAS", "DAYS. YEARGRP. DTHCAUS."),
    ],
)
def test_other_formats_stay_numbers(kind, displays, tmp_path):
    for display in displays.split():
        assert with_format(tmp_path, kind, display, [3, 7]).tolist() == [3, 7], display


def impossible_date(frame, path):
    dated = frame.assign(bad=[SPSS_SECONDS, 1e14, SPSS_SECONDS])
    pyreadstat.write_sav(dated, str(path), variable_format={"bad": "DATE11"})


def binary_long_text(frame, path):
    frame.assign(bad="?PNG").to_stata(path, write_index=False, version=118, convert_strl=["bad"])
    path.write_bytes(path.read_bytes().replace(b"\x82\x05\0\0\0?PNG", b"\x81\x05\0\0\0\x89PNG"))


def undecodable(write, **options):
    def written(frame, path):
        write(frame.assign(bad=["a", "cafX", "b"]), str(path), **options)
        path.write_bytes(path.read_bytes().replace(b"cafX", b"c\xe9f\xe9"))

    return written


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (impossible_date, "date outside the years 1 to 9999 in row 2"),
        (binary_long_text, "binary data"),
        (undecodable(pyreadstat.write_sav), "--encoding"),
        (undecodable(pyreadstat.write_xport), "--encoding"),
        (undecodable(pyreadstat.write_dta, version=15), "--encoding"),
        (undecodable(pyreadstat.write_dta, version=15, column_labels={"x": "cafX"}), "--encoding"),
    ],
)
def test_a_column_that_cannot_be_read_fails_only_if_it_is_used(write, problem, tmp_path):
    frame = pd.DataFrame({"x": [1.5, 2, 3], "town": ["Zürich", "Bern", "Genève"]})
    write(frame, tmp_path / "t")
    assert Sites(tmp_path / "t", drop=["bad"]).load().columns["X"].to_dict() == frame.to_dict()
    for uses in ({}, {"drop": ["bad"], "where": "bad is missing"}):
        with pytest.raises(DataError, match=f"column 'bad' of .* {problem}"):
            Sites(tmp_path / "t", **uses).load()


@pytest.mark.parametrize("version", [5, 8])
def test_a_transport_file_with_two_tables_is_refused(version, tmp_path):
    parts = []
    for name in ("MAIN", "OTHER"):
        frame, path = pd.DataFrame({"x": [1.0, 2, 3]}), tmp_path / name
        pyreadstat.write_xport(frame, str(path), table_name=name, file_format_version=version)
        parts.append(path.read_bytes())
    with pytest.raises(DataError, match=r"several tables \('MAIN', 'OTHER'\)"):
        table_of(tmp_path, parts[0] + parts[1][240:])


@pytest.mark.parametrize(
    "write", [pyreadstat.write_xport, pyreadstat.write_sav, pyreadstat.write_dta]
)
@pytest.mark.parametrize(
    ("encoding", "words"), [("cp1255", ["שלום", "ניסוי"]), ("cp1258", ["nam", "không"])]
)
def test_no_letter_moves_to_the_next_cell(write, encoding, words, tmp_path):
    stand_ins = [letter * len(word) for letter, word in zip("qz", words, strict=True)]
    write(pd.DataFrame({"arm": stand_ins * 2}), str(tmp_path / "t"))
    content = (tmp_path / "t").read_bytes()
    for stand_in, word in zip(stand_ins, words, strict=True):
        content = content.replace(stand_in.encode(), word.encode(encoding))
    (tmp_path / "t").write_bytes(content)
    assert Sites(tmp_path / "t", encoding=encoding).load().columns["X"].arm.tolist() == words * 2
