"""Default settings on real tables, against the published reference errors."""

import pytest

from benchmarks import personal_accuracy

REGRESSIONS = ["school_ilea", "exam", "hsb82", "chem97", "parkinsons_updrs", "radon"]


@pytest.fixture
def accuracy():
    return personal_accuracy


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regressions_are_close_to_the_best_reference(shared_data, accuracy, name):
    for split, best in zip(("ample", "scarce"), accuracy.REGRESSIONS[name][-1], strict=True):
        error, model = accuracy.measure(shared_data, name, split)
        assert error <= best * (1.05 if name == "radon" else 1.015)
        assert model.converged_
        assert model.n_exchanges_ <= 100


@pytest.mark.parametrize("name", ["heart_disease", "contraception", "landmine"])
def test_classifiers_are_close_to_the_best_penalty(shared_data, accuracy, name):
    error, model = accuracy.measure(shared_data, name, "ample")
    assert error <= accuracy.CLASSIFICATIONS[name][-1][0] * 1.02
    assert model.n_exchanges_ <= 100
