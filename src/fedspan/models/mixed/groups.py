"""What the columns after a formula's bar stand for: the site, a patient within it, or both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError
from fedspan.data.columns import find_column, match_column
from fedspan.data.grouping import site_codes
from fedspan.data.sites import Sites
from fedspan.estimators import inputs


def grouped(
    X: Any, sites: Any, groups: Sequence[str], has_slopes: bool
) -> tuple[Any, Any, str | None]:
    """X and the sites, and the patient's column if there is one.

    The first group is the site if it is the word "site", or the sites' own column, or if nothing
    else says which the sites are. Any other group is a patient.
    """
    if not groups:
        return X, sites, None
    inputs.check_not_column_name(sites, X)
    first, may_be_patient = groups[0], len(groups) == 1 and not has_slopes
    if isinstance(X, Sites):
        is_one_table = len(X.files) == 1 and X.names is None
        if X.site is None and (is_one_table or not (first == "site" or may_be_patient)):
            X = replace(X, site=first)
        is_site = first == "site" or bool(match_column([X.site or ""], first))
    else:
        X = inputs.as_frame(X)
        sites = X[find_column(X.columns, first, "X")] if sites is None else sites
        is_site = first == "site" or _is_same_division(X[find_column(X.columns, first, "X")], sites)
    patients = groups[is_site:]
    if len(patients) > 1:
        raise SettingError(f"in {'/'.join(groups)}, the outer groups must be the sites")
    if patients and has_slopes:
        raise SettingError(
            f"{patients[0]!r} is not the site, and with such groups the model has random "
            f"intercepts only: write (1 | {patients[0]}) or (1 | site/{patients[0]})"
        )
    return X, sites, patients[0] if patients else None


def _is_same_division(column: pd.Series, sites: Any) -> bool:
    own, others = (pd.factorize(site_codes(each, len(column))[0])[0] for each in (column, sites))
    return np.array_equal(own, others)
