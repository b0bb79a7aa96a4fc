"""Running the schema as a fit does."""

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, settings

import fedspan
from fedspan.core.engine import Census
from fedspan.data.agreement import agree_schema
from fedspan.data.encoding import Encoder
from fedspan.data.tables import read_table
from tests.support.solo_engine import SoloEngine

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)


class OwnFilesEngine(SoloEngine):
    """Each site reads its own file, and so has its own column types, order and spelling."""

    def open(self, source):
        self.committed, self.pending = {}, {}
        self.sites = {
            name: source.with_files({name: path}).load()
            for name, path in source.site_files().items()
        }
        rows = {name: int(data.sizes.sum()) for name, data in self.sites.items()}
        return Census(rows, {})


def schema_of(source, target=None, engine="local", categorical=()):
    with fedspan.connect(source, engine) as federation:
        before = federation.traffic.exchanges
        schema = agree_schema(federation, target, categorical)
        assert federation.traffic.exchanges == before + 2
    return schema


def encoded(path, site="clinic", target="score"):
    """What a model would see of this file: sites, features by name, and the target."""
    source = fedspan.Sites(path, site=site, target=target)
    data, encoder = source.load(), Encoder(schema_of(source, "number"))
    X = encoder.transform(data.columns["X"].iloc[data.order])
    columns = {name.lower(): X[:, j] for j, name in enumerate(encoder.feature_names)}
    for column in encoder.schema.columns:
        columns[f"mean of {column.name.lower()}"] = column.mean
    columns["y"] = encoder.transform_target(data.columns["y"].iloc[data.order])
    return data.names, columns


def assert_same(first, second):
    assert first[0] == second[0]
    assert sorted(first[1]) == sorted(second[1])
    for name, values in first[1].items():
        np.testing.assert_allclose(second[1][name], values, rtol=1e-9, atol=1e-9, err_msg=name)


def table_of(folder, content, name="t.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(folder / name)


def clinics(rows=60):
    rng = np.random.default_rng(0)
    days = pd.to_timedelta(rng.integers(0, 500, rows), "D")
    frame = pd.DataFrame(
        {
            "clinic": rng.choice(["Zürich", "NA", "007"], rows),
            "age": rng.integers(20, 80, rows),
            "income": rng.uniform(500, 90_000, rows).round(2),
            "smoker": rng.choice(["yes", "no"], rows),
            "visit": (pd.Timestamp("2023-01-01") + days).strftime("%Y-%m-%d"),
            "ward": rng.choice(["east", "west", "day care, short"], rows),
            "change": rng.normal(size=rows).round(3),
            "score": rng.normal(size=rows).round(2),
        }
    )
    frame.loc[[4, 17], "change"] = np.nan
    return frame


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
