"""Every algorithm and estimator gives the local engine's result on Ray and through Flower."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest

from fedspan import algorithms
from fedspan.core import loop
from fedspan.engines import RayEngine
from fedspan.estimators import ESTIMATORS
from tests.support.contract_cases import CASES
from tests.support.in_memory import RehearsalInMemory

pytestmark = pytest.mark.filterwarnings("ignore:.*(did not converge|never sampled)")

ENGINES = {"ray": lambda: RayEngine(workers=2), "flower": RehearsalInMemory}


@cache
def local(case):
    """The result, and the kinds of algorithm that ran a round for it."""
    with patch.object(loop, "_round", wraps=loop._round) as rounds:
        return CASES[case]("local"), {type(call.args[0]) for call in rounds.call_args_list}


def differences(found, expected, tolerance, path=""):
    """Numbers may differ by `tolerance`, times their array's size if that exceeds 1."""
    if isinstance(expected, dict) and found.keys() == expected.keys():
        for key in expected:
            yield from differences(found[key], expected[key], tolerance, f"{path}/{key}")
    elif isinstance(expected, list) and len(found) == len(expected):
        for key, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, tolerance, f"{path}/{key}")
    elif isinstance(expected, dict | list) or np.shape(found) != np.shape(expected):
        yield f"{path} has other entries"
    elif np.asarray(expected).dtype.kind == "f":
        size = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=1)
        if not np.allclose(found, expected, rtol=0, atol=tolerance * size, equal_nan=True):
            yield f"{path} differs by {np.abs(found - expected).max():.1e}"
    elif not np.array_equal(found, expected):
        yield f"{path} is {found}, not {expected}"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("engine", ENGINES)
def test_it_agrees_with_the_local_engine(engine, case):
    tolerance = 1e-5 if "float32" in case else 1e-9
    assert list(differences(CASES[case](ENGINES[engine]()), local(case)[0], tolerance)) == []


def test_the_cases_cover_every_algorithm_and_estimator():
    modules = pkgutil.walk_packages(algorithms.__path__, f"{algorithms.__name__}.")
    defined = {
        kind
        for module in modules
        for kind in vars(import_module(module.name)).values()
        if isinstance(kind, type) and hasattr(kind, "round") and kind.__module__ == module.name
    }
    defined = {kind for kind in defined if not inspect.isabstract(kind)}
    assert defined - {kind for case in CASES for kind in local(case)[1]} == set()
    assert {case.args[0] for case in CASES.values()} >= ESTIMATORS.keys()


def test_the_comparison_sees_a_small_difference():
    outcome = local("FedGD")[0]
    moved = outcome | {"shared": outcome["shared"] | {"x": outcome["shared"]["x"] + 1e-8}}
    assert list(differences(moved, outcome, 1e-9)) == ["/shared/x differs by 1.0e-08"]
