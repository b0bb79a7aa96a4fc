"""How often the 95% intervals of an imputed regression cover the truth, over generated studies.

Usage: python -m benchmarks.imputation [STUDIES [FIRST_SEED [SCENARIO ...]]]
"""

import sys
import time
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from benchmarks.measure import print_table
from fedspan import FederatedCox, FederatedGLM, FederatedMixed, FedspanWarning
from fedspan.data.formula import Formula, FormulaEncoder
from fedspan.data.schema import Column, Schema

IMPUTATIONS = 10
SIZES = (40, 60, 80, 100, 100, 120)
SPLINE = "ns(x, knots = c(-0.6, 0.6), Boundary.knots = c(-2, 2))"


@dataclass(frozen=True)
class Scenario:
    """A model, and its true coefficients after any intercept."""

    kind: str
    terms: str
    truth: tuple[float, ...]
    #: The deviation of the sites' means of each column.
    shift: float = 0.5
    #: Whether the largest site has not recorded x at all.
    lacking: bool = False

    def model(self, **settings):
        if self.kind == "cox":
            return FederatedCox(f"Surv(time, y) ~ {self.terms}", **settings)
        if self.kind == "mixed":
            return FederatedMixed(f"y ~ {self.terms}", **settings)
        return FederatedGLM(self.kind, formula=f"y ~ {self.terms}", **settings)


SCENARIOS = {
    "strong Cox effects": Scenario("cox", "x + b + z", (1, 1, 0.5)),
    "interactions": Scenario("gaussian", "x * b + x * z", (1, 1, 0.5, 1, 0.5)),
    "a spline": Scenario("gaussian", f"{SPLINE} + b + z", (-3, -2, 2, 1, 0.5)),
    "logistic": Scenario("binomial", "x + b + z + x:z", (1, 1, 0.5, 0.5)),
    "mixed": Scenario("mixed", "x * b + z", (1, 1, 0.5, 0.5)),
    "unlike sites": Scenario("gaussian", "x + b + z", (1, 1, 0.5), shift=1.5, lacking=True),
}


def study(scenario, seed):
    """A whole table, and one whose x and b are each missing at random in about 30% of the rows."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(len(SIZES)), SIZES)
    shifts = rng.normal(0, scenario.shift, (3, len(SIZES)))[:, site]
    z = rng.normal(shifts[0])
    b = 1.0 * (rng.logistic(0.5 * z + shifts[1]) > 0)
    x = rng.normal(0.4 * z + 0.5 * b + shifts[2] - 0.25)
    whole = pd.DataFrame({"site": site, "x": x, "b": b, "z": z})
    predictor = _encoder(scenario.terms).transform(whole)[:, 1:] @ scenario.truth
    if scenario.kind in ("cox", "mixed"):
        predictor += rng.normal(0, 0.5, len(SIZES))[site]
    if scenario.kind == "cox":
        event, censoring = rng.exponential(np.exp(-predictor)), rng.exponential(2, len(x))
        whole["time"], y = np.minimum(event, censoring), 1 * (event < censoring)
    elif scenario.kind == "binomial":
        y = 1 * (rng.logistic(predictor - 0.5) > 0)
    else:
        y = rng.normal(predictor)
    whole["y"] = y
    risk = 0.8 * (y - y.mean()) / y.std() + 0.3 * (z - z.mean()) - 1
    lacks_x = (rng.logistic(risk) > 0) | (scenario.lacking & (site == len(SIZES) - 1))
    return whole, whole.assign(
        x=whole["x"].mask(lacks_x), b=whole["b"].mask(rng.logistic(risk) > 0)
    )


@cache
def _encoder(terms):
    columns = tuple(Column(name, "number") for name in ("x", "b", "z"))
    knots = {SPLINE: (-2, -0.6, 0.6, 2)}
    return FormulaEncoder(Formula(f"~ {terms}"), Schema(0, columns, None), knots=knots)


def measure(scenario, seeds):
    """By kind of fit: (studies, coefficients) of the errors, and of whether intervals cover."""
    tables = {"imputed": [], "complete rows": []}
    for seed in seeds:
        gappy = study(scenario, seed)[1]
        for name, impute in (("imputed", IMPUTATIONS), ("complete rows", 0)):
            model = scenario.model(impute=impute, random_state=seed).fit(gappy, sites=gappy["site"])
            table = model.coef_table().drop(index="intercept", errors="ignore")
            tables[name].append(table[["coef", "ci_low", "ci_high"]])
    for found in tables.values():
        errors, lows, highs = np.array(found).transpose(2, 0, 1) - scenario.truth
        yield errors, (lows <= 0) & (highs >= 0)


def line(name, seeds):
    (errors, covered), (_, complete) = measure(SCENARIOS[name], seeds)
    # A study's coefficients are not independent, so the studies are what is counted.
    by_study, each = covered.mean(axis=1), covered.mean(axis=0)
    return (
        name,
        f"{by_study.mean():.1%} ± {100 * by_study.std(ddof=1) / len(seeds) ** 0.5:.1f}",
        ", ".join(f"{share:.0%}" for share in each),
        f"{(np.abs(errors.mean(axis=0)) / errors.std(axis=0)).max():.2f}",
        f"{complete.mean():.1%}",
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=FedspanWarning)
    studies = int(sys.argv[1]) if sys.argv[1:] else 80
    first = int(sys.argv[2]) if sys.argv[2:] else 0
    seeds = range(first, first + studies)
    lines = [line(name, seeds) for name in sys.argv[3:] or SCENARIOS]
    heads = ["Scenario", "Coverage", "By coefficient", "Largest bias / spread", "Complete rows"]
    print_table(heads, lines)
    print(f"\n{studies} studies of each took {time.process_time():.0f} CPU seconds.")
