import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedspan import FedspanWarning, Sites
from fedspan.core.errors import DataError
from fedspan.data.encoding import Encoder
from fedspan.data.grouping import group_table
from fedspan.data.schema import Schema
from tests.data.support import OwnFilesEngine, schema_of, seeded
from tests.support.solo_engine import SoloEngine

pytestmark = pytest.mark.filterwarnings("error::fedspan.FedspanWarning")


@pytest.fixture(params=["local", "own files"])
def agree(request, tmp_path):
    """The schema of one file a site, read together or each by its own site."""

    def run(*texts, kind=None, **columns):
        paths = [tmp_path / f"site{number}.csv" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text.replace(" ", "\n") + "\n")
        engine = "local" if request.param == "local" else OwnFilesEngine()
        return schema_of(Sites(paths, target=kind and "y", **columns), kind, engine)

    return run


def source(sites=None, y=None, **columns):
    others = {} if y is None else {"y": pd.Series(y, name="y")}
    return group_table(pd.DataFrame(columns), sites, others)


def test_a_case_worked_by_hand(agree):
    schema = agree("x,c,y 1,a,0 3,b,2", "Y,C,X 4,b,NA 6,c,8", kind="number")
    x, c = sorted(schema.columns, key=lambda column: column.kind, reverse=True)
    assert (x.mean, x.missing, x.scale) == (4, 1, pytest.approx(np.sqrt(26 / 3)))
    assert (c.levels, c.counts) == (("a", "b", "c"), (1, 2, 1))
    assert (schema.rows, schema.target.mean) == (4, 3)
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema

    encoder = Encoder(Schema(4, (x, c)), scale=False)
    with pytest.warns(FedspanWarning, match="missing cells in '[cC]', which had none"):
        rows = encoder.transform(pd.DataFrame({"c": ["c", None], "x": [6, np.nan], "other": 0}))
    assert [name.lower() for name in encoder.feature_names] == [
        *("intercept", "x", "c=a", "c=b", "c=c", "x is missing")
    ]
    np.testing.assert_allclose(rows, [[1, 2, -0.25, -0.5, 0.75, -0.25], [1, 0, 0, 0, 0, 0.75]])


def test_a_column_of_numbers_at_one_site_and_of_labels_at_another(agree):
    with pytest.warns(FedspanWarning, match="has leading zeros|both '1' and '1.0'"):
        (column,) = agree("kids 0 1.0 2 01", "kids 1 3+ 3+ 01").columns
    assert dict(zip(column.levels, column.counts, strict=True)) == {
        "0": 1,
        "01": 2,
        "1": 2,
        "2": 1,
        "3+": 2,
    }


def test_a_column_that_is_empty_at_one_site(agree):
    when, ward = agree("d,c 1970-01-02,a 1970-01-04,b", "d,c ,? ?,").columns
    assert (when.dates, when.mean, when.missing, ward.missing) == (True, 2, 2, 2)


def test_yes_and_no_are_spelled_differently_at_each_site(agree):
    texts = ("c,y yes,Y no,N yes,Y", "c,y 1,TRUE 0,FALSE", "c,y JA,1 no,1")
    schema = agree(*texts, kind="category")
    assert (schema.columns[0].levels, schema.columns[0].counts) == (("no", "yes"), (3, 4))
    assert schema.target.counts == (2, 5)
    assert Encoder(schema).transform_target(pd.Series(["oui", 0, False])).tolist() == [1, 0, 0]
    numeric = agree(*texts, kind="number")
    assert numeric.target.mean == pytest.approx(5 / 7)
    assert Encoder(numeric).transform_target(pd.Series(["Yes", "n"])).tolist() == [1, 0]


