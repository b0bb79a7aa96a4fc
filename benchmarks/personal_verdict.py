"""How often the verdict claims a win, on generated sites that are alike and that differ.

Usage: python benchmarks/personal_verdict.py [FITS]
"""

import sys
import warnings

import numpy as np
from measure import print_table

import fedspan
from fedspan.models.personal.verdict import unbeaten

OUTCOMES = {
    "a number": lambda score, noise: score + noise,
    "a skewed number": lambda score, noise: np.exp((score + noise) / 2),
    "two classes": lambda score, noise: score + noise > 0,
    "two separable classes": lambda score, noise: score > 0,
    "three separable classes": lambda score, noise: np.digitize(score, [-0.7, 0.7]),
}
#: Rows, sites, and the spread of the sites' levels. The fits take these in turn.
ALIKE = [(240, 6, 0.0), (400, 40, 0.0)]
UNLIKE = [(800, 50, 0.8)]


def claims_a_win(outcome, nonlinear, seed, rows, sites, spread):
    generator = np.random.default_rng(seed)
    X, site = generator.normal(size=(rows, 3)), np.arange(rows) % sites
    score = X[:, 0] + 0.5 * np.abs(X[:, 1]) - 0.4 + spread * generator.normal(size=sites)[site]
    y = OUTCOMES[outcome](score, 0.7 * generator.normal(size=rows))
    kind = fedspan.PersonalizedRegressor if "number" in outcome else fedspan.PersonalizedClassifier
    return not unbeaten(kind(nonlinear=nonlinear, holdout=0.25).fit(X, y, site).comparison_)


def wins(outcome, nonlinear, cases, fits):
    return sum(claims_a_win(outcome, nonlinear, n, *cases[n % len(cases)]) for n in range(fits))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fits = int(sys.argv[1]) if sys.argv[1:] else 30
    columns = {
        f"{name}, of {count}: {model}": (model == "nonlinear", cases, count)
        for name, cases, count in [("Alike", ALIKE, fits), ("Unlike", UNLIKE, -(-fits // 6))]
        for model in ("linear", "nonlinear")
    }
    rows = ([outcome, *(wins(outcome, *each) for each in columns.values())] for outcome in OUTCOMES)
    print_table(["Outcome", *columns], rows)
