"""Codebooks, row filters, the checks and the descriptive table, in a plan."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedSummary, Sites, Study, load, report
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.protocol.coordinator import _record_for
from fedspan.study.plan import Plan
from tests.support.folder_study import AWAITING, FolderStudy

SITES = ("north", "south", "west")
SEX = [{"value": 0, "label": "female"}, {"value": 1, "label": "male"}]
CODEBOOK = {
    "fields": [
        {"name": "sex", "type": "integer", "categories": SEX},
        {"name": "weight", "title": "Weight", "type": "number", "unit": "kg"},
    ]
}
WEST = {"sex": {"codes": {"1": "female", "2": "male"}}, "weight": {"factor": 0.5}}
PLAN = """
sites = ["north", "south", "west"]
folder = "exchange"
codebook = "book.json"
where = "age >= 18"
model = "FederatedSummary"
data = {target = "arm"}
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Three sites, of which the west has its own unit and codes."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for site in SITES:
        frame = pd.DataFrame(
            {"age": random.integers(10, 80, 200), "sex": random.integers(0, 2, 200)}
        )
        frame["weight"] = random.normal(80, 10, 200).round(1)
        frame["arm"] = random.choice(["drug", "placebo"], 200)
        if site == "west":
            frame = frame.assign(sex=frame["sex"] + 1, weight=frame["weight"] * 2)
        frame.to_csv(f"{site}.csv", index=False)
    Path("book.json").write_text(json.dumps(CODEBOOK | {"sites": {"west": WEST}}))
    Path("plan.toml").write_text(PLAN)
    return [f"{site}.csv" for site in SITES]


def figures(model):
    return model.table_[model.table_["split"] != "site"].select_dtypes(float).reset_index(drop=True)


@pytest.mark.parametrize("secure", [False, True])
def test_a_plan_describes_the_selected_rows_in_the_codebooks_terms(files, secure):
    Path("plan.toml").write_text(f"secure = {str(secure).lower()}{PLAN}")
    (model,) = Study("plan.toml").run(files, out="out").values()
    source = Sites(files, target="arm", codebook="book.json", where="age >= 18")
    pooled = FederatedSummary().fit(source)
    found, wanted = figures(model), figures(pooled)
    pd.testing.assert_frame_equal(found.loc[:, :"sd"], wanted.loc[:, :"sd"])
    # Blurring moves a quartile by a few ranks, and about nine people share each age.
    pd.testing.assert_frame_equal(found, wanted, atol=2)
    assert any("approximate" in str(b) for b in report.page(model._record).lead)
    assert ("site" in set(model.table_["split"])) != secure

    rows = (
        next(s for s in report.page(model._record).sections if s.heading == "Rows").blocks[1].rows
    )
    minors = sum((pd.read_csv(file)["age"] < 18).sum() for file in files)
    assert rows[-1] == ("All sites", 600, 600 - minors, minors, f"not age >= 18: {minors}")
    assert [row[0] for row in rows[:-1]] == ([] if secure else list(SITES))


def test_with_no_floor_plain_and_secure_sums_give_one_table(files):
    Path("plan.toml").write_text(f"secure = false{PLAN}")
    (plain,) = Study("plan.toml").run(files, min_level_count=1).values()
    Path("plan.toml").write_text(f"secure = true{PLAN}")
    (secure,) = Study("plan.toml").run(files, min_level_count=1).values()
    pd.testing.assert_frame_equal(figures(plain), figures(secure), rtol=1e-12)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_secure_total_rests_on_the_few_values_of_a_group(files, monkeypatch):
    for site, file in zip(SITES, files, strict=True):
        frame = pd.read_csv(file)
        frame.loc[:9, "arm"] = "Usual" if site == "west" else "usual"
        frame.loc[int(site == "west") : 9, "age"] = np.nan
        frame.to_csv(file, index=False)
    totals, ask = [], Federation.ask

    def listening(*arguments, **message):
        totals.append((answer := ask(*arguments, **message)).total)
        return answer

    plan = {"model": "FederatedSummary", "data": {"target": "arm", "features": ["age"]}}
    monkeypatch.setattr(Federation, "ask", listening)
    (model,) = Study(plan | {"secure": True}).run(files).values()
    assert totals[-1]["moments"][0][1, 2] == 0
    assert model.dropped_rows_ == {"being singled out by the plan": 1}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_site_is_told_nothing_of_another_sites_faults(files):
    for file, rows in zip(files, (31, 47), strict=False):
        frame = pd.read_csv(file)
        frame.assign(age=frame["age"].mask(frame.index < rows, -99)).to_csv(file, index=False)
    (model,) = Study({"model": "FederatedSummary", "secure": False}).run(files).values()
    assert "(31, 47)" in json.dumps(model.codebook_)
    for site in SITES:
        told = _record_for(model._record, site)
        text = json.dumps([told["facts"], told["training"]["findings"]])
        assert [other for other in SITES if other in text] == [site]
        assert ("-99" in text) == (site != "west")
        assert "47" not in str(told["training"]["findings"])


