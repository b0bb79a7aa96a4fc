"""The blocks that every regression's report has."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedspan.regression.heterogeneity import (
    Heterogeneity,
    SiteEstimates,
    by_site_table,
    heterogeneity_sentences,
    heterogeneity_table,
)
from fedspan.regression.tables import coefficient_table, rounded_p, with_interval
from fedspan.report.blocks import PALETTE, Block, Plot, Section, Table, plot_label
from fedspan.report.titles import Titles

MAX_FOREST_ROWS = 60


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A frame as `--json` prints it: a dictionary for each row, with its index."""
    return list(table.reset_index().to_dict("records"))


def by_site_summary(
    estimates: SiteEstimates, found: Mapping[str, Heterogeneity], ratio: str | None
) -> dict[str, Any]:
    """What `--json` prints of the coefficients that each site estimated alone, if any."""
    if not found:
        return {}
    own = {name: records(by_site_table(estimates, name, ratio=bool(ratio))) for name in found}
    return {"heterogeneity": records(heterogeneity_table(found)), "by_site": own}


def text_table(text: pd.DataFrame, exact: pd.DataFrame | None = None) -> Table:
    """A frame of formatted figures, whose first column names the rows.

    `exact` holds the same figures as numbers, for a spreadsheet. Its index names the rows.
    """
    numbers = None if exact is None else exact_table(exact)
    return Table(list(text.columns), text.to_numpy().tolist(), list(text.columns[1:]), numbers)


def exact_table(figures: pd.DataFrame) -> Table:
    split = figures.reset_index().to_dict("split")
    return Table(split["columns"], split["data"])


def estimate_cells(table: pd.DataFrame) -> list[tuple[str, str]]:
    """For each row of a coefficient table, the estimate with its interval, and p."""
    is_ratio = "ratio" in table
    names = ["ratio", "ratio_low", "ratio_high"] if is_ratio else ["coef", "ci_low", "ci_high"]
    rows = table[[*names, "p_value"]].to_numpy().tolist()
    return [(with_interval(figures, is_ratio), rounded_p(p)) for *figures, p in rows]


def interval_table(table: pd.DataFrame, measure: str | None, tested: bool = True) -> Table:
    """A coefficient table as a paper prints it."""
    heads = [f"{(measure or 'estimate').capitalize()} (95% CI)", "p"]
    text = pd.DataFrame(estimate_cells(table), table.index, heads)
    return text_table(text[heads[: 1 + tested]].reset_index(), table)


def by_site_sections(
    pooled: pd.DataFrame,
    estimates: SiteEstimates,
    found: Mapping[str, Heterogeneity],
    ratio: str | None,
    n_sites: int,
    titles: Titles,
) -> list[Section]:
    """For each coefficient in `found`: the sites' own estimates, above its row of `pooled`."""
    sections = []
    for name, spread in found.items():
        own = by_site_table(estimates, name, ratio=bool(ratio))
        means = {"sites' mean": [spread["mean"], spread["std_err"]]}
        if "random_mean" in spread:
            means["random-effects mean"] = [spread["random_mean"], spread["random_std_err"]]
        mean, error = np.array(list(means.values()), float).T
        average = coefficient_table(pd.Index(list(means)), mean, error, ratio=bool(ratio))
        totals = pd.concat([average, pooled.loc[[name]].iloc[-1:].set_axis(["pooled"])])
        table = pd.concat([own, totals]).rename_axis("site")
        about = (
            "Each site fits the whole model to its own rows. The sites' mean weighs them by "
            "1/variance, and the random-effects mean by 1/(variance + τ²), with DerSimonian and "
            "Laird's τ². The pooled estimate is the one fit to all rows."
        )
        if len(own) < n_sites:
            about += " This study withholds the estimates of sites that are not shown."
        plots = forest(table, ratio, totals=len(totals.dropna(subset="std_err")))
        title, notes = titles.name(name), [*heterogeneity_sentences({name: spread}, n_sites), about]
        blocks: list[Block] = [
            *(
                replace(plot, caption=f"{title} by site. {plot.caption}", notes=notes)
                for plot in plots
            ),
            replace(interval_table(table, ratio), notes=() if plots else notes),
        ]
        sections.append(Section(f"{title} by site", blocks))
    return sections


def forest(
    table: pd.DataFrame,
    ratio: str | None,
    label: str | None = None,
    totals: int = 0,
    measure: str | None = None,
) -> list[Plot]:
    """Estimates and their intervals, on a ratio scale if `ratio` names one.

    A `label` names the axis of estimates, such as intercepts, that have no line of no effect.
    The last `totals` rows sum up the others, and are drawn as diamonds.
    """
    with_intervals = table["std_err"].notna().any()
    shown = table[np.isfinite(table["std_err" if with_intervals else "coef"])]
    if shown.empty:
        return []
    drawn = "estimates and their 95% intervals" if with_intervals else "estimates"
    caption = f"Forest plot of the {drawn}."
    if len(shown) > MAX_FOREST_ROWS:
        strength = shown["statistic" if with_intervals else "coef"].abs()
        # Among sites, the strongest would exaggerate how much they differ.
        strength = -shown["std_err"] if totals else strength
        kept = strength.rank(ascending=False, method="first") <= MAX_FOREST_ROWS
        shown = shown[kept | (np.arange(len(shown)) >= len(shown) - totals)]
        best = "most precise" if totals else "strongest"
        caption += f" The {len(shown) - totals} {best} of {len(table) - totals:,} are shown."
    values = shown[["coef", "ci_low", "ci_high"]].to_numpy().T
    if ratio and np.nanmax(np.abs(values)) > 50:  # such ratios would overflow the axis
        ratio = measure = None
    estimates, lows, highs = np.exp(values) if ratio else values

    def draw(figure: Any) -> None:
        axes, places = figure.subplots(), np.arange(len(shown))
        if label is None:
            axes.axvline(1 if ratio else 0, color=PALETTE[6], linewidth=0.8)
        axes.hlines(places, lows, highs, color=PALETTE[0])
        cut = len(shown) - totals
        axes.plot(estimates[:cut], places[:cut], "s", color=PALETTE[0], markersize=5)
        if totals:
            axes.plot(estimates[cut:], places[cut:], "D", color=PALETTE[1], markersize=7)
            axes.axvline(estimates[-1], color=PALETTE[1], linewidth=0.8, linestyle=":")
        axes.set_yticks(places, [plot_label(name, 48) for name in shown.index])
        axes.set_xlabel(label or measure or ratio or "coefficient")
        axes.set_ylim(len(shown) - 0.4, -0.6)
        if ratio:
            axes.set_xscale("log")
            label_ratios(axes.xaxis)

    return [Plot(caption, draw, (7.5, 0.9 + 0.24 * len(shown)))]


def label_ratios(axis: Any) -> None:
    """Put plain numbers on a logarithmic axis."""
    from matplotlib import ticker

    decades = np.ptp(np.log10(axis.get_view_interval()))
    spaced = ticker.LogLocator(subs=(1, 2, 5) if decades < 3 else (1,))
    # Its steps divide 1, so the line of no effect has a label.
    even = ticker.MaxNLocator(9, steps=[1, 2, 2.5, 5, 10])
    axis.set_major_locator(spaced if decades > 1 else even)
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())
