import threading
from dataclasses import dataclass

import numpy as np

import fedspan
from fedspan.core import threads
from fedspan.core.host import Workload
from tests.support.toy import Drift, toy_data


@dataclass(frozen=True)
class SmallCohorts(Drift, Workload):
    threaded: bool = False
    cohort_bytes = 1


def test_values_come_in_order_from_other_threads(monkeypatch):
    monkeypatch.setattr(threads, "_blas_threads", lambda: 2)
    results = list(threads.map_in_threads(lambda n: (n, threading.get_ident()), range(40), True))
    assert [n for n, _ in results] == list(range(40))
    assert threading.get_ident() not in {worker for _, worker in results}


def test_threaded_cohorts_give_the_same_bits(monkeypatch):
    def fit(threaded):
        with fedspan.connect(toy_data(range(1, 30))) as federation:
            return fedspan.run(SmallCohorts(threaded=threaded), federation, rounds=3).state["x"]

    monkeypatch.setattr(threads, "_blas_threads", lambda: 2)
    np.testing.assert_array_equal(fit(True), fit(False))
