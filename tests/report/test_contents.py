"""A plan's list of tables and figures, and what any paper leaves out."""

import json
from dataclasses import replace

import docx
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import fedspan
from fedspan.core.errors import FedspanWarning, SettingError
from fedspan.core.studyfolder import StudyRecord, read_study
from fedspan.report import fonts
from fedspan.report.blocks import Plot, Table
from fedspan.report.export.contents import chosen
from fedspan.report.plots import render
from fedspan.study import report
from fedspan.study.api import _notes_in_brief
from fedspan.study.studyfile import StudyFile

ARM = {"name": "arm", "title": "Treatment", "categories": ["placebo", "drug"]}
AGE = {"name": "age", "title": "Age in $", "type": "number", "unit": "years"}
LOGISTIC = {"family": "binomial", "effect": "arm"}
PLAN = {
    "data": {"site": "site", "codebook": {"fields": [ARM, AGE]}},
    "analysis": [
        {"name": name, "model": "FederatedGLM", "settings": settings}
        for name, settings in {
            "crude": LOGISTIC | {"formula": "ill ~ arm"},
            "adjusted": LOGISTIC | {"formula": "ill ~ arm + age"},
            "pressure": {"formula": "sbp ~ arm + age"},
        }.items()
    ],
}
LIST = {
    "title": "A trial",
    "table": [
        {"title": "Both", "analyses": ["pressure", "adjusted"], "terms": ["age"]},
        {"analyses": ["crude"], "show": "no such words"},
        {"analyses": ["adjusted"], "terms": ["age", "arm"]},
    ],
    "figure": [{"analyses": ["crude"], "show": "flow"}],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("paper")
    rows = pd.DataFrame({"age": rng.normal(60, 9, 300), "sbp": rng.normal(130, 9, 300)})
    rows = rows.assign(arm=["placebo", "drug"] * 150, site=list("abc") * 100)
    rows["ill"] = (np.arange(300) % 5 < 2).astype(int)
    rows.loc[:1, ["ill", "sbp"]] = np.nan
    rows.to_csv(folder / "rows.csv", index=False)
    fedspan.Study(PLAN | LIST).run(folder / "rows.csv", folder / "run")
    return folder / "run"


def labels(table):
    return [row[0].strip() for row in table.rows]


def test_the_stored_list_decides_the_paper(folder, cli, tmp_path):
    both, missing, own = (item.block for item in chosen(report.page(read_study(folder)), Table, ()))
    assert both.caption == "Both" and len(both.columns) == 3
    assert labels(both)[:2] == ["pressure: differences in sbp", "Age in $ (years)"]
    assert "adjusted: odds ratios for ill" in labels(both)
    assert both.notes == ["Adjusted for Treatment."]
    assert "no caption of 'crude' has the words 'no such words'" in missing.notes[0]
    assert labels(own)[:4] == ["Age in $ (years)", "Treatment", "placebo", "drug"]
    assert own.rows[2][1] == "Reference"
    assert ["Events / people: drug", "59 / 149", ""] in own.rows

    outcome = cli("report", folder, "--out", tmp_path / "p.docx")
    assert outcome.code == 0 and "table 2 is missing" in outcome.err
    text = "\n".join(paragraph.text for paragraph in docx.Document(tmp_path / "p.docx").paragraphs)
    assert text.startswith("A trial\nTable 1. Both\n") and "Table 4" not in text


def test_another_list_needs_no_site(folder, cli, tmp_path):
    (path := tmp_path / "list.toml").write_text('[[table]]\ntitle = "New"\nanalyses = ["crude"]')
    listed = json.loads(cli("report", folder, "--plan", path, "--list", "--json").out)
    assert listed["Table 1"] == "New" and "Both" not in listed.values()
    assert "not 'tabel'" in cli("report", folder, "--plan", _written(path, "[[tabel]]")).err
    assert "whole plan" in cli("report", folder / "crude", "--plan", path).err


def _written(path, text):
    path.write_text(text)
    return path


def test_without_a_list_only_like_models_stand_side_by_side(folder, cli, tmp_path):
    empty = _written(tmp_path / "none.toml", "")
    assert cli("report", folder, "--plan", empty, "--out", tmp_path / "p.docx").code == 0
    document = docx.Document(tmp_path / "p.docx")
    heads = [[cell.text.split(" (")[0] for cell in t.rows[0].cells] for t in document.tables]
    assert heads[0] == ["Term", "crude: odds ratio", "p", "adjusted: odds ratio", "p"]
    assert heads[-1] == ["Term", "Difference", "p"]
    text = "\n".join(paragraph.text for paragraph in document.paragraphs)
    assert not any(word in text for word in ("Solver", "AIC", "exchange", "per_site"))


def test_many_models_are_split_over_tables_that_fit_a_page(folder):
    study, names = read_study(folder), list("abcdefgh")
    runs = dict.fromkeys(names, study.runs["adjusted"])
    details = study.details | {"contents": {}}
    many = replace(study, models=dict.fromkeys(names, "FederatedGLM"), runs=runs, details=details)
    tables = [item.block for item in chosen(report.page(many), Table, ())]
    assert [len(t.columns) for t in tables if "side by side" in t.caption] == [5, 7, 7]


def test_the_flow_diagram_gives_no_small_count_away(folder):
    (item,) = chosen(report.page(read_study(folder)), Plot, ())
    item.block.draw(figure := Figure())
    assert [text.get_text() for text in figure.axes[0].texts if text.get_text()] == [
        "At 3 sites\nn = 299 to 302",
        "Left out: n = <5\nmissing ill: <5",
        "Analysed\nn = 298",
        "Treatment: placebo\nn = 149",
        "Treatment: drug\nn = 149",
    ]


def test_the_list_is_no_part_of_the_invitation(tmp_path):
    plan = PLAN | {"sites": ["a", "b"], "folder": "exchange"}
    bare, listed = (StudyFile.parse(own, tmp_path / "plan.toml") for own in (plan, plan | LIST))
    assert bare.invitation().fingerprint == listed.invitation().fingerprint


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"table": [{"analyses": ["crued"]}]}, "table 1: .* did you mean 'crude'"),
        ({"figure": [{"title": "Flow"}]}, "figure 1: it needs `analyses`"),
        ({"table": [{"analyses": "crude"}]}, "must be a list of names"),
        ({"table": {"analyses": ["crude"]}}, "double brackets"),
        ({"table": [{"analyses": ["crude"], "terms": ["arm"], "show": "effect"}]}, "no `show`"),
    ],
)
def test_a_mistake_in_the_list_is_found_before_any_site_is_asked(keys, words):
    with pytest.raises(SettingError, match=words):
        fedspan.Study(PLAN | keys)


