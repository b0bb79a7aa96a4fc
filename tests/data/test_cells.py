from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedspan.core.errors import DataError
from fedspan.data import cells, dates
from fedspan.data.columns import find_column, find_columns
from fedspan.data.levels import find_levels, merge_levels
from tests.data.support import seeded


def test_a_site_has_one_name_in_every_type():
    codes, names = cells.site_labels([7, 7.0, "7", " 7.0 ", np.int8(7), "007", "NA", "", None])
    assert names == ["007", "7", "NA"]
    assert codes.tolist() == [1, 1, 1, 1, 1, 0, 2, -1, -1]
    assert cells.label(1e17) == cells.label(10**17)
    assert cells.label(pd.Timestamp("2024-01-31")) == cells.label(date(2024, 1, 31)) == "2024-01-31"


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_text_reads_the_same_in_every_type(dtype):
    values, words = cells.numbers(pd.Series([" 1.5", "?", None, "-2e3", "+.5"], dtype=dtype))
    np.testing.assert_array_equal(values, [1.5, np.nan, np.nan, -2000, 0.5])
    assert not words.any()
    assert cells.numbers(pd.Series(["1", "1_0", "0x1", "no"], dtype=dtype))[1].sum() == 3


def test_nested_cells_are_refused():
    with pytest.raises(DataError, match="'tags' holds lists"):
        cells.labels(pd.Series([[1], [2]], name="tags"))


@seeded
@given(st.datetimes(datetime(1930, 1, 1), datetime(2029, 12, 31)))
def test_dates_in_any_spelling(moment):
    moment = moment.replace(microsecond=0)
    expected = (moment - datetime(1970, 1, 1)).total_seconds() / 86_400
    spellings = {"%F %T": None, "%d.%m.%Y %T": None, "%m/%d/%y %I:%M:%S %p": False}
    for pattern, day_first in spellings.items():
        assert dates.parse(moment.strftime(pattern), day_first) == pytest.approx(expected, abs=1e-9)
    assert dates.parse(moment.strftime("%FT%T+06:00")) == pytest.approx(expected - 0.25, abs=1e-9)
    zoned = pd.Series([moment]).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    assert dates.days(zoned)[0] == pytest.approx(expected, abs=1e-9)


def test_columns_are_found_in_another_case_unless_two_fit():
    assert find_columns(["Blood  Pressure", "x", "X"], ["X", "blood pressure"], "t") == [
        "X",
        "Blood  Pressure",
    ]
    with pytest.raises(DataError, match="no column 'scool'; did you mean 'school'"):
        find_column(["school"], "scool", "t")
    with pytest.raises(DataError, match="one column for both 'x' and 'X'"):
        find_columns(["x"], ["x", "X"], "t")


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
@pytest.mark.parametrize(
    ("tally", "levels"),
    [
        ({"Yes": 3, "y": 1, "TRUE": 1, "1": 1, "no": 2, "F": 1}, {"no": 3, "Yes": 6}),
        ({"yes": 2, "Y": 1, "no": 2, "unsure": 5}, {"no": 2, "unsure": 5, "yes": 3}),
        ({"N": 5, "Y": 1, "True": 2}, {"N": 5, "Y": 3}),
        ({"F": 2, "M": 2, "f": 1, "m": 1}, {"F": 3, "M": 3}),
        ({"N": 1, "T": 1, "F": 1}, {"F": 1, "N": 1, "T": 1}),
        ({"AA": 1, "Aa": 1, "aa": 1}, {"AA": 1, "Aa": 1, "aa": 1}),
        (dict.fromkeys("aAbcd", 1), dict.fromkeys("Aabcd", 1)),
        ({"10": 1, "9": 1, "0": 1, "1": 1}, {"0": 1, "1": 1, "9": 1, "10": 1}),
    ],
)
def test_which_labels_are_one_level(tally, levels):
    merged = merge_levels("c", tally, as_written=False)
    assert list(merged.items()) == list(levels.items())
    found = find_levels(list(merged), list(tally))
    assert np.bincount(found, list(tally.values())).tolist() == list(levels.values())


def test_yes_matches_only_a_level_that_says_yes():
    assert find_levels(["0", "1"], ["yes", "N", "2"]) == [1, 0, -1]
    assert find_levels(["0", "1", "2"], ["yes"]) == [-1]
    assert find_levels(["F", "M"], ["no", "m"]) == [-1, 1]
