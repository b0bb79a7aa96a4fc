"""FederatedGLM against pooled statsmodels and certified answers.

Usage: python -m benchmarks.glm DATA_FOLDER [accuracy] [certified] [negbin] [spiked] [speed]
"""

import sys
import tracemalloc
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import statsmodels.api as sm

from benchmarks.measure import added_memory, print_table, seconds
from benchmarks.public_tables import at_hand
from fedspan import FederatedGLM
from fedspan.experiments.papers.fedsplit import kappa_methods, rounds_needed
from fedspan.experiments.papers.fedsplit_problems import spiked
from tests.support.certified import PROBLEMS, digits
from tests.support.glm_cases import REAL_TABLES, disagreement, real

SOLVERS = ("newton", "fedsplit")


def negbin(folder):
    """Exchanges after the two that agree on the columns."""

    def exchanges(X, y, **extras):
        return FederatedGLM("negbin").fit(X, y, **extras).n_exchanges_ - 2

    def generated(theta):
        rng = np.random.default_rng(0)
        for rows, mean, slope in product((100, 2000), (0.1, 1, 30, 5000), (0.2, 1)):
            X, spread = rng.normal(size=(rows, 3)), rng.gamma(theta, 1 / theta, rows)
            yield exchanges(X, rng.poisson(mean * np.exp(slope * X[:, 0]) * spread))

    cases = {name: real(folder, name) for name in ("medpar", "mmmec")}
    lines = [(name, exchanges(c.X, c.y, sites=c.sites, **c.extras)) for name, c in cases.items()]
    for theta in (0.05, 0.5, 5, 1e9):
        counts = list(generated(theta))
        lines.append((f"θ = {theta:g}", f"{min(counts)} to {max(counts)}"))
    print_table(["Counts", "Exchanges"], lines)


def accuracy(folder):
    def line(name, solver):
        case = real(folder, name)
        model = case.fit(solver=solver)
        gaps = (
            model.history_[-1]["residual"],
            *disagreement(model.coef_table(), case.pooled()),
        )
        return name, solver, model.n_rounds_, model.n_exchanges_, *(f"{gap:.0e}" for gap in gaps)

    print_table(
        ("Table", "Solver", "Rounds", "Exchanges", "Solver's error", "Coefficients", "Errors"),
        (line(name, solver) for name in at_hand(folder, REAL_TABLES) for solver in SOLVERS),
    )


def certified(_):
    def line(name, problem):
        sites = np.arange(len(problem.y)) * 4 // len(problem.y)
        models = [FederatedGLM(solver=s).fit(problem.X, problem.y, sites=sites) for s in SOLVERS]
        tables = [model.coef_table() for model in models]
        fits = [(table["coef"], table["std_err"]) for table in tables]
        for method in ("pinv", "qr"):
            pooled = sm.OLS(problem.y, sm.add_constant(problem.X)).fit(method=method)
            fits.append((pooled.params, pooled.bse))
        return name, *(
            f"{digits(coef, problem.coefficients):.1f} / {digits(errors, problem.errors):.1f}"
            for coef, errors in fits
        )

    with warnings.catch_warnings(action="ignore"):
        lines = [line(*item) for item in PROBLEMS.items()]
    print_table(("Problem", *SOLVERS, "statsmodels OLS", "statsmodels OLS, QR"), lines)


def spiked_rounds(_):
    problem = spiked(sites=10, rows=400, width=100, kappa=1e4, seed=0)
    methods = kappa_methods(problem).items()
    print_table(("Method", "Rounds"), ((name, rounds_needed(problem, m)) for name, m in methods))


def speed(_, rows=1_000_000, width=50, n_sites=1_000):
    """Sites differ in size and in their columns' means, and their rows are interleaved."""
    rng = np.random.default_rng(0)
    shares = rng.lognormal(sigma=0.5, size=n_sites)
    sites = rng.choice(n_sites, rows, p=shares / shares.sum())
    with_ones = np.ones((rows, width + 1))
    with_ones[:, 1:] = rng.normal(size=(rows, width)) + rng.normal(0, 0.5, (n_sites, width))[sites]
    X = with_ones[:, 1:].copy()
    y = (X @ rng.normal(0, 0.2, width) + rng.logistic(size=rows) > 0.5).astype(float)
    found = {}

    def federated(solver):
        model = FederatedGLM("binomial", solver=solver).fit(X, y, sites=sites)
        found[solver] = model.coef_table()[["coef", "std_err"]].to_numpy().T

    def pooled(name, fit):
        result = fit()
        found[name] = result.params, result.bse

    peers = {
        "statsmodels Logit": lambda: sm.Logit(y, with_ones).fit(disp=False),
        "statsmodels GLM": lambda: sm.GLM(y, with_ones, sm.families.Binomial()).fit(),
    }
    times = {
        s: seconds(partial(federated, s), repeats) for s, repeats in (("auto", 3), ("fedsplit", 1))
    }
    memory = {"auto": _peak_bytes(partial(federated, "auto")) / X.nbytes}
    times |= {
        name: seconds(partial(pooled, name, fit), 3 if "Logit" in name else 1)
        for name, fit in peers.items()
    }
    coefficients, errors = found["statsmodels Logit"]
    print_table(
        ("Fit", "Seconds", "× Logit", "× GLM", "Added memory / data", "Coefficients", "Errors"),
        (
            (
                name,
                f"{taken:.2f}",
                *(f"{times[peer] / taken:.1f}" for peer in peers),
                f"{memory[name]:.2f}" if name in memory else "",
                f"{np.abs((found[name][0] - coefficients) / errors).max():.0e}",
                f"{np.abs(found[name][1] / errors - 1).max():.0e}",
            )
            for name, taken in times.items()
        ),
    )


def _peak_bytes(work):
    """Resident memory misses reused pages, and tracing misses BLAS: take the larger."""
    tracemalloc.start()
    try:
        return max(added_memory(work), tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


PARTS = {
    "accuracy": accuracy,
    "negbin": negbin,
    "certified": certified,
    "spiked": spiked_rounds,
    "speed": speed,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(PARTS):
        sys.exit(__doc__)
    for part in sys.argv[2:] or PARTS:
        PARTS[part](Path(sys.argv[1]))
