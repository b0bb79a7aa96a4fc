"""R's .rds and .RData files, which tests/fixtures/r/write.R wrote."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from fedspan import FederatedGLM, Sites
from fedspan.core.errors import DataError
from fedspan.data import cells
from fedspan.data.tables import read_table, write_table
from tests.data.support import schema_of, table_of

pytestmark = pytest.mark.filterwarnings("error::fedspan.FedspanWarning", "error::RuntimeWarning")

FOLDER = Path(__file__).parents[1] / "fixtures" / "r"
GAP = np.nan
NUMBERS = {
    "id": [4, 3, 2, 1],
    "smoker": [1, GAP, 0, 1],
    "count": [1, GAP, 3, 4],
    "weight": [70.5, GAP, 80, 61.25],
    "code": [1, GAP, 3, 100_000],
    "day": [18_322, GAP, -3654, 19_782],
    "seen": [18_322.5, GAP, 18_444, 18_628],
    "wait": [0.25, GAP, 1.5, 50 / 24],
    "sorted": [1, 2, 3, 4],
    "scaled": [-1, -1, 1, 1],
    "sex": [2, 1, GAP, GAP],
    "age": [50, GAP, 0, 61],
}


@pytest.mark.parametrize("name", ["visits.rds", "version2.rds", "workspace.RData"])
def test_each_kind_of_column(name):
    table = read_table(FOLDER / name)
    for column, values in NUMBERS.items():
        np.testing.assert_allclose(cells.read(table.column(column))[0], values, err_msg=column)
    assert table.column("town").tolist() == ["Zürich", "", "Genève", "Bern"]


def test_factors_and_labels_keep_their_order():
    schema = schema_of(Sites(FOLDER / "visits.rds", features=["stage", "dose", "sex", "ward"]))
    assert [column.levels for column in schema.columns] == [
        ("low", "mid", "high"),
        ("5", "10", "20"),
        ("male", "female"),
        ("east", "west", "x"),
    ]


def test_the_reference_and_the_event_are_r_s():
    model = FederatedGLM("binomial", formula="state ~ arm").fit(Sites(FOLDER / "trial.rds"))
    # coef(glm(state ~ arm, binomial, trial))
    assert list(model.coef_names_) == ["arm=low", "arm=high"]
    np.testing.assert_allclose(
        [model.intercept_, *model.coef_], [-0.2006706949, 0, 0.4013413899], atol=1e-7
    )


@pytest.mark.parametrize(
    ("column", "problem"), [("notes", "a list"), ("pair", "a matrix"), ("bytes", "--encoding")]
)
def test_a_column_that_cannot_be_read_is_named(column, problem):
    with pytest.raises(DataError, match=f"column '{column}' of .*{problem}"):
        Sites(FOLDER / "visits.rds", features=[column]).load()


@pytest.mark.parametrize(
    ("name", "problem"),
    [("two.RData", r"several data frames \('visits', 'other'\)"), ("vector.rds", "no data frame")],
)
def test_a_file_must_hold_one_data_frame(name, problem):
    with pytest.raises(DataError, match=problem):
        read_table(FOLDER / name)


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    whole = gzip.decompress((FOLDER / "visits.rds").read_bytes())
    for size in (20, 500, -1):
        with pytest.raises(DataError, match="truncated or damaged"):
            table_of(tmp_path, whole[:size])


@pytest.mark.parametrize("name", ["copy.csv", "copy.xlsx", "copy.parquet"])
def test_a_copy_has_the_labels_or_else_the_codes(name, tmp_path):
    write_table(read_table(FOLDER / "visits.rds").cells, tmp_path / name)
    copy = read_table(tmp_path / name).typed()
    assert copy.sex.tolist()[:2] == ["female", "male"]
    np.testing.assert_array_equal(copy.age, NUMBERS["age"])
    np.testing.assert_array_equal(cells.read(copy.day)[0], NUMBERS["day"])
