from dataclasses import dataclass, field

import numpy as np
import pytest

from fedspan.core.errors import RunFolderError
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data.schema import Schema
from fedspan.estimators.results import Fitted


@dataclass(frozen=True, eq=False, kw_only=True)
class Example(Fitted):
    schema: Schema | None
    aic: float | None
    mean: Array = field(metadata={"key": "the mean"})
    covariance: Array | None = None
    notes: list[str] = field(default_factory=list)


def test_a_result_is_stored_as_facts_and_arrays_and_read_back():
    schema = Schema(3, ())
    facts, shared = Example(schema=schema, aic=None, mean=np.ones(2)).stored()
    assert facts == {"schema": schema.to_json(), "aic": None}
    assert list(shared) == ["the mean"]
    back = Example.of(RunRecord("Example", {}, facts, {}, shared | {"covariance": np.eye(2)}))
    assert (back.schema, back.aic, back.notes) == (schema, None, [])
    assert back.mean.tolist() == [1, 1]
    assert list(back.stored()[1]) == ["the mean", "covariance"]


def test_a_missing_entry_is_named():
    with pytest.raises(RunFolderError, match="has no 'schema'"):
        Example.of(RunRecord("Example", {}, {}, {}, {}))
