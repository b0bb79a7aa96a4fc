"""Files that invite a wrong reading: each gives the right value, or a message."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedspan import (
    FederatedGLM,
    FederatedPCA,
    FederatedSummary,
    FedspanWarning,
    MatrixCompletion,
    PersonalizedRegressor,
    Sites,
)
from fedspan.core.errors import DataError
from fedspan.data import cells
from fedspan.estimators import inputs
from tests.data.support import OwnFilesEngine, schema_of
from tests.support.solo_engine import through_json

pytestmark = pytest.mark.filterwarnings("error::fedspan.FedspanWarning")

FILES = Path(__file__).parents[1] / "fixtures" / "files"
MARKS = [FILES / "marks-north.csv", FILES / "marks-south.csv"]


def slopes(paths, family="gaussian", target="y", **options):
    model = FederatedGLM(family=family).fit(Sites(paths, target=target, **options))
    return model.coef_table().iloc[1:, 0].to_dict()


@pytest.fixture
def write(tmp_path):
    def files(*texts):
        paths = [tmp_path / f"site{number}.csv" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text.replace(" ", "\n") + "\n")
        return paths

    return files


@pytest.mark.parametrize(
    ("name", "options", "term", "value"),
    [
        ("marks-one-file.csv", {"decimal": ","}, "creat", 10.052),
        ("checked.csv", {"family": "binomial"}, "x", 0.59408),
        ("stata-missing.csv", {}, "q", 0.5225),
        ("na-region.csv", {}, "region=NA", 1.8425),
        ("merged.xlsx", {}, "arm=placebo", -1.075),
        ("bare.xlsx", {}, "x", 1.97),
        ("aligned.txt", {"target": "score"}, "dose", 1.97),
    ],
)
def test_the_right_coefficient(name, options, term, value):
    assert slopes(FILES / name, **options)[term] == pytest.approx(value, rel=1e-4)


def test_a_site_follows_the_mark_that_another_shows():
    with pytest.warns(
        FedspanWarning, match="'creat' of .*south.* decimal mark, like .* other files"
    ):
        assert slopes(MARKS)["creat"] == pytest.approx(10.134, rel=1e-4)


def test_a_site_that_reads_alone_does_not_guess():
    own = through_json(Sites(MARKS, target="y").with_files({"south": MARKS[1]}))
    with pytest.raises(DataError, match=r"'creat' of .*south.* --decimal"):
        own.load()
    schema = schema_of(Sites(MARKS, target="y", decimal="comma"), "number", OwnFilesEngine())
    pooled = pd.concat(pd.read_csv(path, decimal=",") for path in MARKS)
    assert schema.columns[1].mean == pytest.approx(pooled.creat.mean())


def test_opposite_guesses_stop_the_fit(write):
    with pytest.warns(FedspanWarning), pytest.raises(DataError, match=r"opposite.* --decimal"):
        Sites(write('x,y "1,861",1', "x;y 1,861;1")).load()


def test_a_file_keeps_the_mark_that_it_shows_whatever_the_option(write):
    paths = write("w;x 2;1,861", "w,x 0.5,2.5")
    assert Sites(paths, decimal=",").load().columns["X"].x.tolist() == [1.861, 2.5]


def test_each_site_keeps_the_date_order_that_it_shows(write):
    paths = write("d 13/01/1970", "d 01/14/1970", "d 02/01/1970")
    with pytest.raises(DataError, match=r"row 2 of .*site2.* --date-format"):
        schema_of(Sites(paths))
    for engine in ("local", OwnFilesEngine()):
        schema = schema_of(Sites(paths, date_format="dmy"), engine=engine)
        assert schema.columns[0].mean == pytest.approx((12 + 13 + 1) / 3)


@pytest.mark.parametrize(
    ("pattern", "cell"),
    [("%d%m%Y", "02011970"), ("YYYYMMDD", "19700102"), ("yy/mm/dd", "70/01/02")],
)
def test_a_date_pattern_finds_its_columns(pattern, cell, write):
    date, number = schema_of(Sites(write(f"d,n {cell},197011"), date_format=pattern)).columns
    assert (date.dates, date.mean, number.dates, number.mean) == (True, 1, False, 197011)


def test_codes_stay_apart_in_fitting_and_predicting():
    rows = pd.read_csv(FILES / "codes.csv", dtype={"dx": str})
    sites = Sites(FILES / "codes.csv", target="y", categorical=["dx"])
    with pytest.warns(FedspanWarning, match="'250' and '250.0': they count as two"):
        model = FederatedGLM(reference={"dx": "250.0"}).fit(sites)
    assert list(model.coef_table().index[1:]) == ["dx=250", "dx=250.00", "dx=250.1"]
    with pytest.warns(FedspanWarning, match="they count as two"):
        from_frame = FederatedGLM().fit(rows[["dx"]].astype("category"), rows.y)
    assert list(from_frame.coef_table().index[1:]) == ["dx=250.0", "dx=250.00", "dx=250.1"]
    np.testing.assert_allclose(model.predict(rows[["dx"]]), rows.groupby("dx").y.transform("mean"))


@pytest.mark.parametrize("engine", ["local", OwnFilesEngine()])
@pytest.mark.parametrize(
    ("texts", "declared", "levels", "missing"),
    [
        (["c 1.0 2.0 2.5", "c 1 2 .a"], True, ("1", "2", "2.5"), 1),
        (["c 1.0 2.0 1 2 ? 3"], True, ("1", "2", "3"), 1),
        (["c -1.00 2.00 -1 2 other"], True, ("-1", "2", "other"), 0),
        (["c 250 250.0 V10"], True, ("250", "250.0", "V10"), 0),
        (["c 250 250.0 250.00"], True, ("250", "250.0", "250.00"), 0),
        (["c 02134 10001", "c 10001 90210"], False, ("02134", "10001", "90210"), 0),
        (["c NAN LAX", "c LAX"], False, ("LAX", "NAN"), 0),
        (["c EU NA", "c EU"], True, ("EU", "NA"), 0),
        (["c EU NA", "c EU"], False, ("EU",), 1),
        (['"c","x" "EU",1 "NA",NA NA,2', '"c","x" "EU",1 NA,2'], False, ("EU", "NA"), 2),
        (['"c","x" "NA",1', '"c","x" "EU",1 NA,2'], True, ("EU", "NA"), 1),
        (['"c","x" "EU",1 "NA","NA" "EU",2'], False, ("EU",), 1),
        (["c A AB NA O"], True, ("A", "AB", "O"), 1),
        (["c male .a female .b"], False, ("female", "male"), 2),
        (["c .c .py"], False, (".c", ".py"), 0),
        (['c 1 2 3 "1,2" "1,2,3"', "c 1 3"], False, ("1", "1,2", "1,2,3", "2", "3"), 0),
    ],
)
def test_which_cells_are_codes(texts, declared, levels, missing, engine, write):
    warnings.simplefilter("ignore", FedspanWarning)
    sites = Sites(write(*texts), categorical=["c"] * declared)
    column = schema_of(sites, engine=engine).columns[0]
    assert (column.levels, column.missing) == (levels, missing)


def test_a_file_with_one_spelling_follows_another_file_or_the_codebook(write):
    warnings.simplefilter("ignore", FedspanWarning)
    paths = write("c 250 250.0 250.1", "c 250.0 250.0")
    codebook = {
        "fields": [{"name": "c", "type": "string", "categories": ["250", "250.0", "250.1"]}]
    }
    assert schema_of(Sites(paths, categorical=["c"])).columns[0].counts == (1, 3, 1)
    declared = schema_of(Sites(paths, codebook=codebook), engine=OwnFilesEngine())
    assert declared.columns[0].counts == (1, 3, 1)


def test_a_frame_joined_from_two_programs_has_each_level_once():
    X = pd.DataFrame({"cp": pd.Categorical(["1.0", "2.0", "1", "2"] * 3)})
    assert list(FederatedGLM().fit(X, np.sin(range(12))).coef_table().index[1:]) == ["cp=2"]


@pytest.mark.parametrize("model", ["glm", "personal", "completion"])
def test_names_that_a_run_stored_in_another_spelling_still_match(model, monkeypatch):
    sites, y = np.repeat(["1e+05", "7"], 12), np.repeat([9.0, 1.0], 12) + np.sin(range(24))
    X = pd.DataFrame({"x": np.cos(range(24))})
    if model == "completion":
        X = pd.DataFrame({"user": np.repeat(["3e+05", "1"], 12), "item": ["2e+05", "1", "2"] * 8})
    model = {
        "glm": FederatedGLM(site_effects=True),
        "personal": PersonalizedRegressor(rank=0),
        "completion": MatrixCompletion(1, ridge=1.0),
    }[model]
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(cells, "identifier", cells.label)
        wanted = model.fit(X, y, sites=sites).predict(X, sites=sites)
    model._adopt(model._record)
    assert "1e+05" in model._record.private.names
    assert model.predict(X, sites=sites).tolist() == wanted.tolist()
    plain = X.replace({"3e+05": "300000", "2e+05": "200000"})
    assert model.predict(plain[:12], sites=100_000) == pytest.approx(wanted[:12])


def test_numbers_whose_squares_vanish_are_refused():
    X = pd.DataFrame({"zero": np.zeros(8), "p": [1e-200, *np.linspace(0, 1, 7)]})
    assert schema_of(inputs.table_source(X, np.arange(8), {})).columns[1].scale > 0.3
    for model in (FederatedPCA(), FederatedSummary()):
        with pytest.raises(DataError, match="'tiny' are too small"):
            model.fit(X.assign(tiny=[1e-170, -1e-170] * 4))


def test_several_answers_are_levels_but_halves_are_numbers(write):
    with pytest.warns(FedspanWarning, match="'aid' .* lists of answers.* --decimal comma"):
        assert len(slopes(FILES / "several-answers.csv")) == 5
    assert list(slopes(FILES / "several-answers.csv", decimal=",")) == ["aid"]
    halves = Sites(write('x 1 2 5 "1,5" "2,5"')).load()
    assert halves.columns["X"].x.tolist() == [1, 2, 5, 1.5, 2.5]


def test_a_whole_number_is_one_id_however_it_is_written(write):
    same = [100_000, 1e5, "1e+05", "1.00E+05", "1,00E+05", "100000.0", "100000,0", "100,000"]
    same += ["100 000", "100'000", "100,000.00", "100.000,00"]
    assert cells.site_labels(same)[1] == ["100000"]
    codes = ["007", "1,5", "1.10", "1E5", "250.100"]
    assert cells.site_labels(codes)[1] == codes
    grouped = Sites(write("s;x 1;1 1.000;1 1.001;1"), site="s").load()
    assert grouped.names == ("1", "1000", "1001")


def test_a_user_from_r_is_the_one_that_python_asks_about(write):
    rows = [
        f"{user},{item},{n % 5}"
        for n, (user, item) in enumerate(
            (user, item) for user in ("1e+05", "7", "7.0", "8") for item in ("2e+05", "1", "2")
        )
    ]
    sites = Sites(write("user,item,r " + " ".join(rows)), features=["user", "item"], target="r")
    model = MatrixCompletion(rank=1, ridge=1.0).fit(sites)
    assert sorted(model.user_ids_) == ["100000", "7", "8"]
    assert sorted(model.item_ids_) == ["1", "2", "200000"]


@pytest.mark.parametrize(
    ("header", "cell", "warning"),
    [
        ("patient_id", lambda n: n // 3, "'patient_id' looks like an id"),
        ("woman", lambda n: 7 * n % 60, "'woman' looks like an id"),
        ("key", lambda n: 4_000_000 + n**3, "'key' looks like an id"),
        ("seen", lambda n: f"{n % 4 + 8}:30", "'seen' holds times like 14:30"),
    ],
)
def test_a_column_that_is_no_measurement_gets_a_warning(header, cell, warning, write):
    frame = pd.DataFrame({header: map(cell, range(60)), "y": np.sin(range(60))})
    paths = write(frame.to_csv(index=False))
    with pytest.warns(FedspanWarning, match=warning):
        Sites(paths, target="y").load()
    with pytest.warns(FedspanWarning, match=warning):
        FederatedGLM().fit(frame[[header]], frame.y)
    Sites(paths, target="y", categorical=[header]).load()


def test_codes_that_count_as_one_get_a_warning(write):
    with pytest.warns(FedspanWarning, match="'250' and '250.0', which count as one"):
        Sites(write("dx V10 V11 E8 250 250.0")).load()


def test_measurements_are_not_taken_for_ids(write):
    rng = np.random.default_rng(0)
    names = ["income", "covid", "lipid", "valid"]
    frame = pd.DataFrame(rng.integers(10**4, 10**6, (60, 4)), columns=names)
    assert Sites(write(frame.to_csv(index=False))).load().sizes.tolist() == [60]


@pytest.mark.parametrize(
    ("site", "warning"), [("NA", "'NA' counts as a site"), ("1.23457E+11", "last digits")]
)
def test_a_doubtful_site_gets_a_warning(site, warning, write):
    with pytest.warns(FedspanWarning, match=warning):
        assert len(Sites(write(f"s,x a,1 {site},2"), site="s").load().names) == 2


@pytest.mark.parametrize("name", ["y", "sites", "sample_weight"])
def test_an_index_in_another_order_is_refused(name):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=12)})
    given = {"y": X.x + rng.normal(size=12), "sites": X.x > 0, "sample_weight": X.x.abs()}
    FederatedGLM().fit(X, **given | {name: given[name].set_axis(X.index + 100)})
    backwards = given[name][::-1]
    with pytest.raises(DataError, match="has the index of X in another order"):
        FederatedGLM().fit(X, **given | {name: backwards})
    by_label = FederatedGLM().fit(X, **given | {name: backwards.loc[X.index]})
    slope = np.polyfit(X.x, given["y"], 1, w=given["sample_weight"] ** 0.5)[0]
    assert by_label.coef_ == pytest.approx([slope])


def test_an_empty_column_is_named():
    with pytest.raises(DataError, match="'m' is empty"):
        slopes(FILES / "empty-column.csv", site="s")


@pytest.mark.parametrize("rows", [1000, 3000])
def test_a_declared_category_may_have_a_thousand_levels(rows, write):
    cells_ = np.resize([f"D{n}" for n in range(1000)], rows + 200).reshape(-1, 200)
    sites = Sites(write(*("dx " + " ".join(part) for part in cells_)), categorical=["dx"])
    assert len(schema_of(sites).columns[0].levels) == 1000


@pytest.mark.parametrize("method", ["score", "adapt", "predict"])
def test_an_index_in_another_order_is_refused_after_the_fit_too(method):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    y, sites = X.a + X.b**2, pd.Series(X.index % 2)
    model = PersonalizedRegressor(rank=1).fit(X, y, sites)
    given = (X,) if method == "predict" else (X, y)
    with pytest.raises(DataError, match="sites has the index of X in another order"):
        getattr(model, method)(*given, sites=sites[::-1])
