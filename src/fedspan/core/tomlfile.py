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
_TOO_DEEP = f"lists or tables are nested too deeply: the limit is {MAX_DEPTH} levels"


def read_toml(path: Path, what: str) -> dict[str, Json]:
    """The content of a TOML file. `what` names it in messages, such as "a study file"."""
    if path.stat().st_size > MAX_BYTES:
        raise SettingError(f"{path}: {what} is at most {MAX_BYTES >> 20} MiB")
    try:
        return parse_toml(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise SettingError(f"{path}: {what} is TOML, saved as UTF-8") from None
    except SettingError as error:
        raise SettingError(f"{path}: its {error}") from None
    except ValueError as error:
        raise SettingError(f"{path} is not valid TOML: {error}") from None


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
        inside = (part.values() if isinstance(part, dict) else part for part in level)
        level = [value for values in inside for value in values if isinstance(value, dict | list)]
    if level:
        raise SettingError(_TOO_DEEP)
    return document