@pytest.mark.parametrize("secure", [False, True])
def test_a_row_of_no_site_is_accounted_for(files, secure):
    rows = pd.concat(pd.read_csv(f"{site}.csv").assign(site=site) for site in SITES)
    rows.iloc[0, -1] = ""
    rows.to_csv("all.csv", index=False)
    plan = {"model": "FederatedSummary", "data": {"site": "site", "features": ["age"]}}
    (model,) = Study(plan | {"secure": secure}).run(["all.csv"]).values()
    (section,) = (s for s in report.page(model._record).sections if s.heading == "Rows")
    assert section.blocks[1].rows[-1] == ("All sites", 600, 599, 1, "missing site: 1")


def test_a_secure_plan_may_list_the_sites_summaries(files):
    Path("plan.toml").write_text(f'secure = true\nper_site = ["summaries"]{PLAN}')
    (model,) = Study("plan.toml").run(files).values()
    assert set(model.table_["part"][model.table_["split"] == "site"]) == set(SITES)


@pytest.mark.parametrize("secure", [False, True])
def test_without_the_codebook_the_odd_site_is_named(files, secure):
    plan = {"model": "FederatedGLM", "data": {"target": "age"}, "secure": secure}
    with pytest.warns(UserWarning) as caught:
        (model,) = Study(plan).run(files).values()
    texts = " ".join(str(warning.message) for warning in caught)
    assert "'sex' holds 1 and 2 at site 'west'" in texts
    assert "times larger at site 'west'" in texts
    assert bool(model._record.training["findings"]) != secure


def test_a_site_reviews_the_codebook_and_its_own_mapping(files, cli):
    Path("book.json").write_text(json.dumps(CODEBOOK))
    Path("own.json").write_text(json.dumps(WEST))
    Path("plan.toml").write_text(f"secure = false{PLAN}")
    first = cli("deploy", "invite", "plan.toml").out
    Path("book.json").write_text(json.dumps(CODEBOOK | {"missingValues": ["-99"]}))
    assert cli("deploy", "invite", "plan.toml").out != first
    Path("book.json").unlink()
    review = ("deploy", "review", "west", "west.csv", "--invitation", "plan.invitation")
    refused, mapped = cli(*review), cli(*review, "--mapping", "own.json")
    assert (refused.code, mapped.code) == (1, 0)
    assert "column 'sex' is not one of '0', '1'" in refused.err
    for words in (
        "age >= 18",
        "0 = female, 1 = male",
        "-99",
        "1 is female, 2 is male",
        "times 0.5",
    ):
        assert words in mapped.out


def test_sites_join_with_a_mapping_and_each_ends_with_its_own_figures(files, cli, tmp_path):
    tables = {site: pd.read_csv(f"{site}.csv") for site in SITES}
    Path("book.json").write_text(json.dumps(CODEBOOK))
    Path("own.json").write_text(json.dumps(WEST))
    plan = {"model": "FederatedSummary", "data": {"features": ["weight"]}, "secure": True}
    study = FolderStudy(cli, tmp_path / "parties", tables, codebook="../../book.json", **plan)
    for _ in range(10):
        code = study.run().code
        for site in SITES:
            study.join(site, *["--mapping", "own.json"] * (site == "west"))
        if code != AWAITING:
            break
    pooled, own = load(study.out), load(study.home("west") / "run")
    means = [tables[site]["weight"].mean() * (0.5 if site == "west" else 1) for site in SITES]
    assert pooled.table_["mean"].tolist() == pytest.approx([np.mean(means)])
    assert own.table_["mean"].tolist() == pytest.approx([np.mean(means), means[2]])
    assert own._record.training["columns"]["mapping"] == WEST
    assert "mapping" not in pooled._record.training["columns"]
    assert "factor" not in json.dumps(study.sent("west"))


def test_a_review_names_a_code_for_a_gap(files, cli):
    frame = pd.read_csv("north.csv")
    frame.assign(weight=frame["weight"].mask(frame.index < 30, -99)).to_csv(
        "north.csv", index=False
    )
    Path("plan.toml").write_text(f"secure = false{PLAN}")
    cli("deploy", "invite", "plan.toml")
    review = cli("deploy", "review", "north", "north.csv", "--invitation", "plan.invitation")
    assert "column 'weight' holds -99" in review.out


@pytest.mark.parametrize(
    ("data", "words"),
    [({"codebook": "book.json"}, "codebook's content"), ({"mapping": "own.json"}, "not 'mapping'")],
)
def test_an_invitation_cannot_make_a_site_read_a_file(files, data, words):
    with pytest.raises(SettingError, match=words):
        Plan.parse({"model": "FederatedSummary", "data": data})
