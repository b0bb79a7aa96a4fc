import numpy as np
import pandas as pd

from fedspan import SiteData
from fedspan.core.cohort import Cohort
from fedspan.core.host import SiteHost
from fedspan.core.release import Floors
from fedspan.data.encoding import Encoder
from fedspan.data.schema import Column, Schema

COLUMNS = (
    Column("age", "number", missing=7, mean=50, scale=1),
    Column("dose", "number", missing=7, mean=5, scale=1),
    Column("arm", "category", missing=7, levels=("a", "b"), counts=(9, 8)),
)


def test_a_site_with_few_gaps_fills_them_and_sets_no_flag():
    frame = pd.DataFrame({"age": np.arange(24.0), "dose": 3.0, "arm": list("abb") * 8})
    frame.iloc[[0, 3, *range(12, 17)]] = np.nan
    data = SiteData.group({"X": frame}, np.repeat([0, 1], 12), ["few", "many"])
    host, encoder = SiteHost(data, Floors()), Encoder(Schema(24, COLUMNS), center=False)
    X = encoder.prepare(Cohort(host, np.arange(2), seed=0, round=0))["X"].values
    assert X[[0, 3]].tolist() == [[1, 50, 3, 1, 0, 0, 0]] * 2
    assert np.array_equal(X[12:], encoder.transform(frame[12:]))
    assert encoder.optional_columns == [4, 5, 6]
    assert len(host.notes) == 3
