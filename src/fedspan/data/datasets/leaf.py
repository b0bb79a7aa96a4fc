"""LEAF's JSON (Caldas et al. 2018), as for FEMNIST and Sent140."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data.datasets.examples import Dataset, Examples, part_of
from fedspan.data.unpacking import members

#: Where the text stands among the fields of a tweet.
_TWEET_TEXT = 4


def read_leaf(path: Path) -> Dataset:
    """One file, or a folder of them. With `train` and `test` folders, only those are read."""
    divided = any(part_of(name) == "train" for name, _ in members(path))
    parts: dict[str, list[Examples]] = {"train": [], "test": []}
    for name, read in members(path):
        part = part_of(name) if divided else "train"
        if is_json(name) and part in parts:
            where = str(path) if path.name == str(name) else f"{name} in {path}"
            parts[part] += _parse(read(), where)
    if not parts["train"]:
        raise DataError(f"{path} has no LEAF JSON file with examples in it")
    test = Examples.join(parts["test"]) if parts["test"] else None
    return Dataset.numbered(Examples.join(parts["train"]), test)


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
