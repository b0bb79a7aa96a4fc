"""Reading a codebook, or a site's mapping, into plain JSON."""

import json
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from fedspan.core.errors import SettingError, warn
from fedspan.core.tomlfile import parse_toml
from fedspan.core.types import Json
from fedspan.data.codebook.fields import of_type
from fedspan.data.codebook.model import Codebook
from fedspan.data.codebook.redcap import from_redcap
from fedspan.data.tables import read_table

MAX_BYTES = 20 << 20
#: The properties of a Table Dialect that change what is read, with the values that need no telling.
_USUAL_DIALECT: dict[str, tuple[Json, ...]] = {
    "delimiter": (",", ";", "\t", "|"),
    "header": (True,),
    "headerRows": ([1],),
    "commentRows": ([],),
    "commentChar": (),
    "quoteChar": ('"',),
    "doubleQuote": (True,),
    "escapeChar": (),
    "sheetNumber": (1,),
    "sheetName": (),
}


def read_codebook(given: Json) -> Json:
    """A checked Table Schema, from itself, its file, a Data Package or a REDCap dictionary."""
    if isinstance(given, str | PathLike) and not _is_document(path := Path(given)):
        given = from_redcap(read_table(path))
    content = read_document(given, "codebook")
    match content:
        case {"resources": [{"schema": dict()} as resource]} | ({"schema": dict()} as resource):
            content = _schema_of(resource)
    Codebook.from_json(content)
    return content


def _schema_of(resource: Json) -> Json:
    """A Data Resource's schema. The rest describes one file, and each site has its own."""
    schema, dialect = resource["schema"], resource.get("dialect") or {}
    if not isinstance(dialect, Mapping):
        raise SettingError("the codebook's dialect must stand in the codebook, and not in a file")
    for key, value in dialect.items():
        if key in _USUAL_DIALECT and value not in _USUAL_DIALECT[key]:
            raise SettingError(
                f"the codebook's dialect has {value!r:.60} as its {key}, which cannot be applied: "
                "remove that, and give files with one row of names (--separator names a separator)"
            )
    if not re.fullmatch(
        "utf-?8(-sig)?|(us-)?ascii", str(resource.get("encoding", "utf-8")).lower()
    ):
        warn(f"the codebook's encoding {resource['encoding']!r} applies only as --encoding")
    if (null := dialect.get("nullSequence")) is None:
        return schema
    # A field's own list replaces the schema's, so each needs it.
    for part in (schema, *of_type(schema, "fields", list, [], "the codebook")):
        if part is schema or (isinstance(part, dict) and "missingValues" in part):
            part["missingValues"] = [
                *of_type(part, "missingValues", list, [], "the codebook"),
                null,
            ]
    return schema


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
