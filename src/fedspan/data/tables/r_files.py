"""R's .rds and .RData files. The package rdata parses them, and nothing in them is evaluated."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, listed
from fedspan.core.types import Array
from fedspan.data import coded
from fedspan.data.tables.layout import check_memory, check_width
from fedspan.data.tables.table import TEXT, Table
from fedspan.data.tables.time_formats import DAY, SECOND, Clock
from fedspan.data.tables.typed import Unreadable, decoded, typed_table
from fedspan.data.unpacking import parsing

_WORKSPACE = rb"RD[ABX][23]\r?\n"
_ONE_OBJECT = rb"X\n\0\0\0[\2\3]|B\n[\2\3]\0\0\0|A\r?\n[23]\r?\n\d{6}\r?\n\d{6}\r?\n"
#: The milliseconds in each unit of a difftime.
_UNITS = {"secs": SECOND, "mins": 60 * SECOND, "hours": DAY / 24, "days": DAY, "weeks": 7 * DAY}
#: Classes of other packages whose numbers count time in a way of their own.
_UNKNOWN_CLOCKS = {"Period", "Interval", "chron", "dates", "yearmon", "yearqtr", "nanotime"}
#: The bits with which R marks a text's encoding.
_MARKED_ENCODINGS = {4: "ISO-8859-1", 8: "UTF-8"}


def is_r_file(content: bytes) -> bool:
    return bool(re.match(_WORKSPACE, content) or re.match(_ONE_OBJECT, content))


def read_r_file(content: bytes, path: Path, encoding: str | None) -> Table:
    """Read the data frame that a file holds. It must hold only one."""
    from rdata.parser import parse_data

    is_workspace = re.match(_WORKSPACE, content) is not None
    advice = "if it holds other objects, such as a model, save the data frame alone with saveRDS()"
    with parsing(path, advice):
        with warnings.catch_warnings(action="ignore"):
            parsed = parse_data(content, expand_altrep=False)
        top = _Object(parsed.object, encoding or parsed.extra.encoding or "UTF-8", path)
        objects = dict(top.pairs()) if is_workspace else {"": top}
        frames = {name: each for name, each in objects.items() if "data.frame" in each.classes}
        if len(frames) != 1:
            held = f"several data frames ({listed(list(frames))})" if frames else "no data frame"
            raise DataError(f"{path} holds {held}: save the one to use with saveRDS()")
        (frame,) = frames.values()
        return _table(frame, path)


def _table(frame: "_Object", path: Path) -> Table:
    columns, row_names = frame.items(), frame.attributes["row.names"]
    check_width(len(columns), path)
    rows = len(row_names)
    if row_names.type == "INT" and rows == 2 and np.isnan(row_names.numbers()[0]):
        # R writes the row names 1 to n as NA and -n.
        rows = int(abs(row_names.numbers()[1]))
    check_memory(8 * rows * len(columns), path)
    names = [name or "" for name in frame.attributes["names"].texts(lenient=True)]
    return typed_table(path, names, columns, lambda column: _column(column, rows), rows)


def _column(vector: "_Object", rows: int) -> pd.Series:
    """One column of a data frame, by its class and type."""
    if vector.type not in ("LGL", "INT", "REAL", "STR") or len(vector) != rows:
        raise Unreadable("is a list, a matrix or another object: make it a plain vector")
    classes, attributes = vector.classes, vector.attributes
    if "factor" in classes:
        # R counts NA as a level where a factor lists it, as after addNA().
        levels = ["(NA)" if level is None else level for level in attributes["levels"].texts()]
        return coded.factor(np.nan_to_num(vector.numbers()).astype(int) - 1, levels)
    if vector.type == "LGL":
        answers = np.array(["FALSE", "TRUE", ""])
        return pd.Series(answers[np.nan_to_num(vector.numbers(), nan=2).astype(int)], dtype=TEXT)
    if "Date" in classes or "POSIXct" in classes:
        return Clock(DAY if "Date" in classes else SECOND, "1970-01-01").read(vector.numbers())
    if "difftime" in classes:
        return Clock(_UNITS[str(attributes["units"].texts()[0])]).read(vector.numbers())
    if "integer64" in classes:
        whole = vector.values.view(np.int64)
        return pd.Series(whole, dtype="Int64").mask(whole == np.iinfo(np.int64).min)
    if vector.type != "STR" and (unknown := _UNKNOWN_CLOCKS.intersection(classes)):
        raise Unreadable(f"has the class {min(unknown)}: convert it with as.Date() or as.numeric()")
    return _with_haven_attributes(vector.series(), attributes)


def _with_haven_attributes(column: pd.Series, attributes: dict[str, "_Object"]) -> pd.Series:
    """Apply the missing values and value labels that haven keeps from a Stata or SPSS file."""
    if "na_values" in attributes:
        column = column.mask(column.isin(attributes["na_values"].series()))
    if "na_range" in attributes:
        column = column.mask(column.between(*attributes["na_range"].numbers()))
    if column.dtype == TEXT:
        column = column.fillna("")
    if "labels" not in attributes or "names" not in attributes["labels"].attributes:
        return column
    labels = attributes["labels"]
    pairs = zip(labels.series().tolist(), labels.attributes["names"].texts(), strict=True)
    return coded.with_labels(column, {code: text or "" for code, text in pairs if pd.notna(code)})


@dataclass(frozen=True)
class _Object:
    """An R object as rdata parses it."""

    parsed: Any
    #: Of the texts that R has not marked with one.
    encoding: str
    path: Path

    def __len__(self) -> int:
        return len(self.values)

    @property
    def type(self) -> str:
        return self._plain[0]

    @property
    def values(self) -> Any:
        return self._plain[1]

    @cached_property
    def attributes(self) -> dict[str, "_Object"]:
        is_compact = self.parsed.info.type.name == "ALTREP"
        attributes = self.parsed.value[2] if is_compact else self.parsed.attributes
        return {} if attributes is None else dict(self._of(attributes).pairs())

    @property
    def classes(self) -> list[str | None]:
        return self.attributes["class"].texts(lenient=True) if "class" in self.attributes else []

    def pairs(self) -> Iterator[tuple[str, "_Object"]]:
        """The names and values of a pairlist, such as an object's attributes."""
        node = self.parsed
        while node.info.type.name == "LIST":
            yield _symbol(node.tag), self._of(node.value[0])
            node = node.value[1]

    def items(self) -> list["_Object"]:
        return list(map(self._of, self.values))

    def series(self) -> pd.Series:
        return (
            pd.Series(self.texts(), dtype=TEXT) if self.type == "STR" else pd.Series(self.numbers())
        )

    def numbers(self) -> Array:
        values = np.ma.filled(self.values.astype(float), np.nan)
        # R's NA is a kind of NaN that makes NumPy warn.
        return np.where(np.isnan(values), np.nan, values)

    def texts(self, lenient: bool = False) -> list[str | None]:
        """The texts, with None for NA. If `lenient`, bytes that cannot be decoded are escaped."""
        return [self._text(cell, lenient) for cell in self.values]

    def _text(self, cell: Any, lenient: bool) -> str | None:
        if cell is None or isinstance(cell, str):
            return cell
        if cell.value is None:
            return None
        marked = (name for bit, name in _MARKED_ENCODINGS.items() if cell.info.gp & bit)
        try:
            return decoded(cell.value, next(marked, self.encoding))
        except Unreadable:
            if lenient:
                return str(cell.value.decode("UTF-8", "backslashreplace"))
            raise

    @cached_property
    def _plain(self) -> tuple[str, Any]:
        """The type and the values, also of the vectors that R stores in a compact form.

        rdata's own expansion loses the end of a falling sequence, and fails on a gap.
        """
        if self.parsed.info.type.name != "ALTREP":
            return self.parsed.info.type.name, self.parsed.value
        about, state, _ = self.parsed.value
        form = _symbol(about.value[0])
        if form in ("compact_intseq", "compact_realseq"):
            length, start, step = state.value
            check_memory(8 * int(length), self.path)
            return "REAL", start + step * np.arange(int(length))
        if form.startswith("wrap_"):
            return self._of(state.value[0])._plain
        if form == "deferred_string":
            numbers = self._of(state.value[0]).numbers().tolist()
            return "STR", [None if np.isnan(number) else f"{number:.15g}" for number in numbers]
        return form, ()

    def _of(self, parsed: Any) -> "_Object":
        return replace(self, parsed=parsed)


def _symbol(parsed: Any) -> str:
    return str((parsed.referenced_object or parsed).value.value.decode("UTF-8", "backslashreplace"))
