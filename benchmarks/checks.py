"""The checks across sites: false warnings, faults found, and the time that they add.

python benchmarks/checks.py rates [FITS]
python benchmarks/checks.py time
"""

import sys
import time
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import pandas as pd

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
    """CPU seconds of fits at 5,000 sites, with the screening of sites and without it."""
    random = np.random.default_rng(0)
    site = np.repeat(np.arange(5000), random.integers(20, 60, 5000))
    X = random.normal(size=(len(site), 20)) + 0.5 * random.normal(size=(5000, 20))[site]
    X[:, :5], X[:, 5:8] = X[:, :5] > 0, np.round(2 + X[:, 5:8]).clip(0, 4)
    y = X[:, 0] + random.normal(size=len(site)) > 0.5
    fits = {
        "logistic": lambda: fedspan.FederatedGLM(family="binomial").fit(X, y, sites=site),
        "personalised": lambda: fedspan.PersonalizedClassifier().fit(X, y, sites=site),
    }
    for name, fit in fits.items():
        seconds = {True: [], False: []}
        for checked in (True, False) * (15 if name == "logistic" else 2):
            unchecked = mock.patch("fedspan.data.survey.number_profiles", return_value=[])
            with warnings.catch_warnings() if checked else unchecked:
                started = time.process_time()
                fit()
                seconds[checked].append(time.process_time() - started)
        checked, plain = min(seconds[True]), min(seconds[False])
        print(f"{name}: {checked:.3f} s against {plain:.3f} s, {checked / plain - 1:+.1%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"rates": rates, "time": timing}[sys.argv[1]](*sys.argv[2:])
