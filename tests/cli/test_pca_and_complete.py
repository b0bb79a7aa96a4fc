import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

import fedspan
from benchmarks.ratings import held_out, rmse, sparse_ratings
from tests.support.interruption import interrupted_after


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_wine(as_frame=True).frame.to_csv("wine.csv", index=False)
    table = sparse_ratings(60, 25, 700, taste=1.0)
    table["region"] = table["user"] % 3
    table["user"] = table["user"].map("{:03}".format)
    table["item"] = table["item"].map("<b>{}".format)
    for name, part in zip(("train.csv", "test.csv"), held_out(table), strict=True):
        part.to_csv(name, index=False)


def test_pca_fits_reports_and_scores_a_table(cli, tmp_path):
    fitted = cli(
        "pca", "wine.csv", "--site", "target", "--scale", "-k", 3, "--out", "run", "--json"
    )
    pooled = PCA(3).fit(X := scale(load_wine().data))
    assert_allclose(
        json.loads(fitted.out)["explained_variance_ratio"], pooled.explained_variance_ratio_
    )
    page = (tmp_path / "run" / "report.html").read_text()
    assert all(word in page for word in ("Scree plot", "Loadings", "Convergence", "flavanoids"))
    assert cli("predict", "run", "wine.csv", "--out", "scores.csv").code == 0
    assert_allclose(pd.read_csv("scores.csv")[["pc1", "pc2", "pc3"]], pooled.transform(X))
    assert "does not recommend" in cli("recommend", "run").err


def test_pca_drops_incomplete_rows_and_points_out_unlike_units(cli):
    wine = pd.read_csv("wine.csv")
    wine.loc[3, "ash"] = np.nan
    wine.to_csv("wine.csv", index=False)
    shown = cli("pca", "wine.csv", "--site", "target", "--out", "run").out
    assert "Dropped 1 row" in shown
    assert "'proline' alone holds most of the variance" in shown
    assert "takes the pooled mean" in cli("predict", "run", "wine.csv", "--out", "scores.csv").err


@pytest.mark.parametrize(
    "command",
    [
        ("pca", "wine.csv", "--site", "target", "--scale", "--solver", "projected"),
        ("complete", "train.csv", "--site", "region", "--rank", 2, "--test", "test.csv"),
    ],
)
def test_an_interrupted_run_resumes(cli, command):
    whole = json.loads(cli(*command, "--out", "run", "--json").out)
    with interrupted_after(9):
        assert cli(*command, "--out", "run", "--overwrite").code == 130
    assert json.loads(cli("resume", "run", "--json").out) == whole


@pytest.mark.parametrize("site", [("--site", "region"), ("--site", "user"), ()])
def test_complete_predicts_adapts_and_recommends(cli, tmp_path, site):
    fitted = cli("complete", "train.csv", *site, "--test", "test.csv", "--out", "run", "--json")
    assert "<b>1" not in (tmp_path / "run" / "report.html").read_text()
    cli("predict", "run", "test.csv", "--out", "out.csv")
    scored = pd.read_csv("out.csv")
    error = json.loads(fitted.out)["test"]["rmse"]
    assert rmse(scored["prediction"], scored["rating"]) == pytest.approx(error)
    assert error < scored["rating"].std()

    (tmp_path / "new.csv").write_text("user,item,rating\n0099,<b>1,5\n0099,<b>2,1\n")
    assert cli("adapt", "run", "new.csv", "--out", "later").code == 0
    asked = cli("recommend", "later", "--user", "0099", "--user", "007", "-n", 3, "--json")
    expected = fedspan.load("later").recommend(["0099", "007"], 3)
    assert (json.loads(asked.out)["recommendations"], asked.err) == (
        expected.to_dict("records"),
        "",
    )
    cli("recommend", "later", "-n", 1, "--include-rated", "--out", "all.csv")
    assert len(pd.read_csv("all.csv")) == json.loads(fitted.out)["users"] + 1


def test_complete_takes_a_file_for_each_site_and_a_catalogue(cli):
    train = pd.read_csv("train.csv", dtype=str)
    for region, part in train.groupby("region"):
        part.to_csv(f"r{region}.csv", index=False)
    pd.DataFrame({"item": [*train["item"].unique(), "unrated"]}).to_csv("items.csv", index=False)
    files = ("r0.csv", "r1.csv", "r2.csv")
    fitted = cli("complete", *files, "--items", "items.csv", "--out", "run", "--json")
    assert json.loads(fitted.out)["items"] == train["item"].nunique() + 1
    predicted = cli("predict", "run", "train.csv", "--out", "out.csv")
    assert (predicted.code, predicted.err) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("complete", "train.csv", "--item", "film"), "has no column 'film'"),
        (("complete", "train.csv", "--test", "wine.csv"), "wine.csv has no column 'user'"),
        (("complete", "train.csv", "--bounds", "1-5"), "--bounds takes numbers"),
        (("pca", "wine.csv", "-k", "few"), "a count, a share or all"),
    ],
)
def test_bad_arguments_get_one_line_and_leave_nothing(cli, tmp_path, arguments, message):
    outcome = cli(*arguments, "--out", "run")
    assert (outcome.code, message in outcome.err) == (1, True)
    assert not (tmp_path / "run").exists()


def test_pca_names_a_site_that_has_no_complete_row(cli):
    wine = pd.read_csv("wine.csv")
    wine.assign(ash=wine["ash"].where(wine["target"] != 2)).to_csv("wine.csv", index=False)
    outcome = cli("pca", "wine.csv", "--site", "target", "--out", "run")
    assert "take no part in the fit: '2'" in outcome.err


@pytest.mark.parametrize(
    ("row", "message"), [("001,a,good", "row 2"), (",a,3", "row 2"), ("001,a,", "no ratings")]
)
def test_a_fault_in_the_test_file_shows_before_the_fit(cli, tmp_path, row, message):
    (tmp_path / "test.csv").write_text(f"user,item,rating\n{row}\n")
    with interrupted_after(1):
        outcome = cli("complete", "train.csv", "--test", "test.csv", "--out", "run")
    assert (outcome.code, message in outcome.err) == (1, True)
