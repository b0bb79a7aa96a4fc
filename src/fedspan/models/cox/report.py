"""The report of a Cox model."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.models.cox.curves.tables import read_curve
from fedspan.models.cox.fit import CoxFit
from fedspan.models.cox.sections import (
    model_sentences,
    percentages,
    period_blocks,
    risk_blocks,
    summary_blocks,
)
from fedspan.regression import report
from fedspan.regression.blocks import records, text_table
from fedspan.regression.tables import number, rounded_p
from fedspan.report.blocks import PALETTE, Block, Page, Plot, Section, plot_label
from fedspan.report.methods import joined
from fedspan.report.titles import Titles

#: The most times in a printed table, unless the user gave them.
LISTED_TIMES = 11
#: About the most steps that a drawn curve has.
DRAWN_STEPS = 2000


def summary(record: RunRecord) -> dict[str, Any]:
    fit = CoxFit.of(record)
    result = report.summary(fit) | {
        "events": fit.n_events,
        "concordance": fit.concordance,
        "proportional_hazards": records(fit.proportional_hazards()),
    }
    if fit.periods:
        result["periods"] = records(fit.period_table())
    if fit.horizon:
        result["baseline_risks"] = records(fit.baseline_table(record.private))
    if fit.grid is not None:
        result["survival"] = records(fit.survival())
        result["competing_events"] = fit.competing
    if fit.has_survival:
        result["medians"] = records(fit.medians())
        result["restricted_means"] = records(fit.restricted_means())
    if fit.log_rank:
        result["log_rank"] = fit.log_rank_test()
    return result


def page(record: RunRecord) -> Page:
    fit, titles = CoxFit.of(record), Titles.of(record)
    own = [
        Section("Hazard ratios by period", period_blocks(fit, titles)),
        Section("Absolute risks", risk_blocks(fit, record.private)),
        *_curve_sections(fit, titles),
        Section("Median and restricted mean survival", summary_blocks(fit, titles)),
        Section("Proportional hazards", _trends(fit, titles), technical=True),
    ]
    return report.page(record, fit, own, _methods(fit, titles))


def _methods(fit: CoxFit, titles: Titles) -> list[str]:
    sentences = [
        *model_sentences(fit, titles),
        "Each row was at risk from its start to its stop time." if "start" in fit.roles else "",
        f"Rows were weighted by {fit.roles['weight']}." if "weight" in fit.roles else "",
        *report.terms_sentences(fit, titles),
    ]
    if fit.trends:
        sentences.append(
            f"Intervals and tests are Wald's, and standard errors are {fit.errors}. Proportional "
            f"hazards were assessed by Grambsch and Therneau's score test, against {fit.trend}."
        )
    if fit.grid is not None:
        sentences += _curve_methods(fit)
    column = fit.roles.get("group")
    if column and column not in fit.schema.names:
        sentences.append(f"Any row that lacked {titles.name(column)} was left out of the curves.")
    if fit.log_rank:
        robust = ", with a robust variance" if fit.robust_curves else ""
        sentences.append(f"Groups were compared by the log-rank test within strata{robust}.")
    return sentences


def _trends(fit: CoxFit, titles: Titles) -> list[Block]:
    if not fit.trends:
        return []
    tests = fit.proportional_hazards()
    text = {
        "Term": tests.index.map(titles.name),
        "χ²": tests["statistic"].map(number),
        "df": tests["df"].map(str),
        "p": tests["p_value"].map(rounded_p),
    }
    about = f"A small p says that the term's hazard ratio changes with {fit.trend}."
    if fit.clusters is not None:
        about += " As in R, this test takes the rows as independent."
    if fit.imputations:
        about += " Each χ² is the imputations' mean, so it is only a guide."
    return [replace(text_table(pd.DataFrame(text), tests), notes=[about])]


def _curve_methods(fit: CoxFit) -> list[str]:
    if fit.curve_steps is None:
        return [
            "Survival curves are unadjusted and unweighted life-table estimates over all sites, "
            "with Greenwood's intervals."
        ]
    intervals = "robust" if fit.robust_curves else "Greenwood's"
    sentences = [
        f"Survival curves are {_adjustment(fit)} Kaplan–Meier estimates over all sites, with "
        f"{intervals} intervals."
    ]
    if fit.competing:
        sentences.append(
            f"Cumulative incidence is the Aalen–Johansen estimate, with {joined(fit.competing)} "
            "as competing, which the survival curves take as censored."
        )
    if fit.curve_floor > 1:
        sentences.append(
            "The curves were estimated from sums by time that were blurred or rested on at least "
            f"{fit.curve_floor} people, and are not given where those left them in doubt."
        )
    return sentences


def _adjustment(fit: CoxFit) -> str:
    is_weighted = "weight" in fit.roles or fit.weighting
    return "weighted" if is_weighted and fit.curve_steps is not None else "unadjusted"


def _curve_sections(fit: CoxFit, titles: Titles) -> list[Section]:
    if fit.grid is None:
        return []
    if not fit.competing:
        return [_curve_section(fit, "survival", "survival", titles)]
    return [
        _curve_section(fit, "incidence", "cumulative incidence", titles),
        _curve_section(fit, "survival", "cause-specific survival", titles),
    ]


def _curve_section(fit: CoxFit, estimate: str, name: str, titles: Titles) -> Section:
    """The figure and the table of the column `estimate`, which readers know as `name`."""
    prefix = "incidence_" if estimate == "incidence" else ""
    columns = [estimate, *(prefix + part for part in ("std_err", "ci_low", "ci_high"))]
    table = fit.survival()[["at_risk", "events", "censored", *columns]]
    times = table.index.unique("time").sort_values().to_numpy()
    shown = table if fit.times_given else table[table.index.isin(_listed(times), level="time")]
    text = {
        titles.name(fit.roles.get("group", "Group")): shown.index.get_level_values("group"),
        titles.label(fit.roles["time"]): [f"{t:g}" for t in shown.index.get_level_values("time")],
        "At risk": shown["at_risk"].map(_rows_text),
        f"{name.capitalize()} (95% CI)": percentages(shown[[estimate, *columns[2:]]]),
    }
    notes = []
    if fit.competing:
        treated = "competing" if estimate == "incidence" else "taken as censored"
        event = titles.group(fit.target.name, str(fit.event))
        notes.append(f"The event is {event}, with {joined(fit.competing)} {treated}.")
    notes += filter(None, [fit.log_rank_sentence(titles.name)])
    if fit.curve_floor > 1:
        notes.append(
            "The curves and the numbers at risk are estimates from sums by time, and the "
            "intervals allow for that. Where too few are at risk to know a curve, a table has a "
            "dash, and a figure a dotted line or none."
        )
    blocks: list[Block] = [replace(text_table(pd.DataFrame(text), table), notes=notes)]
    if table[estimate].notna().any():
        caption = (
            f"{_adjustment(fit).capitalize()} {name} at all sites together, with 95% intervals."
        )
        draw = partial(_draw_curves, fit, columns, name, titles)
        blocks.insert(0, Plot(caption, draw, (7.5, 4.2 + 0.22 * len(fit.groups)), notes=notes))
    return Section(name.capitalize(), blocks)


def _draw_curves(fit: CoxFit, columns: list[str], name: str, titles: Titles, figure: Any) -> None:
    """Each group's curve in its band, above the numbers at risk."""
    estimate, _, low, high = columns
    steps, column = fit.steps(), fit.roles.get("group")
    labels = [titles.group(column, group) if column else "all" for group in steps]
    axes, below = figure.subplots(2, sharex=True, height_ratios=[3.2, 0.22 * len(steps) + 0.1])
    colours, lines = [PALETTE[n % len(PALETTE)] for n in range(len(steps))], []
    for n, (own, colour) in enumerate(zip(steps.values(), colours, strict=True)):
        times = np.unique(np.append(own["time"][(own["time"] > 0) | (own["survival"] < 1)], 0))
        curve = read_curve(own, np.append(times[: -1 : 1 + len(times) // DRAWN_STEPS], times[-1]))
        known, style = curve[estimate].dropna(), "-" if n < len(PALETTE) else "--"
        lines += axes.step(curve.index, curve[estimate], style, where="post", color=colour)
        band = curve.index, curve[low], curve[high]
        axes.fill_between(*band, step="post", alpha=0.15, linewidth=0, color=colour)
        for gap in np.flatnonzero(np.diff(np.flatnonzero(curve[estimate].notna())) > 1):
            axes.plot(known.iloc[gap : gap + 2], ":", color=colour)
    axes.set(ylabel=name, xlabel=plot_label(titles.label(fit.roles["time"]), 60))
    axes.set_ylim(0, 1.02 if estimate == "survival" else None)
    axes.tick_params(labelbottom=True)
    if column:
        axes.legend(lines, list(map(plot_label, labels)), loc="best")
    first, last = axes.get_xlim()
    ticks = np.array([tick for tick in axes.get_xticks() if first <= tick <= last])
    axes.set_xticks(ticks)
    for n, (own, colour) in enumerate(zip(steps.values(), colours, strict=True)):
        for time, rows in read_curve(own, ticks)["at_risk"].items():
            below.text(time, n, _rows_text(rows), ha="center", va="center", size=9, color=colour)
    below.set_yticks(range(len(steps)), [plot_label(label, 20) for label in labels])
    below.set_ylim(len(steps) - 0.5, -0.5)
    below.set_title("Still at risk", loc="left", size=9)
    below.tick_params(length=0, labelbottom=False, pad=8)
    below.spines[:].set_visible(False)
    below.grid(False)


def _rows_text(rows: float) -> str:
    return "–" if np.isnan(rows) else f"{rows:,.0f}"


def _listed(times: Array) -> Array:
    strides = (size * 10**power for power in range(3) for size in (1, 2, 5))
    return times[:: next(stride for stride in strides if len(times) <= stride * LISTED_TIMES)]
