"""Reading a codebook, or a site's mapping, into plain JSON."""

import json
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from fedspan.core.errors import SettingError
from fedspan.core.tomlfile import parse_toml
from fedspan.core.types import Json
from fedspan.data.codebook.model import Codebook
from fedspan.data.codebook.redcap import from_redcap
from fedspan.data.tables import read_table

MAX_BYTES = 20 << 20


def read_codebook(given: Json) -> Json:
    """A checked Table Schema, from itself, its file, a Data Package or a REDCap dictionary."""
    if isinstance(given, str | PathLike) and not _is_document(path := Path(given)):
        given = from_redcap(read_table(path))
    content = read_document(given, "codebook")
    match content:
        case {"resources": [{"schema": dict(schema)}]} | {"schema": dict(schema)}:
            content = schema
    Codebook.from_json(content)
    return content


def read_document(given: Json, what: str) -> Json:
    """The content of a JSON or TOML file, or a copy of content that is given as it is."""
    if not isinstance(given, str | PathLike | Mapping):
        raise SettingError(f"the {what} must be a file or its content, not {given!r:.60}")
    try:
        content = given if isinstance(given, Mapping) else _parse(Path(given))
        # TOML has dates.
        return json.loads(json.dumps(content, default=str, allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        name = f"the {what}" if isinstance(given, Mapping) else f"the {what} {given}"
        raise SettingError(f"{name} cannot be read: {error}") from None


def _is_document(path: Path) -> bool:
    with path.open("rb") as file:
        braced = re.match(rb"(\xef\xbb\xbf)?\s*\{", file.read(100))
    return bool(braced) or path.suffix.lower() in (".json", ".toml")


def _parse(path: Path) -> Json:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB, which is the limit")
    if path.suffix.lower() == ".toml":
        return parse_toml(path.read_text(encoding="utf-8-sig"))
    return json.loads(path.read_bytes())
