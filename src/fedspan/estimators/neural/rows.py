"""Arrays, tensors, frames and torch Datasets, as the rows of sites."""

from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import Dataset

from fedspan.core.errors import DataError, SettingError
from fedspan.core.sitedata import SiteData, Source
from fedspan.core.types import Array
from fedspan.data.grouping import site_codes
from fedspan.estimators.inputs import as_frame, has_column_names
from fedspan.estimators.neural.result import FittedNetwork
from fedspan.neural.datasets import DatasetRows, as_array
from fedspan.neural.survey import encode_targets, table_array


def training_source(X: Any, y: Any, sites: Any, test: Any, classify: bool) -> Source:
    """The arguments of `fit` as sites' rows, with any test rows marked `held_out`."""
    if hasattr(X, "load"):
        if not (y is None and sites is None and test is None):
            raise SettingError("a Sites names its own columns: pass it to fit alone")
        source: Source = X
        return source
    x = _inputs(X)
    columns = {"X": x, "y": _targets(x, y, classify)}
    codes, names = _sites(sites, len(x))
    dropped = {"missing site": int((codes < 0).sum())}
    if test is not None:
        if not isinstance(test, tuple | list) or len(test) != 3:
            raise SettingError("test must be (X, y, sites), in the forms that fit takes")
        if test[2] is None and len(names) > 1:
            raise DataError("the test rows need their sites too")
        extra = _inputs(test[0])
        test_codes, test_names = _sites(names[0] if test[2] is None else test[2], len(extra))
        known = {name: code for code, name in enumerate(names)}
        test_codes = np.array([*(known.get(name, -1) for name in test_names), -1])[test_codes]
        if (test_codes < 0).all():
            raise DataError("no test row belongs to a site that has training rows")
        dropped["testing at a site with no training rows"] = int((test_codes < 0).sum())
        columns = {
            "X": _joined(x, extra),
            "y": _joined(columns["y"], _targets(extra, test[1], classify)),
            "held_out": np.repeat([False, True], [len(x), len(extra)]),
        }
        codes = np.concatenate([codes, test_codes])
    return SiteData.group(columns, codes, names, dropped=dropped)


def new_rows(
    X: Any, y: Any, sites: Any, fitted: FittedNetwork, labelled: bool, describe_row: Any = None
) -> SiteData:
    """Rows for a fitted model, checked against those of its fit."""
    describe_row = describe_row or "row {}".format
    x = _inputs(X)
    if isinstance(x, pd.DataFrame):
        x = table_array(x, fitted.columns or list(x.columns), describe_row)
    if list(x.shape[1:]) != list(fitted.row_shape):
        raise DataError(
            f"X has rows of shape {x.shape[1:]}, but the model was fitted on "
            f"{tuple(fitted.row_shape)}"
        )
    columns = {"X": x}
    if labelled:
        targets = _targets(x, y, classify=fitted.classes is not None)
        columns["y"] = encode_targets(targets, fitted.classes, describe_row)
    codes, names = _sites(sites, len(x))
    if (codes < 0).any():
        if labelled:
            raise DataError(f"{describe_row(int(np.argmin(codes)))} has no site")
        codes, names = codes + 1, ["", *names]
    return SiteData.group(columns, codes, names)


def _inputs(X: Any) -> Any:
    if isinstance(X, Dataset):
        x: Any = DatasetRows([X])
    elif has_column_names(X):
        x = as_frame(X)
    else:
        try:
            x = as_array(X)
        except (ValueError, TypeError):
            raise DataError(
                "X must be an array, tensor or Dataset with rows of one shape"
            ) from None
        if x.dtype.kind not in "fiub" or x.ndim < 2:
            raise DataError(
                "X must hold numbers, with rows along the first of at least two axes, "
                f"but has type {x.dtype} and shape {x.shape}"
            )
        _check_finite(x)
    if not len(x):
        raise DataError("X has no rows")
    return x


def _check_finite(x: Array) -> None:
    if x.dtype.kind == "f" and x.size and not np.isfinite([x.min(), x.max()]).all():
        row = next(row for row, values in enumerate(x) if not np.isfinite(values).all())
        raise DataError(f"X has NaN or infinity in row {row}")


def _targets(x: Any, y: Any, classify: bool) -> Array:
    if y is None and not isinstance(x, DatasetRows):
        raise DataError("y is required, unless X is a Dataset of (input, target) pairs")
    targets = x.targets() if y is None else as_array(y)
    if targets.shape[:1] != (len(x),):
        raise DataError(f"y has shape {targets.shape}, but X has {len(x)} rows")
    if classify and targets.size != len(x):
        raise DataError(f"y must hold one class a row, but has shape {targets.shape}")
    if len(missing := np.argwhere(pd.isna(targets))):
        raise DataError(f"y is missing in row {missing[0, 0]}")
    return targets.reshape(-1) if classify else targets


def _sites(sites: Any, n_rows: int) -> tuple[Array, list[str]]:
    return site_codes(as_array(sites) if hasattr(sites, "detach") else sites, n_rows)


def _joined(train: Any, test: Any) -> Any:
    if type(train) is not type(test) or train.shape[1:] != test.shape[1:]:
        raise DataError(
            f"the test rows ({type(test).__name__} of shape {test.shape}) do not match the "
            f"training rows ({type(train).__name__} of shape {train.shape})"
        )
    if isinstance(train, DatasetRows):
        return DatasetRows([*train.datasets, *test.datasets])
    if isinstance(train, pd.DataFrame):
        return pd.concat([train, test], ignore_index=True)
    return np.concatenate([train, test])
