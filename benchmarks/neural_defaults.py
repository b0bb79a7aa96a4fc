"""Networks with no setting, beside the best of a grid of methods, optimisers and rates.

    python benchmarks/neural_defaults.py DATA

DATA holds tables/ and images/mnist.npz. With --fashion FOLDER it runs on other tables and on
Fashion-MNIST instead: those on which the search's constants were chosen.

"Tuned" is the best test score of the grid, which has the luck of a maximum. "Tuned apart" has
none: half of the test rows choose from the grid, and the other half score that choice.
"""

import argparse
import re
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_table
from sklearn import datasets
from sklearn.metrics import accuracy_score, r2_score

from fedspan import Factory, NeuralClassifier, NeuralRegressor
from fedspan.core.errors import NonFiniteError
from fedspan.data.datasets import load_dataset, read_dataset
from fedspan.neural import FedAvg, FedRep

GRID = [
    *({"lr": lr, "momentum": 0.9} for lr in (0.001, 0.01, 0.03, 0.1)),
    *({"lr": lr, "optimizer": "adam"} for lr in (0.0003, 0.001, 0.003, 0.01)),
]
#: Where sites differ, the grid has this or FedRep too.
FINE_TUNED = FedAvg(head="head", finetune_epochs=10)
HALVINGS = 10


def mlp(X, outputs):
    return Factory("fedspan.neural:MLP", {"classes": outputs, "inputs": X[0].size, "hidden": [32]})


def bundled(load, outputs):
    X, y = load()
    return mlp(X, outputs), X, y, np.arange(len(y)) // 4 % 5, []


def table(data, name, site, target, outputs, drop=()):
    rows = pd.read_csv(data / "tables" / f"{name}.csv", na_values="?").drop(columns=list(drop))
    rows = rows.dropna()
    rows = rows[rows[site].isin(rows[site].unique()[:20])]
    X = pd.get_dummies(rows.drop(columns=[site, target])).to_numpy(float)
    y = rows[target].to_numpy()
    y = y if outputs == 1 else y != np.sort(y)[0]
    return mlp(X, outputs), X, y, rows[site].to_numpy(), [FINE_TUNED]


def images(part, split, count=1600):
    """Raw bytes at ten sites."""
    X, y, rows = part.X[:count], part.y[:count], np.arange(count)
    sites, module = rows // 4 % 10, mlp(X, 10)
    if split == "two classes":
        sites = (y + rows // 4 % 2) % 10
    elif split == "renamed":
        y = np.random.default_rng(0).permuted(np.tile(np.arange(10), (10, 1)), axis=1)[sites, y]
    elif split == "cnn":
        module = Factory("fedspan.neural:CNN", {"shape": [1, 28, 28], "channels": [4, 8]})
    return (
        module,
        X,
        y,
        sites,
        {"two classes": [FINE_TUNED], "renamed": [FedRep("head")]}.get(split, []),
    )


def cases(data, fashion):
    def sklearn(name, outputs):
        return partial(bundled, partial(getattr(datasets, name), return_X_y=True), outputs)

    csv = partial(partial, table, data)
    if fashion:
        part = load_dataset("fashion-mnist", fashion).train
        tables = {
            "wine": sklearn("load_wine", 3),
            "breast cancer": sklearn("load_breast_cancer", 2),
            "Friedman": partial(
                bundled, lambda: datasets.make_friedman1(1000, 10, random_state=0, noise=2), 1
            ),
            "hsb82": csv("hsb82", "school", "mAch", 1, ["cses"]),
            "exam": csv("exam", "school", "normexam", 1, ["student"]),
            "contraception": csv("contraception", "district", "use", 2, ["woman"]),
        }
    else:
        part = read_dataset(data / "images" / "mnist.npz").train
        tables = {
            "Digits": sklearn("load_digits", 10),
            "Diabetes, R²": partial(
                bundled, partial(datasets.load_diabetes, return_X_y=True, scaled=False), 1
            ),
            "Heart disease, 4 hospitals": csv(
                "heart_disease", "site", "num", 2, ["slope", "ca", "thal"]
            ),
            "London schools, R²": csv("school_ilea", "school", "score", 1),
            "Parkinson's, R²": csv(
                "parkinsons_updrs", "subject#", "total_UPDRS", 1, ["motor_UPDRS"]
            ),
        }
    return tables | {
        "Images, sites alike": partial(images, part, "alike"),
        "Images, two classes a site": partial(images, part, "two classes"),
        "Images, each site permutes the labels": partial(images, part, "renamed"),
        "Images, a CNN": partial(images, part, "cnn", 800),
    }


def measure(module, X, y, sites, personal, quarter):
    """What the default chose; and its score, the two tuned ones, and its time in FedAvg fits."""
    regresses = module.arguments.get("classes") == 1
    kind, metric = (NeuralRegressor, r2_score) if regresses else (NeuralClassifier, accuracy_score)
    test = np.arange(len(y)) % 4 == 3 - quarter

    def fitted(model):
        started = time.process_time()
        with suppress(NonFiniteError):
            model.fit(X[~test], y[~test], sites[~test])
            return model.predict(X[test], sites[test]), time.process_time() - started
        return None, np.nan

    def score(predicted, rows=slice(None)):
        return 100 * metric(y[test][rows], predicted[rows])

    default = kind(module)
    own, seconds = fitted(default)
    tried = [fitted(kind(module, m, **given)) for m in (FedAvg(), *personal) for given in GRID]
    grid, gains = [predicted for predicted, _ in tried if predicted is not None], []
    for seed in range(HALVINGS):
        half = np.random.default_rng(seed).permutation(len(own)) % 2 == 0
        for choosing in (half, ~half):
            best = max(grid, key=partial(score, rows=choosing))
            gains.append(score(best, ~choosing) - score(own, ~choosing))
    one = np.nanmean([t for _, t in tried[: len(GRID)]])
    chose = f"{default.choice_['body']}, {default.optimizer_} at {default.lr_}"
    return chose, (score(own), max(map(score, grid)), score(own) + np.mean(gains), seconds / one)


def lines(name, case, quarters):
    def line(name, chose, own, tuned, apart, cost):
        scores = f"{own:.1f}", f"{tuned:.1f}", f"{own - tuned:+.1f}", f"{apart:.1f}"
        return name, chose, *scores, f"{own - apart:+.1f}", f"{cost:.1f}×"

    measured = [measure(*case, quarter) for quarter in range(quarters)]
    yield line(name, measured[0][0], *measured[0][1])
    if quarters > 1:
        yield line(f"{name}, {quarters} quarters", "", *np.mean([m[1] for m in measured], axis=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fashion", type=Path)
    parser.add_argument("--only", default="", help="Run the cases whose names match this.")
    parser.add_argument("--quarters", type=int, default=1, help="Test on up to 4 of them in turn.")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    chosen = (
        case for case in cases(given.data, given.fashion).items() if re.search(given.only, case[0])
    )
    rows = (line for name, make in chosen for line in lines(name, make(), given.quarters))
    scores = "Default", "Tuned", "Difference", "Tuned apart", "Difference"
    print_table(("Data", "It chose", *scores, "Time / one FedAvg"), rows)


if __name__ == "__main__":
    main()
