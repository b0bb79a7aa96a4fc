"""Sparse ratings like MovieLens's, and the pooled fit that a careful user would tune for them."""

from itertools import product

import numpy as np
import pandas as pd
from scipy.sparse import csr_array


def sparse_ratings(users, items, ratings, seed=0, taste=0.45):
    """Whole stars from 1 to 5, with long tails of active users and of popular items.

    Popular items are better liked, users lean towards rating what they like, and taste has twelve
    directions of falling weight, whose standard deviation together is `taste`.
    """
    rng = np.random.default_rng(seed)
    activity, popularity = rng.lognormal(0, 1.0, users), rng.lognormal(0, 1.6, items)
    drawn = int(1.6 * ratings)
    user = np.r_[np.arange(users), rng.choice(users, drawn, p=activity / activity.sum())]
    item = rng.choice(items, len(user), p=popularity / popularity.sum())
    user, item = np.divmod(np.unique(user * items + item), items)

    weights = 1 / np.arange(1, 13) ** 0.6
    weights *= taste / np.linalg.norm(weights)
    tastes, traits = rng.normal(size=(users, 12)) * weights, rng.standard_t(8, (items, 12)) * 0.87
    liking = np.einsum("ij,ij->i", tastes[user], traits[item])
    quality = 0.12 * np.log(popularity) + rng.normal(0, 0.4, items)
    noise = rng.normal(size=len(user)) * rng.uniform(0.55, 1.05, users)[user]
    stars = 3.25 + rng.normal(0, 0.42, users)[user] + quality[item] + liking + noise
    table = pd.DataFrame({"user": user, "item": item, "rating": np.clip(np.round(stars), 1, 5)})
    kept = np.argsort(rng.gumbel(size=len(user)) + 0.5 * liking)[-ratings:]
    return table.iloc[rng.permutation(kept)].reset_index(drop=True)


def held_out(table):
    """Every tenth row, as the test part."""
    return table[np.arange(len(table)) % 10 != 9], table[np.arange(len(table)) % 10 == 9]


def rmse(predictions, ratings):
    return float(np.sqrt(np.mean((predictions - np.asarray(ratings)) ** 2)))


def pooled_als(train, test, rank, ridge, bias_ridge, by_count=False, sweeps=15):
    """Test predictions of ridge regressions in turn for users and items, each with a bias.

    With `by_count`, the ridge of the factors grows with the root of the number of ratings.
    """
    both = pd.concat([train, test])
    user, item = (pd.factorize(both.iloc[:, side])[0] for side in (0, 1))
    mean, n = train.iloc[:, 2].mean(), len(train)
    shape = (user.max() + 1, item.max() + 1)
    seen = csr_array((np.ones(n), (user[:n], item[:n])), shape)
    centred = csr_array((train.iloc[:, 2] - mean, (user[:n], item[:n])), shape)

    def regress(seen, centred, other):
        inputs = np.c_[np.ones(len(other)), other[:, 1:]]
        products = (inputs[:, :, None] * inputs[:, None]).reshape(len(other), -1)
        gram = (seen @ products).reshape(-1, rank + 1, rank + 1)
        growth = np.sqrt((seen.sum(axis=1) + 1) / (n / len(gram))) if by_count else 1
        gram[:, 0, 0] += bias_ridge
        gram[:, range(1, rank + 1), range(1, rank + 1)] += ridge * np.reshape(growth, (-1, 1))
        target = centred @ inputs - seen @ (inputs * other[:, :1])
        return np.linalg.solve(gram, target[:, :, None])[:, :, 0]

    items = np.random.default_rng(0).normal(0, 0.3, (shape[1], rank + 1))
    for _ in range(sweeps):
        users = regress(seen, centred, items)
        items = regress(seen.T, centred.T, users)
    left, right = users[user[n:]], items[item[n:]]
    return mean + left[:, 0] + right[:, 0] + np.einsum("ij,ij->i", left[:, 1:], right[:, 1:])


def tuned_pooled(train, test):
    """The lowest RMSE of `pooled_als` and its settings, chosen on the test rows themselves."""

    def error(settings):
        return rmse(pooled_als(train, test, *settings), test.iloc[:, 2])

    spread = train.iloc[:, 2].std()
    bias_ridge = min((1, 2, 3, 5, 8, 13), key=lambda ridge: error((0, 0, ridge)))
    ridges = spread * np.array([4, 6, 9, 12, 15, 20, 30, 45])
    grid = product([5], ridges, [bias_ridge], (False, True))
    _, ridge, _, by_count = min(grid, key=error)
    grid = product((2, 5, 10, 20), (0.85 * ridge, ridge, 1.2 * ridge), [bias_ridge], [by_count])
    return min((error(settings), settings) for settings in grid)
