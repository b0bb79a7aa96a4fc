"""A codebook, as a Frictionless Table Schema with two additions: `unit`, and `sites`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from fedspan.core.checks import nearest
from fedspan.core.errors import SettingError, listed
from fedspan.core.types import Json
from fedspan.data import cells, dates

#: What each type of the standard is read as. None is left as the file has it.
KINDS = {"number": "number", "integer": "number", "year": "number", "boolean": "boolean"}
KINDS |= {"date": "date", "datetime": "date", "string": "category"}
KINDS |= dict.fromkeys(("any", "time", "yearmonth", "duration", "list", "array", "object"), "any")
KINDS |= dict.fromkeys(("geopoint", "geojson"), "any")

_FIELD_KEYS = {"name", "title", "description", "example", "type", "format", "unit", "rdfType"}
_FIELD_KEYS |= {"constraints", "categories", "categoriesOrdered", "missingValues", "bareNumber"}
_FIELD_KEYS |= {"trueValues", "falseValues", "decimalChar", "groupChar"}
#: Other properties are allowed, but these would be taken for rules that are being kept.
_MISPLACED = {"minimum", "maximum", "min", "max", "range", "enum", "levels", "codes", "missing"}
_CONSTRAINTS = {"required", "unique", "minimum", "maximum", "enum", "minLength", "maxLength"}
_CONSTRAINTS |= {"exclusiveMinimum", "exclusiveMaximum", "pattern", "jsonSchema"}
_MAPPING_KEYS = ("name", "codes", "unit", "factor", "offset", "missingValues", "format")


@dataclass(frozen=True)
class Field:
    """One column, as the study knows it."""

    name: str
    type: str = "any"
    title: str = ""
    unit: str = ""
    #: The label of each code, in order. A boolean's labels are "0" and "1".
    levels: Mapping[str, str] = field(default_factory=dict)
    gaps: tuple[str, ...] = ()
    minimum: float = -math.inf
    maximum: float = math.inf
    required: bool = False
    unique: bool = False
    #: A pattern for dates, and a decimal mark.
    format: str | None = None
    decimal: str | None = None

    @property
    def kind(self) -> str:
        return "category" if self.levels and self.type != "boolean" else KINDS[self.type]

    @property
    def is_text(self) -> bool:
        return self.kind == "category" and not self.levels

    @property
    def codes(self) -> dict[str, str]:
        """The first code of each label, in order."""
        codes: dict[str, str] = {}
        for code, label in self.levels.items():
            codes.setdefault(label, code)
        return codes

    @classmethod
    def from_json(cls, stored: Json, gaps: Json) -> Self:
        if not (isinstance(stored, Mapping) and isinstance(stored.get("name"), str)):
            raise SettingError("each of the codebook's fields needs a name")
        where = f"field {stored['name']!r} of the codebook"
        if misplaced := sorted(stored.keys() & _MISPLACED):
            raise SettingError(
                f"{where} has {misplaced[0]!r}: write levels as categories, codes for gaps as "
                "missingValues, and a range as constraints with minimum and maximum"
            )
        _check_spelling(stored, _FIELD_KEYS, where)
        kind = _of_type(stored, "type", str, "any", where)
        if kind not in KINDS:
            raise SettingError(
                f"{where} has the type {kind!r}: use one of {listed(list(KINDS), 7)}"
            )
        rules = _of_type(stored, "constraints", Mapping, {}, where)
        _check_spelling(rules, _CONSTRAINTS, where)
        levels = _labelled(stored.get("categories", rules.get("enum", [])), where)
        if kind == "boolean":
            said = {"falseValues": "0", "trueValues": "1"}
            levels = {
                c: to for key, to in said.items() for c in _labelled(stored.get(key, []), where)
            }
        missing = tuple(_labelled(stored.get("missingValues", gaps), where))
        if both := [code for code in missing if code in levels]:
            if "missingValues" in stored:
                raise SettingError(f"{where} has {both[0]!r} both as a level and as a gap")
            missing = tuple(code for code in missing if code not in levels)
        low = _limit(rules, "minimum", kind, -math.inf, where)
        high = _limit(rules, "maximum", kind, math.inf, where)
        if low > high:
            raise SettingError(f"{where} has a minimum above its maximum")
        return cls(
            cells.label(stored["name"]),
            kind,
            _of_type(stored, "title", str, "", where),
            _of_type(stored, "unit", str, "", where),
            levels,
            missing,
            low,
            high,
            bool(rules.get("required")),
            bool(rules.get("unique")),
            _pattern(stored, where) if KINDS[kind] == "date" else None,
            _of_type(stored, "decimalChar", str, None, where),
        )


@dataclass(frozen=True)
class FieldMapping:
    """How one site writes a field: value in the codebook's unit = own value × factor + offset."""

    name: str | None = None
    #: The codebook's code or label for each of the site's codes.
    codes: Mapping[str, str] = field(default_factory=dict)
    factor: float = 1.0
    offset: float = 0.0
    gaps: tuple[str, ...] = ()
    format: str | None = None

    @classmethod
    def from_json(cls, stored: Json, target: Field, where: str) -> Self:
        if not isinstance(stored, Mapping) or not stored.keys() <= set(_MAPPING_KEYS):
            raise SettingError(f"{where} may hold only {listed(_MAPPING_KEYS)}")
        given = _of_type(stored, "codes", Mapping, {}, where)
        codes = {cells.label(code): cells.label(meant) for code, meant in given.items()}
        if codes and (target.is_text or target.kind not in ("category", "boolean")):
            raise SettingError(f"{where} has codes, but the codebook lists no categories for it")
        if unknown := [meant for meant in codes.values() if level_of(target, meant) is None]:
            raise SettingError(
                f"{where} maps a code to {unknown[0]!r}, which is none of its levels"
            )
        converts = stored.get("factor") is not None or stored.get("offset") is not None
        unit = _of_type(stored, "unit", str, target.unit, where)
        if cells.fold(unit) != cells.fold(target.unit) and not converts:
            raise SettingError(f"{where} is in {unit!r}: give the factor to {target.unit!r}")
        factor = _of_type(stored, "factor", int | float, 1.0, where)
        offset = _of_type(stored, "offset", int | float, 0.0, where)
        if converts and not (target.kind == "number" and factor and math.isfinite(factor + offset)):
            raise SettingError(
                f"{where} needs a field of numbers, and a finite factor other than 0"
            )
        gaps = tuple(_labelled(stored.get("missingValues", []), where))
        name = _of_type(stored, "name", str, None, where)
        return cls(name, codes, factor, offset, gaps, _pattern(stored, where))


