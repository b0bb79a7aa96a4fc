"""Linear personalised models against the reference errors on the public tables.

Usage: python -m benchmarks.personal_accuracy DATA_FOLDER
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

import fedspan
from benchmarks.measure import print_table
from benchmarks.public_tables import at_hand

# Site, target, columns left out, and the best of Pooled, Alone and Mixed on the ample and the
# scarce split, as published with the data.
REGRESSIONS = {
    "school_ilea": ("school", "score", [], (10.011, 10.180)),
    "exam": ("school", "normexam", ["student"], (0.728, 0.754)),
    "hsb82": ("school", "mAch", ["cses"], (5.971, 6.074)),
    "chem97": ("school", "score", ["lea", "student", "gcsecnt"], (2.339, 2.360)),
    "parkinsons_updrs": ("subject#", "total_UPDRS", ["motor_UPDRS"], (1.458, 1.639)),
    "radon": ("county", "log.radon", ["county.name"], (0.724, 0.770)),
}
# The reference is site terms shrunk to a shared model, at the penalty best on the test rows.
CLASSIFICATIONS = {
    "heart_disease": ("site", "num", ["slope", "ca", "thal"], (0.4044,)),
    "contraception": ("district", "use", ["woman"], (0.6133,)),
    "landmine": ("field", "mine", [], (0.1783,)),
}


def load(folder, name):
    site, target, left_out, _ = (REGRESSIONS | CLASSIFICATIONS)[name]
    table = pd.read_csv(folder / "tables" / f"{name}.csv", na_values="?").drop(columns=left_out)
    if name == "heart_disease":
        table = table.dropna().assign(num=lambda rows: rows["num"] > 0)
    return table.drop(columns=[site, target]), table[target], table[site]


def measure(folder, name, split):
    """The test error of a linear fit, and the fitted model."""
    X, y, sites = load(folder, name)
    position = np.arange(len(X)) % 4
    train = position != 3 if split == "ample" else position == 0
    regression = name in REGRESSIONS
    model = (
        fedspan.PersonalizedRegressor(nonlinear=False)
        if regression
        else fedspan.PersonalizedClassifier(nonlinear=False)
    )
    model.fit(X[train], y[train], sites=sites[train])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* sites with no head")
        if regression:
            predicted = model.predict(X[~train], sites=sites[~train])
            return root_mean_squared_error(y[~train], predicted), model
        return log_loss(y[~train], model.predict_proba(X[~train], sites=sites[~train])), model


def rows(folder):
    tables = REGRESSIONS | CLASSIFICATIONS
    for name in at_hand(folder, tables):
        *_, references = tables[name]
        for split, reference in zip(("ample", "scarce"), references, strict=False):
            error, model = measure(folder, name, split)
            gap = f"{error / reference - 1:+.2%}"
            yield name, split, f"{error:#.4g}", reference, gap, model.rank_, model.n_exchanges_


if __name__ == "__main__":
    columns = ["Table", "Split", "fedspan", "Reference", "Difference", "Rank", "Exchanges"]
    print_table(columns, rows(Path(sys.argv[1])))
