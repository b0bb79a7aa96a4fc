"""The report of a generalised linear model."""

from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.runfolder import RunRecord
from fedspan.estimators.glm import summary as words
from fedspan.estimators.glm.cautions import cautions
from fedspan.estimators.glm.inference import coefficient_table, site_table
from fedspan.report import sections
from fedspan.report.blocks import PALETTE, Block, Page, Plot, Section, Table, counted, plot_label

MAX_FOREST_ROWS = 60
_FACTS = (
    "link",
    "solver",
    "cov_type",
    "n_obs",
    "df_resid",
    "deviance",
    "dispersion",
    "log_likelihood",
    "aic",
    "collinear",
)


def summary(record: RunRecord) -> dict[str, Any]:
    result = {
        "family": record.settings["family"],
        **{name: record.facts[name] for name in _FACTS},
        "warnings": cautions(record),
        "coefficients": coefficient_table(record).reset_index().to_dict("records"),
    }
    if record.settings["site_effects"]:
        result["site_effects"] = site_table(record).reset_index().to_dict("records")
    return result


def page(record: RunRecord) -> Page:
    table, notes = coefficient_table(record), []
    has_intercept = record.settings["fit_intercept"] and not record.settings["site_effects"]
    slopes = table.iloc[1:] if has_intercept else table
    if record.settings["alpha"] and (zeros := table["coef"] == 0).any():
        table, slopes = table[~zeros], slopes[slopes["coef"] != 0]
        notes = [f"The penalty set {counted(int(zeros.sum()), 'coefficient')} to 0 (not shown)."]
    lead: list[Block] = [
        _printed(record, table),
        *notes,
        *words.reference_sentence(record),
        *words.fit_sentences(record),
        *(f"Warning: {message}." for message in cautions(record)),
    ]
    found = [Section("Forest plot", _forest(slopes, record.facts["ratio"]))]
    if record.settings["site_effects"] and record.private.names:
        effects = site_table(record)
        about = "Each site's intercept: its linear predictor where every column is 0."
        printed = _printed(record, effects, ratios=False)
        found.append(
            Section("Site effects", [about, *_forest(effects.sort_values("coef"), None), printed])
        )
    curves = {"error": "scaled pooled gradient"}
    return Page(
        f"{record.settings['family'].capitalize()} regression",
        f"{words.model_sentence(record)} {sections.data_sentence(record)}",
        lead,
        [
            *(section for section in found if section.blocks),
            sections.convergence_section(record, curves),
            sections.traffic_section(record),
        ],
    )


def _printed(record: RunRecord, table: pd.DataFrame, ratios: bool = True) -> Table:
    text = words.printable_table(record, table if ratios else table.loc[:, :"ci_high"])
    return Table(list(text.columns), text.to_numpy().tolist(), right=list(text.columns[1:]))


def _forest(table: pd.DataFrame, ratio: str | None) -> list[Block]:
    """Estimates and their intervals, on a ratio scale if `ratio` names one."""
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
    is_site = table.index.name == "site"

    def draw(figure: Any) -> None:
        from matplotlib import ticker

        axes, places = figure.subplots(), np.arange(len(shown))
        if not is_site:
            axes.axvline(1 if ratio else 0, color=PALETTE[6], linewidth=0.8)
        axes.hlines(places, lows, highs, color=PALETTE[0])
        axes.plot(estimates, places, "s", color=PALETTE[0], markersize=5)
        axes.set_yticks(places, [plot_label(name) for name in shown.index])
        label = "intercept" if is_site else f"{ratio or 'coefficient'} for one unit"
        axes.set(ylim=(len(shown) - 0.4, -0.6), xlabel=label)
        if ratio:
            axes.set_xscale("log")
            decades = np.ptp(np.log10(axes.get_xlim()))
            spaced = ticker.LogLocator(subs=(1, 2, 5) if decades < 3 else (1,))
            axes.xaxis.set_major_locator(spaced if decades > 1 else ticker.MaxNLocator(6))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_locator(ticker.NullLocator())

    return [Plot(caption, draw, (7.5, 0.9 + 0.24 * len(shown)))]