def test_only_a_column_of_zeros_and_ones_takes_yes_and_no():
    encoder = Encoder(schema_of(source(flag=[0, 1, 1], age=[0, 1, 2])), center=False, scale=False)
    assert encoder.transform(pd.DataFrame({"flag": ["yes"], "age": [1]})).tolist() == [[1, 1, 1]]
    with pytest.raises(DataError, match="row 0: column 'age' holds numbers"):
        encoder.transform(pd.DataFrame({"flag": [1], "age": ["yes"]}))


def test_letter_case_is_joined_with_a_warning_unless_declared(agree):
    texts = ("sex Male Female Male", "sex male Female")
    with pytest.warns(FedspanWarning, match="both 'Male' and 'male': they count as one level"):
        assert agree(*texts).columns[0].counts == (2, 3)
    assert agree(*texts, categorical=["sex"]).columns[0].levels == ("Female", "Male", "male")
    with pytest.warns(FedspanWarning, match="says yes or no, but also '2'"):
        agree("c yes no yes", "c 2 2 1")


@pytest.mark.parametrize("word", ["oops", "no", "#DIV/0!", "2024-05-01", "<5"])
@pytest.mark.parametrize("clean", ["0.5", "7"])
def test_a_stray_word_is_reported_by_row(agree, word, clean):
    good = "x,y" + f" {clean},{clean} 0.25,1" * 15
    for kind in ("number", "category"):
        with pytest.raises(DataError, match=r"row 3 of .*site1.csv: column 'y' holds numbers"):
            agree(good, f"x,y 1,1 1,{word}", kind=kind)
    with pytest.raises(DataError, match=r"row 3 of .*site1.csv: column 'x' holds numbers") as error:
        agree(good, f"x,y 1,1 {word},1")
    assert repr(word) in str(error.value)
    assert repr(word) not in error.value.public
    assert word in agree(good, f"x,y 1,1 {word},1", categorical=["x"]).columns[0].levels
    assert word in agree(good, f"x,y 1,{word}", kind="category", categorical=["y"]).target.levels


