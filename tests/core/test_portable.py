from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedspan import Factory
from fedspan.core.errors import SettingError
from fedspan.core.portable import from_json, only_from, resolve, to_json
from tests.support.solo_engine import through_json
from tests.support.toy import Drift

# The keys include those with which the format marks its own types.
KEYS = st.sampled_from(["tuple", "items", "array", "path", "dataclass", "fields", 1, (1, 2)])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(VALUES)
def test_values_come_back_with_their_types(value):
    assert repr(through_json(value)) == repr(value)


def test_dataclasses_arrays_and_paths_come_back():
    value = [Drift(np.int64(3)), Factory("a:b", {"width": (1, 2)}), Path("a/b.csv")]
    assert through_json(value) == value
    for array in (np.float32([[0.1, np.inf]]), np.zeros((0, 3), int), np.array(True)):
        np.testing.assert_array_equal(through_json(array), array, strict=True)


def test_live_objects_are_refused_with_the_way_out():
    @dataclass
    class Unreachable:
        pass

    for live in (Drift(lambda: 0), Unreachable()):
        with pytest.raises(SettingError, match=r"a live \w+ cannot be sent .*fedspan\.Factory"):
            to_json(live)


def test_only_dataclasses_are_built():
    with pytest.raises(SettingError, match="is not a dataclass"):
        from_json({"dataclass": "builtins:dict", "fields": {}})


def test_a_factory_is_built_once():
    factory = Factory("collections:Counter", {"a": 2})
    assert resolve(factory) == {"a": 2}
    assert resolve(factory) is resolve(factory)


@pytest.mark.parametrize(
    ("name", "message"),
    [("json", "not of the form"), ("json:absent", "cannot import"), ("absent_:f", "cannot import")],
)
def test_a_bad_factory_is_quoted(name, message):
    with pytest.raises(SettingError, match=message):
        resolve(Factory(name))


def test_the_limit_on_packages_ends_with_its_block():
    with only_from([]), pytest.raises(SettingError, match="--allow tests"):
        through_json(Drift())
    assert through_json(Drift()) == Drift()
