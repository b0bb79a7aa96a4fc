"""Speed, memory and scaling of the personalised regressor.

Usage: python -m benchmarks.personal_speed DATA_FOLDER [chem97] [memory] [sites] [skew]
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import fedspan
from benchmarks.measure import added_memory, print_table, seconds
from benchmarks.personal_accuracy import load


def generate(sizes, features):
    """Rows in random order, from sites whose slopes differ in two directions."""
    generator = np.random.default_rng(0)
    sites = generator.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = generator.normal(size=(len(sites), features))
    shared = generator.normal(size=(features, 3)) / np.sqrt(features)
    heads = np.column_stack([np.ones(len(sizes)), generator.normal(size=(len(sizes), 2))])
    y = ((X @ shared) * heads[sites]).sum(axis=1) + generator.normal(size=len(sites))
    return X, y, sites


def fit_seconds(sizes, features, repeats):
    X, y, sites = generate(sizes, features)
    return seconds(
        lambda: fedspan.PersonalizedRegressor(nonlinear=False).fit(X, y, sites=sites), repeats
    )


def against_mixed_model(folder):
    X, y, sites = load(folder, "chem97")
    design = sm.add_constant(pd.get_dummies(X, drop_first=True).to_numpy(float))
    ours = seconds(
        lambda: fedspan.PersonalizedRegressor(rank=2, nonlinear=False).fit(X, y, sites=sites), 5
    )
    with warnings.catch_warnings(action="ignore"):
        theirs = seconds(lambda: sm.MixedLM(y.to_numpy(), design, sites.to_numpy()).fit(), 2)
    detail = f"{theirs:.2f} s against {ours:.2f} s"
    return "chem97: MixedLM's time over ours at rank 2", f"{theirs / ours:.1f}×", detail


def memory(_):
    X, y, sites = generate([100] * 10_000, 50)
    added = added_memory(
        lambda: fedspan.PersonalizedRegressor(nonlinear=False).fit(X, y, sites=sites)
    )
    ratio = f"{(X.nbytes + added) / X.nbytes:.2f}×"
    detail = f"{X.nbytes / 1e6:.0f} MB of data, {added / 1e6:.0f} MB more to fit"
    return "10,000 sites × 100 rows × 50 features: memory over the data's", ratio, detail


def more_sites(_):
    few, many = fit_seconds([100] * 1_000, 50, 2), fit_seconds([100] * 10_000, 50, 1)
    detail = f"{many:.1f} s against {few:.1f} s"
    return "10,000 sites' time over 1,000 sites'", f"{many / few:.1f}×", detail


def skewed_sizes(_):
    skewed, even = fit_seconds([200_000] + [5] * 5_000, 50, 1), fit_seconds([45] * 5_000, 50, 1)
    label = "One site of 200,000 rows and 5,000 of 5: time over 5,000 sites of 45"
    return label, f"{skewed / even:.2f}×", f"{skewed:.1f} s against {even:.1f} s"


CASES = {"chem97": against_mixed_model, "memory": memory, "sites": more_sites, "skew": skewed_sizes}

if __name__ == "__main__":
    results = (CASES[case](Path(sys.argv[1])) for case in sys.argv[2:] or CASES)
    print_table(["Case", "Ratio", "From"], results)
