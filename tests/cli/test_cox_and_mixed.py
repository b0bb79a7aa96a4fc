import json

import numpy as np
import pandas as pd
import pytest

from tests.fixtures import r_repeated, r_survival
from tests.fixtures.r_values import from_r, table


@pytest.fixture
def rows(tmp_path):
    table().to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def coefficients(outcome):
    assert outcome.code == 0, outcome.err
    return pd.DataFrame(json.loads(outcome.out)["coefficients"])


def test_cox_by_options_is_cox_by_formula(cli, rows, tmp_path):
    common = "cox", rows, "--site", "site", "--json", "--overwrite", "--out", tmp_path / "run"
    options = "--start", "start", "--time", "time", "--status", "status", "--features", "x,g"
    expected = from_r()["cox"]
    found = coefficients(cli(*common, *options, "--cluster", "id"))
    assert found["std_err"].tolist() == pytest.approx(expected["clusters"]["std_err"])
    for way in (
        [*options, "--strata", "h"],
        ["--formula", "Surv(start, time, status) ~ x + g + strata(h)"],
        ["--formula", "Surv(start, time, status) ~ x + g", "--strata", "h"],
    ):
        found = coefficients(cli(*common, *way))
        assert found["coef"].tolist() == pytest.approx(expected["late entry"]["coef"])


def test_cox_reports_and_predicts(cli, rows, tmp_path):
    run = tmp_path / "run"
    model = "--formula", "Surv(time, status) ~ x + g", "--curves-by", "h", "--by-site", "x"
    outcome = cli("cox", rows, "--site", "site", *model, "--out", run)
    assert (outcome.code, outcome.err) == (0, "")
    assert "Joint test of 'g'" in outcome.out
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("Proportional hazards", "x by site", "Kaplan–Meier"))
    assert cli("predict", run, rows, "--out", tmp_path / "p.csv").code == 0
    assert np.log(pd.read_csv(tmp_path / "p.csv")["prediction"]).mean() == pytest.approx(
        0, abs=1e-9
    )


def test_mixed_reports_and_predicts(cli, rows, tmp_path):
    run, r = tmp_path / "run", from_r()["mixed"]["slope"]
    model = "--formula", "y ~ x + z + g", "--random", "x"
    found = coefficients(cli("mixed", rows, "--site", "site", *model, "--out", run, "--json"))
    assert found["coef"].tolist() == pytest.approx(r["coef"], abs=1e-5)
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("Variance components", "Site effects: x", "(REML)"))
    assert cli("predict", run, rows, "--out", tmp_path / "p.csv").code == 0
    predicted = pd.read_csv(tmp_path / "p.csv")["prediction"][::60]
    assert predicted.tolist() == pytest.approx(r["fitted"], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cox", "--status", "status", "--features", "x"], "needs a time"),
        (["cox", "--time", "time", "--features", "x"], "name the outcome"),
        (["cox", "--time", "time", "--status", "status", "--curves-by", "h"], "is a term too"),
        (["cox", "--time", "time", "--formula", "Surv(exact, status) ~ x"], "given twice"),
        (["cox", "--time", "time", "--status", "status", "--features", "x,time"], "also be a term"),
        (["cox", "--formula", "Surv(time, status) ~ x", "--times", "soon"], "takes numbers"),
        (["mixed", "--features", "x"], "name the outcome"),
        (["mixed", "--formula", "y ~ x", "--features", "z"], "not both"),
        (["mixed", "--formula", "y ~ x + (1 + x | g)"], "is not the site"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(cli, rows, tmp_path, arguments, message):
    outcome = cli(*arguments, rows, "--site", "site", "--out", tmp_path / "run")
    assert outcome.code == 1
    assert message in " ".join(outcome.err.split())
    assert not (tmp_path / "run").exists()


def test_competing_risks_periods_and_absolute_risks(cli, tmp_path):
    r_survival.table().to_csv(rows := tmp_path / "rows.csv", index=False)
    common = "cox", rows, "--site", "site", "--json", "--overwrite", "--out", tmp_path / "run"
    for name, status, options in [
        ("periods", "status", "--periods 5,20 --varying h"),
        ("Fine-Gray", "cause", "--positive 1 --competing 2,3 --horizon 20"),
    ]:
        outcome = cli(*common, "--formula", f"Surv(time, {status}) ~ x + h", *options.split())
        assert coefficients(outcome)["coef"].tolist() == pytest.approx(
            r_survival.expected(name)["coef"]
        )
    out = tmp_path / "risks.csv"
    assert cli("predict", tmp_path / "run", rows, "--site", "site", "--out", out).code == 0
    risks = pd.read_csv(out)["risk by 20"][r_survival.PREDICTED].tolist()
    assert risks == pytest.approx(r_survival.expected("Fine-Gray")["risk"][1::2])


def test_repeated_measures(cli, tmp_path):
    r_repeated.table().to_csv(rows := tmp_path / "rows.csv", index=False)
    common = rows, "--site", "site", "--json", "--overwrite", "--out", tmp_path / "run"
    gee = "--correlation", "exchangeable", "--cluster", "id"
    for name, command, formula, options in [
        ("linear, nested", "mixed", "y ~ x + arm + (1 | site/id)", ()),
        ("gaussian", "glm", "y ~ x + arm", gee),
    ]:
        found = coefficients(cli(command, *common, "--formula", formula, *options))["std_err"]
        assert found.tolist() == pytest.approx(r_repeated.expected(name)["std_err"], 1e-4)
