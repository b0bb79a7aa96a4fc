"""PCA and matrix completion against pooled answers.

python benchmarks/manifolds.py DATA [PART...] [RATINGS.csv...]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from measure import added_memory, print_table, seconds
from ratings import held_out, pooled_als, rmse, sparse_ratings, tuned_pooled
from sklearn.decomposition import PCA

from fedspan import FederatedPCA, MatrixCompletion
from fedspan.algorithms.subspace import principal_angle_distance
from fedspan.experiments.papers import manifolds_problems as problems

TARGET = 1e-6


def mnist(folder):
    with np.load(folder / "images" / "mnist.npz") as arrays:
        return arrays["x_train"].reshape(60_000, -1) / 255, arrays["y_train"]


def solvers(folder):
    """The estimator at its defaults, with one digit a site."""
    X, digit = mnist(folder)
    pooled = PCA(5, svd_solver="covariance_eigh").fit(X).components_

    def row(k, solver):
        model = FederatedPCA(k, solver=solver)
        taken = seconds(lambda: model.fit(X, sites=digit), repeats=1)
        distance = principal_angle_distance(pooled[:k].T, model.components_.T)
        sent = f"{model.traffic_['bytes_up'] / 1e6:.1f}"
        return (
            k,
            solver,
            model.n_rounds_,
            model.n_exchanges_,
            sent,
            f"{distance:.0e}",
            f"{taken:.1f}",
        )

    print_table(
        ("k", "solver", "rounds", "exchanges", "MB up", "distance", "seconds"),
        (row(k, solver) for k in (2, 5) for solver in ("covariance", "krylov", "projected")),
    )


def methods(folder, ranks=(2, 5)):
    """Rounds to the target on the same problem, each method at its best fixed step."""
    blocks = problems.compressed(problems.by_class(*mnist(folder)))

    def rows(k):
        problem = problems.kpca(blocks, k)

        def best(method, local_steps=5, rounds=200):
            tried = problems.candidates(method, local_steps)
            return method, *problems.at_best_step(problem, method, tried, rounds, TARGET, 0)

        def given(settings, rounds=200, seed=0):
            history = problems.race(problem, "ProjectedGradient", settings, rounds, TARGET, seed)
            return "ProjectedGradient", settings, history

        tuned = best("ProjectedGradient")
        one_step = tuned[1] | {"local_steps": 1, "reach": tuned[1]["reach"] / 5}
        trials = [
            given({"local_steps": 5}),
            given({"local_steps": 1}),
            tuned,
            given(one_step, 2000),
        ]
        trials += [best("ProjectedGradient", 1), best("RFedSVRG")]
        trials += [best("RFedAvg", rounds=100), best("RFedProx", rounds=100)]
        for method, settings, history in trials:
            last, skew = history[-1], max(line["skew"] for line in history)
            measured = last["bytes_up"] / 1e6, last["seconds"], last["distance"], skew
            yield k, method, settings, last["round"], *(f"{value:.3g}" for value in measured)
        counts = [given({}, seed=seed)[2][-1]["round"] for seed in range(1, 5)]
        yield (
            k,
            "ProjectedGradient",
            "four more starts",
            f"{min(counts)} to {max(counts)}",
            *[""] * 4,
        )

    print_table(
        ("k", "method", "settings", "rounds", "MB up", "seconds", "distance", "max |XᵀX − I|"),
        (row for k in ranks for row in rows(k)),
    )


def wide(folder):
    """500 rows of 50,000 columns at 50 sites, whose scatter matrix would take 20 GB."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 50_000)) + rng.normal(size=(500, 5)) @ rng.normal(size=(5, 50_000))
    model, pooled = FederatedPCA(5), PCA(5, random_state=0)
    taken = seconds(lambda: pooled.fit(X), repeats=1)
    timings = []
    memory = added_memory(
        lambda: timings.append(seconds(lambda: model.fit(X, sites=np.arange(500) % 50), repeats=1))
    )
    distance = principal_angle_distance(pooled.components_.T, model.components_.T)
    figures = f"{distance:.0e}", f"{timings[0]:.1f}", f"{taken:.1f}", f"{memory / X.nbytes:.1f}"
    print_table(
        ("exchanges", "distance", "seconds", "pooled seconds", "memory / data"),
        [(model.n_exchanges_, *figures)],
    )


