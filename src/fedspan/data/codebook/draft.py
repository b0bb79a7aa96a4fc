"""A first codebook from what the sites' files hold, for a person to complete."""

from collections.abc import Sequence

from fedspan.core.release import OTHER_LEVELS
from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.levels import is_yes_no
from fedspan.data.schema import Column, Schema


def draft_codebook(schema: Schema) -> Json:
    """A Table Schema for these columns. It has no range, whose ends would be single people's."""
    fields = list(map(_field, [*schema.columns, *filter(None, [schema.target])]))
    return {"$schema": "https://datapackage.org/profiles/2.0/tableschema.json", "fields": fields}


def with_findings(draft: Json, findings: Sequence[Json]) -> Json:
    """The draft with the checks' findings added. The stored draft goes to every site without."""
    fields = [dict(field) for field in draft["fields"]]
    for field in fields:
        own = [found for found in findings if found["column"] == field["name"]]
        if codes := [found["code"] for found in own if found["code"]]:
            field["missingValues"] = ["", *codes]
        if own:
            field["description"] = "To check: " + "; ".join(found["text"] for found in own)
    return draft | {"fields": fields}


def _field(column: Column) -> Json:
    field: Json = {"name": column.name, "title": "", "type": "number"}
    levels = [level for level in column.levels if level != OTHER_LEVELS] or column.two_codes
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
    return field


def _is_whole(level: str) -> bool:
    return cells.is_number(level) and level == cells.label(float(level)) and "." not in level
