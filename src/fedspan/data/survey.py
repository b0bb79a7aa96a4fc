"""The site steps behind a schema: what kind of cells the columns hold, then their spread."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import ClassVar

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, PerSite, summed
from fedspan.core.types import Array, Json
from fedspan.data import cells, label_agreement, reading
from fedspan.data.cells import Cell
from fedspan.data.checks.screening import (
    SiteMoments,
    level_profiles,
    number_profiles,
    outcome_codings,
)

MAX_LEVELS = 2_000
#: Large, since each cohort pays for every column, and the steps work through it in pieces.
COHORT_BYTES = 64 << 20
#: Below this many words, a site's distinct labels say little about whether a column is an id.
WORDS_TO_SPOT_AN_ID = 50
SPREAD_SENDS = summed("deviations", "squares") | {
    "levels": Counts(floored=True),
    "order": Counts("the code of each such level in its file, and which level comes before it"),
    "crowded": Counts(),
    "holders": Counts("with secure sums, the sites that hold each level"),
    "gap_codes": Counts("the rows with a number, such as -99, that may mark a missing value"),
    "codings": Counts("the sites whose outcome has just two values, by that pair"),
    "profiles": PerSite("a column's mean, deviation and counts of codes", group="checks"),
}


@dataclass(frozen=True)
class CellSurvey(Workload):
    """The first step towards a schema, which counts each column's numbers, dates and words."""

    cohort_bytes: ClassVar[int] = COHORT_BYTES
    threaded: ClassVar[bool] = True

    @site_step(
        "CellSurvey.count_cells",
        sends={"columns": Counts(), "target": Counts()},
    )
    def count_cells(self, cohort: Cohort) -> Reply:
        """Column names, each with its counts of numbers and words and its numbers' sums."""
        frame = cohort.rows["X"]
        tally = {"columns": _count_frame(cohort, frame)}
        if "y" in cohort.rows:
            tally["target"] = _count_frame(cohort, cohort.rows["y"].to_frame())
        return Reply(tally=tally)

    @site_step(
        "CellSurvey.count_kinds",
        sends={"columns": Counts(), "target": Counts()},
    )
    def count_kinds(self, cohort: Cohort) -> Reply:
        """With a secure census: column names, each with its counts of numbers and words."""
        tally = dict(self.count_cells(cohort).tally)
        for counts in [*tally["columns"].values(), *tally.get("target", {}).values()]:
            for name in counts.keys() & {"sum", "squares"}:
                del counts[name]
        return Reply(tally=tally)


@dataclass(frozen=True)
class LabelSurvey(Workload):
    """Between the two steps, and only for columns with value labels whose codes may be needed."""

    cohort_bytes: ClassVar[int] = COHORT_BYTES

    #: By feature, and for the target, the codes that some site is known to label.
    features: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    target: tuple[float, ...] | None = None

    @site_step(
        "LabelSurvey.list_labels",
        sends={"labels": Counts("the codes and labels that the file declares for the column")},
    )
    def list_labels(self, cohort: Cohort) -> Reply:
        """The value labels of columns that are labelled only in part, or are read as numbers."""
        found = [label_agreement.tally_labels(cohort, own) for own, _ in self._columns(cohort)]
        return Reply(tally={"labels": {str(n): labels for n, labels in enumerate(found)}})

    @site_step("LabelSurvey.find_unlabelled", sends={"unlabelled": Counts("the sites that do")})
    def find_unlabelled(self, cohort: Cohort) -> Reply:
        """Whether each of those columns has a value that no site labels."""
        found = [label_agreement.count_unlabelled(cohort, *pair) for pair in self._columns(cohort)]
        return Reply(tally={"unlabelled": {str(n): sites for n, sites in enumerate(found)}})

    def _columns(self, cohort: Cohort) -> list[tuple[pd.Series, tuple[float, ...]]]:
        frame = reading.named_columns(cohort.rows["X"], [*self.features], cohort.describe_site())
        columns = [(frame[name], codes) for name, codes in self.features.items()]
        return columns if self.target is None else [*columns, (cohort.rows["y"], self.target)]


