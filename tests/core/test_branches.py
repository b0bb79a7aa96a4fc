"""Fits that share their exchanges: the scheduler, and the branches that run on it."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import fedspan
from fedspan.core.branches import View, side_by_side
from fedspan.core.folds import WithoutSites, without_each
from fedspan.core.lockstep import in_lockstep
from fedspan.core.sitedata import SiteData
from tests.support.solo_engine import SoloEngine

VALUES = {"a": [1.0, 2.0], "b": [3.0, 4.0, 5.0], "c": [10.0]}
DATA = SiteData.from_sites({name: {"y": np.array(y)} for name, y in VALUES.items()})


@dataclass(frozen=True)
class Scaled(View):
    factor: float

    def rows(self, cohort):
        return {"y": self.factor * cohort.rows["y"]}


@dataclass(frozen=True)
class RunningTotal:
    """Each round adds a site's sum of y to what the site has kept."""

    def start(self, federation):
        return {}

    def round(self, federation, state):
        return federation.sum(self.add)

    @fedspan.site_step(sends={"total": fedspan.Sum()})
    def add(self, cohort):
        own = cohort.cached("sum", lambda: cohort.totals(cohort.rows["y"]))
        kept = cohort.private("kept", 0.0) + own
        return fedspan.Reply(send={"total": kept.sum()}, keep={"kept": kept})


def total_after(rounds):
    return lambda federation: fedspan.run(RunningTotal(), federation, rounds=rounds).state["total"]


@pytest.mark.parametrize("engine", ["local", SoloEngine()])
def test_each_branch_has_its_own_rows_state_and_cache(engine):
    with fedspan.connect(DATA, engine) as federation:
        views = [Scaled(1.0), Scaled(-2.0), WithoutSites(["b"])]
        assert side_by_side(federation, views, total_after(3)) == [75, -150, 39]
        assert federation.traffic.exchanges == 1 + 3


def test_a_branch_starts_each_loop_and_each_call_with_no_private_state():
    def twice(federation):
        return [total_after(2)(federation), total_after(1)(federation)]

    with fedspan.connect(DATA) as federation:
        assert side_by_side(federation, [Scaled(1.0)], twice) == [[50, 25]]
        for _ in range(2):
            (sums,) = side_by_side(federation, [Scaled(2.0)], lambda f: f.sum(RunningTotal().add))
            assert sums["total"] == 50


def test_branches_nest_in_the_same_exchanges():
    def folds(federation):
        return without_each(federation, [["a"], ["b", "c"]], total_after(2))

    with fedspan.connect(DATA) as federation:
        assert side_by_side(federation, [Scaled(1.0), Scaled(3.0)], folds) == [[44, 6], [132, 18]]
        assert federation.traffic.exchanges == 1 + 2


def test_a_failure_unwinds_the_programs_that_wait():
    released = []

    def waits(ask):
        try:
            ask(1), ask(2)
        finally:
            released.append(True)

    with pytest.raises(ZeroDivisionError):
        in_lockstep({"waits": waits, "fails": lambda ask: 1 / ask(0)}, lambda questions: questions)
    assert released == [True]


CAPPED_STUDY = """
import resource, warnings
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
import fedspan

analyses = [
    {"name": f"a{n}", "model": "announcing:Announcing", "settings": {"number": n}}
    for n in range(200)
]
with warnings.catch_warnings(record=True, action="always") as caught:
    results = fedspan.Study({"analysis": analyses}).run("north.csv", allow=["announcing"])
assert len(results) == 200 and results.n_exchanges <= 3
assert [str(w.message) for w in caught] == [f"a{n}: this is {n}" for n in range(200)]
"""
ANNOUNCING = """
import dataclasses, warnings
import fedspan

@dataclasses.dataclass
class Announcing(fedspan.CustomAnalysis):
    number: int = 0

    def compute(self, federation):
        warnings.warn(f"this is {self.number}")
        return {}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_200_analyses_run_in_4_gb_of_address_space_and_keep_their_warnings(tmp_path):
    (tmp_path / "announcing.py").write_text(ANNOUNCING)
    (tmp_path / "north.csv").write_text("\n".join(["x", *map(str, range(20))]))
    subprocess.run([sys.executable, "-c", CAPPED_STUDY], cwd=tmp_path, check=True)