#: By the name of the field.
SiteMapping = Mapping[str, FieldMapping]


@dataclass(frozen=True)
class Codebook:
    """The study's fields by name, and how particular sites write them."""

    fields: Mapping[str, Field]
    #: By site, the mappings that the codebook itself holds.
    sites: Mapping[str, SiteMapping] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        if not (isinstance(stored, Mapping) and isinstance(stored.get("fields") or 0, list)):
            raise SettingError(
                "a codebook needs a list of fields, as a Frictionless Table Schema has"
            )
        _check_spelling(stored, {"fields", "fieldsMatch", "missingValues", "sites"}, "the codebook")
        fields: dict[str, Field] = {}
        for entry in stored["fields"]:
            read = Field.from_json(entry, stored.get("missingValues", []))
            if fields.setdefault(read.name, read) is not read:
                raise SettingError(f"the codebook has two fields called {read.name!r}")
        bare = cls(fields)
        sites = _of_type(stored, "sites", Mapping, {}, "the codebook")
        mapped = {
            cells.label(s): bare.mapping(own, f"the mapping of site {s!r}")
            for s, own in sites.items()
        }
        return cls(fields, mapped)

    def mapping(self, stored: Json, where: str = "the mapping") -> SiteMapping:
        if not isinstance(stored, Mapping):
            raise SettingError(f"{where} needs a table for each column that it maps")
        if unknown := [name for name in stored if name not in self.fields]:
            raise SettingError(f"{where} has {unknown[0]!r}, which is no field of the codebook")
        return {
            name: FieldMapping.from_json(own, self.fields[name], f"{name!r} in {where}")
            for name, own in stored.items()
        }

    def field_of(self, column: str) -> Field | None:
        alike = (f for f in self.fields.values() if cells.fold(f.name) == cells.fold(column))
        return self.fields.get(column) or next(alike, None)


