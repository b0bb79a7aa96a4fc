"""Rows that are dicts, tuples or text, and how a minibatch of them reaches the module."""

import hashlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.core.types import Array

#: A position in a tuple, or a name in a dict.
Key = int | str
#: A dict's entries that hold its target, unless the user names another.
TARGET_NAMES = ("labels", "label")
#: The target of a pixel or token that has none, as in torch. Short rows are padded with it.
IGNORED = -100


@dataclass(frozen=True)
class Layout:
    """Which parts of an item are inputs and target. See `NeuralClassifier` for the settings."""

    input_keys: Key | Sequence[Key] | None = None
    target_key: Key | None = None
    collate: Callable[[list[Any]], Any] | None = None

    def inputs(self, item: Any) -> Any:
        """One value, or a tuple or dict of several."""
        parts, keys = _parts(item), self.input_keys
        if keys is None:
            if isinstance(item, Mapping) or self.target_key is not None:
                keys = [key for key in parts if key not in (self.target_key, *TARGET_NAMES)]
            keys = 0 if keys is None else keys[0] if len(keys) == 1 else keys
        if isinstance(keys, int | str):
            return _part(parts, keys)
        chosen = {key: _part(parts, key) for key in keys}
        return chosen if isinstance(item, Mapping) else tuple(chosen.values())

    def target(self, item: Any) -> Any:
        parts = _parts(item)
        if self.target_key is not None:
            return _part(parts, self.target_key)
        if len(parts) == 1:
            raise DataError("the Dataset's items are not (input, target) pairs: give y")
        usual = [1] if len(parts) == 2 and self.input_keys in (None, 0) else []
        if found := [key for key in (*usual, *TARGET_NAMES) if key in parts]:
            return parts[found[0]]
        raise DataError(
            f"the Dataset's items have the parts {', '.join(map(repr, parts))}: say which is the "
            "target with target_key, and which the module takes with input_keys"
        )

    def batch(self, items: list[Any]) -> Any:
        """The inputs of a minibatch."""
        if self.collate is not None:
            return self.inputs(self.collate(items))
        return stack([self.inputs(item) for item in items])


@dataclass(frozen=True, eq=False)
class Items:
    """Rows that become tensors only as a minibatch. They are indexed as a tensor of rows is."""

    items: Array
    #: From a list of items to the module's inputs.
    batch: Callable[[list[Any]], Any]
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    ndim: ClassVar[int] = 1

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: Any) -> "Items":
        return replace(self, items=self.items[as_array(rows) if isinstance(rows, Tensor) else rows])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.items.shape

    @property
    def size(self) -> int:
        return self.items.size

    def clone(self) -> "Items":
        return replace(self)

    @cached_property
    def collated(self) -> Any:
        return self.batch(self.items.tolist())


Inputs = Tensor | Items


def blocks(x: Inputs, size: int) -> Iterator[Inputs]:
    return (x[start : start + size] for start in range(0, len(x), size))


def call(module: nn.Module, x: Inputs) -> Any:
    """The module's output. A dict or tuple is unpacked, if `forward` takes it that way."""
    given = x.collated if isinstance(x, Items) else x
    if not isinstance(given, Mapping) and type(given) not in (tuple, list):
        return module(given)
    args, kwargs = ((), given) if isinstance(given, Mapping) else (given, {})
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError:
        return module(given)
    return module(*args, **kwargs)


def chosen_output(output: Any, key: Key | None) -> Any:
    """The part of a dict or tuple that the loss gets."""
    if not isinstance(output, Mapping | tuple | list):
        return output
    parts = _parts(output)
    if key is None and (len(parts) == 1 or "logits" in parts):
        return parts.get("logits", next(iter(parts.values())))
    if key is None and 0 in parts:
        message = "the module returns a tuple, whose first part is used: set output_key to choose"
        warnings.warn(message, FedspanWarning, stacklevel=1)
        return parts[0]
    if key not in parts:
        raise SettingError(
            f"the module returns {', '.join(map(repr, parts))}: name one of them as output_key"
        )
    return parts[key]


