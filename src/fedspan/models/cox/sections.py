"""The parts of a Cox model's report that only some settings give."""

from dataclasses import replace

import pandas as pd

from fedspan.core.private import PrivateState
from fedspan.models.cox.fit import CoxFit
from fedspan.regression.blocks import forest, text_table
from fedspan.regression.tables import joint_sentences, number, p_value, printable_table
from fedspan.report.blocks import Block
from fedspan.report.methods import joined


def model_sentences(fit: CoxFit) -> list[str]:
    """The sentences of the methods that say which model it is."""
    if fit.common_intervals:
        return [
            f"Time to the event {fit.outcome} was analysed by a proportional hazards model with "
            f"one piecewise exponential baseline for all sites. In each of {fit.common_intervals} "
            "intervals, that was the crude rate times a fitted, smooth function of time.",
            f"Intervals and tests are Wald's, and standard errors are {fit.errors}.",
        ]
    sentences = [
        f"Time to the event {fit.outcome} was analysed by {fit.title} stratified by "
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


def period_blocks(fit: CoxFit) -> list[Block]:
    if not fit.periods:
        return []
    exact = fit.period_table()
    table = exact.set_axis(pd.Index(map(", ".join, exact.index), name="term"))
    tests = joint_sentences(fit.change_tests())
    return [
        text_table(printable_table(table, fit.ratio), exact),
        *(sentence.replace("Joint test of", "Test of a change in") for sentence in tests),
        *(replace(plot, caption=f"By period. {plot.caption}") for plot in forest(table, fit.ratio)),
    ]


def risk_blocks(fit: CoxFit, private: PrivateState) -> list[Block]:
    if not fit.horizon:
        return []
    table = fit.baseline_table(private)
    if table.empty:
        return ["Each site's baseline, and so its absolute risks, are in its own copy of this run."]
    text = {
        "site": table.index.get_level_values("site"),
        "time": [f"{time:g}" for time in table.index.get_level_values("time")],
        "risk": [number(risk, 3) for risk in table["risk"]],
        "95% interval": intervals(table, "ci_low", "ci_high"),
    }
    about = (
        f"The risk of {fit.outcome} by each time, for a row at the pooled mean of every column. A "
        "dash means that too few had the event before that time, or were followed up to it."
    )
    return [about, text_table(pd.DataFrame(text), table)]


def summary_blocks(fit: CoxFit) -> list[Block]:
    if not fit.has_survival:
        return []
    medians, means = fit.medians(), fit.restricted_means()
    end = means.index.get_level_values("time")[0]
    text = {
        "group": medians.index,
        "median": medians["median"].map(number).to_numpy(),
        "95% interval": intervals(medians, "ci_low", "ci_high", 4),
    }
    blocks: list[Block] = [
        text_table(pd.DataFrame(text), medians),
        "A dash means that the curve, or that edge of its band, is not known to fall to a half.",
    ]
    text = {
        "group": medians.index,
        f"mean up to {end:g}": means["mean"].map(number).to_numpy(),
        "95% interval": intervals(means, "ci_low", "ci_high", 4),
    }
    if len(means) > 1:
        text |= {
            "difference": means["difference"].map(number).to_numpy(),
            "its 95% interval": intervals(means, "difference_low", "difference_high", 4),
            "p": means["p_value"].map(p_value).to_numpy(),
        }
    return [*blocks, text_table(pd.DataFrame(text), means)]


def intervals(table: pd.DataFrame, low: str, high: str, digits: int = 3) -> list[str]:
    return [
        "–" if ends.isna().all() else " to ".join(number(end, digits) for end in ends)
        for _, ends in table[[low, high]].iterrows()
    ]
