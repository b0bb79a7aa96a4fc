"""A data set in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Self

import numpy as np

from fedspan.core import seeding
from fedspan.core.checks import check_number
from fedspan.core.errors import DataError
from fedspan.core.holdout import hold_out
from fedspan.core.ragged import Ragged
from fedspan.core.types import Array

#: Class numbers index a model's outputs, so a stray large one would size the model.
MAX_CLASS_NUMBER = 100_000


@dataclass(frozen=True, eq=False)
class Examples:
    """The inputs and targets of one part of a data set, such as its training rows.

    Args:
        X: The inputs. Images are uint8 (rows, channels, height, width), and texts strings.
        y: Class numbers, or measurements.
        groups: Each row's writer, user or site, as text.

    Examples:
        >>> len(Examples(np.eye(3), np.array([0, 1, 0])))
        3
    """

    X: Array
    y: Array
    groups: Array | None = None

    def __post_init__(self) -> None:
        for what, values in (("labels", self.y), ("groups", self.groups)):
            if values is not None and len(values) != len(self.X):
                raise DataError(f"there are {len(self.X):,} examples, but {len(values):,} {what}")

    def __len__(self) -> int:
        return len(self.X)

    def select(self, index: Array) -> Self:
        groups = None if self.groups is None else self.groups[index]
        return type(self)(self.X[index], self.y[index], groups)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(shapes := {part.X.shape[1:] for part in parts}) > 1:
            raise DataError(f"the examples differ in shape: {' and '.join(map(str, shapes))}")
        groups = [part.groups for part in parts if part.groups is not None]
        return cls(
            np.concatenate([part.X for part in parts]),
            np.concatenate([part.y for part in parts]),
            np.concatenate(groups) if len(groups) == len(parts) else None,
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    """A data set in memory: its training examples, any test examples, and its classes.

    Args:
        train, test: The two parts.
        classes: The name of each class number; empty when the targets are measurements.

    Examples:
        >>> dataset = Dataset(Examples(np.eye(10), np.arange(10) % 2), classes=("no", "yes"))
        >>> len(dataset.with_test(0.2).test)
        2
    """

    train: Examples
    test: Examples | None = None
    classes: tuple[str, ...] = ()

    @property
    def parts(self) -> list[Examples]:
        """The training examples, and then any test examples."""
        return [self.train] if self.test is None else [self.train, self.test]

    @classmethod
    def numbered(cls, train: Examples, test: Examples | None) -> Self:
        """With classes named by their numbers, if the targets are class numbers."""
        if not len(train):
            raise DataError("there are no training examples")
        if test is not None and test.X.shape[1:] != train.X.shape[1:]:
            raise DataError(
                f"training examples have shape {train.X.shape[1:]}, "
                f"but test examples {test.X.shape[1:]}"
            )
        y = train.y if test is None else np.concatenate([train.y, test.y])
        if y.dtype.kind not in "iu" or y.ndim != 1 or y.min() < 0 or y.max() > MAX_CLASS_NUMBER:
            return cls(train, test)
        return cls(train, test, tuple(map(str, range(y.max() + 1))))

    def with_test(self, share: float = 0.2, seed: int = 0) -> Self:
        """If there are no test rows, hold out this share of each group. One row always stays."""
        check_number("the test share", share, above=0, below=1)
        if self.test is not None:
            return self
        rng, groups = seeding.generator(seed, "hold out"), self.train.groups
        codes = np.zeros(len(self.train), int)
        if groups is not None:
            codes = np.unique(groups, return_inverse=True)[1]
        sizes = np.bincount(codes)
        order = np.lexsort((rng.random(len(codes)), codes))
        held = hold_out(Ragged(sizes), order, np.maximum(1, np.round(share * sizes)))
        return replace(self, train=self.train.select(~held), test=self.train.select(held))


def part_of(name: PurePosixPath) -> str | None:
    """The part that a file belongs to, by the folders it lies in: train, test or val."""
    parts = {"train": "train", "training": "train", "test": "test", "testing": "test"}
    parts |= dict.fromkeys(("val", "valid", "validation"), "val")
    return next((parts[f.lower()] for f in name.parts[:-1] if f.lower() in parts), None)


def as_images(pixels: Array) -> Array:
    """Bytes shaped like grey or channels-last images, with channels first. Others are kept."""
    if pixels.dtype != np.uint8:
        return pixels
    if pixels.ndim == 3:
        return pixels[:, None]
    if pixels.ndim == 4 and pixels.shape[3] in (1, 3, 4) and pixels.shape[1] > 4:
        return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
    return pixels