@pytest.mark.parametrize("numbers", [30, 3000])
def test_many_words_do_not_turn_a_measurement_into_categories(agree, numbers):
    measured = "x " + " ".join(str(n / 8) for n in range(numbers))
    with pytest.raises(DataError, match=r"row 2 of .*site1.csv: column 'x' holds numbers"):
        agree(measured, "x" + " refused" * (numbers // 3))


def test_dates_at_one_site_and_serial_numbers_at_another(agree):
    with pytest.raises(DataError, match=r"row 2 of .*site1.csv: column 'd' holds dates"):
        agree("d 2024-01-01 2024-01-02 2024-01-03", "d 45000 45001")


@pytest.mark.parametrize("value", ["inf", "-1e200", "1e308"])
def test_infinity_is_reported_by_row(agree, value):
    with pytest.raises(DataError, match=r"row 3 of .*site0.csv: column 'x' holds infinity"):
        agree(f"x 1 {value} {value}", "x 2")
    encoder = Encoder(agree("x 1 2"))
    with pytest.raises(DataError, match="row 1: column 'x' holds infinity"):
        encoder.transform(pd.DataFrame({"x": [np.nan, float(value)]}))


def test_a_column_that_one_site_lacks(agree):
    with pytest.raises(DataError, match=r"site1.* has no column 'weight'"):
        agree("x,weight 1,2", "x 1")


def test_names_are_refused_before_they_leave_their_site():
    engine = SoloEngine()
    with pytest.raises(DataError, match="'name' has a different value in nearly every row"):
        schema_of(source([0, 1] * 60, name=[f"Person {n}" for n in range(120)]), engine=engine)
    assert "Person" not in json.dumps([answer.tally for _, _, answer in engine.log])


@pytest.mark.parametrize("rows", [40, 5000])
def test_an_id_is_refused_at_tiny_sites(rows):
    with pytest.raises(DataError, match="'id' has a different value"):
        schema_of(source(np.arange(rows) // 4, id=[f"p{n}" for n in range(rows)]))


def test_a_rare_word_at_each_site_is_no_id():
    schema = schema_of(source(np.arange(120) // 60, note=[*[""] * 59, "late"] * 2))
    assert schema.columns[0].levels == ("late",)


def test_limits_on_levels_classes_and_features():
    def labels(count):
        return [f"L{n % count}" for n in range(8000)]

    sites = np.arange(8000) // 4000
    with pytest.raises(DataError, match="'c' has more than 2,000 levels"):
        schema_of(source(sites, c=labels(2001)))
    with pytest.raises(DataError, match="'y' has more than 200 classes"):
        schema_of(source(sites, y=labels(201), x=range(8000)), "category")
    with pytest.raises(DataError, match=r"12,000 features.* the limit is 10,000"):
        schema_of(source(sites, **{f"c{n}": labels(2000) for n in range(6)}))
    with pytest.raises(DataError, match="'w' holds numbers with units"):
        schema_of(source(sites, w=[f"{n % 50} kg" for n in range(8000)]))


def test_constant_columns_and_large_offsets():
    sites = np.arange(3000) // 1000
    wobble = np.tile([-1.0, 1.0], 1500)
    schema = schema_of(source(sites, same=0.1, by_site=sites, far=1e12 + wobble, empty=np.nan))
    assert [c.scale for c in schema.columns] == pytest.approx([0, np.sqrt(2 / 3), 1, 0], abs=1e-12)
    rows = Encoder(schema).transform(pd.DataFrame([[0.1, 1, 1e12, 5]], columns=schema.names))
    assert np.isfinite(rows).all()


def test_an_unknown_level_warns_and_counts_as_average():
    encoder = Encoder(schema_of(source(c=list("aabc"))), center=False, reference={"c": "B"})
    with pytest.warns(FedspanWarning, match="not fitted on \\('z'\\)"):
        rows = encoder.transform(pd.DataFrame({"c": ["z", "b", "c"]}))
    assert rows.tolist() == [[1, 0.5, 0.25], [1, 0, 0], [1, 0, 1]]


def test_the_order_of_rows_and_their_layout_change_no_bit():
    rng = np.random.default_rng(0)
    X, sites = rng.normal(5, 1, (5000, 9)), rng.integers(0, 7, 5000)
    order = np.argsort(sites, kind="stable")
    frames = [
        (pd.DataFrame(block, columns=list("abcdefghi"), copy=False), names)
        for block, names in ((X, sites), (X[order], sites[order]), (np.asfortranarray(X), sites))
    ]
    assert len({schema_of(group_table(frame, names, {})) for frame, names in frames}) == 1


@seeded
@given(
    st.lists(
        st.tuples(
            st.integers(0, 3),
            st.none() | st.integers(-(10**6), 10**6).map(lambda n: n / 64),
            st.sampled_from([None, "a", "b", "c"]),
            st.booleans(),
        ),
        min_size=1,
        max_size=19,
    ),
    st.sampled_from(["float64", "float32", "Float64", "string", object]),
)
def test_any_split_over_sites_gives_the_pooled_schema(rows, dtype):
    frame = pd.DataFrame(rows, columns=["site", "x", "c", "flag"]).astype({"x": float})
    features = frame.drop(columns="site").astype({"x": dtype})
    data = group_table(features, frame.site, {})
    present = frame.x.dropna() if frame.x.notna().any() else pd.Series([0.0])
    for engine in ("local", SoloEngine()):
        x, c, flag = (schema := schema_of(data, engine=engine)).columns
        assert (x.mean, x.scale) == pytest.approx((present.mean(), present.std(ddof=0)), abs=1e-7)
        assert (x.missing, c.missing) == (frame.x.isna().sum(), frame.c.isna().sum())
        assert dict(zip(c.levels, c.counts, strict=True)) == frame.c.value_counts().to_dict()
        assert flag.mean == pytest.approx(frame.flag.mean())
    matrix = Encoder(schema, intercept=False).transform(features)
    np.testing.assert_allclose(matrix.mean(axis=0), 0, atol=1e-7)
