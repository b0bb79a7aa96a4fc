"""Table Schema's constraints on a field, and the values that break them."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedspan.core.types import Array
from fedspan.data.codebook.formats import shown_value

#: Each bound, with the test of a value that breaks it, and the words for such a value.
LIMITS = {
    "minimum": (operator.lt, "is below its minimum of"),
    "maximum": (operator.gt, "is above its maximum of"),
    "exclusiveMinimum": (operator.le, "is not above"),
    "exclusiveMaximum": (operator.ge, "is not below"),
}
#: The formats that the standard has for strings.
TEXT_FORMATS = {
    "email": r"[^@\s]+@[^@\s]+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:\S*",
    "uuid": r"[0-9A-Fa-f]{8}(-?[0-9A-Fa-f]{4}){4}[0-9A-Fa-f]{8}",
    "binary": r"[A-Za-z0-9+/\s]*={0,2}",
}
#: In XML Schema these cover every script, but in Arrow only ASCII.
_CLASSES = {r"\w": r"\pL\pM\pN\pS_", r"\d": r"\p{Nd}"}


@dataclass(frozen=True)
class Constraints:
    required: bool = False
    unique: bool = False
    #: By a key of `LIMITS`. Dates, times and durations are in days.
    limits: Mapping[str, float] = field(default_factory=dict)
    min_length: int | None = None
    max_length: int | None = None
    pattern: str | None = None
    #: A key of `TEXT_FORMATS`.
    text_format: str | None = None
    #: The labels that `enum` allows, where the field has other levels too.
    allowed: tuple[str, ...] | None = None

    def of_values(self, values: Array, kind: str, unit: str) -> Iterator[tuple[str, Array]]:
        """Each bound's problem, with a mask of the values that have it."""
        for key, limit in self.limits.items():
            breaks, words = LIMITS[key]
            yield f"{words} {shown_value(kind, limit)} {unit}".strip(), breaks(values, limit)

    def of_texts(self, texts: Sequence[str]) -> Iterator[tuple[str, Array]]:
        """Each rule's problem, with a mask of the texts that have it."""
        lengths = np.array([len(text) for text in texts])
        if self.min_length is not None:
            yield f"is shorter than {self.min_length} characters", lengths < self.min_length
        if self.max_length is not None:
            yield f"is longer than {self.max_length} characters", lengths > self.max_length
        if self.pattern is not None:
            yield f"does not match {self.pattern!r:.60}", ~_matches(texts, self.pattern)
        if self.text_format is not None:
            fits = _matches(texts, TEXT_FORMATS[self.text_format])
            yield f"is not in the format {self.text_format!r}", ~fits


def is_usable_pattern(pattern: str) -> bool:
    # Arrow would take XML Schema's [a-z-[aeiou]] for something else.
    if re.search(r"\[[^\]]*-\[", pattern):
        return False
    try:
        _matches([""], pattern)
    except pa.ArrowInvalid:
        return False
    return True


def _matches(texts: Sequence[str], pattern: str) -> Array:
    """Arrow's matcher takes linear time, so another party's pattern cannot stall a site."""

    def in_any_script(part: re.Match[str]) -> str:
        if part[0] in _CLASSES:
            return f"[{_CLASSES[part[0]]}]"
        return re.sub(r"\\.", lambda escape: _CLASSES.get(escape[0], escape[0]), part[0])

    whole = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", in_any_script, pattern)
    found = pc.match_substring_regex(pa.array(texts, pa.string()), f"^(?:{whole})$")
    return np.asarray(found.to_numpy(zero_copy_only=False))
