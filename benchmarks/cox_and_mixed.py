"""Cox and mixed models against R.

Usage: python -m benchmarks.cox_and_mixed [speed] [exchanges]

It needs Rscript with survival and lme4. Times are CPU seconds of the fit alone, on one thread.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import starmap
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.measure import added_memory, print_table
from fedspan import FederatedCox, FederatedMixed

ROWS, SITES, WIDTH = 1_000_000, 1_000, 10
TERMS = " + ".join(f"x{j}" for j in range(WIDTH))
_COX = f"Surv(time, status) ~ {TERMS}"
#: By name: the estimator, and the same model in R.
MODELS = {
    "Cox": (FederatedCox(_COX), f"coxph({_COX} + strata(site), d)"),
    "random intercept": (FederatedMixed(f"y ~ {TERMS}"), f"lmer(y ~ {TERMS} + (1 | site), d)"),
    "and a slope": (
        FederatedMixed(f"y ~ {TERMS}", random="x0"),
        f"lmer(y ~ {TERMS} + (1 + x0 | site), d)",
    ),
}


def large_table():
    rng = np.random.default_rng(0)
    shares = rng.lognormal(0, 0.7, SITES)
    site = rng.choice(SITES, ROWS, p=shares / shares.sum())
    X, (level, slope) = rng.normal(size=(ROWS, WIDTH)), rng.normal(size=(2, SITES))[:, site]
    signal = X @ np.linspace(-0.4, 0.4, WIDTH) + 0.5 * level
    event, censoring = rng.exponential(700 * np.exp(-signal)), rng.uniform(0, 2000, ROWS)
    return (
        pd.DataFrame(X)
        .add_prefix("x")
        .assign(
            site=site,
            time=np.ceil(np.minimum(event, censoring)),
            status=event < censoring,
            y=signal + 0.2 * slope * X[:, 0] + rng.normal(size=ROWS),
        )
    )


def in_r(table, body):
    """The lines that this R code prints, as numbers, with the table as `d`."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_numpy(float).tofile(rows := Path(folder, "rows"))
        (script := Path(folder, "fit.R")).write_text(
            "suppressMessages({library(survival); library(lme4)}); options(digits=15)\n"
            f"d <- matrix(readBin('{rows}', 'double', {table.size}), {len(table)}, byrow=TRUE)\n"
            f"d <- setNames(as.data.frame(d), c{tuple(table.columns)})\n{body}"
        )
        printed = subprocess.run(["Rscript", script], check=True, stdout=subprocess.PIPE, text=True)
    return [np.array(line.split(), float) for line in printed.stdout.splitlines()]


def speed():
    heads = "Model", "fedspan, s", "R, s", "Faster", "Added memory / data", "Exchanges", "Gap, SE"
    print_table(heads, map(partial(race, large_table()), MODELS))


def race(table, name):
    model, call = MODELS[name]
    used = table.drop(columns="y" if name == "Cox" else ["time", "status"])
    model.fit(used[:2_000], sites=used["site"][:2_000] % 10)  # imports
    started = time.thread_time()  # leaves out the thread that watches the memory
    memory = added_memory(partial(model.fit, used, sites=used["site"]))
    ours = time.thread_time() - started
    timed = f"cat(sum(system.time(m <- {call})[1:2]), '\\n')"
    (theirs,), coef = in_r(used, f"{timed}\ncat(coef(summary(m))[, 1], '\\n')")
    found = model.coef_table()
    gap = np.abs((found["coef"] - coef) / found["std_err"]).max()
    ratios = f"{theirs / ours:.1f}×", f"{memory / used.memory_usage().sum():.1f}×"
    return name, f"{ours:.2f}", f"{theirs:.1f}", *ratios, model.n_exchanges_ - 2, f"{gap:.0e}"


def hard_study(seed, family):
    """Few or many unequal sites, with up to three effects whose variances may be 0."""
    rng = np.random.default_rng(10_000 + seed)
    sites, effects = rng.choice([4, 8, 20, 60]), rng.choice([1, 2, 3], p=[0.4, 0.4, 0.2])
    sizes = rng.choice([15, 60, 200]) * rng.lognormal(0, rng.choice([0, 0.5, 1.2]), sites)
    site = np.repeat(np.arange(sites), sizes.clip(4, 600).astype(int))
    X = rng.normal(size=(len(site), 3)) + rng.choice([0, 0.7]) * rng.normal(size=(sites, 3))[site]
    spreads = rng.choice(
        [0, 0.05, 0.3, 1, 5] if family == "gaussian" else [0, 0.1, 0.4, 1], effects
    )
    own = rng.normal(size=(sites, effects)) @ (np.tril(rng.normal(size=(effects,) * 2)) * spreads).T
    Z = np.c_[np.ones(len(X)), X][:, :effects]
    signal = X @ [0.5, -0.3, 0.1] - 0.5 + (Z * own[site]).sum(axis=1)
    y = signal + rng.normal(size=len(X))
    if family == "binomial":
        y = rng.logistic(signal) > 0
    random = " + ".join(["1", "x0", "x1"][:effects])
    table = pd.DataFrame(X).add_prefix("x").assign(site=site, y=y)
    if family == "cox":
        event, censoring = rng.exponential(np.exp(-signal)), rng.exponential(2, len(X))
        table = table.assign(time=np.minimum(event, censoring).round(2), status=event < censoring)
    return table, f"y ~ x0 + x1 + x2 + ({random} | site)", effects


def hard_fit(seed, family):
    """A study's table, its fitted model, and R's call for the same."""
    table, formula, effects = hard_study(seed, family)
    rows = f"d[d$study == {seed}, ]"
    if family == "cox":
        formula = "Surv(time, status) ~ x0 + x1 + x2"
        model = FederatedCox(formula).fit(table, sites=table["site"])
        return table, model, f"coxph({formula} + strata(site), {rows})"
    call = f"lmer({formula}, {rows})"
    if family == "binomial":
        call = f"glmer({formula}, {rows}, binomial, nAGQ={25 if effects == 1 else 1})"
    return table, FederatedMixed(formula, family).fit(table), call


def exchanges():
    heads = "Model", "Studies", "Converged", "Median exchanges", "Most"
    rows = starmap(compare, [("cox", 100), ("gaussian", 300), ("binomial", 60)])
    print_table((*heads, "Likelihood above R's", "Below"), rows)


def compare(family, studies):
    tables, models, calls = zip(*(hard_fit(seed, family) for seed in range(studies)), strict=True)
    every = pd.concat([table.assign(study=seed) for seed, table in enumerate(tables)])
    script = (f"cat(logLik(suppressWarnings(suppressMessages({call}))), '\\n')" for call in calls)
    ours = [
        model._fitted.restricted_log_likelihood if family == "gaussian" else model.log_likelihood_
        for model in models
    ]
    gain = ours - np.concatenate(in_r(every, "\n".join(script)))
    counts = [model.n_exchanges_ - 2 for model in models]
    converged, median = sum(model.converged_ for model in models), f"{np.median(counts):.0f}"
    return family, studies, converged, median, max(counts), sum(gain > 0.01), sum(gain < -0.01)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        for part in sys.argv[1:] or ["speed", "exchanges"]:
            {"speed": speed, "exchanges": exchanges}[part]()
