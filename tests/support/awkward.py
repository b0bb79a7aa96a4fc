"""Seeded consortia whose sites are awkward for an analysis, and a plan with every model."""

import numpy as np
import pandas as pd

#: Troubles, as what each makes of a site's ordinary rows. These leave some analyses none.
NO_ROWS = {
    "outside the subgroup": lambda rows: rows.assign(group="other"),
    "no complete row": lambda rows: rows.assign(x=np.nan),
    "no outcome": lambda rows: rows.assign(y=np.nan, event=np.nan, count=np.nan),
    "no row": lambda rows: rows.head(0),
}
ODD_ROWS = {
    "no event": lambda rows: rows.assign(event=0, count=0),
    "only events": lambda rows: rows.assign(event=1),
    "one row": lambda rows: rows.head(1),
    "constant column": lambda rows: rows.assign(z=2.5),
    "lacks a level": lambda rows: rows.assign(ward=rows["ward"].replace("a", "b")),
    "one level": lambda rows: rows.assign(ward="c"),
}

_TABLE = {"features": ["x", "z", "ward"]}
_NUMBERS = {"features": ["x", "z"], "complete": True}
_ITEMS = [f"item {number}" for number in range(6)]


def _network(outputs, method="FedRep"):
    arguments = {"classes": outputs, "inputs": 2, "hidden": [4]}
    module = {"factory": "fedspan.neural:MLP", "arguments": arguments}
    method = {"name": method, "head": "head"}
    return {"module": module, "method": method, "rounds": 2, "lr": 0.05, "epsilon": np.inf}


#: By name: the model, its data and its settings.
ANALYSES = {
    "table": ("FederatedSummary", _TABLE | {"target": "event"}, {}),
    "linear": ("FederatedGLM", {}, {"formula": "y ~ x + scale(z) + ward", "cov_type": "cluster"}),
    "logistic": (
        "FederatedGLM",
        _TABLE | {"target": "event"},
        {"family": "binomial", "by_site": "x"},
    ),
    "negbin": ("FederatedGLM", {}, {"formula": "count ~ x + log(time)", "family": "negbin"}),
    "ordinal": ("FederatedGLM", {}, {"formula": "grade ~ x + ward", "family": "ordinal"}),
    "multinomial": ("FederatedGLM", {}, {"formula": "ward ~ x + z", "family": "multinomial"}),
    "fedsplit": ("FederatedGLM", {}, {"formula": "y ~ x + z", "solver": "fedsplit"}),
    "site effects": ("FederatedGLM", {}, {"formula": "y ~ x + ward", "site_effects": True}),
    "imputed": ("FederatedGLM", {}, {"formula": "y ~ x + dose", "impute": 2, "impute_cycles": 1}),
    "cox": ("FederatedCox", {}, {"formula": "Surv(time, event) ~ x + z + ward", "by_site": "x"}),
    "curves": ("FederatedCox", {}, {"formula": "Surv(time, event) ~ x", "curves": "ward"}),
    "mixed": ("FederatedMixed", {}, {"formula": "y ~ x + scale(z) + ward", "random": "x"}),
    "mixed counts": ("FederatedMixed", {}, {"formula": "count ~ x", "family": "poisson"}),
    "mixed slopes": (
        "FederatedMixed",
        {},
        {"formula": "event ~ x + (1 + x | site)", "family": "binomial"},
    ),
    "krylov": ("FederatedPCA", _NUMBERS, {"n_components": 1, "solver": "krylov", "scale": True}),
    "pca": ("FederatedPCA", _NUMBERS, {"n_components": 1}),
    "projected": (
        "FederatedPCA",
        _NUMBERS,
        {"n_components": 1, "solver": "projected", "max_rounds": 3},
    ),
    "regressor": (
        "PersonalizedRegressor",
        _TABLE | {"target": "y"},
        {"max_rounds": 3, "holdout": 0.25},
    ),
    "curved": (
        "PersonalizedRegressor",
        _TABLE | {"target": "y"},
        {"nonlinear": True, "max_rounds": 3, "holdout": 0.25},
    ),
    "classifier": (
        "PersonalizedClassifier",
        _TABLE | {"target": "event"},
        {"nonlinear": True, "max_rounds": 3},
    ),
    "completion": (
        "MatrixCompletion",
        {"features": ["user", "item"], "target": "rating"},
        {"rank": 1, "items": _ITEMS, "max_rounds": 3},
    ),
    "projected completion": (
        "MatrixCompletion",
        {"features": ["user", "item"], "target": "stars"},
        {"rank": 1, "solver": "projected", "max_rounds": 3},
    ),
    "network": ("NeuralClassifier", _NUMBERS | {"target": "event"}, _network(2)),
    "neural regressor": ("NeuralRegressor", _NUMBERS | {"target": "y"}, _network(1)),
    "auto": (
        "NeuralClassifier",
        _NUMBERS | {"target": "event"},
        _network(2, "Auto") | {"holdout": 0.2},
    ),
    "own": ("examples.own_analysis:ShareAbove", _TABLE, {}),
}


def consortium(seed):
    """By site, its table: two ordinary sites, and one for each of half the troubles."""
    rng = np.random.default_rng(seed)
    troubles = [*_half(NO_ROWS, seed), *_half(ODD_ROWS, seed)]
    changes = [lambda rows: rows, lambda rows: rows, *troubles]
    names = rng.permutation([f"site{number}" for number in range(len(changes))]).tolist()
    tables = {name: change(_rows(rng)) for name, change in zip(names, changes, strict=True)}
    # No other analysis may sum a completion's ratings.
    return {
        name: own.assign(rating=own["y"], stars=own["y"]) for name, own in sorted(tables.items())
    }


def plan(seed):
    """Half the analyses, in a random order. The first is of the subgroup, as some others are."""
    rng, entries = np.random.default_rng(seed), []
    names = {*_half({name: name for name in ANALYSES}, seed), "table", "logistic", "cox", "mixed"}
    for name in rng.permutation(sorted(names)).tolist():
        model, data, settings = ANALYSES[name]
        if not entries or rng.random() < 0.5:
            data = data | {"where": "group == 'chosen'"}
        entries.append({"name": name, "model": model, "data": data, "settings": settings})
    return entries


def _half(choices, seed):
    """A random half of the values for an even seed, and the other half for the next."""
    shuffled = np.random.default_rng(seed // 2).permutation(list(choices))
    return [choices[name] for name in shuffled[seed % 2 :: 2]]


def _rows(rng):
    n = int(rng.integers(70, 90))
    x, z, level = rng.normal(size=n), rng.normal(size=n), rng.normal()
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "dose": np.where(rng.random(n) < 0.25, np.nan, x + rng.normal(size=n)),
            "ward": rng.choice(["a", "b", "c"], n),
            "group": rng.choice(["chosen", "other"], n, p=[0.8, 0.2]),
            "y": level + (1 + level / 2) * x + z + rng.normal(size=n),
            "event": (x + rng.logistic(size=n) > 0).astype(int),
            "count": rng.poisson(np.exp((level + x) / 2) * rng.gamma(2, size=n)),
            "time": rng.exponential(np.exp(-x / 2)) + 0.01,
            "user": [f"user {row // len(_ITEMS)}" for row in range(n)],
            "item": [_ITEMS[row % len(_ITEMS)] for row in range(n)],
            "grade": np.digitize(x + rng.logistic(size=n), [-1, 1]),
        }
    ).round(4)
