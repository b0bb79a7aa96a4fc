"""A study's totals before an amendment, less those after it, single out nobody.

Each recovery searches all combinations of the totals. It is also tried on sites that forget what
they have answered, where it must succeed.
"""

import json
import os
import shutil

import numpy as np
import pytest

from fedspan.core.release import GRID_STEP
from fedspan.disclosure.matching import pair_rows
from fedspan.study.amending import Heading
from fedspan.study.participant import Participant
from tests.disclosure.test_random_plans import consortium, random_plan
from tests.support.amended import Amended, model, table, trial
from tests.support.folder_study import assert_all_succeed

PRIMARY, EXTRA = model("primary", "y ~ arm + age"), model("extra", "y ~ arm + age + bmi")


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    """Drawing them would take most of the time."""
    monkeypatch.setattr("fedspan.study.amending.write_reports", lambda record, out: None)


def changed(own, row, **values):
    own = own.copy()
    own.loc[row, list(values)] = list(values.values())
    return own


def one_more_model(study):
    study.amend([PRIMARY, EXTRA])


def a_model_in_place_of_the_other(study):
    study.amend([EXTRA])


def one_cell(study):
    study.correct("a", changed(study.tables["a"], 7, y=9.5))


def one_cell_among_many_in_a_sorted_file(study):
    own = changed(study.tables["a"], 7, y=9.5)
    own.loc[100:, "bmi"] += 1
    study.correct("a", own.sort_values("age"))


def one_person_withdraws(study):
    study.correct("a", study.tables["a"].drop(7))


def a_site_of_one_leaves(study):
    study.amend(sites="abc")


def a_site_of_one_joins(study):
    study.amend(sites="abcd")


@pytest.mark.parametrize("remembers", [True, False], ids=["guarded", "control"])
@pytest.mark.parametrize(
    ("change", "sites", "person"),
    [
        (one_more_model, "abc", 3),
        (a_model_in_place_of_the_other, "ab", 3),
        (one_cell, "abc", 7),
        (one_cell_among_many_in_a_sorted_file, "ab", 7),
        (one_person_withdraws, "abc", 7),
        (a_site_of_one_leaves, "abcd", 600),
        (a_site_of_one_joins, "abc", 600),
    ],
)
def test_a_change_of_one_person_is_not_recovered(
    cli, tmp_path, monkeypatch, change, sites, person, remembers
):
    tables = trial([200, 200, 200, 1])
    tables["a"].loc[3, "bmi"] = None
    if not remembers:
        monkeypatch.setattr(Participant, "_before", lambda site: [])
        monkeypatch.setattr("fedspan.study.roster.Roster.late", lambda *given: [])
    first = EXTRA if "sorted" in change.__name__ else PRIMARY
    study = Amended(cli, tmp_path, tables, [first], sites=sites)
    with study.watched():
        assert_all_succeed(study.finish())
        before = study.record().runs[first["name"]].n_rows
        change(study)
        assert_all_succeed(study.redo())
    assert study.singled_out() == (None if remembers else [person])
    assert 0.8 * before <= list(study.record().runs.values())[-1].n_rows


def test_an_analysis_that_was_refused_is_tested_against_those_that_finished(cli, tmp_path):
    tables = trial()
    tables["b"] = changed(tables["b"].astype({"bmi": object}), 5, bmi="tall")
    study = Amended(cli, tmp_path, tables, [PRIMARY, EXTRA])
    with study.watched():
        study.finish()
        assert list(study.record().failures) == ["extra"]
        study.correct("b", changed(tables["b"], 5, bmi=None))
        assert_all_succeed(study.redo())
    assert study.record().details["kept"] == ["primary"] and study.singled_out() is None


def test_an_analysis_that_failed_midway_still_counts(cli, tmp_path):
    tables = trial()
    tables["a"].loc[3, "bmi"] = None
    study = Amended(cli, tmp_path, tables, [PRIMARY])
    with study.watched():
        while not study.totals:
            study.run(), [study.join(site) for site in study.sites]
        study.amend([EXTRA])
        assert_all_succeed(study.finish())
    assert study.record().runs["extra"].n_rows < 599 and study.singled_out() is None


def test_two_analyses_that_are_redone_do_not_give_someone_whom_only_one_had(cli, tmp_path):
    tables = trial([300] * 3)
    for own in tables.values():
        own.loc[:39, "bmi"] = None
    study = Amended(cli, tmp_path, tables, [PRIMARY, EXTRA])
    with study.watched():
        assert_all_succeed(study.finish())
        study.correct("a", changed(tables["a"], [7, 70], y=9.5))
        assert_all_succeed(study.redo())
    assert "kept" not in study.record().details and study.singled_out() is None


