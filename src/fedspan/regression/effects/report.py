"""The tables and figures of a regression's effects."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedspan.data.schema import Column
from fedspan.regression.blocks import forest, label_ratios, records, text_table
from fedspan.regression.effects import contrasts
from fedspan.regression.effects.arms import MISSING
from fedspan.regression.effects.standardised import (
    NUMBER_NEEDED,
    as_reported,
    comparisons,
    effect_table,
)
from fedspan.regression.effects.subgroups import coefficients_within, subgroup_table
from fedspan.regression.fit import Fit
from fedspan.regression.tables import rounded_p, with_interval
from fedspan.report.blocks import PALETTE, Block, Plot, Section, Table, plot_label
from fedspan.report.titles import Titles

_UNTITLED = Titles()


def summary(fit: Fit) -> dict[str, Any]:
    """What `--json` prints."""
    found = {"effects": records(effect_table(fit))} if fit.effect else {}
    if fit.subgroups:
        found["subgroups"] = records(subgroup_table(fit))
    if fit.contrasts:
        found["contrasts"] = records(contrasts.contrast_table(fit, fit.contrasts))
    return found


def tables(fit: Fit, level: float = 0.95, titles: Titles = _UNTITLED) -> list[Table]:
    """The effects, subgroups and contrasts that the settings asked for."""
    found = [_effects(fit, level, titles)] if fit.effect else []
    if fit.subgroups:
        found.append(_subgroups(fit, level, titles))
    if fit.contrasts:
        exact = contrasts.contrast_table(fit, fit.contrasts, level)
        text = {"Contrast": fit.contrasts, **_estimates(as_reported(exact), fit.ratio, level)}
        found.append(replace(text_table(pd.DataFrame(text), exact), caption="Contrasts"))
    return found


def notes(fit: Fit) -> list[str]:
    """Why the `tables` lack a figure."""
    found = []
    if fit.effect and fit.standardised is None and "time" not in fit.roles:
        found.append(
            "No risks or means are standardised, since the sites have slopes of their own, or "
            "intercepts of their own under errors that are not classical."
        )
    return found


def _blanks(exact: pd.DataFrame) -> list[str]:
    text = (
        "An effect is left blank where it rests on too few people or events, or on a count that "
        "is hidden to protect them."
    )
    return [text] if exact["ci_low"].isna().any() else []


def sections(fit: Fit, titles: Titles) -> list[Section]:
    curves = [_curve(fit, column, titles) for column in contrasts.curved_columns(fit.encoder)]
    return [
        Section("Subgroups", _subgroup_plot(fit, titles) if fit.subgroups else []),
        Section("Dose and response", curves if fit.covariance is not None else []),
    ]


def methods(fit: Fit, titles: Titles) -> list[str]:
    found = []
    if fit.standardised is not None:
        found.append(
            f"{fit.effect['measure'].capitalize()}s were standardised by averaging the model's "
            f"predictions for all rows under each value of {titles.name(fit.effect['treatment'])}, "
            "with intervals by the delta method."
        )
    if fit.subgroups:
        found.append(
            f"The subgroups were {titles.listed(own['name'] for own in fit.subgroups)}. Each in "
            "turn was added to the model with its interaction with the treatment, for Wald's test."
        )
    return found


def _estimates(table: pd.DataFrame, measure: str | None, level: float) -> dict[str, list[str]]:
    """The columns of an estimate with its interval, and of p."""
    figures = table[["estimate", "ci_low", "ci_high"]].to_numpy()
    head = f"{(measure or 'difference').capitalize()} ({100 * level:g}% CI)"
    cells = [with_interval(row, bool(measure)) for row in figures]
    return {head: cells, "p": list(map(rounded_p, table["p_value"]))}


def _effects(fit: Fit, level: float, titles: Titles) -> Table:
    exact, effect = effect_table(fit, level), fit.effect
    head = _counted(fit).capitalize()
    rows = [[head, arm, cell, ""] for arm, cell in zip(effect["arms"], _sizes(effect), strict=True)]
    for (measure, arm), *figures, p in exact.itertuples():
        cell = with_interval(figures, " ratio" in measure)
        if measure.startswith("risk") and " ratio" not in measure and np.isfinite(figures).all():
            cell = "{:.1%} ({:.1%} to {:.1%})".format(*figures)
        elif measure.startswith(NUMBER_NEEDED) and not np.isnan(figures).any():
            cell = "{:,.1f} ({:,.1f} to {:,.1f})".format(*figures).replace("inf", "∞")
            difference = exact["estimate"][measure.replace(NUMBER_NEEDED, "risk difference"), arm]
            measure += f", for one event {'more' if difference > 0 else 'fewer'}"
        is_test = " vs " in arm and not measure.startswith(NUMBER_NEEDED)
        rows.append([measure[0].upper() + measure[1:], arm, cell, rounded_p(p) * is_test])
    treatment = titles.name(effect["treatment"])
    heads = ["Measure", treatment, f"Estimate ({100 * level:g}% CI)", "p"]
    table = text_table(pd.DataFrame(rows, columns=heads), exact)
    caption = f"The effect of {treatment} on {fit.titled_outcome(titles)}"
    weighted = ["The estimates are weighted, and the counts are not."] if fit.weighting else []
    return replace(table, right=heads[2:], caption=caption, notes=weighted + _blanks(exact))


def _counted(fit: Fit) -> str:
    """What `_sizes` counts."""
    return f"events / {fit.units}" if "events" in fit.effect else fit.units


def _sizes(counts: Any) -> list[str]:
    """For each arm, its people, after their events if there are any."""
    parts = [counts[name] for name in ("events", "people") if name in counts]
    return [" / ".join(f"{n:,}" for n in arm) for arm in zip(*parts, strict=True)]


def _subgroups(fit: Fit, level: float, titles: Titles) -> Table:
    exact = subgroup_table(fit, level)
    sizes = {
        (own["name"], name): _sizes({k: own[k][n] for k in ("events", "people") if k in own})
        for own in fit.subgroups
        for n, name in enumerate(own["levels"])
    }
    text = {"Subgroup": _subgroup_labels(exact.index, titles)}
    for number, arm in enumerate(fit.effect["arms"]):
        text[f"{arm}: {_counted(fit)}"] = [sizes[key[:2]][number] for key in exact.index]
    text |= _estimates(exact, fit.ratio, level)
    del text["p"]
    is_first = ~exact.index.get_level_values("subgroup").duplicated()
    tests = zip(exact["p_interaction"], is_first, strict=True)
    text["p for interaction"] = [rounded_p(p) if first else "" for p, first in tests]
    arms = exact.index.unique("arm")
    caption = f"The effect of {titles.name(fit.effect['treatment'])} within subgroups"
    caption += f": {arms[0]}" if len(arms) == 1 else ""
    return replace(text_table(pd.DataFrame(text), exact), caption=caption, notes=_blanks(exact))


def _subgroup_labels(index: pd.MultiIndex, titles: Titles) -> list[str]:
    several = len(index.unique("arm")) > 1
    labels = []
    for name, level, arm in index:
        if name.startswith("I(") and level in ("FALSE", "TRUE", MISSING):
            name, level = name[2:-1], {"FALSE": "no", "TRUE": "yes"}.get(level, level)
        labels.append(f"{titles.name(name)}: {level}" + f", {arm}" * several)
    return labels


def _subgroup_plot(fit: Fit, titles: Titles) -> list[Block]:
    within = coefficients_within(fit)
    weights = comparisons(fit, fit.effect)
    several = len(weights) > 1
    index = pd.Index(["All" + f", {label}" * several for label in weights])
    overall = contrasts.combined(fit, np.array(list(weights.values())), index)
    table = pd.concat([within.set_axis(_subgroup_labels(within.index, titles)), overall])
    treatment = titles.name(fit.effect["treatment"])
    caption = f"The effect of {treatment} within subgroups, with 95% intervals"
    caption += "." if several else f": {next(iter(weights))}."
    totals = len(overall.dropna(subset="std_err"))
    plots = forest(table, fit.ratio, totals=totals, measure=fit.measure)
    return [replace(plot, caption=caption) for plot in plots]


def _curve(fit: Fit, column: Column, titles: Titles) -> Plot:
    reference = contrasts.usual_reference(column)

    def draw(figure: Any) -> None:
        table, axes = as_reported(contrasts.dose_response(fit, column.name)), figure.subplots()
        several = table.index.nlevels > 1
        for name, own in table.groupby(level=0, sort=False) if several else [("", table)]:
            doses = own.index.get_level_values(-1)
            axes.plot(doses, own["estimate"], label=plot_label(str(name)))
            axes.fill_between(doses, own["ci_low"], own["ci_high"], alpha=0.2, linewidth=0)
        axes.axhline(1 if fit.ratio else 0, color=PALETTE[6], linewidth=0.8)
        axes.set(xlabel=plot_label(titles.label(column.name), 60), ylabel=fit.measure)
        if fit.ratio and table["estimate"].notna().any():
            axes.set_yscale("log")
            label_ratios(axes.yaxis)
        if several:
            axes.legend()

    caption = (
        f"The effect of {titles.name(column.name)} on {fit.titled_outcome(titles)}, against "
        f"{reference:g}, with its 95% interval."
    )
    terms = fit.encoder.formula.over(fit.encoder.schema.names).terms
    if any(len(term) > 1 and any(column.name in f.columns for f in term) for term in terms):
        caption += " What it interacts with is at its mean, or its commonest level."
    if vars(fit).get("periods"):
        caption += " It is that of the first period of follow-up."
    return Plot(caption, draw)
