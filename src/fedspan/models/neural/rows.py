"""Arrays, tensors, frames and torch Datasets, as the rows of sites."""

import warnings
from collections.abc import Collection, Mapping, Sized
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
from torch import Tensor
from torch.utils.data import Dataset

from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.core.portable import Factory, import_name
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array
from fedspan.data.columns import match_column
from fedspan.data.grouping import site_codes
from fedspan.data.sites import Sites
from fedspan.estimators.inputs import as_frame, has_column_names
from fedspan.models.neural.result import FittedNetwork
from fedspan.neural.datasets import DRAWN_Y, DatasetRows, DrawnTargets, NamedArrays
from fedspan.neural.items import Layout, as_array, padded_targets
from fedspan.neural.survey import encode_targets, table_array


@runtime_checkable
class _BatchedDataset(Protocol):
    """A data set that is not torch's by class, as Hugging Face's are, and gives whole batches."""

    def __getitems__(self, rows: list[int]) -> Any: ...


_DATASETS = (Dataset, _BatchedDataset)


@dataclass(frozen=True)
class SiteDatasets:
    """A source whose sites each make a Dataset from their own path, by calling `read(path)`."""

    sites: Sites
    read: Any
    layout: Layout
    classify: bool
    holdout: float

    #: As a `Sites` has them: no column names the site, and the target is in the items.
    site: ClassVar[None] = None
    target: ClassVar[str] = "target"

    def __post_init__(self) -> None:
        bare = Sites(self.sites.paths, names=self.sites.names)
        for name in (field.name for field in fields(bare)):
            if getattr(self.sites, name) != getattr(bare, name):
                raise SettingError(f"dataset reads each site's rows, so {name} has no effect")

    def site_files(self) -> dict[str, Path]:
        return self.sites.site_files()

    def with_files(self, files: Mapping[str, Path]) -> Self:
        return replace(self, sites=self.sites.with_files(files))

    def load(self) -> SiteData:
        files = self.site_files()
        read = self.read
        if isinstance(read, Factory):
            read = partial(import_name(read.name), **read.arguments)
        datasets = {name: read(path) for name, path in files.items()}
        x = DatasetRows(list(datasets.values()), self.layout)
        if self.holdout:
            warn_if_augmented(x)
        columns = {"X": _inputs(x, self.layout), "y": _targets(x, None, self.classify)}
        if x.draws_targets():
            columns[DRAWN_Y] = DrawnTargets(x)
        return SiteData.group(columns, *site_codes(np.repeat(list(files), x.sizes), len(x)))


def training_rows(
    rows: tuple[Any, Any, Any], test: Any, unaugmented: Any, layout: Layout, classify: bool
) -> SiteData:
    """The (X, y, sites) of `fit` as sites' rows, with any test rows marked `held_out`."""
    X, y, sites = rows
    x = _inputs(X, layout)
    if not isinstance(x, DatasetRows):
        check_no_keys(layout)
    if unaugmented is not None:
        plain = _inputs(unaugmented, layout)
        if not isinstance(x, DatasetRows) or not isinstance(plain, DatasetRows):
            raise SettingError("unaugmented is for a Dataset, and must be one too")
        x = DatasetRows(x.datasets, layout, plain.datasets)
    columns = {"X": x, "y": _targets(x, y, classify)}
    codes, names = _sites(X, x, sites)
    dropped = {"missing site": int((codes < 0).sum())}
    if test is not None:
        test = (test, None, None) if is_by_site(test) else test
        if not isinstance(test, tuple | list) or len(test) != 3:
            raise SettingError("test must be (X, y, sites), in the forms that fit takes")
        unnamed = test[2] is None and not is_by_site(test[0])
        if unnamed and len(names) > 1:
            raise DataError("the test rows need their sites too")
        extra = _inputs(test[0], layout)
        warn_if_augmented(extra)
        test_codes, test_names = _sites(test[0], extra, names[0] if unnamed else test[2])
        known = {name: code for code, name in enumerate(names)}
        test_codes = np.array([*(known.get(name, -1) for name in test_names), -1])[test_codes]
        if (test_codes < 0).all():
            raise DataError("no test row belongs to a site that has training rows")
        dropped["testing at a site with no training rows"] = int((test_codes < 0).sum())
        columns = {
            "X": _joined(x, extra),
            "y": _joined_targets(columns["y"], _targets(extra, test[1], classify)),
            "held_out": np.repeat([False, True], [len(x), len(extra)]),
        }
        codes = np.concatenate([codes, test_codes])
    if y is None and x.draws_targets():
        columns[DRAWN_Y] = DrawnTargets(columns["X"])
    return SiteData.group(columns, codes, names, dropped=dropped)


def new_rows(
    rows: tuple[Any, Any, Any],
    fitted: FittedNetwork,
    layout: Layout,
    labelled: bool,
    describe_row: Any = None,
    known: Collection[str] = (),
) -> SiteData:
    """(X, y, sites) for a fitted model, checked against the rows of its fit."""
    (X, y, sites), describe_row = rows, describe_row or "row {}".format
    x = _inputs(X, layout)
    if isinstance(x, pd.DataFrame):
        x = table_array(x, fitted.columns or list(x.columns), describe_row)
    is_text = fitted.ends.get("embeds") and len(x.shape) == 1 + len(fitted.row_shape)
    if list(x.shape[1:]) != list(fitted.row_shape) and not is_text:
        raise DataError(
            f"X has rows of shape {x.shape[1:]}, but the model was fitted on "
            f"{tuple(fitted.row_shape)}"
        )
    columns = {"X": x}
    if labelled:
        targets = _targets(x, y, classify=fitted.classes is not None)
        columns["y"] = encode_targets(targets, fitted.classes, fitted.task, describe_row)
    codes, names = _sites(X, x, sites, known)
    if (codes < 0).any():
        if labelled:
            raise DataError(f"{describe_row(int(np.argmin(codes)))} has no site")
        codes, names = codes + 1, ["", *names]
    return SiteData.group(columns, codes, names)


