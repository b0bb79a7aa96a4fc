"""Writes commands.md from the command's own help. Run it after changing an option."""

from pathlib import Path

import typer

from fedspan.cli.main import build_app

INTRODUCTION = """# Command reference

Results go to standard output; progress, warnings and errors go to standard error. The exit
status is 0 on success, 1 after an error, 2 for a wrong option, 75 when `--once` awaits files, and
130 after Ctrl-C.
`fedspan --version` prints the version.

An option that is comma-separated may also be repeated. A comma inside brackets stays in its item,
as in `--random "ns(age, df=3)"`, and so does one after a backslash: `--levels "no,yes\\, often"`.

This page is written by [write_commands.py](write_commands.py).
"""


def option_row(option):
    shown = option.default not in (None, False) and not option.is_flag
    value = ",".join(option.default) if shown and option.multiple else option.default
    default = f"`{getattr(value, 'value', value)}`" if shown else ""
    flags = ", ".join(f"`{flag}`" for flag in [*option.opts, *option.secondary_opts])
    return f"| {flags} | {'required' if option.required else default} | {option.help or ''} |"


def describe(name, command):
    if hasattr(command, "commands"):
        for child in sorted(command.commands):
            yield from describe(f"{name} {child}", command.commands[child])
        return
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    usage = [name] + [p.name.upper() + "..." * (p.nargs < 0) for p in arguments]
    yield f"\n## `{' '.join(usage)}`\n\n{' '.join(command.help.split())}\n"
    yield "| Option | Default | Meaning |\n|---|---|---|"
    yield from (option_row(p) for p in command.params if p.param_type_name == "option")


def reference():
    lines = describe("fedspan", typer.main.get_command(build_app()))
    return INTRODUCTION + "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("commands.md").write_text(reference())
