"""Which fedspan made a run, when, and by what command."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date

VERSION = "0.2.0"

#: The commands that are running, the innermost last.
_commands: list[str | None] = [None]


def command_line(arguments: Sequence[str]) -> str:
    """The command as it could be typed again, less any password in an address."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["fedspan", *map(without_password, arguments)])


def without_password(address: str) -> str:
    """The address less its password, whatever signs that holds, and less a secret in its query."""
    # One slash is left of the two if the address was taken for a path.
    address = re.sub(r"(?s)(://?[^/:]*):.*@", r"\1@", address)
    return re.sub(r"(?is)(://[^?]*)\?.*(pass|secret|token|sig|key).*", r"\1", address)


@contextmanager
def running(command: str | None) -> Iterator[None]:
    """Record this command in the runs that are made within the block."""
    _commands.append(command)
    try:
        yield
    finally:
        _commands.pop()


def current() -> dict[str, str | None]:
    """The version, today's date and the command, which is None for a fit started from Python."""
    today = date.today().isoformat()
    return {"version": VERSION, "date": today, "command": _commands[-1]}
