"""The one pattern for a number, in a syntax that Python and Arrow both read."""

import re

OTHER_MARK = {".": ",", ",": "."}


def pattern(mark: str, grouped: bool = True) -> str:
    """A number with this decimal mark and, if `grouped`, perhaps marks between its thousands."""
    # India groups by two above the thousands.
    groups = rf"|[1-9]\d{{0,2}}(?:(?:,\d\d)*[{OTHER_MARK[mark]} ']\d{{3}})+" if grouped else ""
    return rf"[+-]?(?:(?:\d+{groups})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"


#: A number as programs write it.
PLAIN = pattern(".", grouped=False)
#: A number with either decimal mark.
ANY = f"(?:{pattern('.')}|{pattern(',')})"
#: Those of `ANY` whose value depends on the decimal mark, such as 1,234.
AMBIGUOUS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"

_ANY = re.compile(ANY, re.ASCII)


def is_number(text: str) -> bool:
    """Whether the text is a number as any country writes it."""
    return _ANY.fullmatch(text) is not None


def decimal_mark(text: str) -> str | None:
    """The mark before a fraction, if the text is a number that can be read as having one."""
    marks = (m for m in OTHER_MARK if m in text and re.fullmatch(pattern(m), text, re.ASCII))
    return next(marks, None)
