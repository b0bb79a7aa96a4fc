"""What a REDCap export adds to its dictionary: labels as names, codes for gaps, hidden fields."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from fedspan.core.errors import FedspanError
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.codebook.model import Codebook, Field
from fedspan.data.repeats import is_position
from fedspan.data.selection import Selection
from fedspan.data.tables import Table
from fedspan.data.tables.layout import header_of
from fedspan.data.where import parse_where

#: The missing-data codes that REDCap offers, with their labels. A dictionary does not list them.
MISSING_CODES = {
    "NI": "No information",
    "INV": "Invalid",
    "UNK": "Unknown",
    "NASK": "Not asked",
    "ASKU": "Asked but unknown",
    "NAV": "Temporarily unavailable",
    "MSK": "Masked",
    "NA": "Not applicable",
    "NAVU": "Not available",
    "NP": "Not present",
    "QS": "Sufficient quantity",
    "QI": "Insufficient quantity",
    "TRC": "Trace",
    "UNC": "Unencoded",
    "DER": "Derived",
    "PINF": "Positive infinity",
    "NINF": "Negative infinity",
    "OTH": "Other",
}
_OWN_COLUMN = re.compile(
    r"redcap_\w+|\w+_timestamp|Data Access Group|Survey (Identifier|Timestamp)"
)
#: In branching logic: a text, or a field or one of its boxes with any comparison to nothing.
_LOGIC_PART = re.compile(
    r"""(?P<quote>['"])(?P<text>.*?)(?P=quote)"""
    r"""|\[(?P<field>\w+)(?:\((?P<box>[^()]+)\))?\](?:\s*(?P<sign>=|<>|!=)\s*(?:''|""))?"""
)


def box_name(field: str, code: str) -> str:
    """The column in which one box of a checkbox field is exported."""
    return f"{field}___{re.sub(r'[^a-z0-9]', '_', code.lower())}"


def is_own_column(column: str) -> bool:
    """Whether REDCap adds this column to an export, beside the dictionary's fields."""
    return is_position(column) or bool(_OWN_COLUMN.fullmatch(header_of(column)))


def columns_by_title(columns: Sequence[str], codebook: Codebook) -> dict[str, str]:
    """By field, the column that is headed by its title, as in a labelled export.

    Fields may share a title, such as "Date". They are told apart by the fields around them.
    """
    fields = list(codebook.fields.values())
    titled: dict[str, list[int]] = {}
    headed: dict[str, list[int]] = {}
    for k, field in enumerate(fields):
        titled.setdefault(cells.fold(field.title), []).append(k)
    for j, column in enumerate(columns):
        headed.setdefault(cells.fold(header_of(column)), []).append(j)
    places = [(headed[title], titled[title]) for title in headed if title and title in titled]
    pairs = sorted((js[0], ks[0]) for js, ks in places if len(js) == len(ks) == 1)
    shared = [(js, ks) for js, ks in places if len(ks) > 1]
    if codebook.redcap and all(a[1] < b[1] for a, b in pairwise(pairs)):
        for before, after in pairwise([(-1, -1), *pairs, (len(columns), len(fields))]):
            for js, ks in shared:
                there = [j for j in js if before[0] < j < after[0]]
                meant = [k for k in ks if before[1] < k < after[1]]
                if len(there) == len(meant):
                    pairs += zip(there, meant, strict=True)
                elif there and meant and before[1] >= 0:
                    # Though some forms were not exported, "Complete?" ends the one before it.
                    form = codebook.redcap.forms.get(fields[before[1]].name)
                    if fields[meant[0]].name == f"{form}_complete":
                        pairs.append((there[0], meant[0]))
    return {fields[k].name: columns[j] for j, k in pairs}


def gap_codes(field: Field) -> tuple[str, ...]:
    """How REDCap may write a gap in this field. In free text, "Other" is an answer."""
    written = [*MISSING_CODES, *(f"{label} ({code})" for code, label in MISSING_CODES.items())]
    if field.kind != "any":
        written += MISSING_CODES.values()
    return field.without_levels(written)


def gap_boxes(columns: Sequence[str], codebook: Codebook) -> dict[str, list[str]]:
    """The columns that say that a checkbox field has a missing-data code, each with its boxes.

    REDCap exports such a code as one more box, and leaves the field's own boxes unchecked.
    """
    boxes: dict[tuple[str, str], list[str]] = {}
    for name, field in codebook.fields.items():
        if field.type == "boolean" and "___" in name:
            question = field.title.rpartition(" (choice=")[0]
            boxes.setdefault((name.partition("___")[0], question), []).append(name)
    own = {cells.fold(text) for f in codebook.fields.values() for text in (f.name, f.title)}
    marks = {
        cells.fold(mark): names
        for (checkbox, question), names in boxes.items()
        for code, label in MISSING_CODES.items()
        for choice in (label, code, f"{label} ({code})")
        for mark in (box_name(checkbox, code), f"{question} (choice={choice})")
    }
    folded = {column: cells.fold(column) for column in columns}
    return {column: marks[key] for column, key in folded.items() if key in marks and key not in own}


def surely_shown(logic: str, table: Table, codes: Mapping[str, Mapping[str, str]]) -> Array:
    """The rows of a decoded table in which branching logic is known to show its field.

    The logic is rewritten as a row filter, so it is parsed and never run. What a filter cannot
    say, such as a function or another event's field, shows the field in no row.
    """

    def rewritten(part: re.Match[str]) -> str:
        if part["quote"]:
            return part["text"] if cells.is_number(part["text"]) else part[0]
        name = box_name(part["field"], part["box"]) if part["box"] else part["field"]
        test = {None: "", "=": " is missing"}.get(part["sign"], " is not missing")
        return f"`{name}`{test}"

    try:
        failing = Selection(table, codes).failing(parse_where(_LOGIC_PART.sub(rewritten, logic)))
    except FedspanError:
        return np.zeros(len(table.cells), bool)
    return np.asarray(~np.any(list(failing.values()), axis=0))
