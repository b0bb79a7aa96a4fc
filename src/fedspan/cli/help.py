"""What `--help` says of a command's arguments and options.

Typer's own wording changes with its releases, and the newest names Python's types. So the words
come from the annotations of the command's function.
"""

import inspect
from pathlib import Path
from typing import Any, get_args

#: What stands for an option's value, by its type.
_VALUES = {int: "N", float: "NUMBER", Path: "PATH"}


def sections(command: Any) -> dict[str, list[tuple[str, str]]]:
    """How each parameter is typed and what it means, under its heading."""
    declared = inspect.signature(command.callback).parameters
    found: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for parameter in command.params:
        kind, about = get_args(declared[parameter.name].annotation)
        if parameter.param_type_name == "argument":
            found["Arguments"].append((_argument(parameter), about.help))
        else:
            row = _option(parameter, kind), about.help + _default(parameter)
            found.setdefault(about.rich_help_panel or "Options", []).append(row)
    return {heading: rows for heading, rows in found.items() if rows}


def _argument(argument: Any) -> str:
    name: str = argument.name.upper() + ("..." if argument.nargs < 0 else "")
    return name if argument.required else f"[{name}]"


def _option(option: Any, kind: Any) -> str:
    flags = ", ".join([*option.opts, *option.secondary_opts])
    while get_args(kind):  # `list[Path] | None` takes paths
        kind = get_args(kind)[0]
    return flags if option.is_flag else f"{flags} {_VALUES.get(kind, 'TEXT')}"


def _default(option: Any) -> str:
    if option.required:
        return " Required."
    if option.is_flag or option.default is None:
        return ""
    return f" Default: {','.join(option.default) if option.multiple else option.default}."