def test_a_poisson_model_of_events_gives_a_risk_ratio():
    rows = pd.DataFrame({"t": [0] * 40 + [1] * 40, "y": [1, 0, 0, 0] * 10 + [1, 0] * 20})
    model = fedspan.FederatedGLM("poisson", formula="y ~ t", cov_type="robust", effect="t")
    record = model.fit(rows, sites=[1, 2, 3, 4, 5] * 16)._record
    table = report.page(StudyRecord.of_run(record)).lead[0]
    assert table.columns[1] == "Risk ratio (95% CI)" and table.rows[0][1].startswith("2.00 (")
    assert model.effect_table().loc["risk difference", "estimate"].item() == pytest.approx(0.25)
    counts = model.fit(rows.assign(y=2 * rows["y"]), sites=[1, 2, 3, 4, 5] * 16)._record
    assert report.page(StudyRecord.of_run(counts)).lead[0].columns[1] == "Rate ratio (95% CI)"


def test_like_notes_from_many_sites_become_one():
    class Run:
        def __init__(self):
            notes = {f"s{n}": [f"'x1' has {n + 5} gaps at site 's{n}'"] for n in range(11)}
            self.training = {"notes": notes | {"t": ["'x2' has 5 gaps at site 't'"]}}

    found = list(_notes_in_brief(StudyRecord({}, {name: Run() for name in "abcde"})))
    assert [names for names, _ in found] == ["a, b, c, d, e"] * 2
    assert found[0][1].endswith("site 's0' (and the like at 10 other sites: see the report)")


def test_a_label_gets_a_font_that_has_it_or_a_warning(monkeypatch):
    # Matplotlib's own STIX has の, which its usual font lacks.
    own = fonts._installed()[-1:]
    monkeypatch.setattr(fonts, "_installed", lambda: own)

    def labelled(text):
        return [Plot("", lambda figure: figure.subplots().set_yticks([0], [text]), (2, 1))]

    assert b"STIXGeneral" in render(labelled("の"), "pdf")
    with pytest.warns(FedspanWarning, match="Noto Sans CJK and Noto Sans Thai"):
        render(labelled("年齢 อายุ"), "png")
