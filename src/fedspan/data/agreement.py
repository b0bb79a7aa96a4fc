"""How the coordinator settles one schema with the sites.

It first learns what kinds of cells each column holds, and then the columns' moments and levels. In
a secure study the first part comes with the census, so the whole takes one further exchange.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NoReturn

import numpy as np

from fedspan.core.aggregate import Answer
from fedspan.core.errors import DataError, SettingError, warn
from fedspan.core.federation import Federation
from fedspan.core.release import THE_SITE
from fedspan.core.scope import Parts
from fedspan.core.types import Array, Json
from fedspan.data import cells, label_agreement, numerals, reading, selection
from fedspan.data.checks.reporting import warn_of_findings
from fedspan.data.codebook.model import Codebook
from fedspan.data.columns import find_column
from fedspan.data.encoding import Encoder
from fedspan.data.intake import warn_of_unknown_sites
from fedspan.data.levels import is_yes_no, merge_levels
from fedspan.data.schema import Column, Kind, Schema
from fedspan.data.sites import codebook_of
from fedspan.data.survey import MAX_LEVELS, CellSurvey, LabelSurvey, SpreadSurvey

#: What a request may hold to agree on a table's columns and to encode them; see `Scope`.
TABLE_PARTS: Parts = {
    part: {} for part in (CellSurvey, LabelSurvey, SpreadSurvey, Encoder, Schema, Column)
}

MAX_CLASSES = 200
#: Over all columns. Each level becomes a feature, so a small file could ask for a huge matrix.
MAX_INDICATORS = 10_000
#: A column that mixes words with more distinct numbers than this is a measurement.
MAX_NUMBERS_AMONG_WORDS = 20
#: Squares about zero give a scale to eight digits if it is at least this share of the mean.
MIN_RELATIVE_SCALE = 1e-4

_NUMBER_WITH_UNIT = re.compile(
    rf"[$€£¥]?\s*{numerals.ANY}(\s+\w+|\s*[%°$€£¥]\w?)|[$€£¥]\s*{numerals.ANY}"
)
#: Value labels of the codes for missing values.
_NO_VALUE = re.compile(
    r"missing|unknown|refus(ed|al)|declined|no (answer|response)|(don.?t|do not) know|n/?a"
    r"|not (applicable|available|asked|answered|done|known|measured|recorded|stated)"
)


@dataclass(frozen=True)
class _Counted:
    """One column's pooled counts of numbers, dates and words, from the first exchange."""

    name: str
    counts: Counter[str]
    #: Whether the user said that it is a category.
    declared: bool = False
    target_kind: Kind | None = None
    #: By code, the value labels of all sites, where some hold the codes without them.
    labels: Mapping[str, str] = field(default_factory=dict)
    #: Whether it is a target of numbers whose value labels say yes or no.
    says_yes_no: bool = False

    @property
    def needs_codes(self) -> bool:
        """Whether it is labelled only in part, or is a labelled outcome of a model of numbers."""
        labelled, numbers = self.counts["labelled"], self.counts["numbers"]
        in_part = labelled < numbers or self.counts["labelled in part"] > 0
        return labelled > 0 and (in_part or self.target_kind == "number")

    def by_labels(self, labels: Mapping[str, str]) -> "_Counted":
        """The column with its numbers counted as the words that label them."""
        counts = self.counts.copy()
        counts.update(words=counts.pop("numbers", 0))
        return replace(self, counts=counts, labels=labels)

    @property
    def present(self) -> int:
        return sum(self.counts[key] for key in ("numbers", "dates", "answers", "words"))

    @property
    def values(self) -> int:
        """The count of its numbers or of its dates, whichever is larger."""
        return max(self.counts["numbers"], self.counts["dates"])

    @property
    def mean(self) -> float:
        return self.counts["sum"] / max(1, self.present)

    @property
    def rough_scale(self) -> float:
        """The standard deviation, less exact than the second exchange will give it."""
        return float(max(0.0, self.counts["squares"] / max(1, self.present) - self.mean**2) ** 0.5)

    @cached_property
    def form(self) -> str:
        if self.counts["dates"] > self.counts["numbers"]:
            return "date"
        could_be = self.counts["answers"] > self.counts["words"] and 0 <= self.mean <= 1
        return "binary" if could_be or self.says_yes_no else "plain"

    @property
    def has_strays(self) -> bool:
        """Whether all but a few of its cells are numbers, or all but a few are dates."""
        few = max(1, cells.STRAY_SHARE * self.values)
        return self.values > 2 and 0 < self.present - self.values <= few

    @cached_property
    def kind(self) -> Kind:
        if self.target_kind is not None:
            return self.target_kind
        words = self.counts["words"] + self.counts["answers"]
        measured = not words or (self.has_strays and self.form != "binary")
        return "number" if measured and not self.declared else "category"


