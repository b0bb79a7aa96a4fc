"""Algorithms and their settings as JSON, so that a fresh process can run their steps.

This is for requests to sites, which rebuild them through their `Scope`. Run folders never use it.
"""

import dataclasses
import importlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, reduce
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.types import Json

#: The only code of fedspan's own that a plan or a saved run may name as a `Factory`.
LISTED_FACTORIES = (
    "fedspan.neural:CNN",
    "fedspan.neural:MLP",
    "fedspan.neural:LSTM",
    "fedspan.neural:CropAndFlip",
)

_allowed: ContextVar[set[str] | None] = ContextVar("allowed", default=None)


class NotAllowed(SettingError):
    """A name lies in a package that the site has not allowed."""


@dataclasses.dataclass(frozen=True)
class Factory:
    """The user's code by its name, so that a real site can import it and build its own copy.

    Args:
        name: A function or class, as "package.module:function".
        arguments: The keywords to call it with, as JSON.

    Examples:
        >>> fedspan.Factory("fractions:Fraction", {"numerator": 3, "denominator": 6}).built
        Fraction(1, 2)
    """

    name: str
    arguments: Mapping[str, Json] = dataclasses.field(default_factory=dict)

    @cached_property
    def built(self) -> Any:
        return import_name(self.name)(**self.arguments)


def check_permitted(name: str, allow: Collection[str]) -> None:
    """Refuse code that is neither a listed factory nor from a package that the site allows."""
    package = re.split("[.:]", name)[0]
    if name in LISTED_FACTORIES or (package in allow and package != "fedspan"):
        return
    if package == "fedspan":
        raise SettingError(
            f"{name!r} is not among the factories that a site runs: {', '.join(LISTED_FACTORIES)}"
        )
    raise NotAllowed(
        f"{name!r} is code from outside fedspan: a site runs it only with --allow {package}"
    )


def resolve(value: Any) -> Any:
    """The object behind a `Factory`, built once; any other value as it is."""
    return value.built if isinstance(value, Factory) else value


@contextmanager
def only_from(packages: Collection[str] | None) -> Iterator[None]:
    """Limit `import_name` to the listed factories and these packages. None sets no limit."""
    token = _allowed.set(None if packages is None else set(packages))
    try:
        yield
    finally:
        _allowed.reset(token)


def import_name(name: str) -> Any:
    """The object that a name such as "package.module:function" stands for."""
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise SettingError(f"{name!r} is not of the form package.module:function")
    if (allowed := _allowed.get()) is not None:
        check_permitted(name, allowed)
    try:
        found = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise SettingError(f"cannot import {name!r}: {error}") from None
    if allowed is not None and name not in LISTED_FACTORIES:
        # A module's own imports are among its attributes, so a name can lead out of its package.
        home = getattr(found, "__module__", None) or "builtins"
        check_permitted(f"{home}:{attribute.rpartition('.')[2]}", allowed)
    return found


def import_path(kind: type) -> str:
    """The name by which `import_name` finds a class."""
    return f"{kind.__module__}:{kind.__qualname__}"


def class_id(kind: type) -> str:
    """A class's name in a study's requests. For fedspan's own it says nothing of their files."""
    return kind.__qualname__ if kind.__module__.startswith("fedspan.") else import_path(kind)


def to_json(value: Any, name: Callable[[type], str] = import_path) -> Json:
    """Describe a value made of dataclasses, containers, scalars and small arrays.

    `name` names each dataclass: `class_id` for a `Scope` to rebuild, which imports nothing.
    """
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return {"array": value.ravel().tolist(), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, list):
        return [to_json(item, name) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [to_json(item, name) for item in value]}
    if isinstance(value, Mapping):
        return {"items": [[to_json(key, name), to_json(item, name)] for key, item in value.items()]}
    kind = type(value)
    importable = kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__
    if not (dataclasses.is_dataclass(kind) and importable):
        raise SettingError(
            f"a live {kind.__name__} cannot be sent to a real site: give it as "
            'fedspan.Factory("package.module:function", arguments)'
        )
    given = [field.name for field in dataclasses.fields(kind) if field.init]
    return {"dataclass": name(kind), "fields": {f: to_json(getattr(value, f), name) for f in given}}


def from_json(described: Json, build: Callable[[str, Json], Any] | None = None) -> Any:
    """The inverse of `to_json`. `build` makes each dataclass from its name and described fields."""
    match described:
        case list():
            return [from_json(item, build) for item in described]
        case {"array": values, "dtype": dtype, "shape": shape}:
            return np.array(values, dtype).reshape(shape)
        case {"path": path}:
            return Path(path)
        case {"tuple": items}:
            return tuple(from_json(item, build) for item in items)
        case {"items": items}:
            return {from_json(key, build): from_json(item, build) for key, item in items}
        case {"dataclass": name, "fields": fields}:
            return (build or _imported)(name, fields)
    return described


def _imported(name: str, fields: Json) -> Any:
    kind: Any = import_name(name)
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise SettingError(f"{name!r} is not a dataclass")
    return kind(**{key: from_json(item) for key, item in fields.items()})
