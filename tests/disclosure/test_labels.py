"""A file can keep the value labels of people whose rows were removed from it."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from fedspan import Study
from tests.support.overhearing import overhearing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("formula", "data", "labels"),
    [
        ("x ~ grade", {}, {1: "low"}),
        ("grade ~ x", {}, {1: "low", 2: "middle", 3: "high"}),
        ("x ~ z", {"where": "grade >= 2"}, {1: "low", 2: "middle", 3: "high"}),
    ],
    ids=["labelled in part", "read as numbers", "in a filter"],
)
def test_a_label_that_no_row_holds_stays_at_the_site(formula, data, labels, tmp_path):
    rng, files = np.random.default_rng(0), [tmp_path / "north.sav", tmp_path / "south.sav"]
    for file in files:
        rows = pd.DataFrame(rng.normal(size=(60, 2)), columns=["x", "z"])
        declared = {"grade": labels | {77: "the mayor"}}
        pyreadstat.write_sav(
            rows.assign(grade=np.resize([1.0, 2, 3], 60)), file, variable_value_labels=declared
        )
    with overhearing() as heard:
        plan = {"model": "FederatedGLM", "data": data, "settings": {"formula": formula}}
        assert not Study(plan).run(files).failures
    sent = repr([each.reply.details for each in heard])
    assert "low" in sent
    assert "mayor" not in sent and "'77'" not in sent