def agree_schema(
    federation: Federation,
    target: Kind | None = None,
    categorical: Collection[str] = (),
    measure: Callable[[SpreadSurvey, Array, Array], Answer] | None = None,
    needs_moments: bool = False,
    by_target: str = "effects",
) -> Schema:
    """Match the sites' columns by name, and pool their levels, means and scales.

    The sites' rows must be as `group_table` leaves them.

    Args:
        target: The kind of "y".
        measure: Runs the exchange that measures the columns, and may ask for more in it. It is
            called once, with the survey and the means and scales to pass to its step.
        needs_moments: Those means and scales must be roughly right, which may cost an exchange.
        by_target: The group of values by site that would follow if the target named the sites.
    """
    if not all(isinstance(name, str) for name in categorical):
        raise SettingError("categorical takes column names; those of an array are x0, x1, ...")
    selection.check_filter(federation.filter_tally)
    federation.prepare(None)
    has_moments = not _census_suffices(federation)
    tally = federation.ask(CellSurvey().count_cells).tally if has_moments else federation.cells
    merged = _merge_spellings(tally.get("columns", {}), federation.n_rows)
    named = {find_column(merged, name, "the data") for name in categorical}
    counted = [_Counted(n, c, n in named or c["declared"] > 0) for n, c in merged.items()]
    if target is not None:
        if "target" not in tally:
            raise DataError("no target column is given")
        counts = _target_counts(tally)
        counted.append(_Counted(min(tally["target"]), counts, counts["declared"] > 0, target))
    counted = [
        entry.by_labels({}) if entry.counts["labelled"] and not entry.needs_codes else entry
        for entry in counted
    ]
    for entry in counted[: len(merged)]:
        # Refused before the labels, which may be people's names, leave their sites.
        is_unique = entry.counts["distinct"] > 0.9 * entry.counts["sampled"] > 0
        has_words = entry.kind == "category" and entry.counts["words"] > entry.values
        if is_unique and has_words and not entry.declared:
            _refuse_identifier(entry.name)
    counted = _settle_value_labels(federation, counted)

    survey = replace(_survey(counted), has_moments=has_moments)
    is_too_early = needs_moments and not has_moments
    answer = _measure(federation, survey, counted, None if is_too_early else measure)
    if not has_moments and (is_too_early or any(map(_is_blurred, _with_sums(counted, answer)))):
        counted, survey = _with_sums(counted, answer), replace(survey, has_moments=True)
        answer = _measure(federation, survey, counted, measure if is_too_early else None)
    moments = zip(answer.total["deviations"], answer.total["squares"], strict=True)
    keys = iter(survey.level_keys)
    columns = [
        _number_column(federation, entry, *next(moments))
        if entry.kind == "number"
        else _category_column(federation, entry, answer.tally, next(keys))
        for entry in counted
    ]
    if (codebook := codebook_of(federation.source)) is not None:
        warn_of_unknown_sites(codebook, [*federation.names, *federation.dropped_by_site])
        columns = [_in_declared_order(column, codebook) for column in columns]
    by_kind = {"number": iter(survey.number_keys), "category": iter(survey.level_keys)}
    keyed = {next(by_kind[column.kind]): column for column in columns}
    for place, (key, column) in enumerate(keyed.items() if federation.size > 1 else ()):
        if ("effects" if place < len(merged) else by_target) in federation.engine.withheld:
            holders = answer.tally.get("holders", {}).get(key, {})
            columns[place] = with_sites(column, holders)
    features = tuple(columns[: len(merged)])
    _check_indicators(features)
    totals = (answer.tally.get(name, {}) for name in ("gap_codes", "codings", "holders"))
    warn_of_findings(federation, keyed, answer.facts, *totals)
    return Schema(federation.n_rows, features, columns[-1] if target else None)


