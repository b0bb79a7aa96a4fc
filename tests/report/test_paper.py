from pathlib import Path

import docx
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import fedspan
from fedspan.core.studyfolder import StudyRecord, write_study
from fedspan.report.blocks import Table
from fedspan.report.export.contents import chosen
from fedspan.study import report as study


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"dose": rng.normal(size=300), "age": rng.normal(60, 10, 300)})
    return frame.assign(y=(rng.random(300) < 1 / (1 + np.exp(-frame["dose"]))).astype(int))


def test_regressions_stand_side_by_side(rows, cli, tmp_path):
    def fit(model, *columns):
        return model.fit(rows[list(columns)], rows["y"], sites=[1, 2, 3] * 100)._record

    records = {
        "components": fit(fedspan.FederatedPCA(1), "dose", "age"),
        "crude": fit(fedspan.FederatedGLM(family="binomial"), "dose"),
        "linear": fit(fedspan.FederatedGLM(), "dose", "age"),
        "adjusted": fit(fedspan.FederatedGLM(family="binomial"), "dose", "age"),
    }
    models = {name: record.kind for name, record in records.items()} | {"broken": "FederatedGLM"}
    details = {"sites": ["1", "2", "3"], "exchanges": 9, "secure": False}
    plan = StudyRecord(models, records, {"broken": "no such column"}, details=details)
    page = study.page(plan)
    (table,) = (item.block for item in chosen(page, Table, ["side by side"]))
    assert table.columns[1::2] == ["crude: odds ratio (95% CI)", "adjusted: odds ratio (95% CI)"]

    pooled = sm.Logit(rows["y"], sm.add_constant(rows[["dose"]])).fit(disp=0)
    ratio, low, high = np.exp([pooled.params["dose"], *pooled.conf_int().loc["dose"]])
    cells = {row[0]: row[1:] for row in table.rows}
    assert cells["dose"][:2] == [f"{ratio:.2f} ({low:.2f} to {high:.2f})", "<0.001"]
    assert cells["age"][:2] == ["", ""] and cells["People"] == ["300", ""] * 2
    exact = pd.DataFrame(table.exact.rows, columns=table.exact.columns).set_index("term")
    assert exact.loc["dose", "crude: ratio"] == pytest.approx(ratio)
    assert np.isnan(exact.loc["age", "crude: coef"])

    write_study(tmp_path / "plan", plan)
    assert (
        cli("report", tmp_path / "plan", "--out", tmp_path / "t.csv", "--table", "nested").code == 0
    )
    (test,) = pd.read_csv(tmp_path / "t.csv").itertuples()
    larger = sm.Logit(rows["y"], sm.add_constant(rows[["dose", "age"]])).fit(disp=0)
    assert (test.smaller, test.larger, test.added) == ("crude", "adjusted", "age")
    assert test.statistic == pytest.approx(2 * (larger.llf - pooled.llf))

    assert cli("report", tmp_path / "plan", "--out", tmp_path / "p.docx").code == 0
    texts = [paragraph.text for paragraph in docx.Document(tmp_path / "p.docx").paragraphs]
    assert "Table 1. components: Principal components" in texts
    assert sum(text.startswith("Analysis “") for text in texts) == 4
    assert cli("report", tmp_path / "plan", "--out", tmp_path / "t.xlsx").code == 0
    sheets = pd.read_excel(tmp_path / "t.xlsx", None, index_col=0, engine="openpyxl")
    (name,) = (name for name in sheets if name.endswith(" in full"))
    assert sheets[name].loc["dose", "crude: ratio"] == pytest.approx(ratio)
    assert sheets[name.removesuffix(" in full")].loc["dose"].iloc[0] == cells["dose"][0]
    assert cli("report", tmp_path / "plan").code == 0
    assert "The models side by side" in (tmp_path / "plan" / "report.html").read_text()


def test_the_example_plan_gives_a_paper_with_rs_hazard_ratios(shared_data, cli, tmp_path):
    plan = Path(__file__).parents[2] / "examples" / "lung_paper.toml"
    assert cli("study", plan, shared_data / "tables/lung.csv", "--out", tmp_path / "lung").code == 0
    assert cli("report", tmp_path / "lung", "--out", tmp_path / "lung.docx").code == 0
    document = docx.Document(tmp_path / "lung.docx")
    first, models = (
        [[cell.text for cell in row.cells] for row in t.rows] for t in document.tables[:2]
    )
    assert first[0][:2] == ["Characteristic", "All (n\xa0=\xa0226)"]
    # R gives the log hazard ratio -0.547356677, with a standard error of 0.181844719.
    assert (models[3][0], models[3][3]) == ("female", "0.58 (0.41 to 0.83)")
    texts = "\n".join(paragraph.text for paragraph in document.paragraphs)
    assert "sex: female by site. Forest plot" in texts and "Efron" in texts
