import shutil

import numpy as np
import pytest

import fedspan
from fedspan.estimators import ESTIMATORS
from tests.fixtures.saved_runs import CASES, RUNS, STOPPED, VARIANTS, fit, output


def assert_as_recorded(name, model):
    np.testing.assert_allclose(output(name, model), np.loadtxt(RUNS / f"{name}.txt"), atol=1e-5)


def test_every_estimator_has_a_saved_run():
    assert {type(fedspan.load(RUNS / name)).__name__ for name in CASES} == set(ESTIMATORS)


@pytest.mark.parametrize("name", CASES)
def test_a_saved_run_opens_whole(name, cli, tmp_path):
    assert_as_recorded(name, fedspan.load(RUNS / name))
    assert cli("report", RUNS / name, "--out", tmp_path / "report.html").code == 0


@pytest.mark.parametrize("name", [*STOPPED, *VARIANTS])
def test_a_saved_checkpoint_resumes(name, tmp_path):
    shutil.copytree(RUNS / f"{name}-checkpoint", tmp_path / "checkpoint")
    case, settings = VARIANTS.get(name, (name, {}))
    model = fit(case, checkpoint=tmp_path / "checkpoint", **settings)
    np.testing.assert_allclose(output(case, model), np.loadtxt(RUNS / f"{name}.txt"), atol=1e-5)