def check_no_keys(layout: Layout) -> None:
    """Refuse the settings that pick an item's parts, for rows that are a table or an array."""
    if layout.input_keys is not None or layout.target_key is not None:
        raise SettingError(
            "input_keys and target_key pick the parts of a Dataset's items: for a table or an "
            "array, choose the columns of X and y, or a Sites' features and target"
        )


def check_no_categories(sites: Sites) -> None:
    """Refuse features that are listed as categorical: the module would get their codes."""
    others = [name for name in (sites.site, sites.target, *sites.drop) if name is not None]
    for name in sites.categorical:
        is_listed = sites.features is None or match_column(sites.features, name)
        if is_listed and not match_column(others, name):
            raise SettingError(
                f"a network takes its columns as numbers, so {name!r} cannot be categorical: "
                "give it a column of 0 and 1 for each level, or take it out of categorical"
            )


def warn_if_augmented(x: Any) -> None:
    if isinstance(x, DatasetRows) and x.is_tested_at_random():
        message = (
            "the Dataset transforms its rows at random, so those held out are scored after that "
            "augmentation: give the same rows without it, as fit(..., unaugmented=) or test="
        )
        warnings.warn(message, FedspanWarning, stacklevel=2)


def is_by_site(X: Any) -> bool:
    """Whether X is `{site: Dataset}`."""
    return isinstance(X, Mapping) and bool(X) and all(isinstance(v, _DATASETS) for v in X.values())


def _inputs(X: Any, layout: Layout) -> Any:
    x: Any
    if isinstance(X, DatasetRows):
        x = X
    elif is_by_site(X):
        x = DatasetRows(list(X.values()), layout)
    elif isinstance(X, Mapping):
        x = DatasetRows([NamedArrays(X)], layout)
    elif isinstance(X, _DATASETS):
        x = DatasetRows([X], layout)
    elif layout.collate is not None:
        x = DatasetRows(
            [as_frame(X).to_dict("records") if has_column_names(X) else list(X)], layout
        )
    elif has_column_names(X):
        x = as_frame(X)
    else:
        x = _numbers(X)
    if not len(x):
        raise DataError("X has no rows")
    return x


def _numbers(X: Any) -> Array:
    try:
        x = as_array(X)
    except (ValueError, TypeError):
        raise DataError("X must be an array, tensor or Dataset with rows of one shape") from None
    if x.dtype.kind not in "fiub" or x.ndim < 2:
        raise DataError(
            "X must hold numbers, with rows along the first of at least two axes, "
            f"but has type {x.dtype} and shape {x.shape}. Other rows need a collate function"
        )
    if x.dtype.kind == "f" and x.size and not np.isfinite([x.min(), x.max()]).all():
        row = next(row for row, values in enumerate(x) if not np.isfinite(values).all())
        raise DataError(f"X has NaN or infinity in row {row}")
    return x


def _targets(x: Any, y: Any, classify: bool) -> Array:
    if y is None and not isinstance(x, DatasetRows):
        raise DataError("y is required, unless X is a Dataset of (input, target) pairs")
    is_listed = isinstance(y, list | tuple) and all(
        isinstance(v, Sized) and not isinstance(v, str) for v in y
    )
    targets = x.targets() if y is None else padded_targets(y) if is_listed else as_array(y)
    if targets.shape[:1] != (len(x),):
        raise DataError(f"y has shape {targets.shape}, but X has {len(x)} rows")
    if len(missing := np.argwhere(pd.isna(targets))):
        raise DataError(f"y is missing in row {missing[0, 0]}")
    if classify and targets.size == len(x):
        return targets.reshape(-1)
    return targets[:, 0] if classify and targets.ndim > 2 and targets.shape[1] == 1 else targets


def _sites(X: Any, x: Any, sites: Any, known: Collection[str] = ()) -> tuple[Array, list[str]]:
    if is_by_site(X):
        if sites is not None:
            raise SettingError("X has a Dataset for each site, so leave out sites")
        sites = np.repeat(np.fromiter(X, object, len(X)), x.sizes)
    return site_codes(as_array(sites) if isinstance(sites, Tensor) else sites, len(x), known)


def _joined_targets(train: Array, test: Array) -> Any:
    differ_in_length = train.shape[1:] != test.shape[1:] and train.ndim == test.ndim
    return padded_targets([*train, *test]) if differ_in_length else _joined(train, test)


def _joined(train: Any, test: Any) -> Any:
    if type(train) is not type(test) or train.shape[1:] != test.shape[1:]:
        raise DataError(
            f"the test rows ({type(test).__name__} of shape {test.shape}) do not match the "
            f"training rows ({type(train).__name__} of shape {train.shape})"
        )
    if isinstance(train, DatasetRows):
        plain = [*train.unaugmented, *test.datasets]
        return DatasetRows([*train.datasets, *test.datasets], train.layout, plain)
    if isinstance(train, pd.DataFrame):
        return pd.concat([train, test], ignore_index=True)
    return np.concatenate([train, test])
