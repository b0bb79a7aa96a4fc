"""Numbers as countries write them, and what the mark in 1,234 means where no cell shows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedspan.core.errors import DataError, warn
from fedspan.data import cells
from fedspan.data.columns import match_column
from fedspan.data.numerals import AMBIGUOUS, OTHER_MARK, pattern

MARK_NAMES = {".": "point", ",": "comma"}
_CURRENCY = "[$€£¥]"


@dataclass(frozen=True)
class Numerals:
    """A column with signs made plain and currency and percent signs removed; null if missing."""

    original: Any
    text: Any
    divisor: int

    @classmethod
    def of(cls, column: Any) -> Self:
        text = column
        if not _all(pc.string_is_ascii(text)):
            text = pc.utf8_normalize(text, "NFKC")
            text = pc.replace_substring(pc.replace_substring_regex(text, "[−–]", "-"), "’", "'")
        text = cells.trimmed(text)
        divisor = 1
        if _count(text, rf"{_CURRENCY}|[%)-]$"):
            symbols = pc.unique(pc.replace_substring_regex(text, f"[^{_CURRENCY[1:]}", ""))
            if len(set(symbols.to_pylist()) - {"", None}) == 1:
                text = pc.replace_substring_regex(text, rf" ?{_CURRENCY} ?", "")
            if _count(text, "%$") >= (1 - cells.STRAY_SHARE) * (len(text) - text.null_count):
                # A number without its percent sign must stay a stray word.
                signed = pc.ends_with(text, "%")
                text = pc.if_else(signed, pc.utf8_rtrim(text, "% "), "no percent sign")
                divisor = 100
            text = pc.replace_substring_regex(text, r"^\(([\d., ']+)\)$|^([\d., ']+)-$", r"-\1\2")
        return cls(column, text, divisor)

    @cached_property
    def fits(self) -> dict[str, Any]:
        """Which cells are numbers, by decimal mark."""
        return {m: pc.match_substring_regex(self.text, f"^{pattern(m)}$") for m in OTHER_MARK}

    @cached_property
    def are_numbers(self) -> bool:
        """Whether the cells are numbers, but for a few stray words."""
        numbers = pc.sum(pc.or_(*self.fits.values())).as_py() or 0
        words = len(self.text) - self.text.null_count - numbers
        return bool(words < numbers and words <= max(1, cells.STRAY_SHARE * numbers))

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks that some cell proves."""
        fits = self.fits
        return {m for m in fits if pc.any(pc.and_not(fits[m], fits[OTHER_MARK[m]])).as_py()}

    @cached_property
    def ambiguous(self) -> Any:
        """The cells whose value depends on the decimal mark."""
        return pc.filter(self.text, pc.match_substring_regex(self.text, f"^{AMBIGUOUS}$"))

    @cached_property
    def written(self) -> set[str]:
        """The marks, point or comma, that stand in the ambiguous cells."""
        return set(pc.unique(pc.utf8_slice_codeunits(self.ambiguous, -4, -3)).to_pylist())

    def convert(self, mark: str) -> Any:
        """Floats, or where stray words remain, text in which only they are not plain numbers."""
        plain = pc.replace_substring_regex(self.text, f"[{OTHER_MARK[mark]} ']", "")
        plain = pc.if_else(self.fits[mark], pc.replace_substring(plain, ",", "."), None)
        values = pc.divide(pc.cast(plain, pa.float64()), self.divisor)
        if _all(self.fits[mark]):
            return values.to_numpy(zero_copy_only=False)
        words = self.original
        if self.divisor != 1:
            words = pc.replace_substring_regex(words, r"(\d)$", r"\1 without %")
        return pc.if_else(self.fits[mark], pc.cast(values, words.type), words).to_pandas()


@dataclass(frozen=True)
class AmbiguousNumbers:
    """A column of numbers like 1,234, whose own file does not show what they are."""

    numerals: Numerals
    #: The decimal mark that the file's other columns or its separator suggest.
    guess: str | None
    #: The column and its file, for messages.
    where: str

    @property
    def written(self) -> str:
        return min(self.numerals.written)

    @property
    def problem(self) -> str:
        return (
            f"{self.where} does not show what the {MARK_NAMES[self.written]} in numbers like "
            f"1{self.written}234 means"
        )

    def mark_like(self, others: Sequence[pd.Series]) -> str | None:
        """The decimal mark that makes the column like the same one in other files, if any does."""
        text = self.numerals.text
        if not others or len(self.numerals.ambiguous) < 0.9 * (len(text) - text.null_count):
            return None
        sizes = pd.concat(others).dropna().abs()
        large, fractional = (sizes >= 1000).any(), (sizes % 1 > 0).any()
        if large == fractional or len(self.numerals.written) > 1:
            return None
        return self.written if fractional else OTHER_MARK[self.written]


def resolve_decimal_marks(
    frames: Sequence[pd.DataFrame],
    ambiguous: Sequence[Mapping[str, AmbiguousNumbers]],
    guess: bool = True,
) -> None:
    """Convert each file's ambiguous columns in place, alike in all files and with a warning.

    Unless it may `guess`, it refuses them. One for which there is no guess stays text, which is
    refused by row if it is used.
    """
    are_decimals: dict[str, bool] = {}
    for frame, columns in zip(frames, ambiguous, strict=True):
        for name, column in columns.items():
            advice = "give --decimal point or --decimal comma"
            if not guess:
                raise DataError(f"{column.problem}, and other sites may differ: {advice}")
            same = (
                (other, own, match_column(other, name))
                for other, own in zip(frames, ambiguous, strict=True)
            )
            settled = [
                f[n] for f, own, n in same if n and n not in own and f[n].dtype.kind in "fiu"
            ]
            shown = column.mark_like(settled)
            if (mark := shown or column.guess) is None:
                continue
            is_decimal = mark == column.written
            if are_decimals.setdefault(cells.fold(name), is_decimal) != is_decimal:
                raise DataError(
                    f"{column.problem}, and the files suggest opposite things: {advice}"
                )
            warn(
                f"{column.problem}: it is read as "
                f"{'a decimal mark' if is_decimal else 'a mark between thousands'}"
                f"{', like the numbers of the other files' if shown else ''}; if that is wrong, "
                f"give --decimal {MARK_NAMES[OTHER_MARK[mark]]}"
            )
            frame[name] = column.numerals.convert(mark)


def _count(text: Any, regex: str) -> int:
    return int(pc.sum(pc.match_substring_regex(text, regex)).as_py() or 0)


def _all(mask: Any) -> bool:
    return pc.all(mask).as_py() is not False
