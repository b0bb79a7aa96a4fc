from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_limits

from fedspan import Reply, SiteData, connect, site_step
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.host import SiteHost, Workload
from tests.support.toy import toy_data


@dataclass(frozen=True)
class Doubling(Workload):
    cohort_bytes: int = 1
    threaded: bool = False

    def prepare(self, cohort):
        return {"X": 2 * cohort.rows["X"]}

    @site_step
    def add(self, cohort):
        X = cohort.rows["X"]
        return Reply(
            send={"sum": X.sum(axis=0), "cohorts": 1},
            low={"x": X.min()},
            high={"x": X.max()},
            tally={"sizes": {str(n): int((cohort.sizes == n).sum()) for n in set(cohort.sizes)}},
            facts=dict(zip(cohort.names, cohort.sizes.tolist(), strict=True)),
        )


@pytest.mark.parametrize(("cohort_bytes", "cohorts"), [(1, 6), (1 << 20, 1)])
def test_every_kind_of_reply_is_combined_however_the_sites_are_cut(cohort_bytes, cohorts):
    data, step = toy_data(), Doubling(cohort_bytes)
    with connect(data) as federation:
        federation.prepare(step)
        answer = federation.ask(step.add)
    X = 2 * data.columns["X"]
    np.testing.assert_allclose(answer.total["sum"], X.sum(axis=0))
    assert (answer.total["cohorts"], answer.low["x"], answer.high["x"]) == (
        cohorts,
        X.min(),
        X.max(),
    )
    assert answer.tally == {"sizes": {"1": 1, "2": 2, "3": 2, "5": 1}}
    assert answer.facts == federation.rows


def test_threads_change_no_bit():
    sums = []
    for step in (Doubling(1), Doubling(1, threaded=True)):
        with connect(toy_data([3] * 40)) as federation, threadpool_limits(2):
            federation.prepare(step)
            sums.append(federation.sum(step.add)["sum"].tobytes())
    assert sums[0] == sums[1]


def test_prepared_rows_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    with connect(toy_data()) as federation, pytest.raises(DataError, match="16 rows of 2 values"):
        federation.prepare(Doubling(1))
        federation.ask(Doubling(1).add)


def test_taking_some_rows_equals_indexing_all():
    cohort, rows = Cohort(SiteHost(toy_data()), np.array([1, 3, 5]), 0, 0), np.array([9, 0, 0, 4])
    np.testing.assert_array_equal(cohort.take("X", rows), cohort.rows["X"][rows])


def test_a_site_without_usable_rows_is_named_and_takes_no_part():
    data = SiteData.group({"X": np.ones((3, 1))}, np.array([0, -1, 2]), ["a", "b", "c"])
    with connect(data) as federation:
        assert (federation.names, federation.empty_sites) == (("a", "c"), ("b",))
