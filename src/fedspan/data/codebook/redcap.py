"""REDCap's data dictionary, as a Table Schema with its forms and branching logic added."""

import html
import re
from collections.abc import Iterator, Mapping
from itertools import groupby

from fedspan.core.errors import SettingError
from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.codebook.redcap_export import box_name
from fedspan.data.tables import Table

#: How each column's heading starts, without its punctuation, in a download and through the API.
_HEADINGS = {
    "name": ("variablefieldname", "fieldname"),
    "form": ("formname",),
    "type": ("fieldtype",),
    "label": ("fieldlabel",),
    "choices": ("choices", "selectchoices"),
    "note": ("fieldnote",),
    "validation": ("textvalidationtype",),
    "minimum": ("textvalidationmin",),
    "maximum": ("textvalidationmax",),
    "logic": ("branchinglogic",),
    "required": ("requiredfield",),
}
_TYPES = {"yesno": "boolean", "truefalse": "boolean", "calc": "number", "slider": "integer"}
_VALIDATIONS = {"integer": "integer", "number": "number", "datetime": "datetime", "date": "date"}
_VALIDATIONS |= {"time": "time"}
#: The choices of the field that REDCap adds to the end of each form.
_STATUSES = "0, Incomplete | 1, Unverified | 2, Complete"
#: A note is free text, such as "optional". It is a unit only if it is made of these.
_UNIT_PART = (
    r"(?:[kcdmµμunpf]?(?:g|m|l|mol|eq|s|i?u|pa|cal|gy)|mm ?hg|cm ?h2o|lbs?|oz|bpm|hz|cells|beats"
    r"|(?:year|yr|month|week|day|hour|hr|minute|min|second|sec|pound|kilogram|gram)s?|h|inches"
    r"|(?:centi)?met(?:er|re)s|°[cf]|%)(?:\^?[23]|[²³])?"
)
_UNIT = re.compile(rf"{_UNIT_PART}(?:/(?:1\.73 ?)?{_UNIT_PART})*", re.IGNORECASE)


def from_redcap(table: Table) -> Json:
    plain = {re.sub("[^a-z]", "", name.lower()): name for name in table.cells.columns}
    found = {
        key: name
        for key, starts in _HEADINGS.items()
        for heading, name in plain.items()
        if heading.startswith(starts)
    }
    if not {"name", "type"} <= found.keys():
        raise SettingError(
            f"{table.path} is neither a Table Schema in JSON or TOML nor a REDCap data dictionary, "
            "which has the columns 'Variable / Field Name' and 'Field Type'"
        )
    text = table.cells[list(found.values())].set_axis(list(found), axis=1).astype("string")
    rows = [
        dict.fromkeys(_HEADINGS, "") | {key: value.strip() for key, value in row.items()}
        for row in text.fillna("").to_dict("records")
    ]
    for row in rows:
        row["form"] = cells.fold(row["form"])
    fields, forms, shown_if = [], {}, {}
    for row in _with_statuses([row for row in rows if row["name"]]):
        for field in _fields(row):
            fields.append(field)
            if row["form"]:
                forms[field["name"]] = row["form"]
            if row["logic"]:
                shown_if[field["name"]] = row["logic"]
    return {"fields": fields, "redcap": {"forms": forms, "shownIf": shown_if}}


def _with_statuses(rows: list[dict[str, str]]) -> Iterator[dict[str, str]]:
    """The dictionary's rows, with each form's field "Complete?" where an export has it."""
    names = {row["name"] for row in rows}
    for form, own in groupby(rows, lambda row: row["form"]):
        yield from own
        if form and (name := f"{form}_complete") not in names:
            names.add(name)
            status = {"name": name, "form": form, "type": "radio", "choices": _STATUSES}
            yield dict.fromkeys(_HEADINGS, "") | status | {"label": "Complete?"}


def _fields(row: Mapping[str, str]) -> Iterator[Json]:
    name, kind, title = row["name"], row["type"].lower(), _plain(row["label"])
    if kind == "checkbox":
        # Each box is exported as a column of its own.
        for code, label in _choices(row):
            box = {"name": box_name(name, code), "type": "boolean"}
            said = {"trueValues": ["1", "Checked"], "falseValues": ["0", "Unchecked"]}
            yield box | said | {"title": f"{title} (choice={label})"}
        return
    if kind == "descriptive":
        return
    validated = _VALIDATIONS.get(row["validation"].lower().partition("_")[0], "any")
    field: dict[str, Json] = {"name": name, "title": title, "type": _TYPES.get(kind, validated)}
    rules: dict[str, Json] = {"minimum": 0, "maximum": 100} if kind == "slider" else {}
    if kind in ("radio", "dropdown"):
        choices = _choices(row)
        if whole := all(re.fullmatch(r"-?\d+", code) for code, _ in choices):
            # A form may ask "1, Yes | 0, No", but the lowest code is the reference.
            choices.sort(key=lambda choice: int(choice[0]))
        whole = whole and all(code == str(int(code)) for code, _ in choices)
        field["type"] = "integer" if whole else "string"
        field["categories"] = [{"value": int(c) if whole else c, "label": to} for c, to in choices]
    elif field["type"] not in ("any", "boolean"):
        for key in ("minimum", "maximum"):
            # A limit may also be "today" or another field, which a file does not show.
            if (limit := row[key]) and not re.match(r"today|now|\[", limit, re.IGNORECASE):
                number = limit.replace(",", ".") if "comma" in row["validation"] else limit
                rules[key] = float(number) if cells.is_number(number) else limit
        if "comma_decimal" in row["validation"]:
            field["decimalChar"] = ","
        if row["validation"] == "time_mm_ss":
            field["format"] = "%M:%S"
        unit = _plain(row["note"]).strip("()[]").removeprefix("in ")
        if field["type"] in ("number", "integer") and _UNIT.fullmatch(unit):
            field["unit"] = unit
    if cells.truth(row["required"]):
        rules["required"] = True
    yield field | ({"constraints": rules} if rules else {})


def _choices(row: Mapping[str, str]) -> list[tuple[str, str]]:
    parts = [part.partition(",") for part in re.split(r"\||\\n|\n", row["choices"]) if part.strip()]
    if not parts or not all(comma for _, comma, _ in parts):
        raise SettingError(f"field {row['name']!r} needs its choices as '0, No | 1, Yes'")
    return [(code.strip(), _plain(label)) for code, _, label in parts]


def _plain(text: str) -> str:
    """A label without the markup of REDCap's editor."""
    return " ".join(html.unescape(re.sub(r"</?[A-Za-z][^<>]*>", " ", text)).split())
