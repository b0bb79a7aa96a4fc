"""Running the schema as a fit does."""

import numpy as np

import fedspan
from fedspan.core.engine import Census
from fedspan.data.agreement import agree_schema
from fedspan.data.encoding import Encoder
from fedspan.data.tables import read_table
from tests.support.solo_engine import SoloEngine


class OwnFilesEngine(SoloEngine):
    """Each site reads its own file, and so has its own column types, order and spelling."""

    def open(self, source):
        census = super().open(source.with_files(dict([next(iter(source.site_files().items()))])))
        self.sites = {
            name: source.with_files({name: path}).load()
            for name, path in source.site_files().items()
        }
        rows = {name: int(data.sizes.sum()) for name, data in self.sites.items()}
        return Census(rows, census.dropped)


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
    X = encoder.transform(data.columns["X"])[data.order]
    columns = {name.lower(): X[:, j] for j, name in enumerate(encoder.feature_names)}
    for column in encoder.schema.columns:
        columns[f"mean of {column.name.lower()}"] = column.mean
    columns["y"] = encoder.transform_target(data.columns["y"])[data.order]
    return data.names, columns


def assert_same(first, second):
    assert first[0] == second[0]
    assert sorted(first[1]) == sorted(second[1])
    for name, values in first[1].items():
        np.testing.assert_allclose(second[1][name], values, rtol=1e-9, atol=1e-9, err_msg=name)


def table_of(folder, content, name="t.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(folder / name)
