"""Telling a data set's format from its files."""

import inspect
from collections.abc import Callable
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from fedspan.core.checks import check_choice, check_keys
from fedspan.core.errors import DataError
from fedspan.data.datasets.cifar import CIFAR_FILE, PICKLED_FILE, read_cifar
from fedspan.data.datasets.examples import Dataset
from fedspan.data.datasets.idx import IDX_FILE, read_idx
from fedspan.data.datasets.images import IMAGE_SUFFIXES, read_images
from fedspan.data.datasets.leaf import OUTPUT_PREFIX, is_json, leaf_folders, read_leaf
from fedspan.data.datasets.npz import read_npz
from fedspan.data.datasets.sentences import read_sentences
from fedspan.data.unpacking import members

READERS: dict[str, Callable[..., Dataset]] = {
    "idx": read_idx,
    "cifar": read_cifar,
    "leaf": read_leaf,
    "images": read_images,
    "npz": read_npz,
    "sentences": read_sentences,
}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".xlsx", ".parquet", ".pq"}
_NAMES_TO_JUDGE_BY = 200


def read_dataset(path: str | PathLike[str], format: str | None = None, **options: Any) -> Dataset:
    """Read a data set from a file, a folder or an archive.

    Args:
        path: Where it lies.
        format: "idx", "cifar", "leaf", "images", "npz" or "sentences"; by default it is detected.
        **options: Those of the format's reader, such as `size` for images.

    Examples:
        >>> np.savez("tiny.npz", x=np.eye(3), y=["cat", "dog", "cat"])
        >>> read_dataset("tiny.npz").classes
        ('cat', 'dog')
    """
    path = Path(path).expanduser()
    format = detect_format(path) if format is None else format
    check_choice("format", format, READERS)
    accepted = list(inspect.signature(READERS[format]).parameters)[1:]
    check_keys(f"an option of the {format} format", options, accepted)
    return READERS[format](path, **options)


def detect_format(path: Path) -> str:
    if leaf_folders(path):
        return "leaf"
    names = [name for name, _ in islice(members(path), _NAMES_TO_JUDGE_BY)]
    if any(is_json(name) and name.name.startswith(OUTPUT_PREFIX) for name in names):
        return "leaf"
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]} if path.is_file() else set()
    signs = {
        "npz": ".npz" in suffixes,
        "sentences": bool(suffixes & _TABLE_SUFFIXES),
        "idx": any(IDX_FILE.fullmatch(name.name) for name in names),
        "cifar": any(p.fullmatch(n.name) for n in names for p in (CIFAR_FILE, PICKLED_FILE)),
        "images": any(name.suffix.lower() in IMAGE_SUFFIXES for name in names),
        "leaf": any(map(is_json, names)),
    }
    for format, found in signs.items():
        if found:
            return format
    raise DataError(f"{path} holds no data set in a known format ({', '.join(READERS)})")
