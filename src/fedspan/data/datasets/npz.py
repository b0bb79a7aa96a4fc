"""NumPy's npz archives. Pickled arrays are refused."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data.datasets.examples import Dataset, Examples, as_images
from fedspan.data.unpacking import check_unpacked_size, reading

_USUAL_NAMES = {
    "x": ("x", "images", "data", "features"),
    "y": ("y", "labels", "targets", "target", "label"),
    "group": ("site", "sites", "group", "groups", "writer", "user", "client"),
}


def read_npz(
    path: Path, x: str | None = None, y: str | None = None, group: str | None = None
) -> Dataset:
    """Arrays `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`, and perhaps groups.

    The arguments give other names for the arrays, without `_train` or `_test`.
    """
    with reading(path), zipfile.ZipFile(path) as archive:
        keys = {Path(entry).stem.lower(): entry for entry in archive.namelist()}

        def array(role: str, given: str | None, part: str) -> Array | None:
            stems = [given.lower().removesuffix("_train")] if given else _USUAL_NAMES[role]
            forms = ["{}_train", "train_{}", "{}"] if part == "train" else ["{}_test", "test_{}"]
            for key in (form.format(stem) for stem in stems for form in forms):
                if key in keys:
                    return _read_array(archive, keys[key], f"array {key!r} of {path}")
            if part == "train" and (given or role != "group"):
                raise DataError(
                    f"{path} has no array {stems[0]!r}: say which of {', '.join(keys)} is {role}"
                )
            return None

        parts = [
            [array("x", x, part), array("y", y, part), array("group", group, part)]
            for part in ("train", "test")
        ]
    if (parts[1][0] is None) != (parts[1][1] is None):
        raise DataError(f"{path} has only one of the test examples and their labels")
    targets, classes = _targets([part[1] for part in parts if part[1] is not None])
    train, *test = (_examples(part, labels, path) for part, labels in zip(parts, targets))  # noqa: B905
    dataset = Dataset.numbered(train, test[0] if test else None)
    return Dataset(dataset.train, dataset.test, classes or dataset.classes)


def _read_array(archive: zipfile.ZipFile, name: str, where: str) -> Array:
    entry = archive.getinfo(name)
    if entry.compress_type != zipfile.ZIP_STORED:
        check_unpacked_size(entry.file_size, where)
    try:
        with archive.open(entry) as stream:
            values: Array = np.lib.format.read_array(stream, allow_pickle=False)
    except (ValueError, MemoryError) as error:
        if "pickle" in str(error):
            raise DataError(
                f"{where} holds pickled objects, which are never opened: save it as numbers, "
                "or as text with .astype(str)"
            ) from None
        raise DataError(f"{where} is truncated or damaged") from None
    if values.ndim == 0 or values.dtype.kind not in "biufUS":
        raise DataError(f"{where} must hold numbers or text, with one entry for each example")
    return values.astype(str) if values.dtype.kind == "S" else values


def _targets(parts: Sequence[Array]) -> tuple[list[Array], tuple[str, ...]]:
    """Each part's targets, with text as class numbers, and the names of those classes."""
    parts = [y[:, 0] if y.shape[1:] == (1,) else y for y in parts]
    if parts[0].dtype.kind == "U":
        classes = np.unique(np.concatenate(parts))
        return [np.searchsorted(classes, y) for y in parts], tuple(classes.tolist())
    return [y.astype(np.int64) if y.dtype.kind in "biu" else y for y in parts], ()


def _examples(arrays: list[Any], y: Array, path: Path) -> Examples:
    X, _, groups = arrays
    if groups is not None:
        whole = groups.dtype.kind == "f" and not (groups % 1).any()
        groups = (groups.astype(np.int64) if whole else groups).astype(str).ravel()
    try:
        return Examples(X.astype(object) if X.dtype.kind == "U" else as_images(X), y, groups)
    except DataError as error:
        raise DataError(f"in {path}, {error}") from None
