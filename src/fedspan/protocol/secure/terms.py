"""A site's end of a secure sum: its answer as masked ring elements."""

from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.storage import plain_json
from fedspan.core.types import Array, Arrays, Json
from fedspan.disclosure.gate import Passed
from fedspan.protocol.secure import extremes, ring
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.secure.table import Table
from fedspan.protocol.secure.tally import TallyForm
from fedspan.protocol.secure.triangles import Triangles

#: For many values: from 2⁻¹⁴⁶ to 2⁶⁴, at 28 bytes a value.
USUAL_WINDOW = (29, 36)
#: Up to this many values get a digit more at each end: from 2⁻¹⁷⁸ to 2⁹⁶, at 36 bytes a value.
FEW_VALUES = 8_192
USUAL_TALLY = TallyForm((28, 37))
COUNTS_TABLE = Table(key_bits=64, digits=4)
#: Limits what a request can make a site allocate.
MAX_CELLS = 1 << 22
#: The header's entries. After two counts come flags, each a random number where it is set: that
#: the site waits for pooled counts, that it refuses, that its sums or its tally are too large for
#: their window, and that one of its square matrices is not symmetric.
TALLY_SIZE, COUNTS_SIZE, WAITING, REFUSING, LARGE_SUMS, LARGE_TALLY, ASYMMETRIC = range(7)
HEADER_SIZE = 7
FLAG_DIGITS = 2


@dataclass(frozen=True)
class TermRequest:
    """Which parts of their answers the coordinator asks the sites for, and in what form."""

    #: The window for the sums; None once the sums are known.
    window: ring.Window | None = USUAL_WINDOW
    #: The cells of the tables for the tally and for the gate's counts; 0 for no table.
    tally: int = 0
    counts: int = 0
    #: The bits of each extreme that are known, and their number.
    prefixes: list[int] = field(default_factory=list)
    known: int = 0
    #: Whether the tally's table is to hold the sites' refusals instead.
    refusals: bool = False
    #: Whether the tally's numbers are to have all their digits.
    whole_tally: bool = False

    @classmethod
    def from_json(cls, given: Json) -> Self:
        wanted = cls(**given | {"window": given["window"] and tuple(given["window"])})
        low, high = wanted.window or ring.WHOLE
        if not (0 <= low < high <= ring.DIGITS and max(wanted.tally, wanted.counts) <= MAX_CELLS):
            raise SettingError(f"a secure sum holds at most {MAX_CELLS // 2:,} counts")
        return wanted

    def window_for(self, values: int) -> ring.Window:
        """The digits with which this many sums are sent."""
        low, high = self.window or ring.WHOLE
        if values > FEW_VALUES:
            return low, high
        return max(low - 1, 0), min(high + 1, ring.DIGITS)

    @property
    def tally_form(self) -> TallyForm:
        return TallyForm(ring.WHOLE) if self.whole_tally else USUAL_TALLY


def flatten(*parts: Arrays) -> Array:
    arrays = [np.ravel(part[name]) for part in parts for name in sorted(part)]
    return np.concatenate([np.zeros(0), *arrays], dtype=np.float64)


def conceal(passed: Passed, wanted: TermRequest, masks: Masks, request: str) -> Arrays:
    """Mask the parts of a site's answer that are wanted.

    A part that the site may not send yet, or that does not fit, is replaced by noise, and a flag
    in the header says why. `request` is the digest of all that was asked, which fixes the masks.
    """
    answer, secret, hidden = passed.answer, masks.secret, {}

    def hide(name: str, elements: Array, withhold: bool = False) -> None:
        shape, use = elements.shape, f"{request}/{name}"
        shown = masks.noise(shape, use) if withhold else elements
        hidden[name] = masks.hide(lambda block: shown[:, block], shape, use)

    def hide_sums(name: str, values: Array, window: ring.Window, withhold: bool) -> None:
        shape, use = (window[1] - window[0], len(values)), f"{request}/{name}"
        if withhold:
            hide(name, np.empty(shape, np.uint32), withhold)
        else:
            hidden[name] = masks.hide(lambda b: ring.encode(values[b], window, secret), shape, use)

    def hide_table(
        name: str, table: Table, entries: dict[int, int], cells: int, withhold: bool = False
    ) -> None:
        weights = partial(masks.noise, use=f"{request}/{name}/weights")
        hide(name, table.encode(entries, cells, weights), withhold)

    def flags(name: str, are_set: Array) -> Array:
        return masks.noise((FLAG_DIGITS, are_set.size), f"{request}/{name}/set") * are_set.ravel()

    header = np.zeros(HEADER_SIZE, bool)
    header[[WAITING, REFUSING]] = passed.waiting, bool(passed.refusal)
    if wanted.window and len(sums := flatten(answer.total)):
        window = wanted.window_for(len(sums))
        triangles = Triangles.of(np.shape(answer.total[name]) for name in sorted(answer.total))
        if not header.any():
            header[LARGE_SUMS] = not ring.fits(sums, window)
        withhold = bool(header.any())
        header[ASYMMETRIC] = not (withhold or triangles.are_symmetric(sums))
        for name, values in zip(("sums", "lower"), triangles.split(sums), strict=True):
            if len(values):
                hide_sums(name, values, window, withhold)
    form = wanted.tally_form
    entries = form.entries(plain_json(answer.tally), secret)
    header[LARGE_TALLY] = entries is None and not passed.waiting
    if wanted.refusals:
        refusals = form.entries({passed.refusal: 1} if passed.refusal else {})
        hide_table("tally", form.table, refusals or {}, wanted.tally)
    elif wanted.tally:
        withhold = passed.waiting or entries is None
        hide_table("tally", form.table, entries or {}, wanted.tally, withhold)
    if wanted.counts:
        hide_table("counts", COUNTS_TABLE, passed.counts, wanted.counts)
    values = np.r_[-flatten(answer.low), flatten(answer.high)]
    if len(values) and wanted.known < extremes.KEY_BITS:
        marks = extremes.marks(values, wanted.prefixes, wanted.known)
        hide("extremes", flags("extremes", marks), passed.waiting)
    elements = flags("header", header)
    if passed.levels:
        # These further masks cancel only if all sites hold the same levels. Else the flag is set.
        flag, use = elements[:, [WAITING]], f"{request}/levels/{passed.levels}"
        elements[:, [WAITING]] = masks.hide(lambda block: flag[:, block], flag.shape, use)
    elements[0, [TALLY_SIZE, COUNTS_SIZE]] = len(entries or ()), len(passed.counts)
    hide("header", elements)
    return hidden
