"""A study screens its plan and agrees on its columns in one exchange, or two with small sites."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.core.loop import Result
from fedspan.core.messages import Request
from fedspan.core.rows import Design, Levels
from fedspan.core.scope import Scope
from fedspan.data.agreement import agree_schema
from fedspan.data.survey import CellSurvey
from fedspan.engines.local import LocalEngine
from fedspan.estimators.base import Trained
from fedspan.protocol.secure.guess import GUESS, read_guesses
from fedspan.protocol.site import Outgoing
from tests.support.overhearing import overhearing

SIZES = {"large": 60, "middle": 30, "small": 6}


@dataclass(frozen=True)
class Indicators:
    """Prepares an indicator of the stage 3, or of that stage among the old, and the classes."""

    among_the_old: bool

    def prepare(self, cohort):
        frame = cohort.rows["X"]
        marked = (frame["stage"] == 3) & ((frame["age"] > 90) | (not self.among_the_old))
        as_read = [] if self.among_the_old else [0]
        return {
            "X": Design(marked.to_numpy(float)[:, None], ["stage=3"], as_read=as_read),
            "y": Levels(cohort.rows["y"].to_numpy(int), "the outcome", as_read=True),
        }

    @fedspan.site_step(sends={"rows": fedspan.Sum()})
    def add(self, cohort):
        return fedspan.Reply(send={"rows": cohort.rows["X"].sum()})


@dataclass
class Agreement(fedspan.CustomAnalysis):
    """Agrees on the columns, and then takes one sum."""

    among_the_old: bool = False

    def _scope(self):
        return Scope(super()._scope().parts, 10, categorical=["stage"], target_kind="category")

    def _train(self, federation):
        schema = agree_schema(federation, "category", ["stage"])
        federation.prepare(step := Indicators(self.among_the_old))
        moments = np.array([(c.mean, c.scale) for c in schema.columns if c.kind == "number"])
        shared = federation.sum(step.add) | {"moments": moments}
        return Trained({"columns": schema.names}, shared, Result({}, [], True, ""))


@pytest.fixture
def table():
    random, rows = np.random.default_rng(3), np.arange(sum(SIZES.values()))
    return pd.DataFrame(
        {
            "site": np.repeat(list(SIZES), list(SIZES.values())),
            "age": np.r_[random.normal(60, 8, len(rows) - 1), 95].round(1),
            "year": random.integers(2010, 2020, len(rows)),
            "stage": 1 + rows % 3,
            "died": rows % 4 // 3,
        }
    )


def run(table, folder, where=None, per_site=(), **settings):
    table.to_csv(folder / "rows.csv", index=False)
    data = {"site": "site", "target": "died", "where": where}
    plan = {"model": Agreement, "data": data, "settings": settings}
    with overhearing() as heard:
        results = fedspan.Study(plan | {"secure": True, "per_site": per_site}).run(
            folder / "rows.csv"
        )
    return results["main"], [h.step for h in heard if h.site == "small" and h.step != "screening"]


def assert_moments_are_those_of(table, model, rtol):
    numbers = table.drop(columns=["site", "stage", "died"])
    expected = np.c_[numbers.mean(), (numbers - numbers.mean()).std(ddof=0)]
    np.testing.assert_allclose(model.result_["moments"], expected, rtol=rtol)


pytestmark = pytest.mark.filterwarnings("ignore:.*falls under a floor")


def test_no_sum_leaves_a_small_site_before_the_counts_are_pooled(table, tmp_path, monkeypatch):
    lines, line = [], Outgoing.line
    monkeypatch.setattr(Outgoing, "line", lambda self: lines.append(line(self)) or lines[-1])
    model, steps = run(table, tmp_path)
    assert steps == ["census", "census", "Indicators.add"]
    assert model.result_["rows"] == (table["stage"] == 3).sum()
    assert_moments_are_those_of(table, model, 1e-9)
    censuses = [line for line in lines if line["step"] == "census"]
    waiting = [line for line in censuses if line["masked"].get("asks for the pooled counts")]
    assert waiting and not any(line["arrays"] or "tally" in line["masked"] for line in waiting)


def test_sites_that_pass_the_floors_alone_agree_in_one_exchange(table, tmp_path):
    table["site"] = np.repeat(list(SIZES), 32)
    model, steps = run(table, tmp_path)
    assert steps == ["census", "Indicators.add"]
    assert_moments_are_those_of(table, model, 1e-9)


def test_sites_that_expect_different_requests_are_asked(table, tmp_path):
    table["site"] = np.repeat(list(SIZES), 32)
    files = [tmp_path / f"{site}.csv" for site in SIZES]
    for file, (site, own) in zip(files, table.groupby("site", sort=False), strict=True):
        columns = ["year", "age"] if site == "small" else ["age", "year"]
        own[[*columns, "stage", "died"]].to_csv(file, index=False)
    with overhearing() as heard:
        model = fedspan.Study({"model": Agreement, "data": {"target": "died"}}).run(files)["main"]
    assert "SpreadSurvey.measure_spread" in {h.step for h in heard}
    assert read_guesses([h.reply.arrays[GUESS] for h in heard if h.step == "census"]) == {}
    assert_moments_are_those_of(table, model, 1e-9)


def test_a_huge_offset_is_measured_again_about_its_mean(table, tmp_path):
    table["year"] += 10**12
    model, steps = run(table, tmp_path)
    assert steps.count("SpreadSurvey.measure_spread") == 1  # after the one with the census
    assert_moments_are_those_of(table, model, 1e-9)


class CountsWithTheCensus(LocalEngine):
    def open(self, source):
        census = super().open(source)
        request = Request(CellSurvey(), "count_kinds", {}, None, None, 0, 0, 0, 0, 0)
        return replace(census, cells=self.exchange(request).tally)


def test_a_fit_that_began_with_three_exchanges_resumes(table, tmp_path):
    def fit(**runtime):
        return fedspan.FederatedPCA(1, **runtime).fit(table[["age", "year"]], sites=table["site"])

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
        begun = fit(checkpoint=tmp_path)
    resumed = fit(checkpoint=tmp_path, engine=CountsWithTheCensus())
    fresh = fit(engine=CountsWithTheCensus())
    assert resumed.n_exchanges_ == begun.n_exchanges_ == fresh.n_exchanges_ + 1
    np.testing.assert_allclose(fresh.components_, resumed.components_, rtol=1e-10)


def test_the_floors_still_hold(table, tmp_path):
    with pytest.raises(fedspan.FedspanError, match="'stage=3' has one value in all but"):
        run(table, tmp_path, among_the_old=True)
    table.loc[0, "stage"] = 4
    with pytest.raises(fedspan.FedspanError, match="a level of column 'stage' has fewer"):
        run(table, tmp_path)


@pytest.mark.parametrize("per_site", [[], ["checks"]])
def test_a_code_for_a_gap_is_found(table, tmp_path, per_site):
    table.loc[:7, "age"] = 999
    with pytest.warns(fedspan.FedspanWarning, match="^column 'age' .*999"):
        _, steps = run(table, tmp_path, per_site=per_site)
    assert ("CellSurvey.count_cells" in steps) == bool(per_site)


def test_a_level_is_pooled_over_the_sites_where_its_column_looks_like_numbers(tmp_path):
    stages = {
        "a": {"3a": 10, "3b": 10, "1": 3},
        "b": {"1": 15, "2": 15, "3a": 6},
        "c": {"1": 10, "2": 10},
    }
    files = [tmp_path / f"{site}.csv" for site in stages]

    def describe():
        for file, own in zip(files, stages.values(), strict=True):
            pd.DataFrame({"stage": np.repeat(list(own), list(own.values()))}).to_csv(
                file, index=False
            )
        return fedspan.Study({"model": "FederatedSummary", "secure": True}).run(files)["main"]

    (field,) = describe().codebook_["fields"]
    assert len(field["categories"]) == 4
    stages["a"]["4a"] = 3
    with pytest.warns(fedspan.FedspanWarning, match="rare levels of 'stage' are counted together"):
        assert "4a" not in str(describe()._record.facts)


def test_a_filter_may_name_a_word_that_only_some_sites_hold(table, tmp_path):
    table["grade"] = np.where(table.index < 10, "3a", 1 + table.index % 2)
    files = []
    for name, own in table.groupby("site"):
        files.append(tmp_path / f"{name}.csv")
        own.to_csv(files[-1], index=False)

    def rows(where, secure):
        data = {"features": ["age"], "where": where}
        plan = {"model": "FederatedPCA", "data": data, "secure": secure}
        return fedspan.Study(plan).run(files, min_rows=5)["main"]._record.n_rows

    for secure in (False, True):
        with pytest.warns(fedspan.FedspanWarning, match="'3a' in column 'grade', which no row"):
            assert rows("grade != '3a'", secure) == len(table) - 10
        with pytest.raises(fedspan.FedspanError, match="only numbers there"):
            rows("stage != 'III'", secure)
