"""A codebook as a site's steward reads it."""

from fedspan.core.errors import SettingError
from fedspan.core.types import Json
from fedspan.data.codebook.fields import KINDS
from fedspan.data.codebook.formats import Format, shown_value
from fedspan.data.codebook.model import Codebook, Field, FieldMapping
from fedspan.data.columns import match_column
from fedspan.report.blocks import Block, Table

_LIMIT_WORDS = {"minimum": "from", "maximum": "to"}
_LIMIT_WORDS |= {"exclusiveMinimum": "above", "exclusiveMaximum": "below"}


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
    return [Table(("Codebook", "Label", "Type", "Values", "Missing", "At this site"), rows)]


def _values(field: Field) -> str:
    levels = (code if code == to else f"{code} = {to}" for code, to in field.levels.items())
    limits = [
        f"{_LIMIT_WORDS[key]} {shown_value(KINDS[field.type], limit)}"
        for key, limit in field.constraints.limits.items()
    ]
    values = " ".join(filter(None, [", ".join(levels), *limits, field.unit]))
    return "; ".join(filter(None, [values, *_format(field.format)]))


def _gaps(field: Field | FieldMapping) -> str:
    return ", ".join(filter(None, field.gaps))


def _format(written: Format) -> list[str]:
    parts = {
        f"written as {written.pattern}": written.pattern,
        f"decimal mark {written.decimal!r}": written.decimal,
        f"digits grouped by {written.group!r}": written.group,
        "text around the number is left out": written.bare is False,
    }
    return [text for text, applies in parts.items() if applies]


def _written(own: FieldMapping) -> str:
    parts = {
        f"called {own.name}": own.name,
        ", ".join(f"{code} is {meant}" for code, meant in own.codes.items()): own.codes,
        f"times {own.factor:g}": own.factor != 1,
        f"plus {own.offset:g}": own.offset != 0,
        f"missing {_gaps(own)}": own.gaps,
    }
    return "; ".join([*(text for text, applies in parts.items() if applies), *_format(own.format)])
