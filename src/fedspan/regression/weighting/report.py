"""Propensity weights in words, tables and figures. `weighting` is what `balance.assess` gives."""

from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError, listed
from fedspan.core.types import Json
from fedspan.report.blocks import PALETTE, Block, Plot, Section, Table, format_cell, plot_label
from fedspan.report.methods import joined
from fedspan.report.titles import Titles

#: A standardised difference beyond this is usually taken as imbalance.
IMBALANCE = 0.1
MAX_PLOTTED = 60
_ESTIMANDS = {
    "ATE": "inverse probability weights, for the average effect in everyone (ATE)",
    "ATT": "odds weights, for the average effect in the treated (ATT)",
    "overlap": "overlap weights, for the average effect in those who might have had either arm",
}


def balance_table(weighting: Json) -> pd.DataFrame:
    if not weighting:
        raise SettingError("this has no propensity weights: fit it with propensity='t ~ terms'")
    own = weighting["balance"]
    index = pd.Index(list(own), name="term")
    return pd.DataFrame(list(own.values()), index, ["before", "after"], dtype=float)


def summary(weighting: Json) -> dict[str, Any]:
    """What `--json` prints."""
    if not weighting:
        return {}
    shown = ("treatment", "arms", "estimand", "trim", "people", "effective", "extreme")
    balance = balance_table(weighting).reset_index().to_dict("records")
    return {"weighting": {name: weighting[name] for name in shown} | {"balance": balance}}


def sentences(weighting: Json) -> list[str]:
    if not weighting:
        return []
    sizes = zip(weighting["arms"], weighting["effective"], weighting["people"], strict=True)
    worth = [f"{effective:,.0f} of {people:,} in {arm!r}" for arm, effective, people in sizes]
    largest = balance_table(weighting).abs().max().map("{:.2f}".format)
    found = [
        f"Weighted by the propensity for {weighting['treatment']} = {weighting['arms'][1]} "
        f"({weighting['estimand']}). The effective size is {joined(worth)}. The largest "
        f"standardised difference goes from {largest['before']} to {largest['after']}."
    ]
    return found + (
        [f"Capped: {text}." for text in _extremes(weighting)] if weighting["trim"] else []
    )


def cautions(weighting: Json) -> list[str]:
    if not weighting:
        return []
    after = balance_table(weighting)["after"].abs().sort_values(ascending=False)
    found = [
        f"{text}: cap them with trim, or set estimand to overlap"
        for text in ([] if weighting["trim"] else _extremes(weighting))
    ]
    if len(left := after[after > IMBALANCE]):
        found.append(
            f"the arms still differ in {listed(list(left.index))} after weighting, by up to "
            f"{left.max():.2f} standard deviations: add splines or interactions to propensity, or "
            "set estimand to overlap"
        )
    return found


def _extremes(weighting: Json) -> list[str]:
    """Who has extreme weights: as a count, and by what is typical of the other arm."""
    before = balance_table(weighting)["before"].dropna()
    strongest = before[before.abs().nlargest(3).index]
    found = []
    for treated, (arm, count) in enumerate(
        zip(weighting["arms"], weighting["extreme"], strict=True)
    ):
        if count != 0:
            pattern = [
                f"{'higher' if (d > 0) != treated else 'lower'} {n}" for n, d in strongest.items()
            ]
            found.append(
                f"{'about ' * (count == count)}{count:,} of the arm {arm!r} have weights above "
                f"{weighting['limits'][treated]:.3g}. They resemble the other arm"
                + (f", which has {joined(pattern)}" if pattern else "")
            )
    return found


def methods(weighting: Json, titles: Titles) -> str:
    if not weighting:
        return ""
    capped = f", capped at {weighting['trim']:g}" if weighting["trim"] else ""
    return (
        f"The propensity for {titles.name(weighting['treatment'])} = {weighting['arms'][1]} was "
        f"estimated by logistic regression on {titles.listed(weighting['terms'])}, and rows were "
        f"given {_ESTIMANDS[weighting['estimand']]}{capped}."
    )


def sections(weighting: Json, titles: Titles) -> list[Section]:
    if not weighting:
        return []
    table = balance_table(weighting)
    exact = Table(["term", *table.columns], table.reset_index().to_numpy().tolist())
    table, treatment = table.rename(titles.name), titles.name(weighting["treatment"])
    rows = [[name, *map(_rounded, pair)] for name, *pair in table.itertuples()]
    heads = ["Term", "Before weighting", "After weighting"]
    caption = "Standardised differences between the arms, before and after weighting"
    sizes = zip(weighting["arms"], weighting["people"], weighting["effective"], strict=True)
    blocks: list[Block] = [
        Table(heads, rows, heads[1:], exact, caption),
        _balance_plot(table.dropna()),
        Table(
            [treatment, "People", "Effective size"],
            [[arm, people, round(effective)] for arm, people, effective in sizes],
            caption="The arms' sizes before and after weighting",
        ),
    ]
    if all(weighting["overlap"]):
        blocks.append(_overlap_plot(weighting, treatment))
    return [Section("Propensity weights", blocks)]


def _rounded(difference: float) -> str:
    return f"{round(difference, 3) + 0:.3f}" if np.isfinite(difference) else format_cell(difference)


def _balance_plot(table: pd.DataFrame) -> Plot:
    shown = table.abs().nlargest(MAX_PLOTTED, "before")

    def draw(figure: Any) -> None:
        axes, places = figure.subplots(), np.arange(len(shown))
        axes.axvline(IMBALANCE, color=PALETTE[6], linewidth=0.8, linestyle=":")
        axes.plot(shown["before"], places, "o", color=PALETTE[1], fillstyle="none", label="before")
        axes.plot(shown["after"], places, "o", color=PALETTE[0], label="after", clip_on=False)
        axes.set_yticks(places, [plot_label(name, 48) for name in shown.index])
        axes.set(xlabel="absolute standardised difference", ylim=(len(shown) - 0.4, -0.6))
        axes.set_xlim(left=0)
        figure.legend(loc="outside right upper")

    size, notes = (7.5, 1.1 + 0.24 * len(shown)), [f"The dotted line is at {IMBALANCE}."]
    return Plot("Balance before and after weighting.", draw, size, notes=notes)


def _overlap_plot(weighting: Json, treatment: str) -> Plot:
    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for arm, own in zip(weighting["arms"], weighting["overlap"], strict=True):
            label = plot_label(f"{treatment}: {arm}", 48)
            axes.stairs(own["densities"], own["edges"], fill=True, alpha=0.5, label=label)
        axes.set(xlim=(0, 1), xlabel="propensity", ylabel="density")
        axes.legend()

    return Plot("Overlap: the propensities in each arm, before weighting.", draw)