@dataclass(frozen=True)
class SpreadSurvey(Workload):
    """The second step towards a schema, which measures numbers and counts levels.

    The target, if any, comes last among the means or the levels.
    """

    cohort_bytes: ClassVar[int] = COHORT_BYTES
    threaded: ClassVar[bool] = True

    numbers: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    target_kind: str | None = None
    #: As for `number_block`.
    forms: Mapping[str, str] = field(default_factory=dict)
    target_form: str = "plain"
    target_name: str = "y"
    #: Whether the pooled means and scales are known. If not, those that it is given are zeros.
    has_moments: bool = True

    @property
    def number_keys(self) -> list[str]:
        names = [*self.numbers, self.target_name] if self.target_kind == "number" else self.numbers
        return [f"number {number}:{name}" for number, name in enumerate(names)]

    @property
    def level_keys(self) -> list[str]:
        names = list(self.categories)
        if self.target_kind == "category":
            names.append(self.target_name)
        return [f"{number}:{name}" for number, name in enumerate(names)]

    @site_step("SpreadSurvey.measure_spread", sends=SPREAD_SENDS)
    def measure_spread(self, cohort: Cohort, means: Array, scales: Array | None = None) -> Reply:
        """Sums of deviations from the pooled means, counts of levels, and signs of odd coding."""
        frame, where = cohort.rows["X"], cohort.describe_site()
        numeric = [(reading.named_columns(frame, self.numbers, where), self.forms)]
        labelled = [c for _, c in reading.named_columns(frame, self.categories, where).items()]
        if self.target_kind == "number":
            target = cohort.rows["y"].to_frame(self.target_name)
            numeric.append((target, {self.target_name: self.target_form}))
        elif self.target_kind == "category":
            labelled.append(cohort.rows["y"])
        tally: dict[str, Json] = {}
        profiles: dict[str, Json] = {}
        sums, start, keys = [], 0, self.number_keys
        for part, forms in numeric:
            places = slice(start, start := start + part.shape[1])
            block = reading.unchecked_block(part, cohort.describe_row, forms)
            moments = SiteMoments.of(cohort, block, means[places])
            sums.append(_pooled(moments, block, part.columns, cohort.describe_row))
            if scales is None:
                continue
            spreads = scales[places]
            if self.has_moments:
                _refuse_tiny_values(block, part.columns, np.hypot(means[places], spreads))
            else:
                moments, spreads = _about_own_means(cohort, block, moments)
                sums[-1] = _about_zero(moments)
            for site, j, profile in number_profiles(cohort, block, moments, spreads):
                key = keys[places.start + j]
                profiles.setdefault(site, {})[key] = profile.to_json()
                for code, rows in profile.codes.items():
                    counts = tally.setdefault("gap_codes", {}).setdefault(key, {})
                    counts[code] = counts.get(code, 0) + rows
        for key, column in zip(self.level_keys, labelled, strict=True):
            codes, names = cells.labels(column)
            if len(names) > MAX_LEVELS:
                # The column will be refused, so its labels need not leave.
                tally.setdefault("crowded", {})[key] = len(names)
                continue
            counts = np.bincount(codes[codes >= 0]).tolist()
            tally.setdefault("levels", {})[key] = dict(zip(names, counts, strict=True))
            if cohort.secure:
                tally.setdefault("holders", {})[key] = tally_holders(
                    cohort, compress(names, counts)
                )
            if cells.is_coded(column):
                tally.setdefault("order", {})[key] = label_agreement.tally_order(cohort, column)
            if self.target_kind == "category" and key == self.level_keys[-1]:
                tally["codings"] = {key: outcome_codings(cohort, codes, names)}
            for site, profile in level_profiles(cohort, codes, names):
                profiles.setdefault(site, {})[key] = profile.to_json()
        send = dict(zip(("deviations", "squares"), np.hstack(sums), strict=True))
        return Reply(send=send, tally=tally, facts=profiles)


def tally_holders(cohort: Cohort, labels: Iterable[str]) -> dict[str, int]:
    """1 for each level that a real site holds, and under "" for the site itself.

    A site under the floor has no entry, since its levels are those of a few people.
    """
    has_enough = len(np.unique(cohort.people)) >= cohort.floors.level_count
    return dict.fromkeys(["", *labels], 1) if has_enough else {}