def with_sites(column: Column, holders: Mapping[str, int]) -> Column:
    """The column with its `sites`, given the total of `tally_holders`."""
    if column.levels == (THE_SITE,):
        return replace(column, sites="constant")
    labels = [label for label in holders if label]
    by_level = Counter[int]()
    for level, label in zip(column.find(labels), labels, strict=True):
        by_level[level] += holders[label]
    is_nested = holders.get("", 0) > 1 and len(by_level) > 1 and max(by_level.values()) == 1
    return replace(column, sites="nested") if is_nested else column


def _census_suffices(federation: Federation) -> bool:
    """Whether the counts that came with the census can stand in for the step `count_cells`."""
    tally = federation.cells
    # An unfinished fit of an earlier release goes on as it began.
    if not tally or federation.has_recorded(CellSurvey().count_cells):
        return False
    features = _merge_spellings(tally.get("columns", {}), federation.n_rows)
    columns = [*features.values(), _target_counts(tally)]
    # Only a column's mean tells whether the numbers beside its yes and no are 0 and 1.
    return not any(c["answers"] > c["words"] and c["numbers"] + c["dates"] for c in columns)


def _target_counts(tally: Json) -> Counter[str]:
    """The target's counts over all the sites, each of which may have its own name for it."""
    counts: Counter[str] = Counter()
    for own in tally.get("target", {}).values():
        counts.update(own)
    return counts


def _measure(
    federation: Federation,
    survey: SpreadSurvey,
    counted: list[_Counted],
    measure: Callable[[SpreadSurvey, Array, Array], Answer] | None = None,
) -> Answer:
    numbers = [entry for entry in counted if entry.kind == "number"]
    means = np.array([entry.mean for entry in numbers])
    scales = np.array([entry.rough_scale for entry in numbers])
    if measure is not None:
        return measure(survey, means, scales)
    return federation.ask(survey.measure_spread, means=means, scales=scales)


def _with_sums(counted: list[_Counted], about_zero: Answer) -> list[_Counted]:
    """The columns with the sums and squares that the census did not carry."""
    sums = zip(about_zero.total["deviations"], about_zero.total["squares"], strict=True)

    def completed(entry: _Counted) -> _Counted:
        total, squares = next(sums)
        return replace(entry, counts=Counter({**entry.counts, "sum": total, "squares": squares}))

    return [completed(entry) if entry.kind == "number" else entry for entry in counted]


def _is_blurred(entry: _Counted) -> bool:
    """Whether rounding has spoilt a scale that was found from squares about zero."""
    least = max(MIN_RELATIVE_SCALE * abs(entry.mean), reading.MIN_MAGNITUDE)
    return entry.kind == "number" and entry.present > 0 and entry.rough_scale < least


def _settle_value_labels(federation: Federation, counted: list[_Counted]) -> list[_Counted]:
    """Read each column whose codes are needed as one file of all the sites' rows would be read."""
    if not (unsettled := [entry for entry in counted if entry.needs_codes]):
        return counted

    def survey(codes: list[tuple[float, ...]]) -> LabelSurvey:
        pairs = list(zip(unsettled, codes, strict=True))
        features = {entry.name: own for entry, own in pairs if entry.target_kind is None}
        return LabelSurvey(features, codes[-1] if unsettled[-1].target_kind else None)

    tally = federation.ask(survey([()] * len(unsettled)).list_labels).tally["labels"]
    tables = [tally.get(str(number), {}) for number in range(len(unsettled))]
    unlabelled = {}
    if any(not entry.declared and entry.target_kind is None for entry in unsettled):
        step = survey([tuple(sorted(map(float, table))) for table in tables]).find_unlabelled
        unlabelled = federation.ask(step).tally["unlabelled"]
    settled = (
        _settled(entry, table, bool(unlabelled.get(str(number))) and entry.target_kind is None)
        for number, (entry, table) in enumerate(zip(unsettled, tables, strict=True))
    )
    return [next(settled) if entry.needs_codes else entry for entry in counted]


