"""The survival curves of a table: its groups, which statuses compete, and a first survey."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, Sum
from fedspan.core.rows import Grouping, Prepared, Weight
from fedspan.core.types import Array, Json
from fedspan.data import cells, label_agreement
from fedspan.data.agreement import with_sites
from fedspan.data.formula import FormulaEncoder
from fedspan.data.formula.encoding import names_sites
from fedspan.data.schema import Column
from fedspan.data.survey import tally_holders
from fedspan.models.cox.curves.estimation import FIRST_INTERVALS, Estimation, least_tied
from fedspan.models.cox.curves.follow_up import SERIES, FollowUp, series_sizes, tied_times
from fedspan.models.cox.curves.group_curve import Curve
from fedspan.models.cox.curves.timeline import Timeline
from fedspan.models.cox.model import NO_EVENT, Status, read_times
from fedspan.models.cox.risk_sets import TIED
from fedspan.regression.reader import weights_and_clusters
from fedspan.regression.weighting.propensity import Weights

MAX_CURVES = 12
#: The name of the one group that all rows make.
ALL_ROWS = "all"
#: The parts of a unit in which times are often recorded.
_PARTS = (1, 2, 3, 4, 5, 7, 10, 12, 20, 24, 30, 52, 100)
#: Labels that say that follow-up ended with no event.
_CENSORED = re.compile(
    r"0|no|well|ongoing|(lost|withdr[ae]w|drop.?(ped.)?out).*|ltfu|end of (study|follow.?up)|"
    + NO_EVENT.pattern
)


@dataclass(frozen=True)
class CurveDesign:
    """Prepares the rows of `FollowUp`.

    Args:
        competing: The labels of the events that are not the one of interest.
        groups: The column of groups, which is left as it is until its levels are known.
    """

    encoder: FormulaEncoder
    status: Status
    competing: tuple[str, ...]
    groups: Column | None = None
    propensity: Weights | None = None

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        prepared = read_times(cohort) | weights_and_clusters(cohort)
        if self.propensity:
            prepared = self.propensity.add(self, cohort, prepared)
        outcome = self.encoder.outcome(cohort.rows["y"], cohort.describe_row)
        events = self.status.read(outcome, cohort.describe_row)
        prepared["status"] = Grouping(events + 2 * self.status.is_among(outcome, self.competing))
        if "group" not in cohort.rows:
            prepared["group"] = Grouping(np.zeros(cohort.n_rows, np.intp))
            return prepared
        # A row that lacks its group is in the model, but has no weight in any curve.
        has_group = ~cells.is_missing(cohort.rows["group"])
        prepared["weight"] = Weight(prepared["weight"].values * has_group)
        if self.groups:
            groups = np.where(has_group, self.groups.indices(cohort.rows["group"]), 0)
            if (groups < 0).any():
                raise DataError(
                    f"{cohort.describe_row(int(groups.argmin()))}: its group has no curve"
                )
            prepared["group"] = Grouping(groups)
        return prepared


@dataclass(frozen=True)
class GroupSurvey:
    """Finds the groups of the curves, which are the levels of any `column`, and counts each."""

    column: str | None
    follow_up: FollowUp
    #: The levels that the column is already known to have, as a term.
    levels: tuple[str, ...] = ()

    @site_step(
        "GroupSurvey.count_groups",
        sends={
            "levels": Counts(floored=True),
            "order": Counts("the code of each such level in its file, and the level before it"),
            "holders": Counts("under secure sums, how many sites have each level"),
            "sizes": Counts("each group's censorings, events, entries and person-time"),
            "tied": Counts("the times that a floor's worth of people share, with rounded counts"),
            "moments": Sum("sums of the times and of their squares"),
            "times": Counts("whether times are whole numbers, halves, twelfths and so on"),
            "weights": Counts("whether weights are whole numbers, and whether they are 1"),
            "early": Counts("whether any entry is before time 0"),
        },
    )
    def count_groups(self, cohort: Cohort, least: Array) -> Reply:
        """Each curve's rows and events, sums of times, and the times that many people share."""
        rows = cohort.rows
        codes, labels = rows["group"], [ALL_ROWS]
        if self.column:
            codes, labels = cells.labels(rows["group"], self.levels)
        # Spellings of one level may yet be joined.
        self.check(len(labels) // 3)
        sizes = series_sizes(cohort, np.where(codes < 0, len(labels), codes))
        sizes.pop(len(labels), None)
        times = [rows[name] for name in ("time", "start") if name in rows]
        fractions: dict[str, ArrayLike] = {
            "times": [
                _sites_with_fractions(cohort, [parts * t for t in times]) for parts in _PARTS
            ],
            "weights": [
                _sites_with_fractions(cohort, [rows["weight"]]),
                _sites_with(cohort, ~np.isin(rows["weight"], (0, 1))),
            ],
            "early": _sites_with(cohort, times[-1] < 0),
        }
        sums = {"moments": [[own.sum(), own @ own] for own in times]}
        tally: Json = {"sizes": {labels[number]: own for number, own in sizes.items()}}
        tally["tied"] = tied_times(cohort, int(least))
        if self.column:
            counts = np.bincount(codes[codes >= 0]).tolist()
            tally["levels"] = {self.column: dict(zip(labels, counts, strict=True))}
            tally["order"] = label_agreement.tally_groups(cohort, rows["group"])
            if cohort.secure:
                tally["holders"] = tally_holders(cohort, tally["sizes"])
        return Reply(send=fractions | sums, tally=tally)

    def check(self, groups: int) -> None:
        if groups > MAX_CURVES:
            raise DataError(
                f"column {self.column!r} has more than {MAX_CURVES} values, which is the limit for "
                "survival curves: give a column of groups"
            )


def competing_levels(
    target: Column, event: str, censored: Sequence[Any] | None
) -> list[str] | None:
    """The statuses that are neither the event nor a censoring, or None if that cannot be told."""
    others = [level for level in target.levels if level != event]
    if censored is None:
        censorings = [level for level in others if _CENSORED.fullmatch(cells.fold(level))]
        if not censorings and "0" in target.codes:
            censorings = [
                level for level in others if level == target.levels[target.codes.index("0")]
            ]
        if not censorings:
            return None if len(others) > 1 else []
        return [level for level in others if level not in censorings]
    found = target.find([cells.label(value) for value in censored])
    for value, place in zip(censored, found, strict=True):
        if place < 0 or target.levels[place] == event:
            raise SettingError(
                f"{value!r} cannot be the censoring: beside the event, {target.name!r} has "
                f"{listed(others, 12) or 'no level'}"
            )
    return [level for level in others if target.levels.index(level) not in found]


def fit_curves(
    federation: Federation,
    design: CurveDesign,
    survey: GroupSurvey,
    robust: bool,
    anchored: bool = True,
) -> tuple[dict[str, Curve], tuple[float, int] | None, bool]:
    """Each group's curve, their log-rank test, and whether the errors are robust.

    As in R's `survfit`, weights that are not whole numbers make the errors robust.
    """
    columns = design.encoder.schema.columns
    term = next((c for c in columns if c.name == survey.column and c.levels and not c.sites), None)
    survey = replace(survey, levels=term.levels if term else ())
    federation.prepare(design)
    answer = ask_all(federation, survey.count_groups, least=least_tied(federation))
    tally, fractions = answer.tally, answer.total
    groups = Column("", "category", levels=(ALL_ROWS,))
    if name := survey.column:
        if not tally.get("sizes"):
            raise DataError(f"column {name!r} is empty, so it makes no groups for the curves")
        order = tally.get("order", {})
        groups = term or label_agreement.agreed_groups(name, tally["levels"][name], order)
        survey.check(len(groups.levels))
        holders = tally.get("holders", {}) if "summaries" in federation.engine.withheld else {}
        if with_sites(groups, holders).sites:
            raise names_sites(name, "a curve would be one site's own", "summaries")
        federation.prepare(replace(design, groups=groups))
    sizes = np.zeros((len(groups.levels), len(SERIES)), int)
    person_time = np.zeros(len(sizes))
    for label, own in tally["sizes"].items():
        group = groups.find([label])[0]
        sizes[group] += [round(own.get(str(series), 0)) for series in SERIES]
        person_time[group] += own["person_time"]
    counts = tally.get("tied", {})
    tied = np.array(sorted(counts, key=lambda time: (-counts[time], time)), float)
    parts = next(
        (p for p, sites in zip(_PARTS, fractions["times"], strict=True) if not sites), None
    )
    # Without floors every bin is counted, so many more cost little.
    tied, fineness = (
        (tied[:FIRST_INTERVALS], 1) if federation.floors.level_count > 1 else (tied, 10)
    )
    moments = [mean_and_deviation(sums, federation.n_rows) for sums in answer.total["moments"]]
    timeline = Timeline.around(moments, tied, parts, fineness)
    fractional, weighted = map(bool, fractions["weights"])
    robust = robust or fractional
    facts = sizes, weighted, bool(fractions["early"]), person_time
    estimation = Estimation(federation, survey.follow_up, timeline, *facts)
    curves, test = estimation.curves(robust, anchored)
    return dict(zip(groups.levels, curves, strict=True)), test, robust


def mean_and_deviation(sums: Array, rows: int) -> tuple[float, float]:
    """From the sum of some times and of their squares."""
    mean, square = (sums / rows).tolist()
    return mean, max(square - mean**2, 0) ** 0.5


def _sites_with_fractions(cohort: Cohort, columns: list[Array]) -> int:
    values = np.column_stack(columns)
    is_fraction = (np.abs(values - values.round()) > TIED * np.abs(values)).any(axis=1)
    return _sites_with(cohort, is_fraction)


def _sites_with(cohort: Cohort, rows: Array) -> int:
    return int(np.count_nonzero(np.bincount(cohort.site_numbers, rows)))
