"""A site with no row for an analysis sends zeros, and changes no model of a secure study."""

import numpy as np
import pandas as pd
import pytest

from fedspan import Study

pytestmark = [
    pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

NUMBERS = {"features": ["a", "b", "c"]}
RATINGS = {"features": ["user", "item"], "target": "y"}
SCORED = {"holdout": 0.25, "rank": 1, "max_rounds": 4}
ANALYSES = {
    "covariance": ("FederatedPCA", NUMBERS, {"n_components": 2}),
    "krylov": ("FederatedPCA", NUMBERS, {"n_components": 2, "solver": "krylov"}),
    "projected": (
        "FederatedPCA",
        NUMBERS,
        {"n_components": 2, "solver": "projected", "max_rounds": 3},
    ),
    "als": ("MatrixCompletion", RATINGS, {"rank": 1, "max_rounds": 3}),
    "projected ratings": (
        "MatrixCompletion",
        RATINGS,
        {"rank": 1, "solver": "projected", "max_rounds": 3},
    ),
    "regressor": ("PersonalizedRegressor", NUMBERS | {"target": "y"}, SCORED),
    "classifier": ("PersonalizedClassifier", NUMBERS | {"target": "high"}, SCORED),
    "curves": ("PersonalizedRegressor", NUMBERS | {"target": "y"}, SCORED | {"nonlinear": True}),
}


def table():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(400, 3)) * [3, 2, 1], columns=["a", "b", "c"])
    rows["y"] = rows["a"] + rng.normal(size=400)
    rows["high"] = np.where(rows["y"] > 0, "yes", "no")
    rows["user"] = [f"user {n}" for n in np.arange(400) // 5]
    rows["item"] = [f"item {n}" for n in np.arange(400) % 5]
    rows["site"] = np.repeat(["east", "north", "south", "west"], 100)
    rows["eligible"] = (rows["site"] != "west").astype(int)
    return rows


@pytest.mark.parametrize("name", ANALYSES)
def test_the_fit_is_that_of_the_other_sites(tmp_path, name):
    model, data, settings = ANALYSES[name]
    data = data | {"site": "site", "where": "eligible == 1"}
    plan = {"model": model, "data": data, "settings": settings, "secure": True}

    def shared_arrays(rows, path):
        rows.to_csv(path, index=False)
        (fitted,) = Study(plan).run([path]).values()
        return fitted._record.shared

    rows = table()
    found = shared_arrays(rows, tmp_path / "all.csv")
    expected = shared_arrays(rows[rows["eligible"] == 1], tmp_path / "others.csv")
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-7, err_msg=key)
