"""The four heart-disease hospitals, and a plan for them."""

import numpy as np
import pandas as pd

GLM = {
    "name": "primary",
    "model": "FederatedGLM",
    "data": {"target": "disease", "features": ["age", "sex", "chol"]},
    "settings": {"family": "binomial"},
}
PERSONAL = {
    "name": "personal",
    "model": "PersonalizedClassifier",
    "data": {"target": "disease", "features": ["age", "sex", "cp"]},
}
PCA = {
    "name": "components",
    "model": "FederatedPCA",
    "data": {"features": ["age", "chol", "thalach"]},
    "settings": {"n_components": 2},
}


def every_model():
    """A short analysis of each model."""
    scaled = {"features": ["age", "sex"]}

    def network(outputs):
        arguments = {"classes": outputs, "inputs": 2, "hidden": [4]}
        module = {"factory": "fedspan.neural:MLP", "arguments": arguments}
        method = {"name": "FedRep", "head": "head"}
        return {"module": module, "method": method, "rounds": 2, "lr": 1e-4, "holdout": 0.2}

    others = {
        "FederatedSummary": ({"target": "disease", "features": ["age", "cp"]}, {}),
        "FederatedCox": ({}, {"formula": "Surv(age, disease) ~ sex + thalach"}),
        "FederatedMixed": ({}, {"formula": "thalach ~ age + sex"}),
        "PersonalizedRegressor": (
            {"target": "thalach", "features": ["age", "trestbps"]},
            {"rank": 1},
        ),
        "NeuralClassifier": (scaled | {"target": "disease"}, network(2)),
        "NeuralRegressor": (scaled | {"target": "oldpeak"}, network(1)),
        "MatrixCompletion": (
            {"features": ["patient", "cp"], "target": "thalach"},
            {"rank": 1, "max_rounds": 4},
        ),
    }
    listed = [{"name": m, "model": m, "data": d, "settings": s} for m, (d, s) in others.items()]
    projected = {"n_components": 1, "solver": "projected", "max_rounds": 5}
    return [GLM, PERSONAL, PCA, PCA | {"name": "projected", "settings": projected}, *listed]


def hospitals(shared_data):
    table = pd.read_csv(shared_data / "tables" / "heart_disease.csv", na_values="?")
    table["disease"] = (table.pop("num") > 0).astype(int)
    table["patient"] = table.index
    return {site: rows.drop(columns="site") for site, rows in table.groupby("site")}


def write_files(tables, folder):
    for site, table in tables.items():
        table.to_csv(folder / f"{site}.csv", index=False)
    return [folder / f"{site}.csv" for site in tables]


def assert_same_arrays(found, expected, tolerance=1e-9):
    """The shared arrays of two run records, relative to each array's size."""
    assert found.shared.keys() == expected.shared.keys()
    for name, array in expected.shared.items():
        size = np.abs(np.nan_to_num(array, posinf=0, neginf=0)).max(initial=1)
        np.testing.assert_allclose(found.shared[name], array, 0, tolerance * size, err_msg=name)