def _pooled(
    moments: SiteMoments, block: Array, names: Sequence[str], describe_row: reading.RowNamer
) -> Array:
    sums = np.array([moments.deviations.sum(axis=0), moments.squares.sum(axis=0)])
    limit = reading.MAX_MAGNITUDE / 2
    if not ((sums[1] < limit**2).all() and (np.abs(moments.means) < limit).all()):
        reading.check_magnitudes(block, names, describe_row)
    return sums


def _refuse_tiny_values(block: Array, names: Sequence[str], sizes: Array) -> None:
    for k in np.flatnonzero(sizes < reading.MIN_MAGNITUDE).tolist():
        if (np.abs(block[:, k]) > 0).any():
            reading.refuse_small(names[k])


def _about_own_means(cohort: Cohort, block: Array, rough: SiteMoments) -> tuple[SiteMoments, Array]:
    """The moments about the cohort's own means, and its scales, from `rough` ones about zero."""
    values = np.maximum(rough.values.sum(axis=0), 1)
    moments = SiteMoments.of(cohort, block, rough.deviations.sum(axis=0) / values)
    return moments, np.sqrt(moments.squares.sum(axis=0) / values)


def _about_zero(moments: SiteMoments) -> Array:
    """The sums and the sums of squares. Shifting them rounds less than adding up large squares."""
    deviations, shift = moments.deviations.sum(axis=0), moments.means
    sums = deviations + shift * moments.values.sum(axis=0)
    return np.array([sums, moments.squares.sum(axis=0) + shift * (deviations + sums)])


def _count_frame(cohort: Cohort, frame: pd.DataFrame) -> Json:
    plain = reading.plain_columns(frame)
    counts = iter(
        _count_numbers(reading.plain_block(frame if plain.all() else frame.iloc[:, plain]))
    )
    rows = len(frame)
    return {
        name: {"rows": rows, "position": position * rows}
        | (next(counts) if plain[position] else _count_text(cohort, frame.iloc[:, position]))
        for position, name in enumerate(frame.columns.tolist())
    }


def _count_numbers(block: Array) -> list[dict[str, float]]:
    (sums, squares), counts = np.zeros((2, block.shape[1])), np.full(block.shape[1], len(block))
    for rows in reading.pieces(block):
        piece = np.ascontiguousarray(block[rows], float)
        if not ((part := np.einsum("ij,ij->j", piece, piece)) <= reading.MAX_MAGNITUDE**2).all():
            counts -= np.isnan(piece).sum(axis=0)
            # Infinities are reported, by row, in the next step.
            piece = np.where(np.abs(piece) <= reading.MAX_MAGNITUDE, piece, 0)
            part = np.einsum("ij,ij->j", piece, piece)
        sums += np.einsum("ij->j", piece)
        squares += part
    columns = zip(counts.tolist(), sums.tolist(), squares.tolist(), strict=True)
    return [{"numbers": n, "sum": total, "squares": square} for n, total, square in columns]


def _count_text(cohort: Cohort, column: pd.Series) -> dict[str, float]:
    values, kinds = cells.read(column)
    found = np.bincount(kinds, minlength=len(Cell)).tolist()
    counts = _count_numbers(values[:, None])[0] | {
        "numbers": found[Cell.NUMBER] + found[Cell.UNSURE_NUMBER],
        "dates": found[Cell.DATE] + found[Cell.UNSURE_DATE],
        "answers": found[Cell.YES_NO],
        "words": found[Cell.WORD],
        "declared": len(column) if cells.is_declared(column) else 0,
    }
    words = kinds == Cell.WORD
    if cells.is_coded(column):
        labelled, in_part = label_agreement.labelled_rows(column)
        counts |= {"labelled": int(labelled.sum()), "labelled in part": int(in_part.sum())}
        words |= labelled & ~in_part
    telling = words & cohort.spread(cohort.totals(words.astype(int)) >= WORDS_TO_SPOT_AN_ID)
    if telling.any():
        codes, distinct = pd.factorize(column)
        pairs = cohort.site_numbers[telling] * len(distinct) + codes[telling]
        counts |= {"sampled": len(pairs), "distinct": len(pd.unique(pairs))}
    return {key: count for key, count in counts.items() if count}
