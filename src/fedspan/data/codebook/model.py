"""A codebook: a Frictionless Table Schema with the additions `unit`, `sites` and `redcap`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from fedspan.core.errors import SettingError, listed
from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.codebook.fields import Field, FieldMapping, check_spelling, of_type

__all__ = ["Codebook", "Field", "FieldMapping", "Project", "SiteMapping"]

_KEYS = {"fields", "fieldsMatch", "missingValues", "sites", "redcap"}
_KEYS |= {"primaryKey", "uniqueKeys", "foreignKeys"}
_OF_FIELDS = {"decimalChar", "groupChar", "bareNumber", "trueValues", "falseValues", "constraints"}
_MATCHES = ("exact", "equal", "subset", "superset", "partial")

#: By the name of the field.
SiteMapping = Mapping[str, FieldMapping]


@dataclass(frozen=True)
class Project:
    """What a REDCap dictionary says beyond a Table Schema. Each is by the name of the field."""

    forms: Mapping[str, str]
    #: The branching logic, as REDCap writes it.
    shown_if: Mapping[str, str]

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        parts = [of_type(stored, key, Mapping, {}, "'redcap'") for key in ("forms", "shownIf")]
        if not all(isinstance(text, str) for part in parts for text in part.values()):
            raise SettingError("the codebook's 'redcap' needs a text for each field that it names")
        return cls(*parts)


@dataclass(frozen=True)
class Codebook:
    """The study's fields by name, and how particular sites write them."""

    fields: Mapping[str, Field]
    #: By site, the mappings that the codebook itself holds.
    sites: Mapping[str, SiteMapping] = field(default_factory=dict)
    #: Each set of fields whose values together may not repeat.
    keys: tuple[tuple[str, ...], ...] = ()
    #: The fields that refer to other rows or tables, which is not checked.
    foreign: tuple[str, ...] = ()
    #: Which fields and other columns a file may have, as the standard's `fieldsMatch` says.
    match: str = "subset"
    redcap: Project | None = None

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        where = "the codebook"
        if not (isinstance(stored, Mapping) and isinstance(stored.get("fields") or 0, list)):
            raise SettingError(
                "a codebook needs a list of fields, as a Frictionless Table Schema has"
            )
        check_spelling(stored, _KEYS, where)
        if misplaced := sorted(stored.keys() & _OF_FIELDS):
            raise SettingError(f"{where} has {misplaced[0]!r}, which belongs in each field")
        fields: dict[str, Field] = {}
        for entry in stored["fields"]:
            read = Field.from_json(entry, stored.get("missingValues", []))
            if fields.setdefault(read.name, read) is not read:
                raise SettingError(f"{where} has two fields called {read.name!r}")
        primary = _key(stored.get("primaryKey", []), fields)
        for name in primary:
            required = replace(fields[name].constraints, required=True)
            fields[name] = replace(fields[name], constraints=required)
        unique = [_key(key, fields) for key in of_type(stored, "uniqueKeys", list, [], where)]
        foreign = [
            name
            for key in of_type(stored, "foreignKeys", list, [], where)
            for name in _key(key.get("fields") if isinstance(key, Mapping) else None, fields)
        ]
        if (match := stored.get("fieldsMatch", "subset")) not in _MATCHES:
            raise SettingError(f"{where}'s fieldsMatch must be one of {listed(_MATCHES)}")
        redcap = of_type(stored, "redcap", Mapping, None, where)
        bare = cls(
            fields,
            keys=tuple(filter(None, [primary, *unique])),
            foreign=tuple(foreign),
            match=match,
            redcap=None if redcap is None else Project.from_json(redcap),
        )
        mapped = {
            cells.label(site): bare.mapping(own, f"the mapping of site {site!r}")
            for site, own in of_type(stored, "sites", Mapping, {}, where).items()
        }
        return replace(bare, sites=mapped)

    def mapping(self, stored: Json, where: str = "the mapping") -> SiteMapping:
        if not isinstance(stored, Mapping):
            raise SettingError(f"{where} needs a table for each column that it maps")
        if unknown := [name for name in stored if name not in self.fields]:
            raise SettingError(f"{where} has {unknown[0]!r}, which is no field of the codebook")
        return {
            name: FieldMapping.from_json(own, self.fields[name], f"{name!r} in {where}")
            for name, own in stored.items()
        }

    def forms_of(self, columns: Mapping[str, str]) -> dict[str, str]:
        """The REDCap form of each of a file's columns, given those columns by their fields."""
        forms = self.redcap.forms if self.redcap else {}
        return {
            columns[name]: forms[name] for name in self.fields if name in forms and name in columns
        }

    def field_of(self, column: str) -> Field | None:
        alike = (f for f in self.fields.values() if cells.fold(f.name) == cells.fold(column))
        return self.fields.get(column) or next(alike, None)


def _key(stored: Json, fields: Mapping[str, Field]) -> tuple[str, ...]:
    """The fields of a key. The standard's first version lets one name stand for a list."""
    names = tuple(map(cells.label, stored if isinstance(stored, list) else [stored]))
    if unknown := [name for name in names if name not in fields]:
        raise SettingError(f"the codebook has a key with {unknown[0]!r}, which is no field of it")
    return names
