"""Which rows of a table meet a row filter. A comparison with a gap is neither true nor false."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError
from fedspan.core.types import Array, Json
from fedspan.data import cells, dates, label_agreement, reading
from fedspan.data.coded import is_fully_labelled, value_labels
from fedspan.data.columns import find_column, match_column
from fedspan.data.expressions import COMPARE, Expression, evaluate
from fedspan.data.tables import Table
from fedspan.data.where import Operand

#: The key, among the `attrs` of a site's features, of what its row filter adds to the tally of
#: `CellSurvey.count_cells`.
FILTER_TALLY = "tally of the row filter"


def check_sought_words(sought: Mapping[str, Mapping[str, int]], everywhere: int) -> None:
    """Refuse a filter that looks for a word in a column which holds only numbers at all sites.

    `sought` counts such sites by column and word, and `everywhere` is the number of sites. At only
    some of them it is no mistake: the stage "3a" need not occur at every site.
    """
    for name, words in sought.items():
        for word, places in words.items():
            if places >= everywhere:
                raise DataError(
                    f"where compares {name!r} with {word!r}, but the data has only numbers there: "
                    "compare it with a code, or declare its labels in a codebook"
                )


@dataclass
class Selection:
    """Tests one table's rows.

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
    #: Each column and word that was looked for, where the column holds only numbers.
    among_numbers: set[tuple[str, str]] = field(default_factory=set, init=False)
    _converted: dict[str, pd.Series] = field(default_factory=dict, init=False)

    def failing(self, clauses: Mapping[str, Expression]) -> dict[str, Array]:
        """Masks of the rows to leave out, by reason."""
        masks = {}
        for text, condition in clauses.items():
            truth = evaluate(condition, self._test)
            masks[f"not {text}"] = truth == 0
            masks[f"unknown whether {text}"] = np.isnan(truth)
        return masks

    def _test(self, test: Expression) -> Array:
        """1 where a row meets the test, 0 where it does not, and NaN where a gap leaves it open."""
        column = self._column(name := self._find(test[1]))
        gaps = cells.is_missing(column)
        if test[0] == "missing":
            return gaps.astype(float)
        relation, other = test[2:]
        if other.kind == "column":
            second = self._column(self._find(other.value, beside=name))
            gaps = gaps | cells.is_missing(second)
            met = self._against_column(column, relation, second)
        elif _is_code(value_labels(column), relation, other):
            met = COMPARE[relation](self._codes(column, test[1]), float(cells.label(other.value)))
        else:
            met = self._against_value(column, relation, other)
        return np.where(gaps, np.nan, met)

    def _column(self, name: str) -> pd.Series:
        if name not in self._converted:
            self._converted[name] = self.table.column(name)
        return self._converted[name]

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
        form = "date" if (cells.read(column)[1] == cells.Cell.DATE).any() else "binary"
        return np.asarray(
            COMPARE[relation](self._numbers(column, form), self._numbers(second, form))
        )

    def _against_value(self, column: pd.Series, relation: str, other: Operand) -> Array:
        name, text = str(column.name), cells.label(other.value)
        is_number = _is_number(relation, other)
        if is_number and (relation != "==" or cells.is_number_type(column.dtype)):
            return np.asarray(COMPARE[relation](self._numbers(column, "binary"), float(text)))
        if not is_number and (day := dates.parse(text)) is not None:
            days = self._numbers(column, "date")
            # A day without a time stands for all of it.
            return np.asarray(COMPARE[relation](days if day % 1 else np.floor(days), day))
        if relation != "==":
            raise DataError(
                f"where puts {name!r} in order with {text!r}, which is no number, nor a date such "
                "as '2024-01-31': list the levels with 'in'"
            )
        is_word = cells.meaning(text)[1] == cells.Cell.WORD
        if is_word and cells.is_number_type(column.dtype) and column.notna().any():
            self.among_numbers.add((name, text))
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
        if answer is not None and all(cells.truth(label) is not None for label in labels):
            same = [cells.truth(label) is answer for label in labels]
        self.sought[name, text] = self.sought.get((name, text), False) or any(same)
        return np.asarray(np.array([*same, False])[codes])

    def _codes(self, column: pd.Series, name: str) -> Array:
        """The codes of a column with value labels, which the filter calls `name`."""
        labels = value_labels(column)
        if (code := label_agreement.misleading_code(labels)) is not None:
            raise DataError(
                f"where compares {column.name!r} with a number, which could be a code or a label, "
                f"since {code} is labelled {labels[code]!r}: compare it with its labels, in quotes"
            )
        for code, label in labels.items():
            self.tested_labels.setdefault(name, {}).setdefault(code, {})[label] = 1
        return cells.read(column)[0]

    def _numbers(self, column: pd.Series, form: str) -> Array:
        if coded := self.codes.get(str(column.name)):
            column = column.map(coded)
        return reading.number_column(column, self._describe_row, form)

    def _describe_row(self, row: int) -> str:
        return f"row {self.table.lines[row]} of {self.table.path}, in the test of where"

    def _find(self, name: str, beside: str | None = None) -> str:
        known = self.table.cells.columns
        if beside is not None and match_column(known, name) is None:
            raise DataError(
                f"where compares {beside!r} with {name!r}, which is no column of "
                f"{self.table.path}: put a text in quotes, as in {beside} == '{name}'"
            )
        return find_column(known, name, str(self.table.path))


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
