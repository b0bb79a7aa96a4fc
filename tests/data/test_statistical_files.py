"""The files of Stata, SPSS and SAS."""

import warnings
from datetime import date

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from fedspan import FederatedGLM, FedspanWarning, Sites
from fedspan.core.errors import DataError
from fedspan.data import cells
from fedspan.data.tables import read_table
from tests.data.support import assert_same, clinics, encoded, table_of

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
    "SAS transport": pyreadstat.write_xport,
    "SAS transport 5": lambda frame, path: pyreadstat.write_xport(
        frame, path, file_format_version=5
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_the_same_rows_as_csv(name, tmp_path):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    WRITERS[name](DATED, str(tmp_path / "t.bin"))
    assert_same(encoded(tmp_path / "t.csv"), encoded(tmp_path / "t.bin"))


def test_four_hospitals_in_four_formats_give_the_fit_of_csv(shared_data):
    if not (paths := sorted((shared_data.parent / "cases" / "exports").glob("*"))):
        pytest.skip("the exports are not in ../shared/cases")
    warnings.filterwarnings("ignore", ".* seems to mark a gap")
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
    assert (read.sex.tolist(), read.ward.tolist()) == (["male", "female", ""], ["east", "", "w"])
    np.testing.assert_array_equal(read.age, [50, np.nan, np.nan])


def test_labels_and_missing_values_of_stata(tmp_path):
    pyreadstat.write_dta(
        pd.DataFrame({"sex": [1, 2, "a"], "age": [50.5, "b", 60.0]}),
        str(tmp_path / "t.dta"),
        variable_value_labels={"sex": {1: "male", 2: "female", "a": "refused"}},
        missing_user_values={"sex": ["a"], "age": ["b"]},
    )
    read = read_table(tmp_path / "t.dta").typed()
    assert read.sex.tolist() == ["male", "female", ""]
    np.testing.assert_array_equal(cells.numbers(read.age)[0], [50.5, np.nan, 60])


def test_a_label_on_some_values_is_announced(tmp_path):
    frame, labels = pd.DataFrame({"age": [50, -99], "x": 1}), {"age": {-99: "refused"}}
    pyreadstat.write_sav(frame, str(tmp_path / "t.sav"), variable_value_labels=labels)
    with pytest.warns(FedspanWarning, match=r"'age' .* label for -99 \('refused'\)"):
        Sites(tmp_path / "t.sav").load()
    Sites(tmp_path / "t.sav", drop=["age"]).load()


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
