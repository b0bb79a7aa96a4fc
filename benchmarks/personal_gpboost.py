"""The nonlinear model's CPU time and memory, beside GPBoost with its tuning.

Usage: OMP_NUM_THREADS=1 python benchmarks/personal_gpboost.py [ROWS] [ours] [gpboost] [tenfold]

GPBoost (pip install gpboost) has a random intercept for each site. It is tuned over two tree
sizes, each stopped early on a fifth of the rows, and then refitted on all.
"""

import sys
import time

import numpy as np
from measure import added_memory, print_table
from sklearn.metrics import root_mean_squared_error

import fedspan

TEST_ROWS = 10_000


def generate(rows):
    """30 columns, with curves and products, at sites of about 100 rows that differ in one slope."""
    generator = np.random.default_rng(0)
    sites = generator.integers(rows // 100, size=rows + TEST_ROWS)
    X = generator.normal(size=(len(sites), 30))
    level, slope = generator.normal(size=(2, rows // 100))[:, sites]
    y = np.sin(2 * X[:, 0]) + X[:, 1] * (X[:, 2] > 0) + np.abs(X[:, 3]) + 0.2 * X[:, 4:14].sum(1)
    y += level + 0.3 * slope * X[:, 4] + generator.normal(size=len(sites))
    return (X[:rows], y[:rows], sites[:rows]), (X[rows:], y[rows:], sites[rows:])


def ours(X, y, sites):
    return fedspan.PersonalizedRegressor(nonlinear=True).fit(X, y, sites).predict


def gpboost(X, y, sites):
    import gpboost as gpb

    cut, trials = len(y) * 4 // 5, []
    for leaves in (8, 64):
        settings = {"learning_rate": 0.1, "num_leaves": leaves, "max_depth": -1, "verbose": -1}
        effects, rows = gpb.GPModel(group_data=sites[:cut]), gpb.Dataset(X[:cut], y[:cut])
        effects.set_prediction_data(group_data_pred=sites[cut:])
        held = gpb.Dataset(X[cut:], y[cut:], reference=rows)
        limits = {"num_boost_round": 1000, "early_stopping_rounds": 20, "verbose_eval": False}
        trial = gpb.train(settings, rows, gp_model=effects, valid_sets=held, **limits)
        trials.append((*trial.best_score["valid_0"].values(), trial.best_iteration, settings))
    *_, rounds, settings = min(trials, key=lambda trial: trial[0])
    effects = gpb.GPModel(group_data=sites)
    model = gpb.train(settings, gpb.Dataset(X, y), gp_model=effects, num_boost_round=rounds)
    return lambda X, sites: model.predict(X, group_data_pred=sites)["response_mean"]


def measure(fit, rows):
    train, (X, y, sites) = generate(rows)
    fitted, started = [], time.process_time()
    memory = added_memory(lambda: fitted.append(fit(*train)))
    seconds = time.process_time() - started
    error = root_mean_squared_error(y, fitted[0](X, sites))
    return fit.__name__, f"{rows:,}", f"{seconds:.1f}", f"{memory / 1e6:,.0f}", f"{error:.4f}"


if __name__ == "__main__":
    rows = int(sys.argv[1]) if sys.argv[1:] else 100_000
    cases = {"ours": (ours, rows), "gpboost": (gpboost, rows), "tenfold": (ours, 10 * rows)}
    results = (measure(*cases[name]) for name in sys.argv[2:] or cases)
    print_table(["Model", "Rows", "CPU seconds", "MB added", "Test RMSE"], results)
