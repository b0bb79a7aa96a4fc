"""A family or link needs no code of its own in the command, the exports or a plan."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.miscmodels.ordinal_model import OrderedModel

import fedspan

LEVELS = ["none", "mild, at times", "severe"]
TYPED_LEVELS = r"none,mild\, at times,severe"
OWN_FAMILY = """
from dataclasses import dataclass
import numpy as np
from fedspan.regression import Positive, RowModel, Wording

@dataclass(frozen=True)
class Exponential(RowModel):
    needs = Positive
    wording = Wording("Exponential regression", ratio="mean ratio", link="log")

    def derivatives(self, predictors, y):
        scaled = y[:, None] * np.exp(-predictors)
        return -(predictors + scaled)[:, 0], scaled - 1, scaled[:, :, None]

    def predict(self, predictors):
        return np.exp(predictors[:, 0])
"""


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    grade = np.digitize(x + rng.logistic(size=300), [-0.7, 0.8])
    rows = pd.DataFrame({"site": np.resize(list("abc"), 300), "x": x, "grade": grade})
    rows = rows.assign(pain=np.array(LEVELS)[grade], ill=(grade > 0) * 1)
    rows["stay"] = rng.exponential(np.exp(x / 2))
    rows.to_csv("rows.csv", index=False)
    return rows


def pooled(rows, family):
    """statsmodels' slopes of x, and its probabilities of the classes."""
    if family == "ordinal":
        fit = OrderedModel(rows["grade"], rows[["x"]], distr="logit").fit(method="newton", disp=0)
        return [fit.params["x"]], fit.predict()
    fit = sm.MNLogit(rows["grade"], sm.add_constant(rows["x"])).fit(disp=0)
    return fit.params.loc["x"].tolist(), fit.predict()


def glm(cli, *arguments):
    outcome = cli("glm", "rows.csv", "--site", "site", *arguments, "--out", "run", "--json")
    assert outcome.code == 0, outcome.err
    return [line["coef"] for line in json.loads(outcome.out)["coefficients"]]


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_classes_are_fitted_predicted_and_exported(cli, rows, family):
    slopes, probabilities = pooled(rows, family)
    glm(cli, "--formula", "pain ~ x", "--family", family, "--levels", TYPED_LEVELS)
    assert fedspan.load("run").coef_.ravel().tolist() == pytest.approx(slopes, abs=1e-5)

    assert cli("predict", "run", "rows.csv", "--out", "new.csv").code == 0
    predicted = pd.read_csv("new.csv")[[f"probability of {level}" for level in LEVELS]]
    np.testing.assert_allclose(predicted, probabilities, atol=1e-5)

    for file in ("paper.docx", "tables.xlsx", "table.tex"):
        assert cli("report", "run", "--out", file).code == 0
    word = zipfile.ZipFile("paper.docx").read("word/document.xml").decode()
    sheets = pd.read_excel("tables.xlsx", sheet_name=None, header=None, engine="openpyxl").values()
    for text in (word, Path("table.tex").read_text(), "".join(s.to_csv() for s in sheets)):
        assert f"{np.exp(slopes[-1]):.2f}"[:-1] in text and "severe" in text


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_classes_are_fitted_in_a_secure_plan(cli, rows, family):
    Path("plan.toml").write_text(
        'secure = true\nmodel = "FederatedGLM"\ndata.site = "site"\n[settings]\n'
        f'formula = "pain ~ x"\nfamily = "{family}"\nlevels = {json.dumps(LEVELS)}\n'
    )
    outcome = cli("study", "plan.toml", "rows.csv", "--out", "run")
    assert outcome.code == 0, outcome.err
    found = fedspan.load("run").coef_.ravel().tolist()
    assert found == pytest.approx(pooled(rows, family)[0], abs=1e-5)


def test_a_link(cli, rows):
    found = glm(cli, "--formula", "ill ~ x", "--family", "binomial", "--link", "probit")
    expected = sm.Probit(rows["ill"], sm.add_constant(rows["x"])).fit(disp=0).params
    assert found == pytest.approx(expected.tolist(), abs=1e-6)


def test_a_family_in_the_working_directory(cli, rows, monkeypatch):
    Path("stays.py").write_text(OWN_FAMILY)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    family = "--family", "stays:Exponential"
    gamma = sm.families.Gamma(sm.families.links.Log())
    expected = sm.GLM(rows["stay"], sm.add_constant(rows["x"]), gamma).fit(tol=1e-14)
    found = glm(cli, "--formula", "stay ~ x", *family)
    assert found == pytest.approx(expected.params.tolist(), abs=1e-6)
    assert cli("report", "run", "--out", "paper.docx").code == 0

    predict = "predict", "run", "rows.csv", "--out", "new.csv"
    assert "your own code" in cli(*predict).err
    assert cli(*predict, *family).code == 0
    np.testing.assert_allclose(pd.read_csv("new.csv")["prediction"], expected.predict(), 1e-5)
