"""LEAF's JSON (Caldas et al. 2018), as for FEMNIST and Sent140."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data.datasets.examples import Dataset, Examples, part_of
from fedspan.data.unpacking import members

#: Where the text stands among the fields of a tweet.
_TWEET_TEXT = 4
#: LEAF's scripts begin each file's name with this, and keep each stage's copy, here last first.
OUTPUT_PREFIX = "all_data"
_STAGES = ("rem_user_data", "sampled_data", "all_data")


def read_leaf(path: Path) -> Dataset:
    """Read one LEAF file or a folder. If it has `train` and `test` folders, only those count."""
    parts: dict[str, list[Examples]] = {"train": [], "test": []}
    if folders := leaf_folders(path):
        for part, folder in folders.items():
            parts[part] = [e for _, found in _files(folder, is_json) for e in found]
    else:
        names = [name for name, _ in members(path) if is_json(name)]
        divided = any(part_of(name) == "train" for name in names)
        stage = next((s for s in _STAGES if any(name.parent.name == s for name in names)), None)

        def wanted(name: PurePosixPath) -> bool:
            chosen = part_of(name) in parts if divided else stage in (None, name.parent.name)
            return chosen and is_json(name)

        for name, found in _files(path, wanted):
            parts[str(part_of(name)) if divided else "train"] += found
    if not parts["train"]:
        raise DataError(f"{path} has no LEAF JSON file with examples in it")
    test = Examples.join(parts["test"]) if parts["test"] else None
    return Dataset.numbered(Examples.join(parts["train"]), test)


def leaf_folders(path: Path) -> dict[str, Path]:
    """Where LEAF's scripts left their last output, beside the raw images that they began with."""

    def holds_output(folder: Path) -> bool:
        return folder.is_dir() and any(folder.glob(f"{OUTPUT_PREFIX}*.json*"))

    for root in (path, path / "data", path / "femnist" / "data"):
        if holds_output(root / "train"):
            return {part: root / part for part in ("train", "test") if holds_output(root / part)}
        if stage := next((s for s in _STAGES if holds_output(root / s)), None):
            return {"train": root / stage}
    return {}


def _files(
    path: Path, wanted: Callable[[PurePosixPath], bool]
) -> Iterator[tuple[PurePosixPath, list[Examples]]]:
    for name, read in members(path):
        if wanted(name):
            yield name, _parse(read(), str(path) if path.name == str(name) else f"{name} in {path}")


def is_json(name: PurePosixPath) -> bool:
    return ".json" in map(str.lower, name.suffixes)


def _parse(content: bytes, where: str) -> list[Examples]:
    try:
        document = json.loads(content)
    except RecursionError:
        raise DataError(f"{where} is nested too deeply to be LEAF's JSON") from None
    except ValueError as error:
        raise DataError(f"{where} is not valid JSON: {error}") from None
    users = document.get("user_data") if isinstance(document, dict) else None
    if not isinstance(users, dict):
        raise DataError(f"{where} is not LEAF's JSON: it has no 'user_data'")
    examples = []
    for user, data in sorted(users.items()):
        try:
            if len(data["x"]) or len(data["y"]):
                groups = np.full(len(data["x"]), user)
                examples.append(Examples(_inputs(data["x"]), _labels(data["y"]), groups))
        except DataError as error:
            raise DataError(f"{where}, user {user!r}: {error}") from None
        except (KeyError, IndexError, TypeError, ValueError, OverflowError):
            raise DataError(
                f"{where}, user {user!r}: 'x' must list texts, tweets or equally long lists of "
                "numbers, and 'y' their class numbers"
            ) from None
    return examples


def _inputs(rows: list[Any]) -> Array:
    if isinstance(rows[0], str) or isinstance(rows[0][-1], str):
        texts = [row if isinstance(row, str) else row[_TWEET_TEXT] for row in rows]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError
        return np.array(texts, object)
    values = np.array(rows, np.float32)
    if not np.isfinite(values).all():
        raise ValueError
    if values.shape[1:] == (784,) and values.min() >= 0 and values.max() <= 1:
        # FEMNIST's pixels are bytes divided by 255.
        return np.round(values * 255).astype(np.uint8).reshape(-1, 1, 28, 28)
    return values


def _labels(values: list[Any]) -> Array:
    numbers = np.array(values, float)
    if numbers.ndim != 1 or not (np.abs(numbers) < 2**53).all() or (numbers % 1).any():
        raise ValueError
    return numbers.astype(np.int64)
