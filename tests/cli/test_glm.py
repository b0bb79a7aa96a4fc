import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from fedspan import report
from tests.support.glm_cases import generated, trial


@pytest.fixture
def counts(tmp_path):
    case = generated("poisson", (20, 40, 60), 2, extras=["sample_weight", "offset", "exposure"])
    case.X["<b>arm"] = np.array(["a", "b", "c"])[np.arange(len(case.y)) % 3]
    case.X.assign(site=case.sites, y=case.y, **case.extras).to_csv(tmp_path / "d.csv", index=False)
    roles = "--weight sample_weight --offset offset --exposure exposure"
    arguments = f"--site site --target y --family poisson {roles}".split()
    return case, ["glm", tmp_path / "d.csv", *arguments, "--out", tmp_path / "run"]


def test_fit_and_predict_with_offset_exposure_and_site_effects(cli, counts, tmp_path):
    case, arguments = counts
    pooled = case.pooled("robust", site_effects=True)
    summary = json.loads(cli(*arguments, "--site-effects", "--cov-type", "robust", "--json").out)
    for line in [*summary["coefficients"], *summary["site_effects"]]:
        name = line.get("term", line.get("site"))
        assert (line["coef"], line["std_err"]) == pytest.approx(
            (pooled.params[name], pooled.bse[name])
        )
    assert summary["aic"] == pytest.approx(pooled.aic)

    assert (
        cli("predict", tmp_path / "run", tmp_path / "d.csv", "--out", tmp_path / "p.csv").code == 0
    )
    table = pd.read_csv(tmp_path / "p.csv")
    np.testing.assert_allclose(table.pop("prediction"), pooled.fittedvalues)
    table.drop(columns="exposure").to_csv(tmp_path / "less.csv", index=False)
    refused = cli("predict", tmp_path / "run", tmp_path / "less.csv", "--out", tmp_path / "q.csv")
    assert (refused.code, "no column 'exposure'" in refused.err) == (1, True)


def test_the_summary_and_the_report(cli, counts, tmp_path):
    printed = cli(*counts[1], "--reference", "<b>arm=c", "--solver", "fedsplit").out
    for part in (
        "rate ratio",
        "<b>arm=a",
        "Reference levels: <b>arm=c",
        "AIC",
        "120 rows",
        "FedSplit",
    ):
        assert part in printed
    html = (tmp_path / "run" / "report.html").read_text()
    assert "Forest plot" in html
    assert "<b>arm" not in html


def test_a_lasso_reports_its_zeros(cli, counts):
    assert "set 4 coefficients to 0" in cli(*counts[1], "--alpha", 100, "--l1-ratio", 1).out


def test_separation_still_gives_a_report(cli, tmp_path):
    (tmp_path / "d.csv").write_text("x,y\n1,no\n2,no\n3,yes\n4,yes\n")
    arguments = ["--target", "y", "--family", "binomial", "--out", tmp_path / "run"]
    outcome = cli("glm", tmp_path / "d.csv", *arguments)
    assert (outcome.code, "complete separation" in outcome.out) == (0, True)


def test_a_negative_count_is_refused_by_its_row_in_the_file(cli, tmp_path):
    (tmp_path / "d.csv").write_text("x,y\n1,2\n2,-1\n3,0\n")
    arguments = ["--target", "y", "--family", "poisson", "--out", tmp_path / "run"]
    assert "row 3 of" in cli("glm", tmp_path / "d.csv", *arguments).err
    assert not (tmp_path / "run").exists()


def test_a_formula_with_every_addition_from_a_file(cli, tmp_path):
    rows = trial().assign(outcome=lambda t: np.array(["well", "dead"])[t["binomial"]])
    rows["patient"] = [f"{n % 20:0{2 + n // 20}d}9" for n in rows["patient"]]  # 019 is not 0019
    rows.loc[::9, "age"] = np.nan
    rows.to_csv(tmp_path / "d.csv", index=False)
    arguments = ["glm", tmp_path / "d.csv", "--site", "site", "--out", tmp_path / "run"]
    assert cli(*arguments).code == 2
    more = "--family binomial --positive dead --cluster patient --by-site arm --impute 3 --json"
    done = cli(*arguments, "--formula", "outcome ~ arm + age + stage", *more.split())
    summary = json.loads(done.out)
    assert (summary["imputations"], summary["n_obs"], summary["warnings"]) == (3, 480, [])
    assert [line["term"] for line in summary["joint_tests"]] == ["stage"]
    assert [line["site"] for line in summary["by_site"]["arm=drug"]] == list("ABCD")
    page = (tmp_path / "run" / "report.html").read_text()
    for part in (f"{rows.groupby(['site', 'patient']).ngroups} clusters", "I²", "Rubin", "= dead"):
        assert part in page
    rows.dropna().drop(columns="patient").to_csv(tmp_path / "new.csv", index=False)
    assert (
        cli("predict", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "p.csv").code
        == 0
    )


def test_the_convergence_plot_ends_at_the_figure_in_its_text():
    record = generated("poisson").fit()._record
    text, plot = next(s for s in report.page(record).sections if s.heading == "Convergence").blocks
    plot.draw(figure := Figure())
    rounds, error = figure.axes[0].lines[0].get_xydata()[-1]
    assert f"after {rounds:.0f} rounds the scaled pooled gradient is {error:.2g} " in text
