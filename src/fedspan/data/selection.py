"""Expressions worked out from a table. A comparison with a gap is neither true nor false."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, listed
from fedspan.core.types import Array, Json
from fedspan.data import cells, dates, label_agreement, reading
from fedspan.data.coded import is_fully_labelled, value_labels
from fedspan.data.columns import find_column, match_column
from fedspan.data.expressions import COMPARE, Expression, alternatives, evaluate, parts
from fedspan.data.levels import is_mere_letter
from fedspan.data.precision import as_typed
from fedspan.data.tables import Table
from fedspan.data.where import Operand, columns_of

#: A spreadsheet stores a date since 2000 as more days than this.
_CENTURY = 36_525


def check_filter(tally: Mapping[str, Json]) -> None:
    """Refuse a filter or a derived variable that would not mean the same at every site.

    `tally` is the total over the files of `Selection.tested_labels`, as "labels", and of
    `Selection.codings`, as "codings": `{column: {value: {coding: files}}}`.
    """
    for name, table in tally.get("labels", {}).items():
        label_agreement.common_labels(name, table)
    # A site that looks for a word among bare codes, or the reverse, would keep no row or all.
    # A mixed coding is no mistake: the stage "3a" need not occur at every site.
    for name, values in tally.get("codings", {}).items():
        for value, sites in values.items():
            if sites.get("dates") and sites.get("no dates"):
                raise DataError(
                    f"column {name!r} is computed with, but has dates in some files and numbers in "
                    "others: write them as 2024-01-31, or give those files' --date-format"
                )
            if sites.get("numbers") and sites.get("words"):
                raise DataError(
                    f"{name!r} is compared with {value!r}, but some files have words there and "
                    "others only numbers: compare it with a code that all files share, or declare "
                    "its codes and labels in a codebook"
                )
            if sites.keys() == {"numbers"} and not cells.is_number(value):
                raise DataError(
                    f"{name!r} is compared with {value!r}, but the data has only numbers there: "
                    "compare it with a code, or declare its labels in a codebook"
                )


@dataclass
class Selection:
    """Tests one table's rows, and computes from them.

    Args:
        codes: By column, the code of each level that a codebook has put a label for.
    """

    table: Table
    codes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    #: Each column and text that was looked for, and whether some row holds it.
    sought: dict[tuple[str, str], bool] = field(default_factory=dict)
    #: `{column: {code: {label: 1}}}` of the columns whose codes were tested. `status == 1` keeps
    #: other patients at a site with other codes, so the sites must compare these.
    tested_labels: Json = field(default_factory=dict)
    #: By column and value that was looked for: whether the column has only "numbers", only
    #: "words", or is "mixed". Value labels count as whichever the value is.
    codings: dict[tuple[str, str], str] = field(default_factory=dict, init=False)
    #: By column in which words were looked for: those words, and the labels that matched one.
    words: dict[str, tuple[set[str], set[str]]] = field(default_factory=dict, init=False)
    #: The number that stands for each text among the `values`.
    texts: dict[str, int] = field(default_factory=dict, init=False)
    _dated: dict[str, bool] = field(default_factory=dict, init=False)
    _converted: dict[str, pd.Series] = field(default_factory=dict, init=False)

    def failing(self, clauses: Mapping[str, Expression]) -> dict[str, Array]:
        """Masks of the rows to leave out, by reason."""
        masks = {}
        for text, condition in clauses.items():
            truth = self.values(condition)
            masks[f"not {text}"] = truth == 0
            masks[f"unknown whether {text}"] = np.isnan(truth)
        return masks

    def values(self, expression: Expression) -> Array:
        for part in parts(expression):
            if part[0] in ("-", *COMPARE):
                self._check_alike(part[1:], subtracts=part[0] == "-")
            elif len(sides := list(alternatives(part))) > 1:
                self._check_alike(sides, subtracts=False)
        return evaluate(expression, self._read)

    def column(self, name: str) -> pd.Series:
        if name not in self._converted:
            self._converted[name] = as_typed(self.table.column(self._find(name)))
        return self._converted[name]

    def gives_date(self, expression: Expression) -> bool:
        def is_date(part: Expression) -> bool:
            if part[0] in ("+", "-"):
                first, second = map(self.gives_date, part[1:])
                return first != second and (first or part[0] == "+")
            return part[0] in ("as.Date", "date") or (
                part[0] == "column" and self._has_dates(part[1])
            )

        return any(map(is_date, alternatives(expression)))

    def _has_dates(self, name: str) -> bool:
        if name not in self._dated:
            kinds = cells.read(self.column(name))[1]
            self._dated[name] = bool(
                np.isin(kinds, (cells.Cell.DATE, cells.Cell.UNSURE_DATE)).any()
            )
        return self._dated[name]

    def _check_alike(self, sides: Sequence[Expression], subtracts: bool) -> None:
        """Refuse a number where a date belongs, such as 20240131. Days may be taken from a date."""
        others = [side for side in sides if not self.gives_date(side)]
        for side in others if len(others) < len(sides) else ():
            values = evaluate(side, self._read)
            are_days = subtracts and side is sides[1] and (values <= _CENTURY).any()
            if not (are_days or np.isnan(values).all()):
                named = listed(list(dict.fromkeys(columns_of(side)))) or "a number"
                raise DataError(
                    f"in {self.table.path}, {named} stands beside a date, but is none: write "
                    "dates as 2024-01-31, or give --date-format"
                )

    def _read(self, leaf: Expression) -> Array:
        kind, name = leaf[:2]
        if kind == "text":
            return np.asarray(float(self.texts.setdefault(name, len(self.texts))))
        if kind == "label":
            codes, labels = cells.labels(self.column(name))
            return np.array([*(self._read(("text", label)) for label in labels), np.nan])[codes]
        if kind in ("test", "missing"):
            return self._test(leaf)
        column, has_dates = self.column(name), self._has_dates(name)
        if not cells.is_missing(column).all():
            self.codings[name, ""] = "dates" if has_dates else "no dates"
        if value_labels(column):
            return self._codes(column, name)
        return self._numbers(column, "date" if has_dates or kind == "date" else "binary")

    def _test(self, test: Expression) -> Array:
        """1 where a row meets the test, 0 where it does not, and NaN where a gap leaves it open."""
        column = self.column(name := self._find(test[1]))
        gaps = cells.is_missing(column)
        if test[0] == "missing":
            return gaps.astype(float)
        relation, other = test[2:]
        if other.kind == "column":
            second = self.column(self._find(other.value, beside=name))
            gaps = gaps | cells.is_missing(second)
            met = self._against_column(column, relation, second)
        elif _is_code(value_labels(column), relation, other):
            self.codings[name, cells.label(other.value)] = "numbers"
            met = COMPARE[relation](self._codes(column, test[1]), float(cells.label(other.value)))
        else:
            met = self._against_value(column, relation, other)
        return np.where(gaps, np.nan, met)

    def _against_column(self, column: pd.Series, relation: str, second: pd.Series) -> Array:
        if relation == "==" and any(
            is_fully_labelled(c) or (cells.read(c)[1] == cells.Cell.WORD).any()
            for c in (column, second)
        ):
            one, other = (
                np.array([*map(cells.fold, n), ""])[c]
                for c, n in map(cells.labels, (column, second))
            )
            return np.asarray(one == other)
        form = "date" if any(self._has_dates(str(c.name)) for c in (column, second)) else "binary"
        return np.asarray(
            COMPARE[relation](self._numbers(column, form), self._numbers(second, form))
        )

    def _against_value(self, column: pd.Series, relation: str, other: Operand) -> Array:
        name, text = str(column.name), cells.label(other.value)
        is_number = _is_number(relation, other)
        has_numbers = cells.is_number_type(column.dtype) and column.notna().any()
        if is_number and (relation != "==" or cells.is_number_type(column.dtype)):
            if has_numbers:
                self.codings[name, text] = "numbers"
            return np.asarray(COMPARE[relation](self._numbers(column, "binary"), float(text)))
        if not is_number and (day := dates.parse(text)) is not None:
            days = self._numbers(column, "date")
            # A day without a time stands for all of it.
            return np.asarray(COMPARE[relation](days if day % 1 else np.floor(days), day))
        if relation != "==":
            raise DataError(
                f"{name!r} is put in order with {text!r}, which is no number, nor a date such "
                "as '2024-01-31': list the levels with 'in'"
            )
        codes, labels = cells.labels(self.table.cells[name])
        coded, answer = self.codes.get(name, {}), cells.truth(text)
        same = [
            cells.fold(text) == cells.fold(label) or text == coded.get(label) for label in labels
        ]
        if is_number and not coded:
            same = [cells.is_number(label) and float(label) == float(text) for label in labels]
        elif sum(same) > 1 and len(text) < 3 and not all(len(label) == 1 for label in labels):
            # Case is what tells apart genotypes such as Aa and AA.
            same = [label == text for label in labels]
        # 1 and 0 answer a test for yes or no, and the reverse.
        is_answer = answer is not None and all(cells.truth(label) is not None for label in labels)
        if is_answer := is_answer and not is_mere_letter(text, labels):
            same = [cells.truth(label) is answer for label in labels]
        elif not (is_number or coded):
            words, matched = self.words.setdefault(name, (set(), set()))
            words.add(text)
            matched.update(compress(labels, same))
        if has_numbers and not is_answer:
            self.codings[name, text] = "numbers"
        elif not (coded or (is_answer and is_number)) and _has_words(column, labels, text):
            self.codings[name, text] = "words"
        elif labels:
            self.codings[name, text] = "mixed"
        self.sought[name, text] = self.sought.get((name, text), False) or any(same)
        return np.asarray(np.array([*same, False])[codes])

    def _codes(self, column: pd.Series, name: str) -> Array:
        """The codes of a column with value labels, which the filter calls `name`."""
        labels = value_labels(column)
        if (code := label_agreement.misleading_code(labels)) is not None:
            raise DataError(
                f"{column.name!r} is used as a number, which could be a code or a label, "
                f"since {code} is labelled {labels[code]!r}: compare it with its labels, in quotes"
            )
        # A code that no row holds decides nothing, and its label may be someone's name.
        codes = cells.read(column)[0]
        for code in labels.keys() & set(map(cells.label, np.unique(codes[~np.isnan(codes)]))):
            self.tested_labels.setdefault(name, {}).setdefault(code, {})[labels[code]] = 1
        return codes

    def _numbers(self, column: pd.Series, form: str) -> Array:
        if coded := self.codes.get(str(column.name)):
            column = column.map(coded)
        return reading.number_column(column, self._describe_row, form)

    def _describe_row(self, row: int) -> str:
        return f"row {self.table.lines[row]} of {self.table.path}, as where or derive reads it"

    def _find(self, name: str, beside: str | None = None) -> str:
        known = self.table.cells.columns
        if beside is not None and match_column(known, name) is None:
            raise DataError(
                f"{beside!r} is compared with {name!r}, which is no column of "
                f"{self.table.path}: put a text in quotes, as in {beside} == '{name}'"
            )
        return find_column(known, name, str(self.table.path))


def _has_words(column: pd.Series, labels: Sequence[str], text: str) -> bool:
    """Whether the column's `labels` are words with no digit, or its file has `text` as a label."""
    if cells.fold(text) in map(cells.fold, value_labels(column).values()):
        return True
    return bool(labels) and not any(map(str.isdigit, "".join(labels)))


def _is_code(labels: Mapping[str, str], relation: str, other: Operand) -> bool:
    """Whether a test's operand is a code of a column with these value labels.

    A number in quotes is one too, as it is at a site without labels, unless labels are numbers.
    """
    if not (labels and cells.is_number(cells.label(other.value))):
        return False
    return _is_number(relation, other) or not any(map(cells.is_number, labels.values()))


def _is_number(relation: str, other: Operand) -> bool:
    """Whether a test's operand is a number. One in quotes is a label, if tested for equality."""
    return other.kind == "number" or (
        relation != "==" and cells.is_number(cells.label(other.value))
    )
