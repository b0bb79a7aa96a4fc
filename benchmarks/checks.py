"""The checks across sites: false warnings, faults found, and the time that they add.

Usage: python -m benchmarks.checks rates [FITS] | time
"""

import sys
import tempfile
import time
import timeit
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import fedspan
from fedspan.data.agreement import agree_schema
from fedspan.data.grouping import group_table


def honest_sites(random, extreme):
    """2 to 50 sites of 20 to 1,000 rows. Each column's latent value shifts by up to one SD."""
    count = random.choice([2, 3, 4, 6, 10, 20, 50])
    sizes = np.exp(random.uniform(np.log(20), np.log(1000), count)).astype(int)
    site = np.repeat(np.arange(count), sizes)

    def latent():
        shifts = random.choice([-1, 1], count) if extreme else random.uniform(-1, 1, count)
        return random.normal(size=len(site)) + shifts[site]

    def cut(points, names):
        return np.array(names)[np.searchsorted(points, latent())]

    frame = pd.DataFrame(
        {
            "score": latent(),
            "age": np.round(60 + 12 * latent()).clip(18, 100),
            "weight": np.round(78 * np.exp(0.2 * latent()), 1),
            "cholesterol": np.round(210 + 40 * latent()).clip(60),
            "marker": np.round(np.exp(1 + latent()), 2),
            "visits": random.poisson(np.exp(0.5 + 0.5 * latent())),
            "cigarettes": np.round(10 * latent()).clip(0),
            "sex": (latent() > 0).astype(int),
            "diabetes": (latent() > 1.3).astype(int),
            "pain": cut([-1.3, -0.5, 0.5, 1.3], [1, 2, 3, 4, 5]),
            "smoker": cut([0, 0.8], ["never", "former", "current"]),
            "stage": cut([-0.7, 0.3, 1.2], ["I", "II", "III", "IV"]),
        }
    )
    frame["marker"] = frame["marker"].mask(latent() > 1)
    return frame, site


FAULTS = {
    "pounds for kilograms": ("weight", lambda x, some: x * 2.205),
    "mmol/L for mg/dL": ("cholesterol", lambda x, some: x / 38.67),
    "1 and 2 for 0 and 1": ("sex", lambda x, some: x + 1),
    "0 to 4 for 1 to 5": ("pain", lambda x, some: x - 1),
    "initials": ("smoker", lambda x, some: x.str[0].str.upper()),
    "-99 in a tenth": ("score", lambda x, some: x.mask(some, -99)),
    "999 in a tenth": ("age", lambda x, some: x.mask(some, 999)),
    "0 in a tenth": ("cholesterol", lambda x, some: x.mask(some, 0)),
    "empty": ("age", lambda x, some: x * np.nan),
    "constant": ("age", lambda x, some: x * 0 + 50),
}


def findings(frame, site):
    with fedspan.connect(group_table(frame, site, {})) as federation:
        agree_schema(federation)
        return federation.findings


def rates(fits=1000):
    for seed, extreme in enumerate((False, True), 100):
        random = np.random.default_rng(seed)
        found = [findings(*honest_sites(random, extreme)) for _ in range(int(fits))]
        causes = Counter((f["column"], f["cause"]) for each in found for f in each)
        shifts = "of exactly" if extreme else "of up to"
        print(f"shifts {shifts} one SD: {sum(map(bool, found))} of {fits} fits warn", dict(causes))
    random, trials = np.random.default_rng(102), int(fits) // 10
    for fault, (column, spoil) in FAULTS.items():
        named = 0
        for _ in range(trials):
            frame, site = honest_sites(random, False)
            spoiled = spoil(frame[column], random.random(len(site)) < 0.1)
            frame = frame[column].where(site != 0, spoiled).to_frame()
            named += bool(findings(frame, site))
        print(f"{fault} at one site: found in {named} of {trials}")


def timing():
    """CPU seconds of the survey, which holds the checks, and of whole fits, at 5,000 sites."""
    random = np.random.default_rng(0)
    site = np.repeat(np.arange(5000), random.integers(20, 60, 5000))
    X = random.normal(size=(len(site), 20)) + 0.5 * random.normal(size=(5000, 20))[site]
    X[:, :5], X[:, 5:8] = X[:, :5] > 0, np.round(2 + X[:, 5:8]).clip(0, 4)
    frame = pd.DataFrame(X).add_prefix("x")
    y = pd.Series(X[:, 0] + random.normal(size=len(site)) > 0.5, name="y")
    folder = tempfile.TemporaryDirectory()
    table = pa.Table.from_pandas(frame.round(4).assign(y=y, site=site))
    pyarrow.csv.write_csv(table, path := f"{folder.name}/rows.csv")
    logistic = fedspan.FederatedGLM(family="binomial")
    with folder, fedspan.connect(group_table(frame, site, {"y": y})) as federation:
        for name, work, repeats in (
            ("survey", lambda: agree_schema(federation, "category"), 15),
            ("logistic, in memory", lambda: logistic.fit(frame, y, sites=site), 5),
            ("logistic, from CSV", lambda: logistic.fit(fedspan.Sites(path, "site", "y")), 2),
        ):
            seconds = min(timeit.repeat(work, timer=time.process_time, number=1, repeat=repeats))
            print(f"{name}: {seconds:.3f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"rates": rates, "time": timing}[sys.argv[1]](*sys.argv[2:])
