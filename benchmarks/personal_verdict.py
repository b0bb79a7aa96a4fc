"""How often the verdict claims a win, on generated sites that are alike and that differ.

Usage: python benchmarks/personal_verdict.py [FITS]
"""

import sys
import warnings

import numpy as np
from measure import print_table

import fedspan
from fedspan.report.verdict import unbeaten

OUTCOMES = {
    "a number": lambda score, noise: score + noise,
    "two classes": lambda score, noise: score + noise > 0,
    "two separable classes": lambda score, noise: score > 0,
    "three separable classes": lambda score, noise: np.digitize(score, [-0.7, 0.7]),
}


def claims_a_win(outcome, nonlinear, seed, rows, sites, spread):
    generator = np.random.default_rng(seed)
    X, site = generator.normal(size=(rows, 3)), np.arange(rows) % sites
    score = X[:, 0] + 0.5 * np.abs(X[:, 1]) - 0.4 + spread * generator.normal(size=sites)[site]
    y = OUTCOMES[outcome](score, 0.7 * generator.normal(size=rows))
    kind = fedspan.PersonalizedRegressor if "number" in outcome else fedspan.PersonalizedClassifier
    return not unbeaten(kind(nonlinear=nonlinear, holdout=0.25).fit(X, y, site).comparison_)


def rows(fits):
    for outcome in OUTCOMES:
        wins = (
            sum(claims_a_win(outcome, nonlinear, seed, *case) for seed in range(count))
            for case, count in [((240, 6, 0.0), fits), ((800, 50, 0.8), 1)]
            for nonlinear in (False, True)
        )
        yield outcome, *wins


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fits = int(sys.argv[1]) if sys.argv[1:] else 10
    cases = [f"Alike, of {fits}", "Unlike, of 1"]
    print_table(
        ["Outcome", *(f"{c}: {m}" for c in cases for m in ("linear", "nonlinear"))], rows(fits)
    )
