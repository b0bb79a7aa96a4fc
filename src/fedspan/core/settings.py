"""Declaring an estimator's setting once, as a field of a dataclass.

The constructor, the checks, the docstring, the command's flags and a plan's keys all follow from
the fields. A module of settings imports nothing heavy, so that `fedspan --help` is quick.
"""

import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import partial
from os import PathLike
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args

from fedspan.core.checks import check_choice, check_integer, check_number

if TYPE_CHECKING:
    from fedspan.core.engine import Engine

#: Given a setting's name and value, it raises if the value is wrong.
Check = Callable[[str, Any], object]


def setting(
    default: Any,
    about: str,
    check: Check | None = None,
    *,
    positional: bool = False,
    flag: str | bool = True,
    commas: bool = True,
) -> Any:
    """A field of a class of settings.

    Args:
        about: Its line in the reference and in the command's help.
        check: What a value must meet. None passes, if the field's type allows it.
        positional: Whether the constructor also takes it by position.
        flag: The command's flag, or several with spaces between, if that is not its name. False
            means that it has none.
        commas: Whether the command splits a list at commas, beside taking a repeated flag.
    """
    metadata = {"about": about, "check": check, "flag": flag, "commas": commas}
    return field(default=default, kw_only=not positional, metadata=metadata)


def inherited(base: type, name: str, *, default: Any = MISSING, positional: bool = False) -> Any:
    """A base class's setting, with another default, or to be given by position."""
    (own,) = (each for each in fields(base) if each.name == name)
    value = own.default if default is MISSING else default
    return setting(value, **own.metadata, positional=positional)


def one_of(*choices: str) -> Check:
    return partial(check_choice, choices=choices)


def whole_number(minimum: int = 1) -> Check:
    return partial(check_integer, minimum=minimum)


def number(**bounds: float) -> Check:
    """A finite number within `check_number`'s bounds."""
    return lambda name, value: check_number(name, value, **bounds)


def declared(kind: type) -> list[Field[Any]]:
    """A dataclass's fields in the order for a reader: its own, and then those of each base."""
    names = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    return sorted(fields(kind), key=lambda each: names.index(each.name))


@dataclass(eq=False, repr=False, kw_only=True)
class Settings:
    """The settings that every estimator has."""

    engine: "str | Engine" = setting("local", "Where the sites run: local, ray or flower.")
    random_state: Any = setting(0, "The seed of every random choice.", flag="--seed")
    checkpoint: str | PathLike[str] | None = setting(
        None, "A folder in which `fit` saves its progress, and from which it resumes.", flag=False
    )
    progress: bool = setting(False, "Show a progress bar.", flag=False)

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Give an estimator's docstring the settings that it inherits."""
        super().__init_subclass__(**keywords)
        adds_settings = any(isinstance(value, Field) for value in vars(cls).values())
        if cls.__doc__ and not adds_settings:
            cls.__doc__ = _with_arguments(inspect.cleandoc(cls.__doc__), declared(cls))

    def _check_settings(self) -> None:
        """Raise for a setting that is wrong. A subclass adds the rules between its settings."""
        for each in fields(self):
            check, value = each.metadata.get("check"), vars(self)[each.name]
            if check and not (value is None and NoneType in get_args(each.type)):
                check(each.name, value)


def _with_arguments(docstring: str, settings: list[Field[Any]]) -> str:
    """The docstring with an Args section before its other sections."""
    lines = [
        textwrap.fill(f"    {each.name}: {each.metadata['about']}", 96, subsequent_indent=" " * 8)
        for each in settings
        if "about" in each.metadata
    ]
    prose, *sections = re.split(r"\n\n(?=\w+:\n)", docstring)
    return "\n\n".join([prose, "\n".join(["Args:", *lines]), *sections])
