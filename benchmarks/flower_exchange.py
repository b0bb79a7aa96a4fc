"""The time of one exchange on Flower, under this tree and under another checkout of fedspan.

Usage: python benchmarks/flower_exchange.py CHECKOUT

Each fits the same logistic GLM at four sites with engine="flower", in a process of its own. An
exchange's time is the median gap between the ends of two in a row, so it leaves out the start.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from measure import print_table

SITES, ROWS, COLUMNS = 4, 2_000, 10


def fit() -> None:
    import psutil

    import fedspan
    from fedspan.core.engine import Engine
    from fedspan.engines.flower import rehearsal

    def spent() -> float:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)

    ends = []
    engine: type[Engine] = rehearsal.Rehearsal
    exchange = engine.exchange

    def timed(self: Engine, request: object) -> object:
        answer = exchange(self, request)
        ends.append((time.perf_counter(), spent()))
        return answer

    engine.exchange = timed
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, COLUMNS))
    y = rng.random(ROWS) < 1 / (1 + np.exp(-X[:, 0]))
    model = fedspan.FederatedGLM(family="binomial", solver="fedsplit", engine="flower")
    began = time.perf_counter()
    model.fit(X, y, sites=np.arange(ROWS) % SITES)
    gaps = np.diff(ends, axis=0)
    measured = [len(ends), np.median(gaps[:, 0]), gaps[:, 1].mean(), time.perf_counter() - began]
    print(json.dumps({"measured": measured, "coef": model.coef_table()["coef"].tolist()}))


def under(checkout: Path) -> dict[str, list[float]]:
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute() / "src")}
    command = [sys.executable, __file__, "--fit"]
    return json.loads(subprocess.check_output(command, env=environment))


def main(other: Path) -> None:
    theirs, ours = under(other), under(Path(__file__).parents[1])
    ratios = np.divide(ours["measured"], theirs["measured"])
    print_table(
        ["", "Exchanges", "Seconds an exchange", "CPU seconds an exchange", "Seconds in all"],
        [
            [name, *(f"{value:.3g}" for value in values)]
            for name, values in [
                (other.name, theirs["measured"]),
                ("this tree", ours["measured"]),
                ("ratio", ratios),
            ]
        ],
    )
    gap = np.abs(np.subtract(ours["coef"], theirs["coef"])).max()
    print(f"\nThe coefficients differ by at most {gap:.0e}.")


if __name__ == "__main__":
    fit() if sys.argv[1] == "--fit" else main(Path(sys.argv[1]))
