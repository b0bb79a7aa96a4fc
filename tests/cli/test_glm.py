import json

import numpy as np
import pandas as pd
import pytest

from tests.support.glm_cases import generated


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
