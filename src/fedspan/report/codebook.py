"""A codebook as a site's steward reads it."""

import math

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.types import Json
from fedspan.data.codebook.model import Codebook, Field, FieldMapping
from fedspan.data.columns import match_column
from fedspan.report.blocks import Block, Table


def codebook_blocks(stored: Json, site: str, mapping: Json) -> list[Block]:
    """Each field, beside what the codebook or the site's own `mapping` says of this site."""
    codebook = Codebook.from_json(stored)
    own = dict(codebook.sites.get(match_column(codebook.sites, site) or "", {}))
    try:
        own |= codebook.mapping(mapping or {})
    except SettingError as error:
        return [f"This site's mapping does not fit the codebook: {error}."]
    rows = [
        (
            name,
            field.title,
            field.type,
            _values(field),
            _gaps(field),
            _written(own.get(name, FieldMapping())),
        )
        for name, field in codebook.fields.items()
    ]
    return [Table(("Codebook", "Label", "Type", "Values", "Gaps", "At this site"), rows)]


def _values(field: Field) -> str:
    def shown(limit: float) -> str:
        return str(np.datetime64(int(limit), "D")) if field.kind == "date" else f"{limit:.10g}"

    levels = (code if code == to else f"{code} = {to}" for code, to in field.levels.items())
    limits = {"from": field.minimum, "to": field.maximum}
    parts = [f"{word} {shown(limit)}" for word, limit in limits.items() if math.isfinite(limit)]
    return " ".join(filter(None, [", ".join(levels), *parts, field.unit]))


def _gaps(field: Field | FieldMapping) -> str:
    return ", ".join(filter(None, field.gaps))


def _written(own: FieldMapping) -> str:
    parts = [
        own.name and f"called {own.name}",
        ", ".join(f"{code} is {meant}" for code, meant in own.codes.items()),
        f"times {own.factor:g}" * (own.factor != 1),
        f"plus {own.offset:g}" * (own.offset != 0),
        own.gaps and f"gaps {_gaps(own)}",
        own.format and f"dates as {own.format}",
    ]
    return "; ".join(str(part) for part in parts if part)