def noiseless(folder):
    def row(**settings):
        rounds, errors = [], []
        for seed in range(3):
            matrix, item, user = problems.low_rank_entries(100, 1000, 2, 0.22, seed)
            model = MatrixCompletion(2, random_state=seed, **settings)
            model.fit(np.c_[user, item], matrix[item, user], sites=user // 100)
            filled = model.predict(np.argwhere(np.ones(matrix.T.shape)))
            errors.append(np.linalg.norm(filled - matrix.T.ravel()) / np.linalg.norm(matrix))
            rounds.append(model.n_rounds_)
        return settings, max(rounds), f"{max(errors):.0e}"

    print_table(
        ("settings", "most rounds", "largest relative error"),
        [row(solver="projected", biases=False, ridge=0), row(solver="projected"), row()],
    )


def _fitted(train, test, sites, **settings):
    model = MatrixCompletion(**settings)
    taken = seconds(lambda: model.fit(train.iloc[:, :2], train.iloc[:, 2], sites=sites), repeats=1)
    return model, rmse(model.predict(test.iloc[:, :2]), test.iloc[:, 2]), taken


def jester(folder):
    train, test = held_out(pd.read_csv(folder / "ratings" / "jester5k.csv.gz"))
    groups = pd.factorize(train["user"])[0] % 10

    def row(solver, sites):
        model, error, taken = _fitted(train, test, sites, rank=5, solver=solver)
        return solver, len(set(sites)), model.n_rounds_, f"{error:.3f}", f"{taken:.1f}"

    print_table(
        ("solver", "sites", "rounds", "test RMSE", "seconds"),
        (
            row(solver, sites)
            for sites in (groups, train["user"])
            for solver in ("als", "projected")
        ),
    )


def sparse(folder, *files):
    """Generated ratings, and any files whose first columns are user, item and rating."""
    tables = {
        "like MovieLens 100K": sparse_ratings(943, 1682, 100_000),
        "ten ratings a user": sparse_ratings(5000, 2000, 50_000),
        "strong tastes": sparse_ratings(3000, 1500, 60_000, taste=0.9),
        **{Path(file).stem: pd.read_csv(file).iloc[:, :3] for file in files},
    }

    def row(name, table):
        train, test = held_out(table)
        sites = pd.factorize(train.iloc[:, 0])[0] % 10
        errors = [
            rmse(pooled_als(train, test, 0, 0, 4), test.iloc[:, 2]),
            tuned_pooled(train, test)[0],
        ]
        errors += [_fitted(train, test, sites, solver=s)[1] for s in ("auto", "projected")]
        return name, *(f"{error:.4f}" for error in errors), f"{errors[2] / errors[1]:.3f}"

    print_table(
        ("ratings", "biases only", "tuned pooled", "default", "projected", "default / tuned"),
        (row(name, table) for name, table in tables.items()),
    )


def scale(folder):
    """The default solver at rank 5, with 5,000 items and ten ratings a user."""

    def row(users, sites):
        train, test = held_out(sparse_ratings(users, 5000, 10 * users))
        fits = []
        memory = added_memory(
            lambda: fits.append(_fitted(train, test, train["user"] % sites, rank=5))
        )
        model, _, taken = fits[0]
        figures = len(train), len(model._record.training["rows"]), model.n_rounds_
        return *figures, f"{taken:.1f}", f"{memory / 1e6:.0f}"

    print_table(
        ("ratings", "sites", "rounds", "seconds", "added MB"),
        (row(*case) for case in [(26_000, 26_000), (104_000, 104_000), (104_000, 10)]),
    )


if __name__ == "__main__":
    parts = {f.__name__: f for f in (solvers, methods, wide, noiseless, jester, sparse, scale)}
    folder, *words = sys.argv[1:]
    files = [word for word in words if word not in parts]
    for name in [word for word in words if word in parts] or parts:
        parts[name](Path(folder), *(files if name == "sparse" else ()))