def test_a_correction_that_cannot_be_hidden_leaves_the_result_standing(cli, tmp_path):
    tables = trial([200, 200, 30])
    study = Amended(cli, tmp_path, tables, [PRIMARY])
    assert_all_succeed(study.finish())
    before = study.record().runs["primary"]
    study.correct("c", changed(tables["c"], 7, age=99))
    assert "'age' in 1 row" in " ".join(study.review("c").out.split())

    said = study.redo()["coordinator"]
    assert said.code == 1 and "restore the file, or wait until it has more corrections" in said.err
    for site in (None, "a"):
        assert study.record(site).runs["primary"].facts == before.facts
    assert "keeps its earlier result" in said.out

    study.correct("c", tables["c"])
    assert_all_succeed(study.redo())
    assert study.record().details["kept"] == ["primary"]


def test_imputing_the_column_is_a_remedy_that_leaves_nobody_out(cli, tmp_path):
    tables = trial([200, 200, 30])
    for own in tables.values():
        own.loc[:2, "bmi"] = None
    study = Amended(cli, tmp_path, tables, [PRIMARY])
    assert_all_succeed(study.finish())
    study.amend([PRIMARY, EXTRA])
    assert "`impute`" in study.finish()["coordinator"].err
    study.amend([PRIMARY, model("extra", "y ~ arm + age + bmi", impute=5)])
    assert_all_succeed(study.finish())
    assert study.record().runs["extra"].n_rows == 430


def test_a_new_table_does_not_give_readers_a_count_with_one_that_is_out(cli, tmp_path):
    tables = trial()
    for own in tables.values():
        own["smoker"] = np.where((own.sex == "M") & (own.age > 60), "yes", "no")
    own.loc[own.index[own.sex == "F"][:2], "smoker"] = "yes"
    everyone = table("everyone", ["smoker"])
    men = table("men", ["smoker"])
    men["data"]["where"] = "sex == 'M'"

    def smokers(name):
        cells = json.loads(cli("report", study.out, "--json").out)["analyses"][name]["table"]
        return next(c["count"] for c in cells if (c["level"], c["part"]) == ("yes", "all"))

    study = Amended(cli, tmp_path, tables, [everyone])
    assert_all_succeed(study.finish())
    published = smokers("everyone")
    study.amend([men])
    assert_all_succeed(study.finish())
    assert smokers("men") is None
    shutil.rmtree(study.out / "earlier@1")
    assert published - smokers("men") == 2


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEDSPAN_RANDOM_AMENDMENTS", 2))))
def test_no_random_amendment_singles_out_anyone(cli, tmp_path, seed):
    rng = np.random.default_rng(seed)
    whole, has_visits = consortium(rng)
    tables = {site: own.reset_index(drop=True) for site, own in whole.groupby("site")}
    *earlier, new = random_plan(rng, has_visits)["analysis"]
    sites, kind = list(tables), rng.choice(["model", "cells", "rows", "leaves", "joins"])
    others = [site for site in sites if site != sites[seed % len(sites)]]
    study = Amended(cli, tmp_path, tables, earlier, sites=others if kind == "joins" else sites)
    with study.watched():
        study.finish()
        own = tables[site := max(sites, key=lambda site: len(tables[site]))]
        rows = rng.choice(len(own), min(len(own), rng.choice([1, 3, 15])), replace=False)
        if kind == "cells":
            study.correct(site, changed(own, rows, **{rng.choice(["y", "age"]): 77}))
        elif kind == "rows":
            study.correct(site, own.drop(rows))
        study.amend([*earlier[rng.integers(2) :], new], others if kind == "leaves" else sites)
        study.finish()
    assert study.singled_out() is None


def test_rows_are_paired_by_their_values_whatever_their_order():
    rng = np.random.default_rng(0)
    old = rng.integers(0, 2**60, (300, 4), np.uint64)
    new = old.copy()
    new[:, 0] += 1
    new[:20, 1] += 1
    new[5, 2] += 1
    order = rng.permutation(299)
    assert pair_rows(old, new[order]).tolist() == [*np.argsort(order), -1]


@pytest.mark.parametrize("hides", [False, True], ids=["honest", "under the first run's name"])
def test_curves_that_are_redone_get_no_second_grid_of_exact_counts(
    cli, tmp_path, monkeypatch, hides
):
    if hides:
        monkeypatch.setattr(
            "fedspan.study.coordinating.Heading",
            lambda invitation, run, *more: Heading(invitation, "first", *more),
        )
    tables = {site: own.assign(days=np.exp(own.y)) for site, own in trial([100] * 2).items()}
    roles = {"roles": {"time": "days"}, "target": "died", "features": ["arm"]}
    cox = {"name": "cox", "model": "FederatedCox", "data": roles, "settings": {"curves": "arm"}}
    study = Amended(cli, tmp_path, tables, [cox])

    def grids():
        return [line["step"] for line in study.sent("a")].count(GRID_STEP)

    assert_all_succeed(study.finish())
    assert (first := grids())
    study.amend([cox | {"data": roles | {"features": ["arm", "age"]}}])
    assert_all_succeed(study.finish())
    assert grids() == first and "outdated" not in study.record().details
