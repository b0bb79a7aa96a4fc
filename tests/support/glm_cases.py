"""GLM problems, generated and real, and statsmodels' fit of their pooled rows."""

from copy import copy
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm

from fedspan import FederatedCox, FederatedGLM, FederatedMixed

FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
REAL_TABLES = {
    "heart_disease": ("binomial", "site", "num", ["slope", "ca", "thal"]),
    "contraception": ("binomial", "district", "use", ["woman"]),
    "landmine": ("binomial", "field", "mine", []),
    "medpar": ("poisson", "provnum", "los", ["died", "type", "type1"]),
    "mmmec": ("poisson", "nation", "deaths", ["region", "county"]),
}


@dataclass
class Case:
    family: str
    X: pd.DataFrame
    y: np.ndarray
    sites: np.ndarray
    extras: dict = field(default_factory=dict)

    def fit(self, **settings):
        model = FederatedGLM(self.family, **settings)
        return model.fit(self.X, self.y, sites=self.sites, **self.extras)

    def pooled(self, cov_type="classical", site_effects=False, fit_intercept=True):
        """Its parameters are named as ours, and a site's intercept by the site."""
        X = pd.get_dummies(self.X, prefix_sep="=", drop_first=True, dtype=float)
        if site_effects:
            X = X.join(pd.get_dummies(self.sites, dtype=float).set_axis(X.index))
        elif fit_intercept:
            X.insert(0, "intercept", 1.0)
        extras = {k.replace("sample_weight", "var_weights"): v for k, v in self.extras.items()}
        # A fit leaves its rows' state in the family.
        model = sm.GLM(np.asarray(self.y, float), X, copy(FAMILIES[self.family]), **extras)
        # statsmodels' sandwich takes the observed information, and R's the expected.
        model.hessian = partial(model.hessian, observed=False)
        options = {
            "classical": {},
            "robust": {"cov_type": "HC0"},
            "cluster": {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(self.sites)[0]}},
        }[cov_type]
        return model.fit(tol=1e-12, rtol=1e-12, tol_criterion="params", maxiter=60, **options)


def generated(family, sizes=(3, 40, 40, 90, 200), width=4, seed=0, extras=()):
    """Sites that differ in size, in their columns' means and in their intercepts."""
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = rng.normal(size=(len(codes), width)) + rng.normal(size=(len(sizes), width))[codes]
    drawn = {
        "sample_weight": rng.uniform(0.5, 3, len(codes)),
        "offset": rng.normal(0, 0.3, len(codes)),
        "exposure": rng.uniform(0.5, 4, len(codes)),
    }
    predictor = X @ rng.normal(0, 0.7 / width**0.5, width) + rng.normal(0, 0.3, len(sizes))[codes]
    y = {
        "gaussian": lambda: rng.normal(predictor),
        "binomial": lambda: rng.binomial(1, 1 / (1 + np.exp(-predictor))),
        "poisson": lambda: rng.poisson(np.exp(predictor + 0.5)),
        "gamma": lambda: rng.gamma(2, np.exp(predictor)),
    }[family]()
    frame = pd.DataFrame(X).add_prefix("x")
    return Case(
        family, frame, y, np.char.add("s", codes.astype(str)), {k: drawn[k] for k in extras}
    )


def trial(rows=480, seed=0):
    """Four unequal sites, whose patients come back, with an outcome of each family."""
    rng = np.random.default_rng(seed)
    site = rng.choice(4, rows, p=[0.1, 0.2, 0.3, 0.4])
    patient, stage = rng.integers(0, 40, rows), rng.integers(0, 3, rows)
    age, drug = rng.normal(60 + 2 * site, 9).round(1), rng.integers(0, 2, rows)
    time = rng.uniform(0.5, 3, rows).round(2)
    frailty = rng.normal(0, 0.4, (4, 40))[site, patient]
    eta = 0.03 * (age - 60) + 0.3 * stage - 0.25 * site * drug + frailty
    return pd.DataFrame(
        {
            "site": np.array(list("ABCD"))[site],
            "patient": patient,
            "age": age,
            "arm": np.array(["control", "drug"])[drug],
            "stage": np.array(["I", "II", "III"])[stage],
            "time": time,
            "gaussian": rng.normal(eta).round(3),
            "binomial": (rng.logistic(size=rows) < eta).astype(int),
            "poisson": rng.poisson(time * np.exp(eta)),
            "negbin": rng.poisson(time * np.exp(eta) * rng.gamma(2, 0.5, rows)),
            "gamma": rng.gamma(3, np.exp(eta)).round(3),
        }
    )


