"""Survival curves of secure studies, against the estimates from the pooled rows.

Usage: python -m benchmarks.curves [seeds] [later]

With `later`, the curves are a plan's second set, which has no exact counts.
"""

import logging
import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import print_table
from fedspan import Study
from tests.support.survival_cases import KINDS, by_definition, follow_up, model_of, telling_times

#: The rows of a curve, and the sites that they are dealt to.
SIZES = [(40, 3), (90, 3), (150, 8), (400, 15), (3000, 5)]
#: The times at which a curve is wanted have at least this many at risk.
AT_RISK = 20


def errors(kind: str, rows: int, sites: int, seed: int, later: bool) -> pd.DataFrame:
    """For each time and estimate: the rows at risk, and the error, which is NaN if withheld."""
    table = follow_up(kind, rows, sites, seed)
    settings, data = model_of(table, times := telling_times(table))
    analysis = {"name": "curves", "model": "FederatedCox", "settings": settings}
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder, "rows.csv"), index=False)
        analyses = [analysis | {"name": "first"}] * later + [analysis]
        results = Study({"secure": True, "data": data, "analysis": analyses}).run(path)
    if "curves" in results.failures:
        print(f"{kind}, {rows} rows, seed {seed}: {results.failures['curves']}", file=sys.stderr)
        return pd.DataFrame()
    found = results["curves"].survival_table().loc["all"].loc[times]
    pooled = by_definition(table, times)
    return pd.concat(
        pd.DataFrame({"at risk": pooled["rows"], "error": (found[name] - pooled[name]).abs()})
        for name in found.columns.intersection(["survival", "incidence"])
    )


def main(seeds: int, later: bool) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    lines = []
    for rows, sites in SIZES:
        cases = product(KINDS, range(seeds))
        found = pd.concat(errors(kind, rows, sites, seed, later) for kind, seed in cases)
        given, wanted = found["error"].dropna(), found["error"][found["at risk"] >= AT_RISK]
        figures = f"{np.sqrt((given**2).mean()):.3f}", f"{given.max():.3f}"
        over = f"{(given > 0.025).sum()} of {len(given):,}"
        lines.append([f"{rows:,}", sites, f"{wanted.notna().mean():.0%}", *figures, over])
    print_table(["Rows", "Sites", "Times given", "Typical error", "Worst", "Over 0.025"], lines)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2, "later" in sys.argv)
