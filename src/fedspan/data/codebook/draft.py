"""A first codebook from what the sites' files hold, for a person to complete."""

from collections.abc import Sequence

from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.levels import is_yes_no
from fedspan.data.schema import Column, Schema


def draft_codebook(schema: Schema, findings: Sequence[Json]) -> Json:
    """It holds no range, since the least and greatest values are single people's."""
    columns = [*schema.columns, *filter(None, [schema.target])]
    fields = [_field(c, [f for f in findings if f["column"] == c.name]) for c in columns]
    return {"$schema": "https://datapackage.org/profiles/2.0/tableschema.json", "fields": fields}


def _field(column: Column, findings: Sequence[Json]) -> Json:
    field: Json = {"name": column.name, "title": "", "type": "number"}
    levels = column.levels or column.two_codes
    if is_yes_no(levels):
        field["type"] = "boolean"
    elif levels and all(_is_whole(level) for level in levels):
        field["type"] = "integer"
        field["categories"] = [{"value": int(level), "label": level} for level in levels]
    elif levels:
        field |= {"type": "string", "categories": list(levels)}
    elif column.dates:
        field["type"] = "date"
    else:
        field["unit"] = ""
    if codes := [found["code"] for found in findings if found["code"]]:
        field["missingValues"] = ["", *codes]
    if findings:
        field["description"] = "To check: " + "; ".join(found["text"] for found in findings)
    return field


def _is_whole(level: str) -> bool:
    return cells.is_number(level) and level == cells.label(float(level)) and "." not in level
