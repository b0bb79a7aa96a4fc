"""A fit on a two-node Ray cluster on loopback: whole, and with the second node lost midway.

Usage: .ci/isolate python benchmarks/ray_two_nodes.py DATA_FOLDER
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import ray
from measure import print_table
from ray.cluster_utils import Cluster

from fedspan import PersonalizedClassifier, Sites
from fedspan.engines import RayEngine

LOST_AT_EXCHANGE = 12


def fit(sites, engine):
    started = time.perf_counter()
    model = PersonalizedClassifier(engine=engine, nonlinear=False).fit(sites)
    return model, time.perf_counter() - started


def fit_and_lose(sites, cluster, node):
    engine = RayEngine(cluster.address)
    exchange = engine.exchange

    def lose_and_exchange(request):
        if request.exchange == LOST_AT_EXCHANGE:
            assert len({ray.get(shard.actor.node.remote()) for shard in engine.shards}) == 2
            engine._snapshot()
        if request.exchange == LOST_AT_EXCHANGE + 2:
            cluster.remove_node(node, allow_graceful=False)
        return exchange(request)

    with patch.object(engine, "exchange", lose_and_exchange):
        return fit(sites, engine)


def main(data, folder, stack):
    table = pd.read_csv(data / "tables" / "contraception.csv").drop(columns="woman")
    for district, rows in table.groupby("district"):
        rows.drop(columns="district").to_csv(folder / f"{district}.csv", index=False)
    sites = Sites(sorted(folder.glob("*.csv")), target="use")

    cluster = Cluster(True, head_node_args={"include_dashboard": False, "temp_dir": str(folder)})
    stack.callback(cluster.shutdown)
    stack.callback(ray.shutdown)
    second = cluster.add_node()
    fits = {"local": fit(sites, "local"), "two nodes": fit(sites, f"ray:{cluster.address}")}
    while ray.available_resources().get("CPU", 0) < 2:
        time.sleep(0.1)
    fits["second node killed"] = fit_and_lose(sites, cluster, second)

    X, district = table.drop(columns=["district", "use"]), table["district"]
    found = {name: model.predict_proba(X, sites=district) for name, (model, _) in fits.items()}
    rows = [
        [name, model.n_exchanges_, f"{seconds:.1f}"]
        + [f"{np.abs(found[name] - found[other]).max():.0e}" for other in ("local", "two nodes")]
        for name, (model, seconds) in fits.items()
    ]
    print_table(("Run", "Exchanges", "Seconds", "Gap to local", "Gap to two nodes"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        main(Path(sys.argv[1]), Path(scratch), stack)