GAPPY_TRUTH = {"age": 0.5, "marker": 0.6, "smoker": -0.7, "stage=II": 0.4, "stage=III": 0.8}


def gappy(family, seed, sizes=(60, 120, 180, 240)):
    """X whole, X with about a quarter of three columns missing at random, y, and the sites.

    The columns are correlated and differ by site. Gaps depend on the site, age and outcome.
    """
    rng = np.random.default_rng(seed)
    sites = np.repeat(np.arange(len(sizes)), sizes)
    shifts = rng.normal(0, 0.5, (4, len(sizes)))[:, sites]
    age = rng.normal(shifts[0])
    smoker = 1.0 * (rng.logistic(size=len(age)) < 0.5 * age + shifts[1] - 0.4)
    stage = np.digitize(rng.logistic(0.4 * age + 0.5 * smoker), [-0.5, 1])
    marker = rng.normal(0.4 * age + 0.5 * smoker + 0.3 * stage + shifts[2])
    columns = np.c_[age, marker, smoker, stage == 1, stage == 2]
    predictor = columns @ list(GAPPY_TRUTH.values()) - 0.5
    y = rng.normal(predictor) if family == "gaussian" else 1 * (rng.logistic(predictor) > 0)
    whole = pd.DataFrame({"age": age, "marker": marker, "smoker": smoker})
    whole["stage"] = np.array(["I", "II", "III"])[stage]
    level = rng.normal(0, 0.5, len(sizes))[sites] if family in ("cox", "mixed") else 0
    if family == "mixed":
        y = rng.normal(predictor + level)
    if family == "cox":
        event, censoring = rng.exponential(np.exp(-predictor - level)), rng.exponential(2, len(y))
        whole["time"], y = np.minimum(event, censoring), 1 * (event < censoring)
    risk = 0.8 * (y - y.mean()) / y.std() + 0.4 * age + shifts[3] - 1.4
    X = whole.copy()
    for name in ("marker", "smoker", "stage"):
        X[name] = X[name].mask(rng.logistic(risk) > 0)
    return whole, X, y, sites


def gappy_model(family, **settings):
    """For `gappy`, whose families are the GLM's, "mixed" and "cox"."""
    if family == "cox":
        return FederatedCox("Surv(time, y) ~ age + marker + smoker + stage", **settings)
    return FederatedMixed(**settings) if family == "mixed" else FederatedGLM(family, **settings)


def real(folder, name):
    family, site, target, unused = REAL_TABLES[name]
    table = pd.read_csv(folder / "tables" / f"{name}.csv", na_values="?")
    table = table.drop(columns=unused).dropna()
    y, sites = table.pop(target), table.pop(site).astype(str).to_numpy()
    if family == "binomial":
        y = y == "Y" if name == "contraception" else y > 0
    extras = {"exposure": table.pop("expected").to_numpy()} if name == "mmmec" else {}
    return Case(family, table, y.to_numpy(int), sites, extras)


def disagreement(table, pooled):
    """The largest gap in coefficients, in standard errors, and in standard errors, relative."""
    errors = pooled.bse[table.index]
    gaps = (table["coef"] - pooled.params[table.index]) / errors, table["std_err"] / errors - 1
    return tuple(float(np.abs(gap.to_numpy()).max()) for gap in gaps)
