"""The parts of a Cox model's report that only some settings give."""

from dataclasses import replace

import pandas as pd

from fedspan.core.private import PrivateState
from fedspan.models.cox.fit import CoxFit
from fedspan.regression.blocks import exact_table, forest, interval_table, text_table
from fedspan.regression.tables import joint_sentences, number, rounded_p
from fedspan.report.blocks import Aside, Block
from fedspan.report.methods import joined
from fedspan.report.titles import Titles


def model_sentences(fit: CoxFit, titles: Titles) -> list[str]:
    """The sentences of the methods that say which model it is."""
    event = f"the event ({fit.titled_outcome(titles)})"
    if fit.common_intervals:
        return [
            f"Time to {event} was analysed by a proportional hazards model with "
            f"one piecewise exponential baseline for all sites. In each of {fit.common_intervals} "
            "intervals, that was the crude rate times a fitted, smooth function of time.",
            f"Intervals and tests are Wald's, and standard errors are {fit.errors}.",
        ]
    sentences = [
        f"Time to {event} was analysed by {fit.title} stratified by "
        f"{joined(['site', *fit.strata])}, with Efron's method for ties."
    ]
    if fit.subdistribution:
        sentences.append(
            f"Rows with the competing status {joined(fit.subdistribution)} stayed in the risk "
            "sets, weighted by the Kaplan–Meier curve of the censorings in their own stratum."
        )
    if fit.periods:
        names = [fit.encoder.feature_names[column] for column in fit.varying]
        times = [f"{time:g}" for time in fit.periods]
        sentences.append(f"The effect of {joined(names)} could change at {joined(times)}.")
    return sentences


def period_blocks(fit: CoxFit, titles: Titles) -> list[Block]:
    if not fit.periods:
        return []
    exact = fit.period_table()
    labels = [f"{titles.name(term)}, {period}" for term, period in exact.index]
    table = exact.set_axis(pd.Index(labels, name="Term"))
    tests = joint_sentences(fit.change_tests().rename(titles.name))
    notes = [sentence.replace("Joint test of", "Test of a change in") for sentence in tests]
    return [
        replace(interval_table(table, fit.ratio), exact=exact_table(exact), notes=notes),
        *(replace(plot, caption=f"By period. {plot.caption}") for plot in forest(table, fit.ratio)),
    ]


def risk_blocks(fit: CoxFit, private: PrivateState) -> list[Block]:
    if not fit.horizon:
        return []
    table = fit.baseline_table(private)
    if table.empty:
        where = "Each site's baseline, and so its absolute risks, are in its own copy of this run."
        return [Aside(where)]
    text = {
        "Site": table.index.get_level_values("site"),
        "Time": [f"{time:g}" for time in table.index.get_level_values("time")],
        "Risk (95% CI)": percentages(table[["risk", "ci_low", "ci_high"]]),
    }
    about = (
        f"The risk of {fit.outcome} by each time, for a row at the pooled mean of every column. A "
        "dash means that too few had the event before that time, or were followed up to it."
    )
    return [replace(text_table(pd.DataFrame(text), table), notes=[about])]


def summary_blocks(fit: CoxFit, titles: Titles) -> list[Block]:
    if not fit.has_survival:
        return []
    medians, means = fit.medians(), fit.restricted_means()
    groups = {titles.name(fit.roles.get("group", "Group")): medians.index}
    text = groups | {"Median (95% CI)": _times(medians[["median", "ci_low", "ci_high"]])}
    note = "A dash means that the curve, or that edge of its band, is not known to fall to a half."
    first = replace(
        text_table(pd.DataFrame(text), medians), caption="Median survival", notes=[note]
    )
    text = groups | {"Mean (95% CI)": _times(means[["mean", "ci_low", "ci_high"]])}
    if len(means) > 1:
        differences = _times(means[["difference", "difference_low", "difference_high"]])
        text["Difference (95% CI)"] = ["Reference", *differences[1:]]
        text["p"] = ["", *map(rounded_p, means["p_value"].iloc[1:])]
    caption = f"Restricted mean survival, up to {means.index.get_level_values('time')[0]:g}"
    return [first, replace(text_table(pd.DataFrame(text), means), caption=caption)]


def percentages(shares: pd.DataFrame) -> list[str]:
    """For each row of a share and its interval's ends, one cell."""
    cells = ("{:.1%} ({:.1%} to {:.1%})".format(*row) for row in shares.to_numpy())
    return [cell.removesuffix(" (nan% to nan%)").replace("nan%", "–") for cell in cells]


def _times(table: pd.DataFrame) -> list[str]:
    return ["{} ({} to {})".format(*map(number, row)) for row in table.to_numpy()]
