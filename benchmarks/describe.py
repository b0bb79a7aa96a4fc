"""`FederatedSummary` against pandas on the pooled rows, and the warnings on real tables.

Usage: python -m benchmarks.describe DATA_FOLDER
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import print_table
from benchmarks.public_tables import at_hand
from fedspan import FederatedSummary, Sites

#: By table: its site column, the column of its groups, and those to leave out.
TABLES = {
    "cgd": ("center", "treat", ["id", "random"]),
    "chem97": ("school", "gender", ["lea", "student"]),
    "contraception": ("district", "use", ["woman"]),
    "exam": ("school", "sex", ["student"]),
    "heart_disease": ("site", "sex", []),
    "hsb82": ("school", "sector", []),
    "landmine": ("field", "mine", []),
    "lung": ("inst", "status", []),
    "medpar": ("provnum", "died", []),
    "mmmec": ("nation", None, ["region", "county"]),
    "parkinsons_updrs": ("subject#", "sex", []),
    "radon": ("county", "basement", ["county.name"]),
    "school_ilea": ("school", "x7", []),
}


def disagreement(table, X, groups, sites):
    """The largest relative error of any other figure, and a quartile's as a share of its IQR."""
    parts = {("overall", "all"): X}
    for split, labels in (("group", groups), ("site", sites)):
        if labels is not None:
            parts |= {(split, str(key)): rows for key, rows in X.groupby(np.asarray(labels))}
    exact = quartiles = 0.0
    for line in table.itertuples():
        column = parts[line.split, line.part][line.column]
        values = column.dropna()
        found, wanted = [line.rows, line.missing], [len(column), column.isna().sum()]
        if isinstance(line.level, str):
            held = values == (float(line.level) if values.dtype.kind in "fi" else line.level)
            found, wanted = [*found, line.count, line.share], [*wanted, held.sum(), held.mean()]
        else:
            found, wanted = [*found, line.mean, line.sd], [*wanted, values.mean(), values.std()]
            right = values.quantile([0.25, 0.5, 0.75]).to_numpy()
            error = np.abs([line.q1, line.median, line.q3] - right).max()
            if error > 1e-12 * abs(right[1]):
                quartiles = max(quartiles, error / (right[2] - right[0]))
        assert (np.isnan(found) == np.isnan(wanted)).all(), line
        errors = np.abs(np.subtract(found, wanted)) / np.maximum(np.abs(wanted), 1)
        exact = max(exact, np.nanmax(errors))
    return exact, quartiles


def main(folder):
    lines, findings = [], []
    for name in at_hand(folder, TABLES):
        site, by, drop = TABLES[name]
        path = Path(folder) / "tables" / f"{name}.csv"
        started = time.process_time()
        model = FederatedSummary(min_level_count=1).fit(Sites(path, site, by, drop=drop))
        seconds = time.process_time() - started
        X = pd.read_csv(path, na_values="?").dropna(subset=[site]).convert_dtypes()
        groups, sites = by and X[by].astype(str), X[site].astype(str)
        X = X.astype({c: float if t.kind in "fi" else object for c, t in X.dtypes.items()})
        exact, quartiles = disagreement(model.table_, X, groups, sites)
        lines.append(
            (name, model.n_exchanges_, f"{exact:.0e}", f"{quartiles:.2%}", f"{seconds:.2f}")
        )
        findings += [(name, found["text"]) for found in model._record.training["findings"]]
    print_table(("Table", "Exchanges", "Other figures", "Quartiles", "CPU seconds"), lines)
    print_table(("Table", "Warning"), findings)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1])
