"""From a table in memory to sites' rows, leaving out and counting those that cannot be used."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.accounting import NOT_SELECTED, OTHER_FORM, missing_reason, reasons_by_site
from fedspan.data.formula import Formula
from fedspan.data.formula.gaps import lacks_outcome, with_costly_gaps
from fedspan.data.reading import plain_columns

#: The name of the only site when none is given.
SINGLE_SITE = "all"


def site_codes(sites: Any, n_rows: int, known: Collection[str] = ()) -> tuple[Array, list[str]]:
    """Each row's code into the site names, or -1. `sites` is None, one name, or one a row.

    A name is spelled as among those that a fitted model has `known`.
    """
    if sites is None or np.isscalar(sites):
        names = [SINGLE_SITE] if sites is None else cells.identifiers([sites], known)
        return np.zeros(n_rows, np.intp), names
    values = sites if isinstance(sites, pd.Series) else np.asarray(sites, _dtype_of(sites))
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.shape != (n_rows,):
        raise DataError(
            f"sites must name the site of each of the {n_rows} rows, but has shape {values.shape}"
        )
    return cells.site_labels(values, known)


def group_table(
    features: pd.DataFrame,
    sites: Any,
    others: Mapping[str, pd.Series],
    complete: bool = False,
    unselected: Mapping[str, Array] | None = None,
    formula: Formula | None = None,
    optional: Collection[str] = (),
    **origin: Any,
) -> SiteData:
    """Sites whose rows hold the frame "X" and a named series for each of `others`, such as "y".

    Rows with no site, or lacking one of `others` that is not `optional`, are dropped. So are those
    in a mask of `unselected`, which are keyed by reason, and if `complete`, those that lack a
    feature.
    With a `formula`, a gap counts only where it leaves a term or the outcome with no value.
    `origin` gives `SiteData.files`, `lines` and `filter_tally`.
    """
    codes, names = site_codes(sites, len(features))
    gaps = {"missing site": codes < 0}
    masks = dict(unselected or {})
    if OTHER_FORM in masks:
        gaps[OTHER_FORM] = masks[OTHER_FORM]
    if masks:
        gaps[NOT_SELECTED] = np.any(list(masks.values()), axis=0)
        # A site that the filter leaves out whole is not one that lacks usable rows.
        selected = np.bincount(codes[(codes >= 0) & ~gaps[NOT_SELECTED]], minlength=len(names))
    for role, column in others.items():
        if len(column) != len(features):
            raise DataError(f"{role} has {len(column)} rows, but X has {len(features)}")
        if role in optional:
            continue
        gap = (
            lacks_outcome(formula, column) if formula and role == "y" else cells.is_missing(column)
        )
        gaps[f"missing {'target' if role == 'y' else role}"] = gap
        masks[missing_reason(column.name)] = gap
    needed = with_costly_gaps(formula, features) if formula and complete else features
    if complete:
        plain = plain_columns(needed)
        numbers = needed if plain.all() else needed.iloc[:, plain]
        gaps["missing features"] = np.array(numbers.isna().to_numpy(bool).any(axis=1))
        for _, column in needed.iloc[:, ~plain].items():
            gaps["missing features"] |= cells.is_missing(column)
    dropped, usable = {}, np.ones(len(features), bool)
    for reason, gap in gaps.items():
        dropped[reason] = int((gap & usable).sum())
        usable &= ~gap
    columns = {"X": features, **others}
    origin["unselected"] = gaps.get(NOT_SELECTED)
    data = SiteData.group(columns, np.where(usable, codes, -1), names, dropped=dropped, **origin)
    if unselected:
        wanted = {name for name, rows in zip(names, selected, strict=True) if rows}
        data = replace(data, empty=tuple(name for name in data.empty if name in wanted))
    return replace(data, dropped_by_site=reasons_by_site(codes, names, usable, masks, needed))


def check_not_empty(data: SiteData) -> None:
    """If no site has a usable row, name a column that is to blame."""
    if data.names or not data.dropped.get("missing features"):
        return
    for _, column in data.columns["X"].items():
        if cells.is_missing(column).all():
            raise DataError(
                f"column {column.name!r} is empty, so no row is complete: fill it in, or leave it "
                "out with --drop"
            )


def _dtype_of(values: Any) -> type | None:
    # NumPy would turn a list's None and NaN into text beside strings.
    return object if isinstance(values, list | tuple) else None
