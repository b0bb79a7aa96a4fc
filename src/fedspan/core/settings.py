"""Declaring an estimator's setting once, as a field of a dataclass."""

from dataclasses import MISSING, field, fields
from typing import Any


def setting(default: Any, about: str, *, positional: bool = False) -> Any:
    """A field whose `about` is its line in the reference and in the command's help."""
    return field(default=default, kw_only=not positional, metadata={"about": about})


def inherited(base: type, name: str, *, default: Any = MISSING, positional: bool = False) -> Any:
    """A base class's setting, with another default, or to be given by position."""
    (own,) = (each for each in fields(base) if each.name == name)
    value = own.default if default is MISSING else default
    return setting(value, own.metadata["about"], positional=positional)
