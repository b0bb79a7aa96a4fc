"""The parts of a Cox model's report that only some settings give."""

from dataclasses import replace

import pandas as pd

from fedspan.core.private import PrivateState
from fedspan.models.cox.fit import CoxFit
from fedspan.regression.blocks import forest, text_table
from fedspan.regression.tables import joint_sentences, number, printable_table
from fedspan.report.blocks import Block
from fedspan.report.methods import joined


def model_sentences(fit: CoxFit) -> list[str]:
    """The sentences of the methods that say which model it is."""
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


def intervals(table: pd.DataFrame, low: str, high: str, digits: int = 3) -> list[str]:
    return [
        "–" if ends.isna().all() else " to ".join(number(end, digits) for end in ends)
        for _, ends in table[[low, high]].iterrows()
    ]
