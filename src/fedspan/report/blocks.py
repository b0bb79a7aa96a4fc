"""The parts of a report. They hold plain text only; the renderers escape it."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

#: Okabe and Ito's colours, which readers with any colour vision can tell apart.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#000000")
#: Begins the label of a row that belongs to the one above it.
INDENT = "\u2003"


class Aside(str):
    """A sentence for the analyst, as about a solver or a setting, which a paper leaves out."""


class Hidden(float):
    """A figure that readers may not see. It computes as NaN, and prints as what they may know.

    That is "<5" for a small count, and else "*". Added to a count it is a range: "227 to 230".
    """

    low: int
    high: float

    def __new__(cls, low: int = 0, high: float = math.inf) -> Self:
        hidden = super().__new__(cls, math.nan)
        hidden.low, hidden.high = low, high
        return hidden

    def __add__(self, other: Any) -> "Hidden":
        low, high = (other.low, other.high) if isinstance(other, Hidden) else (other, other)
        return Hidden(self.low + low, self.high + high)

    __radd__ = __add__

    def __format__(self, _: str = "") -> str:
        if math.isinf(self.high):
            return f"at least {self.low:,}" if self.low else "*"
        return f"{self.low:,} to {self.high:,}" if self.low > 1 else f"<{self.high + 1}"

    __str__ = __repr__ = __format__


@dataclass(frozen=True)
class Table:
    """A table. Numbers are formatted and set right; text is set left unless it is in `right`."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    right: Sequence[str] = ()
    #: Where `rows` are rounded text, the figures in full, which a spreadsheet gets instead.
    exact: "Table | None" = None
    #: Its title in a paper; by default the heading that it stands under.
    caption: str = ""
    #: As for a `Section`.
    technical: bool = False
    #: The sentences under it, which go wherever it goes.
    notes: Sequence[str] = ()
    #: How many of the last rows are counts, which a rule sets apart.
    footer: int = 0
    #: What a terminal prints in its place.
    console: "Table | None" = None

    def is_right_aligned(self, position: int) -> bool:
        numeric = any(isinstance(row[position], Real) for row in self.rows)
        return numeric or self.columns[position] in self.right


@dataclass(frozen=True)
class Plot:
    """A captioned figure. `draw` gets a Matplotlib figure, and is called only to write it."""

    caption: str
    draw: Callable[[Any], None]
    size: tuple[float, float] = (7.5, 3.6)
    #: As for a `Table`.
    notes: Sequence[str] = ()


Block = str | Table | Plot


@dataclass(frozen=True)
class Section:
    heading: str
    blocks: Sequence[Block]
    #: About the computation and not the findings, so a paper leaves it out.
    technical: bool = False


@dataclass(frozen=True)
class Page:
    """A report. The terminal shows the verdict and the lead; HTML goes on with the sections."""

    title: str
    verdict: str
    lead: Sequence[Block]
    sections: Sequence[Section]
    #: The model of this run, in a paper's words. `report.page` adds the rows, sites and software.
    methods: str = ""
    #: Which fedspan made the run, when and by what command. `report.page` fills it in.
    provenance: str = ""


def format_cell(value: object) -> str:
    if isinstance(value, Hidden):
        return str(value)
    if value is None or value != value:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if isinstance(value, Real):
        number = float(value)
        return f"{number:,.0f}" if 1e3 <= abs(number) < 1e12 else f"{number:#.4g}"
    return printable(str(value))


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise drive a terminal."""
    return "".join(
        repr(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs") else char
        for char in text
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def gathered(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Each note once, after the names of those that have it, unless all do."""
    names: dict[str, list[str]] = {}
    for name, own in notes.items():
        for note in own:
            names.setdefault(note, []).append(name)
    return [f"{', '.join(own)}: " * (len(own) < len(notes)) + note for note, own in names.items()]


def natural_order(name: str) -> tuple[str, str]:
    """A key for sorting alphabetically, with "ward 2" before "ward 10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name


def plot_label(text: str, length: int = 32) -> str:
    """User text for a plot: shortened, and with no dollar signs read as mathematics."""
    short = text if len(text) <= length else text[: length - 1] + "…"
    return "".join(char if char.isprintable() else " " for char in short).replace("$", r"\$")
