"""What it costs a site to check the coordinator: bytes downloaded, and processor time.

Usage: python -m benchmarks.checking_cost

Each study is one regression of 20 coefficients among 20 sites, on made-up rows: 12 numbers, 4
indicators and a category of four levels, with 1% of two columns missing. Bytes are those of all
the messages to the site that gets most, the results included. Time is a site's mean, with the
replay over that without it, which also signs and downloads no replies.
"""

import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks.measure import print_table
from fedspan import Study
from fedspan.engines.local import LocalTransport

SITES, SIZES = 20, (200, 40)
TERMS = " + ".join([*(f"x{j}" for j in range(12)), *(f"b{j}" for j in range(4)), "stage"])
MODELS = {
    "Linear": ("FederatedGLM", {"formula": f"score ~ {TERMS}"}),
    "Logistic": ("FederatedGLM", {"formula": f"died ~ {TERMS}", "family": "binomial"}),
    "Cox": ("FederatedCox", {"formula": f"Surv(days, died) ~ {TERMS} + x12"}),
    "Logistic mixed": ("FederatedMixed", {"formula": f"died ~ {TERMS}", "family": "binomial"}),
}


def write_sites(folder: Path, rows: int) -> list[Path]:
    rng, files = np.random.default_rng(0), [folder / f"site{n:02}.csv" for n in range(SITES)]
    for file in files:
        numbers, marks = rng.normal(size=(rows, 13)), rng.random((rows, 4)) < [0.5, 0.3, 0.2, 0.1]
        risk = 0.3 * numbers[:, :4].sum(axis=1) + 0.5 * marks[:, 0] + rng.normal(-1, 0.3)
        table = pd.DataFrame((numbers + 5) * 10.0 ** (np.arange(13) % 4)).add_prefix("x").round(2)
        table[["x0", "x1"]] = table[["x0", "x1"]].mask(rng.random((rows, 2)) < 0.01)
        table = table.join(pd.DataFrame(marks.astype(int)).add_prefix("b")).assign(
            stage=rng.choice(["I", "II", "III", "IV"], rows, p=[0.4, 0.3, 0.2, 0.1]),
            score=(risk + rng.normal(size=rows)).round(2),
            died=(risk + rng.logistic(size=rows) > 0).astype(int),
            days=np.ceil(365 * rng.exponential(np.exp(-risk))),
        )
        table.to_csv(file, index=False)
    return files


def cost(plan: dict[str, object], files: list[Path], replay: bool) -> tuple[int, int, float]:
    """The exchanges, the most bytes that a site downloads, and a site's mean processor seconds."""
    downloaded, exchanges, spent, ask = Counter[str](), 0, 0.0, LocalTransport.ask

    def measured(transport, requests, timeout):
        nonlocal exchanges, spent
        exchanges += 1
        downloaded.update({site: len(message.to_bytes()) for site, message in requests.items()})
        started = time.process_time()
        replies = list(ask(transport, requests, timeout))
        spent += time.process_time() - started
        yield from replies

    with patch.object(LocalTransport, "ask", measured), warnings.catch_warnings(action="ignore"):
        Study(plan).run(files, replay=replay)
    return exchanges - 1, max(downloaded.values()), spent / len(files)


def rows():
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            files = write_sites(Path(folder), size)
            for name, (model, settings) in MODELS.items():
                plan = {"model": model, "settings": settings}
                if size == SIZES[0]:
                    cost(plan, files[:3], True)  # so that no time is that of imports
                *_, trusting = cost(plan, files, False)
                exchanges, downloaded, checking = cost(plan, files, True)
                figures = f"{downloaded / 1e6:.1f}", f"{checking:.2f}", f"{checking / trusting:.2f}"
                yield name, size, exchanges, *figures


if __name__ == "__main__":
    columns = ["Model", "Rows a site", "Exchanges", "MB downloaded", "Seconds a site", "Ratio"]
    print_table(columns, rows())
