"""A fit on a two-node Ray cluster on loopback: whole, and with the second node lost midway.

Usage: .ci/isolate python benchmarks/ray_two_nodes.py DATA_FOLDER

`ray start` looks up the machine's address, so run it only in the isolated network.
"""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
import ray
from measure import print_table

from fedspan import PersonalizedClassifier, Sites
from fedspan.engines import RayEngine
from fedspan.engines.flower.processes import free_port

LOST_AT_EXCHANGE = 12


def start_node(stack, *options):
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
    node = psutil.Popen(
        [*command, "--node-ip-address=127.0.0.1", "--disable-usage-stats", *options],
        env=os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int("--head" not in options))},
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.callback(kill, node)
    if not any("--block" in line for line in node.stdout):
        raise SystemExit("a Ray node did not start")
    return node


def kill(node):
    with suppress(psutil.NoSuchProcess):
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    node.wait()


def fit(sites, engine):
    started = time.perf_counter()
    model = PersonalizedClassifier(engine=engine).fit(sites)
    return model, time.perf_counter() - started


def fit_and_lose(sites, address, node):
    engine = RayEngine(address)
    exchange = engine.exchange

    def lose_and_exchange(request):
        if request.exchange == LOST_AT_EXCHANGE:
            assert len({ray.get(shard.actor.node.remote()) for shard in engine.shards}) == 2
            engine._snapshot()
        if request.exchange == LOST_AT_EXCHANGE + 2:
            kill(node)
        return exchange(request)

    with patch.object(engine, "exchange", lose_and_exchange):
        return fit(sites, engine)


def main(data, folder, stack):
    table = pd.read_csv(data / "tables" / "contraception.csv").drop(columns="woman")
    for district, rows in table.groupby("district"):
        rows.drop(columns="district").to_csv(folder / f"{district}.csv", index=False)
    sites = Sites(sorted(folder.glob("*.csv")), target="use")

    os.environ |= {"RAY_TMPDIR": str(folder), "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    address = f"127.0.0.1:{(port := free_port())}"
    start_node(stack, "--head", f"--port={port}", "--include-dashboard=false")
    second = start_node(stack, f"--address={address}")
    stack.callback(ray.shutdown)
    fits = {"local": fit(sites, "local"), "two nodes": fit(sites, f"ray:{address}")}
    while ray.available_resources().get("CPU", 0) < 2:
        time.sleep(0.1)
    fits["second node killed"] = fit_and_lose(sites, address, second)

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
