"""What blurred histograms cost a study's quartiles and validation, against the pooled rows.

Usage: python -m benchmarks.blurring [seeds]
"""

import logging
import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.measure import print_table
from fedspan import FederatedGLM, Study

COLUMNS = ["age", "bmi", "cd4"]
MODEL = {"formula": "died ~ age + bmi", "family": "binomial", "validate": "apparent"}
ANALYSES = [
    {"name": "table", "model": "FederatedSummary", "data": {"target": "arm", "features": COLUMNS}},
    {"name": "model", "model": "FederatedGLM", "settings": MODEL},
]
#: The rows, the sites, and whether the sums are secure.
STUDIES = [(180, 3, True), (1200, 3, True), (1200, 12, True), (180, 3, False), (1200, 3, False)]


def errors(rows: int, sites: int, secure: bool, seed: int) -> tuple[list[float], float]:
    """Each quartile's error as a share of the interquartile range, and the AUC's."""
    random = np.random.default_rng([seed, rows])
    table = pd.DataFrame({"site": np.arange(rows) % sites, "age": random.integers(30, 86, rows)})
    table["arm"] = random.choice(["drug", "placebo"], rows)
    table["bmi"] = random.normal(27, 4, rows).round(1)
    table["cd4"] = random.lognormal(6.3, 0.5, rows).round()
    table["died"] = 1 * (random.random(rows) < expit((table["age"] - 70) / 20))
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder, "rows.csv"), index=False)
        plan = {"secure": secure, "data": {"site": "site"}, "analysis": ANALYSES}
        results = Study(plan).run(path)
    found = results["table"].table_.query("split == 'group'").set_index(["column", "part"])
    quartiles = []
    for column, (arm, own) in product(COLUMNS, table.groupby("arm")):
        exact = own[column].quantile([0.25, 0.5, 0.75]).to_numpy()
        quartiles += list((found.loc[(column, arm), "q1":"q3"] - exact) / np.ptp(exact))
    pooled = FederatedGLM(**MODEL).fit(table, sites=table["site"])
    return quartiles, results["model"].validation_["auc"] - pooled.validation_["auc"]


def main(seeds: int) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    lines = []
    for rows, sites, secure in STUDIES:
        found = zip(*(errors(rows, sites, secure, seed) for seed in range(seeds)), strict=True)
        lines.append([f"{rows:,}", sites, "secure" if secure else "plain"])
        for own, pattern in zip(map(np.abs, found), (".1%", ".3f"), strict=True):
            lines[-1] += [format(x, pattern) for x in (np.sqrt(np.mean(own**2)), own.max())]
    print_table(["Rows", "Sites", "Sums", "Quartiles", "Worst", "AUC", "Worst"], lines)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
