import json

import numpy as np
import pandas as pd
import pytest

import fedspan
from benchmarks.describe import disagreement
from fedspan import FederatedSummary, report
from fedspan.core.errors import DataError
from fedspan.report.html import write_html


def patients(rows=600):
    random = np.random.default_rng(0)
    arm = random.choice(["drug", "placebo", "usual"], rows, p=[0.5, 0.45, 0.05])
    normal = random.normal(size=(5, rows))
    frame = pd.DataFrame(
        {
            "age": np.round(60 + 10 * normal[0] + 3 * (arm == "drug")),
            "marker": np.exp(3 * normal[1]),
            "stamp": 1e9 + normal[2],
            "apart": normal[3] + 30 * (arm == "usual"),
            "stray": np.append(50 + normal[4, 1:], 1e6),
            "sex": random.integers(0, 2, rows),
            "smoker": random.choice(["never", "former", "current", None], rows),
        }
    )
    frame.loc[::7, "age"] = np.nan
    return frame, pd.Series(arm, name="arm"), random.choice(["a", "b", "c"], rows)


def line(model, column, part, level=None):
    table = model.table_
    rows = table[(table["column"] == column) & (table["part"] == part)]
    return rows[rows["level"] == level].iloc[0] if level else rows.iloc[0]


def test_the_table_equals_pandas_in_four_exchanges():
    X, y, sites = patients()
    model = FederatedSummary(min_level_count=1).fit(X, y, sites)
    exact, quartiles = disagreement(model.table_, X, y, sites)
    assert exact < 1e-7
    assert quartiles < 0.01
    assert model.n_exchanges_ == 4
    assert line(model, "age", "drug")["median"] == X["age"][y == "drug"].median()
    ages = X["age"].groupby(y).agg(["mean", "var"]).to_numpy()
    gaps = abs(ages[:, None, 0] - ages[:, 0]) / np.sqrt((ages[:, None, 1] + ages[:, 1]) / 2)
    assert model.differences_.loc["age", "groups"] == pytest.approx(gaps.max())


def test_the_hospitals_equal_pandas(shared_data):
    path = shared_data / "tables" / "heart_disease.csv"
    model = FederatedSummary(min_level_count=1).fit(fedspan.Sites(path, "site", "sex"))
    X = pd.read_csv(path, na_values="?")
    exact, quartiles = disagreement(model.table_, X, X["sex"].astype(int), X["site"])
    assert exact < 1e-12
    assert quartiles < 0.01


def test_small_cells_and_their_complements_are_in_no_output(tmp_path):
    X, y, sites = patients()
    X["rare"] = np.where(X.index < 3, "yes", "no")
    X["few"] = X["marker"].where((y != "usual") | (X.index == y.index[y == "usual"][0]))
    model = FederatedSummary().fit(X, y, sites)
    counts = model.table_[["count", "missing", "rows"]]
    assert not ((counts > 0) & (counts < 5)).any(axis=None)
    assert np.isnan(line(model, "rare", "all", "no")[["count", "share"]].astype(float)).all()
    assert np.isnan([line(model, "few", part)["mean"] for part in ("usual", "drug")]).all()
    assert line(model, "few", "placebo")["mean"] == pytest.approx(X["few"][y == "placebo"].mean())
    assert model.differences_.loc[["rare", "few"], "groups"].isna().all()
    model.save(tmp_path / "run")
    assert "597" not in json.dumps(
        next(c for c in model._record.facts["columns"] if c["name"] == "rare")
    )
    pd.testing.assert_frame_equal(fedspan.load(tmp_path / "run").table_, model.table_)


def test_a_mean_is_not_shown_where_it_would_settle_a_hidden_count_of_gaps():
    X = pd.DataFrame({"x": np.sin(range(66))}).mask(
        lambda x: x.index.isin([0, 6, 7, 8, 9])[:, None]
    )
    model = FederatedSummary().fit(X, sites=np.repeat(["a", "b", "c"], [6, 20, 40]))
    # Of six rows at least one is a gap, and a mean would say that at least five are not.
    assert line(model, "x", "a")[["missing", "mean"]].isna().all()
    assert line(model, "x", "c")["mean"] == pytest.approx(X["x"][26:].mean())


def test_a_small_group_is_hidden_with_another():
    X, y, sites = patients()
    y[:2] = "other"
    model = FederatedSummary().fit(X, y, sites)
    assert report.summary(model._record)["groups"] | {"drug": 0, "placebo": 0} == {
        "drug": 0,
        "other": None,
        "placebo": 0,
        "usual": None,
    }
    hidden = model.table_[model.table_["part"].isin(["other", "usual"])]
    assert hidden.loc[:, "rows":].isna().all(axis=None)


@pytest.mark.parametrize("columns", [["constant", "empty", "seen"], ["smoker"], ["age"]])
def test_odd_columns_and_no_groups_make_a_page(columns, tmp_path):
    X, _, sites = patients(60)
    X = X.assign(constant=3.7, empty=np.nan, seen=pd.date_range("2024-01-01", periods=60))
    model = FederatedSummary().fit(X[columns], sites=sites)
    write_html(page := report.page(model._record), tmp_path / "report.html")
    assert page.lead[0].columns == ["Characteristic", "All (n = 60)"]
    if "seen" in columns:
        cells = [row[1] for row in page.lead[0].rows]
        assert cells[0] == "3.70 (0.00)"
        assert cells[2:5] == ["–", "–", "60"]
        assert cells[-1] == "2024-01-30 [2024-01-15, 2024-02-14]"


def test_very_small_numbers_are_not_printed_as_zero():
    model = FederatedSummary().fit(pd.DataFrame({"x": 1e-20 * np.arange(1, 10)}))
    assert [row[1] for row in report.page(model._record).lead[0].rows] == [
        "5e-20 (2.74e-20)",
        "5e-20 [3e-20, 7e-20]",
    ]


def test_too_many_groups_are_refused():
    X, _, sites = patients()
    with pytest.raises(DataError, match="limit is 20"):
        FederatedSummary().fit(X, X.index % 21, sites)


def test_the_command_drafts_a_codebook_that_it_can_read_back(cli, tmp_path):
    X, y, sites = patients()
    X = (
        X[["age", "sex", "smoker"]]
        .fillna({"age": -99})
        .assign(arm=y, site=sites, code=X["sex"] + 1)
    )
    X.to_csv(path := tmp_path / "t.csv", index=False)
    command = ("describe", path, "--site", "site", "--by", "arm", "--out", tmp_path / "run")
    first = cli(*command)
    assert "'age' holds -99 in 86 rows" in first.err
    draft = json.loads((book := tmp_path / "run" / "codebook.json").read_text())
    assert [f["type"] for f in draft["fields"]] == [
        "number",
        "boolean",
        "string",
        "integer",
        "string",
    ]
    draft["fields"][0] |= {"title": "Age", "unit": "years"}
    book.write_text(json.dumps(draft))
    assert cli("check", path, "--codebook", book).code == 0
    second = cli(*command, "--codebook", book, "--overwrite")
    assert second.err == ""
    assert (
        f"{X['age'][X['age'] > 0].mean():.1f}"
        in second.out.partition("Age (years), mean (SD)")[2][:40]
    )
    assert cli(*command, "--overwrite").code == 0
    assert json.loads(book.read_text()) == draft