def _settled(entry: _Counted, table: Json, has_unlabelled: bool) -> _Counted:
    """Decide whether a column with value labels is read by its labels or as numbers.

    `table` is the total of `tally_labels`, and `has_unlabelled` says if some value is not in it.
    """
    has_bare_codes = entry.counts["labelled"] < entry.counts["numbers"]
    says_yes_no = is_yes_no(list({label for labels in table.values() for label in labels}))
    if entry.target_kind == "number" and says_yes_no and not has_bare_codes:
        return replace(entry, says_yes_no=True)
    as_numbers = entry.kind == "number" and (has_unlabelled or entry.target_kind is not None)
    if not (as_numbers or has_bare_codes):
        return entry.by_labels({})
    labels = label_agreement.common_labels(entry.name, table)
    if has_bare_codes:
        label_agreement.check_bare_codes(entry.name, labels, as_numbers)
    if not as_numbers:
        # With words at some site too, the usual rules for words among numbers apply.
        return replace(entry, labels=labels) if has_unlabelled else entry.by_labels(labels)
    if labels and all(_NO_VALUE.fullmatch(cells.fold(label)) for label in labels.values()):
        raise DataError(
            f"column {entry.name!r} has a number whose label says that it is no value: declare it "
            "as missing, in the file or in a codebook",
            ", ".join(f"{code} = {label}" for code, label in labels.items()),
        )
    if has_bare_codes or entry.counts["labelled in part"]:
        code = max(labels, key=lambda code: abs(float(code)))
        warn(
            f"column {entry.name!r} has a label for {code} ({labels[code]!r}) but not for every "
            "value, so all are read as numbers"
        )
    return entry


def _in_declared_order(column: Column, codebook: Codebook) -> Column:
    """The column with its levels in the codebook's order, so that its first is the reference."""
    declared = codebook.field_of(column.name)
    levels = [level for level in declared.codes if level in column.levels] if declared else []
    if len(levels) < len(column.levels) or is_yes_no(levels):
        return column
    return column.in_order(levels)


def _merge_spellings(tally: Json, rows: int) -> dict[str, Counter[str]]:
    """Join columns that only some sites have and that differ just in case; order by position."""
    groups: dict[str, list[str]] = {}
    for name in sorted(tally, key=lambda name: (-tally[name]["rows"], name)):
        groups.setdefault(cells.fold(name), []).append(name)
    merged: dict[str, Counter[str]] = {}
    for names in groups.values():
        apart = sum(tally[name]["rows"] for name in names) > rows
        for name in names:
            merged.setdefault(name if apart else names[0], Counter()).update(tally[name])
    return dict(sorted(merged.items(), key=lambda item: item[1]["position"] / item[1]["rows"]))


def _survey(counted: list[_Counted]) -> SpreadSurvey:
    features = [entry for entry in counted if entry.target_kind is None]
    numbers = [entry for entry in features if entry.kind == "number"]
    survey = SpreadSurvey(
        numbers=tuple(entry.name for entry in numbers),
        categories=tuple(entry.name for entry in features if entry.kind == "category"),
        forms={entry.name: entry.form for entry in numbers if entry.form != "plain"},
    )
    if len(features) == len(counted):
        return survey
    target = counted[-1]
    return replace(
        survey, target_kind=target.kind, target_form=target.form, target_name=target.name
    )


def _number_column(
    federation: Federation, entry: _Counted, deviations: float, squares: float
) -> Column:
    present = max(1, entry.present)
    # The deviations repair the rounding of the first sum.
    shift = deviations / present
    mean, scale = entry.mean + shift, np.sqrt(max(0.0, squares / present - shift**2))
    constant = scale <= 2 * np.finfo(float).eps * abs(mean)
    column = Column(
        entry.name,
        "number",
        missing=entry.counts["rows"] - entry.present,
        mean=float(mean),
        scale=0.0 if constant else float(scale),
        dates=entry.form == "date",
    )
    if entry.form == "binary" and column.form != "binary":
        _refuse_word(federation, entry)
    return column


