"""A command's flags, from the fields of dataclasses.

A command takes a whole group of options as one parameter:

    @grouped()
    def command(table: Table, job: Job, settings: GLMSettings): ...

A field that is `Annotated` for Typer stays as it is. A `setting` gets its flag from its type:

    bool                     --site-effects, or --biases/--no-biases if it is true by default
    a sequence               --features a,b --features c
    a mapping                --reference arm=placebo --reference sex=male
    int, float, str or Path  --max-rounds 20
    a number or text         --ridge 0.5, or --ridge auto
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

import typer

from fedspan.core.errors import SettingError
from fedspan.core.settings import declared

Command = Callable[..., None]


def grouped(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Replace each of a command's dataclass parameters by an option for each of its fields.

    A field keeps its default if it is named in `without`, or if the command itself or an earlier
    group has a parameter of its name.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        taken = {*own, *without}
        spread: list[inspect.Parameter] = []
        groups: dict[str, list[Field[Any]]] = {}
        for name, parameter in own.items():
            group = parameter.annotation
            if isinstance(group, type) and is_dataclass(group):
                offered = [each for each in declared(group) if each.metadata.get("flag", True)]
                groups[name] = [each for each in offered if each.name not in taken]
                taken.update(each.name for each in offered)
                spread += map(_parameter, groups[name])
            else:
                spread.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

        @functools.wraps(command)
        def run(**typed: Any) -> None:
            for name, members in groups.items():
                values = {each.name: _value(each, typed.pop(each.name)) for each in members}
                typed[name] = own[name].annotation(**values)
            command(**typed)

        run.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
        return run

    return decorate


def split_names(texts: list[str] | None) -> list[str]:
    r"""The items of a repeated, comma-separated option.

    A comma stays in its item inside brackets, as in ns(age, df=3), or when it is written as \,
    """
    items: list[str] = []
    for text in texts or []:
        first, *others = text.split(",")
        items.append(first)
        for piece in others:
            last = items[-1]
            if last.endswith("\\") or sum(map(last.count, "([")) > sum(map(last.count, ")]")):
                items[-1] = last.removesuffix("\\") + "," + piece
            else:
                items.append(piece)
    return [item.strip() for item in items if item.strip()]


def _parameter(field: Field[Any]) -> inspect.Parameter:
    annotation = _option(field) if field.metadata else field.type
    default = inspect.Parameter.empty if field.default is MISSING else field.default
    if field.metadata and _container(field) and default is not None:
        default = [default] if isinstance(default, str) else None
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, kind, default=default, annotation=annotation)


def _option(field: Field[Any]) -> Any:
    """A setting as an annotation for Typer."""
    flag, about, kinds = _flag(field), field.metadata["about"], _kinds(field)
    typed_as = kinds[0] if len(kinds) == 1 else str
    if container := _container(field):
        typed_as = list[str]
        if get_origin(container) is Mapping:
            about += " As NAME=VALUE, repeatable."
        else:
            about += " Comma-separated." if field.metadata["commas"] else " Repeatable."
    elif field.default is True and "/" not in flag:
        flag += flag.replace("--", "/--no-")
    return Annotated[typed_as, typer.Option(*flag.split(), help=about)]


def _value(field: Field[Any], typed: Any) -> Any:
    """What a field holds, given what Typer made of its option."""
    if not field.metadata:
        return typed
    if typed is None:
        return field.default
    flag, kinds, container = _flag(field), _kinds(field), _container(field)
    if container is None:
        return typed if len(kinds) == 1 else _converted(flag, typed, kinds)
    if get_origin(container) is Mapping:
        return _pairs(flag, typed)
    texts = split_names(typed) if field.metadata["commas"] else typed
    if len(texts) == 1 and len(kinds) > 1:  # the setting also takes one item alone
        return _converted(flag, texts[0], kinds)
    return [_converted(flag, text, get_args(container)) for text in texts]


def _flag(field: Field[Any]) -> str:
    flag = field.metadata["flag"]
    return flag if isinstance(flag, str) else "--" + field.name.replace("_", "-")


def _kinds(field: Field[Any]) -> list[Any]:
    """The types that a setting can have. If it does not say, that of its default, or text."""
    if field.type is Any or isinstance(field.type, str):
        return [str if field.default is None else type(field.default)]
    members = get_args(field.type) if isinstance(field.type, UnionType) else [field.type]
    return [kind for kind in members if kind is not NoneType]


def _container(field: Field[Any]) -> Any:
    """The sequence or mapping among a setting's types, if there is one."""
    return next((kind for kind in _kinds(field) if get_origin(kind)), None)


def _converted(flag: str, text: str, kinds: Collection[Any]) -> Any:
    """The text as a number, if it is one and the setting takes one."""
    for kind in (int, float):
        if kind in kinds:
            with suppress(ValueError):
                return kind(text)
    if str in kinds or Any in kinds:
        return text
    raise SettingError(f"{flag} takes numbers, not {text!r}")


def _pairs(flag: str, texts: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise SettingError(f"{flag} takes NAME=VALUE, not {text!r}")
        if pairs.setdefault(name, value) != value:
            raise SettingError(f"{flag} gives two values for {name!r}: choose one")
    return pairs
