"""A site's end of a secure sum: its answer as masked ring elements."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.storage import plain_json
from fedspan.core.types import Array, Arrays, Json
from fedspan.disclosure.gate import Passed
from fedspan.protocol.secure import extremes, ring
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.secure.table import Table, tally_entries

#: Up to this many values are sent with all their digits, and more in a window.
FEW_VALUES = 2_048
#: From 2⁻¹⁴⁶ to 2⁶⁴, at 28 bytes a value.
USUAL_WINDOW = (29, 36)
#: Limits what a request can make a site allocate.
MAX_CELLS = 1 << 22
#: The header's entries. After two counts come flags, each a random number where it is set: that
#: the site waits for pooled counts, that it refuses, and that it needs a digit below, or from,
#: each of the 66.
TALLY_SIZE, COUNTS_SIZE, WAITING, REFUSING, BELOW, ABOVE = 0, 1, 2, 3, 4, 4 + ring.DIGITS
HEADER_SIZE = ABOVE + ring.DIGITS
FLAG_DIGITS = 2


@dataclass(frozen=True)
class TermRequest:
    """Which parts of their answers the coordinator asks the sites for, and in what form."""

    #: The window for the sums, if they are many; None once the sums are known.
    window: ring.Window | None = USUAL_WINDOW
    #: The cells of the tables for the tally and for the gate's counts; 0 for no table.
    tally: int = 0
    counts: int = 0
    #: The bits of each extreme that are known, and their number.
    prefixes: list[int] = field(default_factory=list)
    known: int = 0
    #: Whether the tally's table is to hold the sites' refusals instead.
    refusals: bool = False

    @classmethod
    def from_json(cls, given: Json) -> Self:
        wanted = cls(**given | {"window": given["window"] and tuple(given["window"])})
        low, high = wanted.window or ring.WHOLE
        if not (0 <= low < high <= ring.DIGITS and max(wanted.tally, wanted.counts) <= MAX_CELLS):
            raise SettingError(f"a secure sum holds at most {MAX_CELLS // 2:,} counts")
        return wanted

    def window_for(self, values: int) -> ring.Window:
        """The digits with which an array of this many values is sent."""
        return self.window if self.window and values > FEW_VALUES else ring.WHOLE

    @property
    def tally_table(self) -> Table:
        return Table(self.tally)

    @property
    def counts_table(self) -> Table:
        return Table(self.counts, key_bytes=8, value_digits=2)


def flatten(*parts: Arrays) -> Array:
    arrays = [np.ravel(part[name]) for part in parts for name in sorted(part)]
    return np.concatenate([np.zeros(0), *arrays], dtype=np.float64)


def conceal(passed: Passed, wanted: TermRequest, masks: Masks, request: str) -> Arrays:
    """Mask the parts of a site's answer that are wanted.

    A part that the site may not send yet, or cannot send exactly, is replaced by noise, and a flag
    in the header says why. `request` is the digest of all that was asked, which fixes the masks.
    """
    answer, hidden = passed.answer, {}

    def hide(name: str, elements: Array, withhold: bool = False) -> None:
        shape, use = elements.shape, f"{request}/{name}"
        shown = masks.noise(shape, use) if withhold else elements
        hidden[name] = masks.hide(lambda block: shown[:, block], shape, use)

    def flags(name: str, are_set: Array) -> Array:
        return masks.noise((FLAG_DIGITS, are_set.size), f"{request}/{name}/set") * are_set.ravel()

    header = np.zeros(HEADER_SIZE, bool)
    header[[WAITING, REFUSING]] = passed.waiting, bool(passed.refusal)
    if wanted.window and len(sums := flatten(answer.total)):
        window, (low, high) = wanted.window_for(len(sums)), ring.needed(sums)
        shape = (window[1] - window[0], len(sums))
        header[BELOW + low + 1 : BELOW + window[0] + 1] = True
        header[ABOVE + window[1] : ABOVE + high] = True
        if header.any():
            hide("sums", np.empty(shape, np.uint32), withhold=True)
        else:
            use = f"{request}/sums"
            hidden["sums"] = masks.hide(lambda block: ring.encode(sums[block], window), shape, use)
    entries = tally_entries(plain_json(answer.tally))
    if wanted.refusals:
        refusals = {passed.refusal: 1} if passed.refusal else {}
        hide("tally", wanted.tally_table.encode(tally_entries(refusals)))
    elif wanted.tally:
        hide("tally", wanted.tally_table.encode(entries), passed.waiting)
    if wanted.counts:
        hide("counts", wanted.counts_table.encode(passed.counts))
    values = np.r_[-flatten(answer.low), flatten(answer.high)]
    if len(values) and wanted.known < extremes.KEY_BITS:
        marks = extremes.marks(values, wanted.prefixes, wanted.known)
        hide("extremes", flags("extremes", marks), passed.waiting)
    elements = flags("header", header)
    elements[0, [TALLY_SIZE, COUNTS_SIZE]] = len(entries), len(passed.counts)
    hide("header", elements)
    return hidden
