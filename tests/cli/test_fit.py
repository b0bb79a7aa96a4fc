import json

import numpy as np
import pandas as pd
import pytest

import fedspan
from tests.support.personal_cases import low_rank_case

FIT = ("fit", "--site", "site", "--target", "y", "--out", "run")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = low_rank_case(sites=12, rows=24, features=9).table()
    table.to_csv("data.csv", index=False)
    return table


@pytest.fixture(autouse=True)
def blank_plots(request, monkeypatch):
    """Drawing takes most of a small fit's time, so only the tests that ask for `plots` do it."""
    if "plots" not in request.fixturenames:
        monkeypatch.setattr("fedspan.report.plots.render", lambda *_: b"")


@pytest.fixture
def plots():
    pass


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_fit_predict_adapt_and_report(cli, table, tmp_path):
    fitted = cli(*FIT, "data.csv")
    assert fitted.out.startswith("Personalising beat both baselines")
    for words in ("Each site alone", "One global model", "95% interval", "of 12"):
        assert words in fitted.out
    assert not (tmp_path / "run" / "checkpoint").exists()

    assert cli("predict", "run", "data.csv", "--out", "out.tsv").code == 0
    written = pd.read_csv("out.tsv", sep="\t")
    assert list(written) == [*table, "prediction"]
    expected = fedspan.load("run").predict(table, sites=table["site"])
    np.testing.assert_allclose(written["prediction"], expected)

    table[:24].assign(site="new").to_parquet("new.parquet")
    assert "no head ('new')" in cli("predict", "run", "new.parquet", "--out", "out.csv").err
    assert "Adapted 1 site from 24 rows" in cli("adapt", "run", "new.parquet", "--out", "more").out
    assert cli("predict", "more", "new.parquet", "--out", "out.csv").err == ""
    np.testing.assert_allclose(pd.read_csv("out.csv")["prediction"], expected[:24], atol=1e-9)

    assert cli("report", "run", "--out", "again.html").code == 0
    assert (tmp_path / "again.html").read_bytes() == (tmp_path / "run/report.html").read_bytes()


def test_json_is_alone_on_standard_output_and_counts_the_gaps(cli, table):
    table.loc[:2, "y"], table.loc[5, "site"], table.loc[6:9, "x1"] = np.nan, None, np.nan
    table.to_csv("data.csv", index=False)
    summary = json.loads(cli(*FIT, "data.csv", "--json").out)
    assert summary["dropped_rows"] == {"missing site": 1, "missing target": 3}
    assert (summary["imputed"], summary["rows"], summary["beats_both"]) == ({"x1": 4}, 284, True)


def test_each_file_is_a_site_and_words_are_classes(cli, table):
    table["y"] = np.where(table["y"] > 0, "high", "low")
    for name in ("s0", "s1", "s2"):
        rows = table[table["site"] == name].drop(columns="site")
        rows[rows.columns[:: -1 if name == "s1" else 1]].to_csv(f"{name}.csv", index=False)
    outcome = cli("fit", "s0.csv", "s1.csv", "s2.csv", "--target", "y", "--out", "run", "--json")
    assert json.loads(outcome.out)["model"] == "PersonalizedClassifier"
    assert cli("predict", "run", "s1.csv", "--out", "out.csv").err == ""
    written = pd.read_csv("out.csv")
    assert (written["prediction"] == written["y"]).mean() > 0.8
    np.testing.assert_allclose(written["probability_high"] + written["probability_low"], 1)


def test_scrambling_test_labels_changes_no_model_or_setting(cli, table, tmp_path):
    table[::2].to_csv("train.csv", index=False)
    manifests = []
    for y in (table["y"][1::2], np.random.default_rng(0).normal(size=144)):
        table[1::2].assign(y=y).to_csv("test.csv", index=False)
        assert cli(*FIT, "train.csv", "--test", "test.csv", "--overwrite").code == 0
        manifests.append(json.loads((tmp_path / "run/manifest.json").read_text()))
    assert manifests[0].pop("checksum") != manifests[1].pop("checksum")
    for scores in ("comparison", "site_scores"):
        assert manifests[0]["facts"].pop(scores) != manifests[1]["facts"].pop(scores)
    # The array files are named by their content.
    assert manifests[0] == manifests[1]


def test_a_run_is_replaced_only_when_asked_and_only_by_a_finished_one(cli, tmp_path):
    cli(*FIT, "data.csv", "--holdout", 0)
    before = snapshot(tmp_path / "run")
    assert "already holds a run" in cli(*FIT, "data.csv").err
    assert cli(*FIT, "data.csv", "--overwrite", "--drop", "nothing").code == 1
    assert snapshot(tmp_path / "run") == before
    assert cli(*FIT, "data.csv", "--overwrite", "--rank", 0).code == 0
    assert fedspan.load("run").rank_ == 0
    assert len(snapshot(tmp_path / "run")) == len(before)
    assert "holds other files" in cli(*FIT[:-1], ".", "data.csv", "--overwrite").err


