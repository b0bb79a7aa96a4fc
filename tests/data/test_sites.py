import pandas as pd
import pytest

from fedspan import FedspanWarning, Sites
from fedspan.core.errors import DataError, SettingError
from tests.support.solo_engine import through_json


@pytest.fixture
def write(tmp_path):
    def create(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return create


def test_unusable_rows_are_dropped_and_counted(write):
    path = write("t.csv", "s,x,y\nNA,1,1\n,2,2\n007,3,?\n007,,4\n7,5,5\n7.0,6,6\n")
    data = Sites(path, site="s", target="y").load()
    assert dict(zip(data.names, data.sizes, strict=True)) == {"007": 1, "NA": 1, "7": 2}
    assert data.dropped == {"missing site": 1, "missing target": 1}
    assert Sites(path, "s", "y", complete=True).load().dropped["missing features"] == 1


def test_a_site_is_the_same_in_parquet_and_csv(write, tmp_path):
    big = 2**53 + 1
    frame = pd.DataFrame({"S": pd.array([7, big, None], "Int64"), "x": 1.0})
    frame.to_parquet(tmp_path / "a.parquet")
    data = Sites([tmp_path / "a.parquet", write("b.csv", f"x;s\n1;7\n2;{big}\n")], "s").load()
    assert dict(zip(data.names, data.sizes, strict=True)) == {"7": 2, str(big): 2}


def test_files_name_their_sites(write):
    paths = [write(f"{name}/data.csv", "x\n1\n") for name in ("north", "south")]
    sites = Sites(paths)
    assert sites.site_files() == {"north": paths[0], "south": paths[1]}
    assert through_json(sites.with_files({"a/b": paths[1]})).load().names == ("a/b",)
    assert Sites(paths, site="x").site_files() == {}
    with pytest.raises(SettingError, match="given twice"):
        Sites([paths[0], paths[0]])


def test_a_column_of_only_one_file_must_be_dropped(write):
    paths = [write("a.csv", "x,note\n1,hi\n"), write("b.csv", "X\n2\n")]
    with pytest.raises(DataError, match=r"a.csv has a column 'note' that .*b.csv lacks"):
        Sites(paths[::-1]).load()
    assert Sites(paths, drop="note").load().columns["X"].x.tolist() == [1, 2]
    with pytest.raises(DataError, match="no column 'nope'"):
        Sites(paths, drop=["note", "nope"]).load()


def test_the_target_plays_no_other_part(write):
    path = write("t.csv", "x,y\n1,2\n")
    for roles in ({"site": "Y"}, {"features": ["x", "Y"]}):
        with pytest.raises(SettingError, match="cannot also be"):
            Sites(path, target="y", **roles).load()


def test_sites_that_differ_only_in_case_stay_apart_with_a_warning(write):
    with pytest.warns(FedspanWarning, match="'North' and 'north' count as two sites"):
        assert len(Sites(write("t.csv", "s,x\nNorth,1\nnorth,2\n"), "s").load().names) == 2
