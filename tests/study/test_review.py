"""What a steward reads in `deploy review` is short, and true of the study that follows."""

import json
import tomllib

import numpy as np
import pytest

import fedspan
from fedspan.experiments import demo_study
from fedspan.study.hand_overs import usual_hand_overs
from fedspan.study.plan import Plan
from tests.support.folder_study import FolderStudy, assert_all_succeed
from tests.support.own_analyses import NeedsEachSite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LINEAR = {"name": "line", "model": "FederatedGLM", "settings": {"formula": "x0 ~ x1"}}
TABLE = {"name": "table", "model": "FederatedSummary", "data": {"features": ["x0"]}}


@pytest.fixture
def review(tables, tmp_path, cli):
    def of_first_site(*analyses, options=(), **plan):
        study = FolderStudy(cli, tmp_path, tables, analysis=list(analyses), **plan)
        return json.loads(study.review("s0", "--json", *options).out)

    return of_first_site


def test_by_default_only_totals_are_learned(review):
    found = review(LINEAR, TABLE)
    assert found["verdict"].endswith("The review found nothing to repair or refuse.")
    assert found["learns"]["coordinator"].endswith("but not this site's share.")
    assert found["learns"]["exceptions"] == [] and "own" not in found["learns"]["public"]


def test_with_two_sites_it_says_that_each_learns_the_other_s_totals(tables, tmp_path, cli):
    del tables["s2"]
    study = FolderStudy(cli, tmp_path, tables, analysis=[TABLE])
    assert "The other site, s1, will learn this site's own totals" in study.review("s0").out
    assert_all_succeed(study.finish())
    pooled = fedspan.load(study.home("s1") / "run" / "table").table_["mean"].iloc[0]
    assert (75 * pooled - tables["s1"]["x0"].sum()) / 30 == pytest.approx(tables["s0"]["x0"].mean())


def test_an_analysis_that_opts_out_is_named_first(review):
    found = review(TABLE, LINEAR | {"secure": False})
    assert found["learns"]["exceptions"][0].startswith("Not secure (line)")
    assert found["learns"]["coordinator"].endswith("except as below.")
    assert [own["secure"] for own in found["analyses"].values()] == [True, False]


def test_it_says_where_the_coordinator_is_trusted(review):
    found = review(TABLE, LINEAR | {"secure": False})
    trusted, checked = found["checks"]
    assert trusted.startswith("The coordinator is trusted (line): with plain sums")
    assert checked.startswith("This site repeats the coordinator's computation for the other")
    assert [own["checked"] for own in found["analyses"].values()] == [True, False]


def test_a_plan_that_opts_out_promises_no_totals(review):
    learns = review(LINEAR, secure=False)["learns"]
    assert "this site's own sums" in learns["coordinator"] and "number of rows" in learns["sites"]
    assert learns["exceptions"][0].startswith("Not secure")


@pytest.mark.parametrize(
    ("change", "per_site", "words"),
    [
        ({}, ["rows"], "under its name, its numbers of rows"),
        ({"settings": {"formula": "x0 ~ x1", "by_site": "x1"}}, ["effects"], "its own estimate"),
        ({"model": "FederatedMixed"}, [], "each site's size"),
        ({"settings": {"formula": "x0 ~ clinic"}}, [], "'clinic' does not vary at this site"),
    ],
    ids=["rows", "effects", "mixed", "the site as a term"],
)
def test_every_release_by_site_is_named(change, per_site, words, tables, review):
    tables |= {site: table.assign(clinic=site) for site, table in tables.items()}
    exceptions = review(LINEAR | change, per_site=per_site)["learns"]["exceptions"]
    assert any("(line): " in text and words in text for text in exceptions)


def test_a_site_with_one_row_is_told_what_the_other_sites_must_settle(tables, review):
    tables["s0"] = tables["s0"][:1]
    found = review(LINEAR)
    assert found["would_join"] and "do not pass every floor" in found["verdict"]
    assert "fewer than 10" in found["analyses"]["line"]["doubts"][0]


def test_a_site_with_no_row_is_told_so(tables, review):
    tables["s0"] = tables["s0"].assign(x1=np.nan)
    assert review(LINEAR)["verdict"].endswith("It is left with no row to add.")


def test_a_repair_is_in_the_verdict(tables, review):
    tables["s0"] = tables["s0"].assign(x1=[np.nan, *tables["s0"]["x1"][1:]])
    found = review(LINEAR, TABLE, secure=False)
    assert "leaves up to 1 row out" in found["verdict"] and found["analyses"]["table"]["repairs"]


def test_a_refusal_comes_with_its_remedy_and_spares_the_rest(tables, tmp_path, cli):
    tables["s0"] = tables["s0"].assign(x1=[1] + [0] * 29)
    outcome = FolderStudy(cli, tmp_path, tables, analysis=[LINEAR, TABLE], secure=False).review(
        "s0"
    )
    assert outcome.code == 1 and "would refuse line. It would join the rest" in outcome.out
    assert "Refused (line): " in outcome.out and "leave out the column" in outcome.out


def test_the_demo_s_review_is_short_and_expects_the_hand_overs_that_follow(
    tmp_path, cli, monkeypatch
):
    study = FolderStudy(
        cli,
        tmp_path,
        demo_study.hospital_tables(0),
        **tomllib.loads(demo_study.PLAN) | {"folder": "../exchange"},
    )
    fewest, most = json.loads(study.review("south", "--json").out)["hand_overs"]
    with monkeypatch.context() as terminal:
        for name, value in {"FORCE_COLOR": "1", "COLUMNS": "80", "TERM": "xterm"}.items():
            terminal.setenv(name, value)
        lines = study.review("south").out.splitlines()
    assert len(lines) < 90 and "Fingerprint" in "".join(lines[:24])
    assert_all_succeed(study.finish())
    assert fewest <= len(list((study.exchange() / "south").glob("*.request"))) <= most <= fewest + 4


def test_no_number_of_hand_overs_is_made_up_for_a_model_of_one_s_own():
    plan = Plan.parse({"model": NeedsEachSite})
    assert usual_hand_overs(plan, plan.analyses[0]) is None
