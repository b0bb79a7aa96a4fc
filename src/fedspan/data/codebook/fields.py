"""One field of a Table Schema, and how a site may write it.

Each property of the standard is applied, or only describes the field. One that cannot be applied
stops an analysis that uses the field, and no other.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from fedspan.core.checks import nearest
from fedspan.core.errors import SettingError, listed
from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.codebook.constraints import LIMITS, TEXT_FORMATS, Constraints, is_usable_pattern
from fedspan.data.codebook.formats import Format

#: What each type of the standard is read as. "any" is left as the file has it.
KINDS = {"number": "number", "integer": "number", "year": "number", "boolean": "boolean"}
KINDS |= {"date": "date", "datetime": "date", "string": "category", "yearmonth": "date"}
KINDS |= {"time": "time", "duration": "duration", "any": "any"}
# These stay text, so that the list 1,2 is not taken for a decimal.
KINDS |= dict.fromkeys(("list", "array", "object", "geopoint", "geojson"), "category")
#: The kinds whose values are in order, so that they can have a range.
MEASURED = ("number", "date", "time", "duration")

_NUMBERS = ("number", "integer", "year")
#: The properties and constraints that only some types have, with those types.
_TYPES_WITH = dict.fromkeys(("decimalChar", "groupChar", "bareNumber"), _NUMBERS) | {
    "trueValues": ("boolean",),
    "falseValues": ("boolean",),
    "categories": tuple(name for name in KINDS if name != "boolean"),
    **dict.fromkeys(("pattern", "minLength", "maxLength"), ("string", "any")),
}
_DESCRIPTIVE = {"title", "description", "example", "unit", "rdfType", "categoriesOrdered"}
_FIELD_KEYS = {"name", "type", "format", "constraints", "categories", "missingValues"}
_FIELD_KEYS |= {"trueValues", "falseValues", "decimalChar", "groupChar", "bareNumber"}
_CONSTRAINTS = {"required", "unique", "enum", "minLength", "maxLength", "pattern", *LIMITS}
#: Other properties are allowed, but these would be taken for rules that are being kept.
_MISPLACED = {*LIMITS, "min", "max", "range", "enum", "levels", "codes", "missing"}
_MAPPING_KEYS = ["name", "codes", "unit", "factor", "offset", "missingValues", "format"]
_MAPPING_KEYS += ["decimalChar", "groupChar", "bareNumber"]


@dataclass(frozen=True)
class Field:
    """One column, as the study knows it."""

    name: str
    type: str = "any"
    title: str = ""
    unit: str = ""
    #: The label of each code, in order. A boolean's labels are "0" and "1".
    levels: Mapping[str, str] = field(default_factory=dict)
    #: The labels that the codebook gives to several codes. In `levels` each has its code added.
    shared_labels: Collection[str] = ()
    gaps: tuple[str, ...] = ()
    format: Format = field(default_factory=Format)
    constraints: Constraints = field(default_factory=Constraints)
    #: The settings that cannot be applied to it, for which no analysis may use it.
    unapplied: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return "category" if self.levels and self.type != "boolean" else KINDS[self.type]

    @property
    def is_text(self) -> bool:
        return self.kind == "category" and not self.levels

    @cached_property
    def codes(self) -> dict[str, str]:
        """The first code of each label, in order."""
        codes: dict[str, str] = {}
        for code, label in self.levels.items():
            codes.setdefault(label, code)
        return codes

    def level_of(self, text: str) -> str | None:
        """The label that a code or a label stands for, in any letter case."""
        if text in self.levels or self.is_text:
            return self.levels.get(text, text)
        if text in self.codes and self.type != "boolean":
            return text
        if self.type != "string" and cells.is_number(number := text.replace(",", ".")):
            text = cells.label(float(number))
        if (label := self._spellings.get(cells.fold(text))) is not None:
            return label
        answer = cells.truth(text) if self.type == "boolean" else None
        if answer is None:
            return None
        # Where 1 and 2 are declared, a 0 is no answer, though the usual words still are.
        recoded = any(map(cells.is_number, self.levels)) and str(int(answer)) in self.codes
        return None if recoded and cells.is_number(text) else str(int(answer))

    def without_levels(self, gaps: Collection[str]) -> tuple[str, ...]:
        """Of the codes for gaps that all fields share, those that are no level of this one."""
        own = {*self._spellings, *map(cells.fold, self.shared_labels)}
        return tuple(code for code in gaps if cells.fold(cells.label(code)) not in own)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """The level that each code and each label stands for, without their letter case."""
        spellings: dict[str, str] = {}
        for code, label in self.levels.items():
            spellings.setdefault(cells.fold(code), label)
        for code, label in self.levels.items() if self.type != "boolean" else ():
            spellings.setdefault(cells.fold(label), label)
            if (bare := label.removesuffix(f" ({code})")) in cells.MISSING_MARKS:
                spellings.setdefault(cells.fold(bare), label)
        return spellings

    @classmethod
    def from_json(cls, stored: Json, gaps: Json) -> Self:
        if not (isinstance(stored, Mapping) and isinstance(stored.get("name"), str)):
            raise SettingError("each of the codebook's fields needs a name")
        where = f"field {stored['name']!r} of the codebook"
        if misplaced := sorted(stored.keys() & _MISPLACED):
            raise SettingError(
                f"{where} has {misplaced[0]!r}: write levels as categories, codes for no value as "
                "missingValues, and a range as constraints with minimum and maximum"
            )
        check_spelling(stored, _FIELD_KEYS | _DESCRIPTIVE, where)
        kind = of_type(stored, "type", str, "any", where)
        if kind not in KINDS:
            raise SettingError(
                f"{where} has the type {kind!r}: use one of {listed(list(KINDS), 7)}"
            )
        rules = of_type(stored, "constraints", Mapping, {}, where)
        check_spelling(rules, _CONSTRAINTS, where)
        written = _format(stored, where)
        unapplied = tuple(_unapplied(stored, rules, kind, written))
        if unapplied or KINDS[kind] not in ("date", "time"):
            written = replace(written, pattern=None)
        if kind == "yearmonth" and written.pattern is None:
            written = replace(written, pattern="%Y-%m")
        labels = _declared_levels(stored, rules, kind, where)
        shared = [] if kind == "boolean" else _repeated(labels.values())
        read = cls(
            cells.label(stored["name"]),
            kind,
            of_type(stored, "title", str, "", where),
            of_type(stored, "unit", str, "", where),
            labels if kind == "boolean" else _level_names(labels, shared),
            shared,
            format=written,
            unapplied=unapplied,
        )
        missing = _gaps(stored.get("missingValues", gaps), where)
        if "missingValues" not in stored:
            missing = read.without_levels(missing)
        elif both := [code for code in missing if cells.label(code) in labels]:
            raise SettingError(f"{where} has {both[0]!r} both as a level and as missing")
        return replace(read, gaps=missing, constraints=_constraints(stored, rules, read, where))


@dataclass(frozen=True)
class FieldMapping:
    """How one site writes a field: value in the codebook's unit = own value × factor + offset."""

    name: str | None = None
    #: The codebook's label for each of the site's codes.
    codes: Mapping[str, str] = field(default_factory=dict)
    factor: float = 1.0
    offset: float = 0.0
    gaps: tuple[str, ...] = ()
    format: Format = field(default_factory=Format)

    @classmethod
    def from_json(cls, stored: Json, target: Field, where: str) -> Self:
        if not isinstance(stored, Mapping) or not stored.keys() <= set(_MAPPING_KEYS):
            raise SettingError(f"{where} may hold only {listed(_MAPPING_KEYS, 10)}")
        given = of_type(stored, "codes", Mapping, {}, where)
        if given and (target.is_text or target.kind not in ("category", "boolean")):
            raise SettingError(f"{where} has codes, but the codebook lists no categories for it")
        codes = {}
        for code, meant in given.items():
            if (label := target.level_of(cells.label(meant))) is None:
                raise SettingError(f"{where} maps a code to {meant!r}, which is none of its levels")
            codes[cells.label(code)] = label
        converts = stored.get("factor") is not None or stored.get("offset") is not None
        unit = of_type(stored, "unit", str, target.unit, where)
        if cells.fold(unit) != cells.fold(target.unit) and not converts:
            raise SettingError(f"{where} is in {unit!r}: give the factor to {target.unit!r}")
        factor = of_type(stored, "factor", int | float, 1.0, where)
        offset = of_type(stored, "offset", int | float, 0.0, where)
        if converts and not (target.kind == "number" and factor and math.isfinite(factor + offset)):
            raise SettingError(
                f"{where} needs a field of numbers, and a finite factor other than 0"
            )
        gaps = _gaps(stored.get("missingValues", []), where)
        if both := [code for code in gaps if code in codes]:
            raise SettingError(f"{where} has {both[0]!r} both as a code and as missing")
        written = _format(stored, where)
        if written != Format() and target.kind not in MEASURED:
            raise SettingError(f"{where} has a format, but its field holds no numbers or dates")
        if unapplied := list(_unapplied(stored, {}, target.type, written)):
            raise SettingError(f"{where} has {unapplied[0]}, which cannot be applied")
        return cls(of_type(stored, "name", str, None, where), codes, factor, offset, gaps, written)


