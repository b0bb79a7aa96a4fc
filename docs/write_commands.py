"""Writes commands.md from the commands' own help. Run it after changing an option."""

from collections import defaultdict
from itertools import chain
from pathlib import Path

import typer

from fedspan.cli.help import sections
from fedspan.cli.main import build_app

INTRODUCTION = """# Commands

`fedspan COMMAND --help` explains each of a command's options. This page lists the commands, and
then the options that several of them share. [write_commands.py](write_commands.py) writes it.

Results go to standard output. Progress, warnings and errors go to standard error. The exit status
is 0 on success, 1 after an error, 2 for a wrong option, 75 when `--once` awaits files, and 130
after Ctrl-C.

An option that is comma-separated may also be repeated. A comma inside brackets stays in its item,
as in `--random "ns(age, df=3)"`, and so does one after a backslash: `--levels "no,yes\\, often"`.

| Command | What it does | Its own options |
|---|---|---|"""
#: An option that so many commands have is explained here, once.
SHARED_BY = 3


def commands(group, prefix=""):
    for name, command in sorted(group.commands.items()):
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def reference():
    found = dict(commands(typer.main.get_command(build_app())))
    arguments, users = {}, defaultdict(list)
    for name, command in found.items():
        rows = sections(command)
        arguments[name] = [typed for typed, _ in rows.pop("Arguments", ())]
        for option in chain(*rows.values()):
            users[option].append(name)
    lines, shared = [INTRODUCTION], defaultdict(list)
    for name, command in found.items():
        own = [
            f"`{typed.split()[0].rstrip(',')}`"
            for (typed, _), names in users.items()
            if name in names and len(names) < SHARED_BY
        ]
        usage = " ".join([name, *arguments[name]])
        lines.append(f"| `{usage}` | {command.short_help} | {' '.join(own)} |")
    for option, names in users.items():
        if len(names) >= SHARED_BY:
            shared[tuple(names)].append(option)
    lines.append("\n## Shared options")
    for names in sorted(shared, key=len, reverse=True):
        lines.append(f"\nFor {', '.join(f'`{name}`' for name in names)}:\n")
        lines += [f"- `{typed}`: {meaning}" for typed, meaning in shared[names]]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("commands.md").write_text(reference())