def _category_column(federation: Federation, entry: _Counted, tally: Json, key: str) -> Column:
    labels = label_agreement.by_label(tally.get("levels", {}).get(key, {}), entry.labels)
    crowded = tally.get("crowded", {}).get(key, 0)
    _check_not_measurement(federation, entry, list(labels), crowded > 0)
    distinct, share = len(labels) + crowded, 0.9 if entry.declared else 0.6
    if entry.target_kind is not None:
        if distinct > MAX_CLASSES:
            raise DataError(
                f"the target {entry.name!r} has more than {MAX_CLASSES} classes, which is the "
                "limit: if it is a measurement, fit a regression"
            )
    elif entry.present >= 20 and max(len(labels) / share, crowded / 0.9) > entry.present:
        _refuse_identifier(entry.name)
    elif distinct > MAX_LEVELS:
        raise DataError(
            f"column {entry.name!r} has more than {MAX_LEVELS:,} levels, which is the limit: "
            "group its rare levels, or leave it out with --drop"
        )
    levels = merge_levels(entry.name, labels, as_written=entry.declared)
    _warn_if_mostly_numbers(entry, list(levels))
    missing = entry.counts["rows"] - sum(levels.values())
    column = Column(entry.name, "category", missing, 0.0, 0.0, (*levels,), (*levels.values(),))
    if not (order := tally.get("order", {}).get(key)):
        return column
    numbered = entry.counts["labelled"] > 0
    coded = label_agreement.in_order_of_codes(column, order, entry.labels, numbered)
    if entry.target_kind is not None and is_yes_no(column.levels):
        # The last level is the event, which is yes whatever its code.
        return replace(coded.in_order(column.levels), ordered=False)
    return coded


def _check_not_measurement(
    federation: Federation, entry: _Counted, labels: list[str], crowded: bool
) -> None:
    """Refuse a category that seems to be numbers or dates with some stray words or units."""
    if entry.declared or entry.values == entry.present or is_yes_no(labels):
        return
    others = (cells.Cell.WORD, cells.Cell.YES_NO)
    values = sum(cells.meaning(label)[1] not in others for label in labels)
    many = values > max(MAX_NUMBERS_AMONG_WORDS, len(labels) - values)
    if entry.has_strays or many or (crowded and 2 * entry.values > entry.present):
        _refuse_word(federation, entry)
    if len(labels) > MAX_NUMBERS_AMONG_WORDS and all(map(_NUMBER_WITH_UNIT.fullmatch, labels)):
        raise DataError(
            f"column {entry.name!r} holds numbers with units: remove the units, or list the "
            "column with --categorical"
        )


def _warn_if_mostly_numbers(entry: _Counted, levels: list[str]) -> None:
    """Warn of a category that is numbers but for a word, such as "-", that may mark a gap."""
    words = [level for level in levels if not re.match(r"[<>≤≥=+\-. ]*\d", level)]
    mostly = 2 * entry.counts["numbers"] > entry.present and len(levels) > max(2, 2 * len(words))
    if words and mostly and not entry.declared and entry.target_kind is None:
        warn(
            f"column {entry.name!r} holds mostly numbers, but also {words[0]!r}, so it counts as "
            "a category: empty such cells to use the numbers, or list it with --categorical"
        )


def _refuse_word(federation: Federation, entry: _Counted) -> NoReturn:
    """Ask for the column as numbers, which makes the site that holds a word name its row."""
    form = "date" if entry.form == "date" else "plain"
    survey = SpreadSurvey(target_kind="number", target_form=form, target_name=entry.name)
    if entry.target_kind is None:
        survey = SpreadSurvey((entry.name,), forms={entry.name: form})
    federation.ask(survey.measure_spread, means=np.zeros(1))
    raise DataError(f"column {entry.name!r} mixes numbers with words")


def _refuse_identifier(name: str) -> NoReturn:
    raise DataError(
        f"column {name!r} has a different value in nearly every row, like an id, a name or a "
        "number with its unit: leave it out with --drop"
    )


def _check_indicators(columns: tuple[Column, ...]) -> None:
    indicators = sum(len(column.levels) for column in columns if len(column.levels) > 2)
    if indicators > MAX_INDICATORS:
        widest = max(columns, key=lambda column: len(column.levels))
        raise DataError(
            f"the categories make {indicators:,} features, one for each level, and the limit is "
            f"{MAX_INDICATORS:,}: group rare levels, or --drop a column such as {widest.name!r}"
        )
