"""The blocks that every regression's report has."""

from typing import Any

import numpy as np
import pandas as pd

from fedspan.report.blocks import PALETTE, Block, Plot, Table, plot_label

MAX_FOREST_ROWS = 60


def text_table(text: pd.DataFrame, exact: pd.DataFrame | None = None) -> Table:
    """A frame of formatted figures, whose first column names the rows.

    `exact` holds the same figures as numbers, for a spreadsheet. Its index names the rows.
    """
    numbers = None
    if exact is not None:
        split = exact.reset_index().to_dict("split")
        numbers = Table(split["columns"], split["data"])
    return Table(list(text.columns), text.to_numpy().tolist(), list(text.columns[1:]), numbers)


def forest(table: pd.DataFrame, ratio: str | None, label: str | None = None) -> list[Block]:
    """Estimates and their intervals, on a ratio scale if `ratio` names one.

    A `label` names the axis of estimates, such as intercepts, that have no line of no effect.
    """
    with_intervals = table["std_err"].notna().any()
    shown = table[np.isfinite(table["std_err" if with_intervals else "coef"])]
    if shown.empty:
        return []
    caption = "Estimates with their 95% intervals." if with_intervals else "Estimates."
    if len(shown) > MAX_FOREST_ROWS:
        strength = shown["statistic" if with_intervals else "coef"].abs()
        shown = shown[strength.rank(ascending=False, method="first") <= MAX_FOREST_ROWS]
        caption += f" The {MAX_FOREST_ROWS} strongest of {len(table):,} are shown."
    values = shown[["coef", "ci_low", "ci_high"]].to_numpy().T
    if np.nanmax(np.abs(values)) > 50:  # such ratios would overflow the axis
        ratio = None
    estimates, lows, highs = np.exp(values) if ratio else values

    def draw(figure: Any) -> None:
        from matplotlib import ticker

        axes, places = figure.subplots(), np.arange(len(shown))
        if label is None:
            axes.axvline(1 if ratio else 0, color=PALETTE[6], linewidth=0.8)
        axes.hlines(places, lows, highs, color=PALETTE[0])
        axes.plot(estimates, places, "s", color=PALETTE[0], markersize=5)
        axes.set_yticks(places, [plot_label(name) for name in shown.index])
        axes.set_xlabel(label or f"{ratio or 'coefficient'} for one unit")
        axes.set_ylim(len(shown) - 0.4, -0.6)
        if ratio:
            axes.set_xscale("log")
            decades = np.ptp(np.log10(axes.get_xlim()))
            spaced = ticker.LogLocator(subs=(1, 2, 5) if decades < 3 else (1,))
            axes.xaxis.set_major_locator(spaced if decades > 1 else ticker.MaxNLocator(6))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_locator(ticker.NullLocator())

    return [Plot(caption, draw, (7.5, 0.9 + 0.24 * len(shown)))]