def check_spelling(stored: Json, known: set[str], where: str) -> None:
    """Refuse a key that is close to a known one: the standard would let it pass unused."""
    for key in sorted(stored.keys() - known, key=str):
        if hint := nearest(str(key), known, cutoff=0.8):
            raise SettingError(f"{where} has {key!r}{hint}")


def of_type(stored: Mapping[str, Json], key: str, kind: Any, default: Any, where: str) -> Any:
    if stored.get(key) is None:
        return default
    if not isinstance(stored[key], kind):
        raise SettingError(f"{where} cannot have {stored[key]!r:.60} as its {key}")
    return stored[key]


def _unapplied(stored: Json, rules: Json, kind: str, written: Format) -> Iterator[str]:
    """The settings that a field of this type cannot have, or that cannot be checked."""
    for key, types in _TYPES_WITH.items():
        given = (rules if key in _CONSTRAINTS else stored).get(key)
        # Some programs write the default of bareNumber for every field.
        if kind not in types and given is not None and given is not True:
            yield f"{key!r} with the type {kind!r}"
    yield from (f"the constraint {key!r}" for key in sorted(rules.keys() - _CONSTRAINTS))
    if isinstance(pattern := rules.get("pattern"), str) and not is_usable_pattern(pattern):
        yield f"the pattern {pattern!r:.60}"
    if written.pattern is None or kind in ("geopoint", "geojson"):
        return
    if KINDS[kind] in ("date", "time"):
        try:
            written.check_pattern(KINDS[kind])
        except SettingError:
            yield f"the format {written.pattern!r:.60} (write a pattern such as %d/%m/%Y or %H:%M)"
    elif not (kind == "string" and written.pattern in TEXT_FORMATS):
        yield f"the format {written.pattern!r:.60} with the type {kind!r}"


