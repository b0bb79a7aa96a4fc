"""The report of a Cox model."""

from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.estimators.coefficients import number, p_value
from fedspan.estimators.cox.result import FittedCox
from fedspan.report.blocks import PALETTE, Block, Page, Plot, Section, plot_label
from fedspan.report.coefficients import records, text_table
from fedspan.report.methods import imputation_methods, joined
from fedspan.report.pages import regression

#: The most times that show their numbers at risk.
LISTED_TIMES = 11


def summary(record: RunRecord) -> dict[str, Any]:
    fit = FittedCox.of(record)
    result = regression.summary(fit) | {
        "events": fit.n_events,
        "cov_type": fit.cov_type,
        "concordance": fit.concordance,
        "proportional_hazards": records(fit.proportional_hazards()),
    }
    if fit.grid is not None:
        result["survival"] = records(fit.survival())
    return result


def page(record: RunRecord) -> Page:
    fit = FittedCox.of(record)
    own = [Section("Survival", _curves(fit)), Section("Proportional hazards", _trends(fit))]
    return regression.page(record, fit, "Cox regression", own, _methods(fit, record.settings))


def _methods(fit: FittedCox, settings: dict[str, Any]) -> str:
    strata = joined(["site", *fit.strata])
    sentences = [
        f"Time to the event {fit.outcome} was analysed by Cox regression stratified by {strata}, "
        "with Efron's method for ties.",
        "Each row was at risk from its start to its stop time." * ("start" in fit.roles),
        f"Rows were weighted by {fit.roles['weight']}." if "weight" in fit.roles else "",
        *regression.terms_sentences(fit),
    ]
    if fit.imputations:
        outcome = "the outcome, as the event and its Nelson–Aalen cumulative hazard"
        sentences.append(imputation_methods(fit.imputations, settings["impute_cycles"], outcome))
    if fit.trends:
        sentences.append(
            f"Intervals and tests are Wald's, and standard errors are {fit.errors}. Proportional "
            f"hazards were assessed by Grambsch and Therneau's score test, against {fit.trend}."
        )
    if fit.grid is not None:
        sentences.append(
            "Survival curves are unadjusted and unweighted life-table estimates over all sites, "
            "with Greenwood's intervals."
        )
    return " ".join(filter(None, sentences))


def _trends(fit: FittedCox) -> list[Block]:
    if not fit.trends:
        return []
    tests = fit.proportional_hazards()
    text = {
        "term": tests.index,
        "χ²": tests["statistic"].map(number),
        "df": tests["df"].map(str),
        "p": tests["p_value"].map(p_value),
    }
    about = f"A small p says that the term's hazard ratio changes with {fit.trend}."
    if fit.clusters is not None:
        about += " As in R, this test takes the rows as independent."
    if fit.imputations:
        about += " Each χ² is the imputations' mean, so it is only a guide."
    return [about, text_table(pd.DataFrame(text), tests)]


def _curves(fit: FittedCox) -> list[Block]:
    if fit.grid is None:
        return []
    table, column = fit.survival(), fit.roles.get("group")
    curves = {f"{column}={name}" if column else "all rows": table.loc[name] for name in fit.groups}
    times = max((curve.index.to_numpy() for curve in curves.values()), key=len)
    listed = _listed(times)

    def draw(figure: Any) -> None:
        heights = [3.2, 0.22 * len(curves) + 0.1]
        axes, below = figure.subplots(2, sharex=True, height_ratios=heights)
        for n, curve in enumerate(curves.values()):
            style = {"color": PALETTE[n % len(PALETTE)]}
            line = "-" if n < len(PALETTE) else "--"
            axes.step(curve.index, curve["survival"], line, where="post", **style)
            band = curve.index, curve["ci_low"], curve["ci_high"]
            axes.fill_between(*band, step="post", alpha=0.15, linewidth=0, **style)
            for time, rows in curve["at_risk"].reindex(listed, fill_value=0).items():
                below.text(time, n, f"{rows:,}", ha="center", va="center", size=9, **style)
        axes.set(ylim=(0, 1.02), ylabel="survival", xlabel=plot_label(fit.roles["time"]))
        axes.set_xticks(listed)
        axes.tick_params(labelbottom=True)
        if column:
            axes.legend(axes.lines, [plot_label(name) for name in curves], loc="best")
        below.set_yticks(range(len(curves)), [plot_label(name, 20) for name in curves])
        below.set_ylim(len(curves) - 0.5, -0.5)
        below.set_title("Still at risk", loc="left", size=9)
        below.tick_params(length=0, labelbottom=False, pad=8)
        below.spines[:].set_visible(False)
        below.grid(False)

    shown = table[table.index.isin(listed, level="time")]
    text = {
        "group": shown.index.get_level_values("group"),
        "time": [f"{time:g}" for time in shown.index.get_level_values("time")],
        "at risk": [f"{rows:,}" for rows in shown["at_risk"]],
        "survival": [f"{share:.3f}" for share in shown["survival"]],
        "95% interval": [
            "–" if np.isnan(low) else f"{low:.3f} to {high:.3f}"
            for low, high in zip(shown["ci_low"], shown["ci_high"], strict=True)
        ],
    }
    caption = "Unadjusted survival at all sites together, with 95% intervals."
    printed = text_table(pd.DataFrame(text), table)
    return [Plot(caption, draw, (7.5, 4.2 + 0.22 * len(curves))), printed]


def _listed(times: Array) -> Array:
    strides = (size * 10**power for power in range(3) for size in (1, 2, 5))
    return times[:: next(stride for stride in strides if len(times) <= stride * LISTED_TIMES)]