def stack(rows: Sequence[Any]) -> Any:
    """Rows of one structure, as that structure with an axis of rows in each array."""
    first = rows[0]
    if isinstance(first, Mapping):
        return {key: stack([row[key] for row in rows]) for key in first}
    if is_compound(first):
        return tuple(map(stack, zip(*rows, strict=True)))
    if isinstance(first, str):
        return list(rows)
    arrays = list(map(as_array, rows))
    if len(shapes := sorted({x.shape for x in arrays})) > 1:
        raise DataError(
            f"the Dataset's inputs differ in shape: {shapes[0]} and {shapes[1]}. Give a collate "
            "function that pads them"
        )
    return np.stack(arrays)


def resized(rows: Tensor, shape: Sequence[int], fill: float) -> Tensor:
    """Each row cut or filled up to this shape, at the end of each axis."""
    changes = [(0, new - old) for new, old in zip(shape, rows.shape[1:], strict=True)]
    return nn.functional.pad(rows, [n for pair in changes[::-1] for n in pair], value=fill)


def joined(blocks: Sequence[Tensor], fill: float = 0) -> Tensor:
    """Blocks of rows end to end, with the shorter rows filled up."""
    shape = np.max([block.shape[1:] for block in blocks], axis=0).tolist()
    return torch.cat([b if [*b.shape[1:]] == shape else resized(b, shape, fill) for b in blocks])


def padded_targets(rows: Sequence[Any]) -> Array:
    """One array, in which rows of classes that differ in length are filled with `IGNORED`."""
    arrays = list(map(as_array, rows))
    if len({row.shape for row in arrays}) <= 1:
        return np.array(arrays)
    if len({row.ndim for row in arrays}) > 1 or any(row.dtype.kind not in "iu" for row in arrays):
        raise DataError("the targets differ in shape, which only classes of pixels or tokens may")
    return joined([torch.tensor(row[None], dtype=torch.int32) for row in arrays], IGNORED).numpy()


def tensors_of(x: Inputs) -> list[Tensor]:
    """The tensors that the module is given, on the processor."""
    leaves = _leaves(x.collated if isinstance(x, Items) else x)
    return [torch.tensor(leaf) for _, leaf in leaves if isinstance(leaf, np.ndarray)]


def is_compound(value: Any) -> bool:
    """Whether this is several inputs, and not one array."""
    several = isinstance(value, tuple) and not all(map(np.isscalar, value))
    return several or isinstance(value, Mapping)


def map_arrays(function: Callable[[Array], Any], value: Any) -> Any:
    """The same structure, with `function` applied to each array or tensor in it."""
    if isinstance(value, Mapping):
        return {key: map_arrays(function, part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_arrays(function, part) for part in value)
    return function(as_array(value)) if isinstance(value, Tensor | np.ndarray) else value


def as_array(values: Any) -> Array:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def digest(value: Any) -> str:
    """Text that differs whenever the inputs do, provided that they are `transparent`."""

    def of_leaf(leaf: Any) -> str:
        if not isinstance(leaf, np.ndarray) or not transparent(leaf):
            return repr(leaf) if transparent(leaf) else type(leaf).__name__
        content = hashlib.sha256(np.ascontiguousarray(leaf).data)
        return f"{leaf.dtype}{leaf.shape}{content.hexdigest()}"

    return hashlib.sha256(repr([(at, of_leaf(v)) for at, v in _leaves(value)]).encode()).hexdigest()


def transparent(value: Any) -> bool:
    """Whether this holds only arrays, numbers and text, and no object of the user's own."""
    return all(
        leaf.dtype != object if isinstance(leaf, np.ndarray) else leaf is None or np.isscalar(leaf)
        for _, leaf in _leaves(value)
    )


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping | tuple | list):
        for key, part in _parts(value).items():
            yield from _leaves(part, (*path, key))
    else:
        yield path, as_array(value) if isinstance(value, Tensor) else value


def _parts(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    return dict(enumerate(item if isinstance(item, tuple | list) else [item]))


def _part(parts: Mapping[Any, Any], key: Key) -> Any:
    if key not in parts:
        raise DataError(f"an item has no part {key!r}; it has {', '.join(map(repr, parts))}")
    return parts[key]