def _check_spelling(stored: Json, known: set[str], where: str) -> None:
    """Refuse a key that is close to a known one: the standard would let it pass unused."""
    for key in sorted(stored.keys() - known, key=str):
        if hint := nearest(str(key), known, cutoff=0.8):
            raise SettingError(f"{where} has {key!r}{hint}")


def level_of(target: Field, text: str) -> str | None:
    """The label that a code or a label stands for, in any letter case."""
    if text in target.levels or target.is_text:
        return target.levels.get(text, text)
    if text in target.levels.values():
        return text
    if target.type != "string" and cells.is_number(number := text.replace(",", ".")):
        text = cells.label(float(number))
    for code, label in target.levels.items():
        if cells.fold(text) in (cells.fold(code), cells.fold(label)):
            return label
    answer = cells.truth(text) if target.type == "boolean" else None
    return None if answer is None else str(int(answer))


def _of_type(stored: Mapping[str, Json], key: str, kind: Any, default: Any, where: str) -> Any:
    if stored.get(key) is None:
        return default
    if not isinstance(stored[key], kind):
        raise SettingError(f"{where} cannot have {stored[key]!r:.60} as its {key}")
    return stored[key]


def _labelled(entries: Json, where: str) -> dict[str, str]:
    """Labels by code, from a list of values or of objects with a value and a label."""
    if not isinstance(entries, list):
        raise SettingError(f"{where} needs a list in place of {entries!r:.60}")
    labels: dict[str, str] = {}
    pairs = [
        (e.get("value"), e.get("label")) if isinstance(e, Mapping) else (e, None) for e in entries
    ]
    kept = cells.number_codes([value for value, _ in pairs if isinstance(value, str)])
    for entry, (value, label) in zip(entries, pairs, strict=True):
        if not isinstance(value, str | int | float):
            raise SettingError(f"{where} lists {entry!r:.60}, which has no value")
        code, named = (
            t if isinstance(t, str) and t in kept else cells.label(t)
            for t in (value, label or value)
        )
        if labels.setdefault(code, named) != named:
            raise SettingError(f"{where} has two labels for the code {code!r}")
    return labels


def _limit(rules: Mapping[str, Json], key: str, kind: str, default: float, where: str) -> float:
    exclusive = rules.get(f"exclusive{key.capitalize()}")
    if (given := rules.get(key, exclusive)) is None:
        return default
    text = cells.label(given)
    number = float(text) if cells.is_number(text) else None
    if (limit := dates.parse(text) if KINDS[kind] == "date" else number) is None:
        wanted = "a date such as 2024-01-31" if KINDS[kind] == "date" else "a number such as 1.5"
        raise SettingError(f"{where} needs {wanted} as its {key}, not {given!r:.60}")
    if KINDS[kind] not in ("number", "date"):
        raise SettingError(f"{where} has a {key}, so it needs the type number, integer or date")
    return limit if key in rules else math.nextafter(limit, -default)


def _pattern(stored: Mapping[str, Json], where: str) -> str | None:
    pattern: str = _of_type(stored, "format", str, "default", where).removeprefix("fmt:")
    if pattern in ("default", "any"):
        return None
    dates.DateFormat.of(pattern)
    return pattern