def _format(stored: Json, where: str) -> Format:
    pattern = of_type(stored, "format", str, "default", where).removeprefix("fmt:")
    decimal, group = (of_type(stored, key, str, "", where) for key in ("decimalChar", "groupChar"))
    if (group and group == decimal) or any(map(str.isdigit, decimal + group)):
        raise SettingError(f"{where} needs two different marks as its decimalChar and groupChar")
    bare = of_type(stored, "bareNumber", bool, None, where)
    given = None if pattern in ("default", "any", "") else pattern
    return Format(given, decimal or None, group or None, bare)


def _declared_levels(stored: Json, rules: Json, kind: str, where: str) -> dict[str, str]:
    if kind != "boolean":
        return _labelled(stored.get("categories", rules.get("enum", [])), where)
    no, yes = (_labelled(stored.get(key, []), where) for key in ("falseValues", "trueValues"))
    if both := sorted(no.keys() & yes.keys()):
        raise SettingError(f"{where} has {both[0]!r} among both its trueValues and falseValues")
    return dict.fromkeys(no, "0") | dict.fromkeys(yes, "1")


def _repeated(labels: Collection[str]) -> list[str]:
    return [label for label, codes in Counter(labels).items() if codes > 1]


def _level_names(labels: Mapping[str, str], shared: Collection[str]) -> dict[str, str]:
    """Each code's label, with the code added where it would pass for another level or a gap."""
    gaps = cells.gap_marks(labels.values())
    return {
        code: f"{label} ({code})" if label in shared or label in gaps else label
        for code, label in labels.items()
    }


def _gaps(entries: Json, where: str) -> tuple[str, ...]:
    """The codes for gaps as they are written: with a groupChar, 9.000 is not 9."""
    _labelled(entries, where)
    values = (entry["value"] if isinstance(entry, Mapping) else entry for entry in entries)
    return tuple(v.strip() if isinstance(v, str) else cells.label(v) for v in values)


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
            for t in (value, value if label in (None, "") else label)
        )
        if labels.setdefault(code, named) != named:
            raise SettingError(f"{where} has two labels for the code {code!r}")
    return labels


def _constraints(stored: Json, rules: Json, read: Field, where: str) -> Constraints:
    limits = {
        key: _limit(rules[key], key, read, where) for key in LIMITS if rules.get(key) is not None
    }
    lows, highs = ([v for k, v in limits.items() if end in k.lower()] for end in ("min", "max"))
    if lows and highs and max(lows) > min(highs):
        raise SettingError(f"{where} has a minimum above its maximum")
    allowed = None
    if "enum" in rules and ("categories" in stored or read.type == "boolean"):
        labels = {code: read.level_of(code) for code in _labelled(rules["enum"], where)}
        if unknown := [code for code, label in labels.items() if label is None]:
            raise SettingError(f"{where} has {unknown[0]!r} in its enum, but not as a level")
        allowed = tuple(filter(None, labels.values()))
    return Constraints(
        of_type(rules, "required", int, 0, where) != 0,
        of_type(rules, "unique", int, 0, where) != 0,
        limits,
        of_type(rules, "minLength", int, None, where),
        of_type(rules, "maxLength", int, None, where),
        None if read.unapplied else of_type(rules, "pattern", str, None, where),
        stored["format"] if stored.get("format") in TEXT_FORMATS else None,
        allowed,
    )


def _limit(given: Json, key: str, read: Field, where: str) -> float:
    """A bound may be written as the field's cells are, or in the standard's default way."""
    kind = KINDS[read.type]
    if kind not in MEASURED:
        raise SettingError(f"{where} has a {key}, so it needs the type number, integer or date")
    if kind == "number" and isinstance(given, int | float):
        return float(given)
    for written in (read.format, Format()):
        if (limit := written.read(kind, str(given).strip())) is not None:
            return limit
    example = {"number": "1.5", "date": "2024-01-31", "time": "14:30:00", "duration": "P30D"}[kind]
    raise SettingError(f"{where} needs a {kind} such as {example} as its {key}, not {given!r:.60}")