def spoil(table, column, value, row=4):
    table[column] = table[column].astype(object)
    table.loc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("change", "arguments", "expected"),
    [
        (lambda t: t.rename(columns={"y": "yy"}), [], ["data.csv", "'y'"]),
        (lambda t: t[:0], [], ["data.csv", "no rows"]),
        (lambda t: t.assign(y=np.nan), [], ["no usable rows", "missing target"]),
        (lambda t: t.assign(y="same"), [], ["'y'", "one class"]),
        (lambda t: t.assign(name=[f"p{i}" for i in t.index]), [], ["'name'", "--drop"]),
        (lambda t: spoil(t, "x2", "oops"), [], ["row 6", "'x2'", "oops"]),
        (lambda t: spoil(t, "y", "oops"), [], ["row 6", "'y'"]),
        (lambda t: spoil(t, "x2", "inf"), [], ["row 6", "'x2'"]),
        (lambda t: t, ["--rank", "lots"], ["rank", "'lots'"]),
        (lambda t: t, ["--holdout", "1"], ["holdout"]),
        (lambda t: t, ["--engine", "steam"], ["engine", "'steam'"]),
        (lambda t: t, ["--test", "absent.csv"], ["absent.csv"]),
        (lambda t: t, ["absent.csv"], ["absent.csv"]),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_run(
    cli, table, tmp_path, change, arguments, expected
):
    change(table).to_csv("data.csv", index=False)
    outcome = cli(*FIT, "data.csv", *arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert all(words in outcome.err for words in expected), outcome.err
    assert not (tmp_path / "run").exists()


def test_predict_names_what_is_wrong_and_keeps_its_input(cli, table, tmp_path):
    cli(*FIT, "data.csv", "--holdout", 0)
    for rows, expected in [
        (table.drop(columns="x3"), "bad.csv has no column 'x3'"),
        (table.drop(columns="site"), "--site-name"),
        (table.assign(prediction=1), "already has a column 'prediction'"),
        (spoil(table.copy(), "x0", "oops"), "row 6 of bad.csv"),
    ]:
        rows.to_csv("bad.csv", index=False)
        assert expected in cli("predict", "run", "bad.csv", "--out", "out.csv").err
    assert "would replace the input" in cli("predict", "run", "data.csv", "--out", "data.csv").err
    assert "does not exist" in cli("predict", "nowhere", "data.csv", "--out", "out.csv").err
    assert not (tmp_path / "out.csv").exists()


def test_user_text_stays_text(cli, table, tmp_path, plots):
    names = ["<script>alert(1)</script>", "../../up", "[red]x[/red]", "\x1b[2J", "NA", "007", "7"]
    table["site"] = table["site"].replace({f"s{i}": name for i, name in enumerate(names)})
    table.rename(columns={"x0": "$\\oops{$", "y": "<b>\x1b[1m[/y]"}).to_csv("data.csv", index=False)
    outcome = cli("fit", "data.csv", "--site", "site", "--target", "<b>\x1b[1m[/y]", "--out", "run")
    assert outcome.code == 0
    assert "\x1b" not in outcome.out
    assert "[/y]" in outcome.out
    html = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;" in html
    assert not any(markup in html for markup in ("<script", "<b>", 'src="http'))
    assert set(names) <= set(fedspan.load("run").sites_)


def test_the_demo_beats_both_baselines_and_keeps_an_edited_plan(cli, tmp_path, plots):
    (tmp_path / "fedspan-demo/checkpoint").mkdir(parents=True)
    (plan := tmp_path / "fedspan-demo/study/plan.toml").parent.mkdir()
    plan.write_text(edited := 'model = "FederatedSummary"\ndata.features = ["age"]')
    summary = json.loads(cli("demo", "--json", "--overwrite").out)
    assert plan.read_text() == edited and (tmp_path / "fedspan-demo/digits.csv").exists()
    assert fedspan.load("fedspan-demo/study-results").table_["column"].unique().tolist() == ["age"]
    assert summary["beats_both"] and summary["rank"] == 1
    html = (tmp_path / "fedspan-demo/report.html").read_text()
    parts = ["beat both", "Gain against", "<h2>Curves", "Shared dir", "<h2>Sites", "What left"]
    assert sorted(parts, key=html.index) == parts


def test_on_the_exam_table_only_the_gain_beyond_chance_is_claimed(cli, shared_data):
    arguments = ["--site", "school", "--target", "normexam", "--drop", "student", "--out", "run"]
    said = cli("fit", shared_data / "tables/exam.csv", *arguments).out
    assert "beat one global model" in said and "alone is small enough to be chance" in said


def test_a_folder_of_the_user_s_called_checkpoint_is_kept(cli, tmp_path):
    (weights := tmp_path / "run/checkpoint/weights.pt").parent.mkdir(parents=True)
    weights.write_text("weeks of work")
    for flags in ([], ["--overwrite"]):
        assert "not left by a fedspan command" in cli(*FIT, "data.csv", *flags).err
    assert weights.read_text() == "weeks of work"


def test_a_report_replaces_no_other_file(cli, tmp_path):
    cli(*FIT, "data.csv", "--holdout", 0)
    before = snapshot(tmp_path / "run")
    refusals = {"run": "is a folder", "run/manifest.json": "cannot tell", "data.csv": "--overwrite"}
    for path, words in refusals.items():
        assert words in cli("report", "run", "--out", path).err
    assert snapshot(tmp_path / "run") == before
    assert cli("report", "run", "--out", "new/page.html").code == 0


def test_sites_named_by_folder_are_found_again(cli, table, tmp_path):
    for name in ("s0", "s1", "s2"):
        rows = table[table["site"] == name].drop(columns="site")
        (tmp_path / name).mkdir()
        rows[::2].to_csv(f"{name}/train.csv", index=False)
        rows[1::2].to_csv(f"{name}/test.csv", index=False)
    files = ["s0/train.csv", "s1/train.csv", "--test", "s0/test.csv", "--test", "s1/test.csv"]
    assert cli("fit", *files, "--target", "y", "--out", "run").err == ""
    assert list(fedspan.load("run").site_scores_) == ["s0", "s1"]
    assert cli("predict", "run", "s1/train.csv", "--out", "out.csv").err == ""
    cli("adapt", "run", "s2/train.csv", "--out", "more")
    assert fedspan.load("more").sites_ == ["s0", "s1", "s2"]


def test_test_rows_from_unknown_sites_are_not_scored_in_silence(cli, table):
    for name in ("north", "south", "north_test"):
        table[:24].drop(columns="site").to_csv(f"{name}.csv", index=False)
    files = ["north.csv", "south.csv", "--test", "north_test.csv"]
    assert "stands for 'north_test'" in cli("fit", *files, "--target", "y", "--out", "run").err
    table.replace({"site": {"s3": "S3"}}).to_csv("test.csv", index=False)
    assert "no head ('S3')" in cli(*FIT, "data.csv", "--test", "test.csv").err


def test_dates_are_no_classes_and_a_file_warns_once(cli, table, tmp_path):
    days = table.assign(y=pd.date_range("2020-01-01", periods=len(table)))[:48]
    total = "Total" + "," * (table.shape[1] - 1)
    (tmp_path / "data.csv").write_text(days.to_csv(index=False) + total)
    outcome = cli(*FIT, "data.csv", "--holdout", 0, "--json")
    assert json.loads(outcome.out)["model"] == "PersonalizedRegressor"
    assert outcome.err.count("is a total") == 1


def test_the_report_sorts_sites_and_names_the_class_behind_the_signs(cli, table, tmp_path):
    names = ["7", "12", "Amsterdam", "bonn", "ward 2", "ward 10", "Zug"]
    rows = table.assign(site=np.resize(names, len(table)), y=np.where(table["y"] > 0, 1, -1))
    rows.to_csv("data.csv", index=False)
    cli(*FIT, "data.csv", "--holdout", 0)
    html = (tmp_path / "run/report.html").read_text()
    assert sorted(names, key=lambda name: html.index(f">{name}<")) == names
    assert "log-odds of y = 1" in html
    assert fedspan.load("run").classes_.tolist() == [-1, 1]


def test_classes_and_levels_may_have_decimal_commas(cli, table):
    rows = table.assign(y=(table["y"] > 0) * 1.0, dose=np.resize([0.5, 1, 2.5], len(table)))[:72]
    rows.to_csv("points.csv", index=False)
    rows.to_csv("commas.csv", index=False, sep=";", decimal=",")
    outcomes = [
        cli(*FIT, "points.csv", "--categorical", "dose", "--test", test, "--overwrite")
        for test in ("points.csv", "commas.csv")
    ]
    assert outcomes[0].code == 0
    assert outcomes[1] == outcomes[0]


def test_repeated_column_options_add_up(cli):
    cli(*FIT, "data.csv", "--holdout", 0, "--drop", "x0,x1", "--drop", "x4,x5,x6,x7,x8")
    assert fedspan.load("run").terms_ == ["x2", "x3"]


def test_intervals_validation_and_the_linear_model(cli):
    arguments = ["data.csv", "--linear", "--holdout", "0", "--validate", "leave-site-out", "--json"]
    summary = json.loads(cli(*FIT, *arguments).out)
    assert not summary["nonlinear"] and len(summary["leave_site_out"]["sites"]) == 12
    assert cli("predict", "run", "data.csv", "--out", "new.csv", "--interval", "0.9").code == 0
    predicted = pd.read_csv("new.csv")
    assert 0.88 < predicted["y"].between(predicted["lower"], predicted["upper"]).mean() < 0.97
    assert "level" in cli("predict", "run", "data.csv", "--out", "x.csv", "--interval", "90").err


def test_a_model_with_a_site_column_predicts_from_a_file(cli, table):
    table["site"] = table["site"].str.replace("s", "00")
    table.to_csv("data.csv", index=False)
    model = fedspan.PersonalizedRegressor(site_column="site")
    model.fit(table.drop(columns="y"), table["y"]).save("run")
    assert cli("predict", "run", "data.csv", "--out", "out.csv").err == ""
    np.testing.assert_allclose(pd.read_csv("out.csv")["prediction"], model.predict(table))
