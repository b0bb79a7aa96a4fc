"""TOML from a user, within limits of size and depth."""

import re
import tomllib
from pathlib import Path

from fedspan.core.errors import SettingError
from fedspan.core.types import Json

MAX_BYTES = 1 << 20
MAX_DEPTH = 30
#: Looked for first, since tomllib's time and memory grow with the square of a dotted key's parts.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH + 1}}}"""
)
#: The keys whose values are paths, in a study file or an experiment file.
_PATHS = ("folder", "keys", "codebook", "path", "glove")
_BACKSLASH = (
    r"between double quotes a backslash begins an escape, such as \n for a new line. Write a "
    r"path between single quotes, as 'C:\study\new', or with forward slashes"
)
_TOO_DEEP = f"lists or tables are nested too deeply: the limit is {MAX_DEPTH} levels"


def read_toml(path: Path, what: str) -> dict[str, Json]:
    """The content of a TOML file. `what` names it in messages, such as "a study file"."""
    if path.stat().st_size > MAX_BYTES:
        raise SettingError(f"{path}: {what} is at most {MAX_BYTES >> 20} MiB")
    try:
        return parse_toml(text := path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise SettingError(f"{path}: {what} is TOML, saved as UTF-8") from None
    except SettingError as error:
        raise SettingError(f"{path}: its {error}") from None
    except ValueError as error:
        # tomllib names no backslash if the path goes on as \Users does, or ends in one.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        advice = f": {_BACKSLASH}" if re.search(r'"[^"]*\\', line) else ""
        raise SettingError(f"{path} is not valid TOML: {error}{advice}") from None


def parse_toml(text: str) -> dict[str, Json]:
    """The content of TOML text. Too deep is a `SettingError`, and invalid is tomllib's own."""
    if _LONG_KEY.search(text):
        raise SettingError(_TOO_DEEP)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise SettingError(_TOO_DEEP) from None
    level: list[Json] = [document]
    for _ in range(MAX_DEPTH + 1):
        for table in level:
            if isinstance(table, dict):
                _check_paths(table)
        inside = (part.values() if isinstance(part, dict) else part for part in level)
        level = [value for values in inside for value in values if isinstance(value, dict | list)]
    if level:
        raise SettingError(_TOO_DEEP)
    return document


def _check_paths(table: dict[str, Json]) -> None:
    r"""Refuse a path such as "D:\new", which is valid TOML and holds a line break."""
    for key in _PATHS:
        if isinstance(path := table.get(key), str) and re.search(r"[\0-\x1f]", path):
            raise SettingError(f"`{key}` holds a control character: {_BACKSLASH}")
