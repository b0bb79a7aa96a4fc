"""The examples in the public names' docstrings run, and print what they show."""

import doctest
import inspect
import re
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.estimators.registry import MODELS

MODULES = ("algorithms.convex", "algorithms.personal", "algorithms.riemannian")
MODULES += ("data.datasets", "data.partition", "regression")
#: These need torch.
NEURAL = {"NeuralClassifier", "NeuralRegressor"}


def names_in(module):
    own = import_module(f"fedspan.{module}")
    return {name: getattr(own, name) for name in own.__all__}


def documented():
    top = {name: getattr(fedspan, name) for name in dir(fedspan) if name not in NEURAL}
    for module, public in {"fedspan": top, **{m: names_in(m) for m in MODULES}}.items():
        for name, value in public.items():
            if "Examples:" in (value.__doc__ or ""):
                beside = {} if public is top else public
                yield pytest.param(value.__doc__, beside, id=f"{module}.{name}")


@pytest.mark.parametrize("name", sorted(MODELS.keys() - NEURAL))
def test_an_estimator_s_help_describes_each_setting_once(name):
    kind = getattr(fedspan, name)
    (arguments,) = re.findall(r"^Args:\n(.*?)\n\n", kind.__doc__, re.DOTALL | re.MULTILINE)
    described = re.findall(r"^ {4}(\w+): \S", arguments, re.MULTILINE)
    assert sorted(described) == sorted(inspect.signature(kind).parameters)


@pytest.mark.parametrize(("docstring", "beside"), list(documented()))
def test_an_example_prints_what_it_shows(docstring, beside, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"fedspan": fedspan, "np": np, "pd": pd, "__name__": __name__, **beside}
    example = doctest.DocTestParser().get_doctest(docstring, names, "example", None, None)
    before = dict(MODELS)
    failed = doctest.DocTestRunner(verbose=False).run(example).failed
    for own in MODELS.keys() - before.keys():  # a custom analysis lists itself
        del MODELS[own]
    assert example.examples
    assert not failed
