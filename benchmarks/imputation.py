"""How often the 95% intervals of an imputed regression cover the truth, over generated studies.

Usage: python -m benchmarks.imputation [STUDIES [gaussian] [binomial] [cox] [mixed]]
"""

import sys
import time

import numpy as np

from benchmarks.measure import print_table
from tests.support.glm_cases import GAPPY_TRUTH, gappy, gappy_model

IMPUTATIONS = 10


def measure(family, studies):
    tables = {"imputed": [], "complete rows": [], "no gaps": []}
    for seed in range(studies):
        whole, X, y, sites = gappy(family, seed)
        fits = {
            "imputed": gappy_model(family, impute=IMPUTATIONS, random_state=seed).fit(
                X, y, sites=sites
            ),
            "complete rows": gappy_model(family).fit(X, y, sites=sites),
            "no gaps": gappy_model(family).fit(whole, y, sites=sites),
        }
        for name, model in fits.items():
            tables[name].append(
                model.coef_table().loc[list(GAPPY_TRUTH), ["coef", "ci_low", "ci_high"]]
            )
    truth = np.array(list(GAPPY_TRUTH.values()))
    for name, found in tables.items():
        estimates, lows, highs = np.array(found).transpose(2, 0, 1)
        covered = ((lows <= truth) & (truth <= highs)).mean(axis=0)
        bias = np.abs(estimates.mean(axis=0) - truth) / estimates.std(axis=0)
        yield family, name, *(f"{share:.1%}" for share in covered), f"{bias.max():.2f}"


if __name__ == "__main__":
    studies = int(sys.argv[1]) if sys.argv[1:] else 500
    families = sys.argv[2:] or ["gaussian", "binomial", "cox", "mixed"]
    lines = (line for family in families for line in measure(family, studies))
    print_table(["Family", "Fit", *GAPPY_TRUTH, "Largest bias / spread"], lines)
    print(f"\n{studies} studies of each family took {time.process_time():.0f} CPU seconds.")
