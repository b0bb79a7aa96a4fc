"""The report that compares neural methods."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.models.neural import report_parts as parts
from fedspan.models.neural.result import Comparison
from fedspan.report.blocks import Block, Page, Section, Table, counted, format_bytes


def summary(record: RunRecord) -> dict[str, Any]:
    compared = Comparison.of(record)
    metric = compared.metric
    methods = {label: _outcome(trials, metric) for label, trials in _by_method(compared).items()}
    return {"metric": metric, "methods": methods}


def page(record: RunRecord) -> Page:
    compared = Comparison.of(record)
    metric, by_method = compared.metric, _by_method(compared)
    outcomes = summary(record)["methods"]
    histories = {label: [t["history"] for t in trials] for label, trials in by_method.items()}
    sections = [Section("Training", [parts.curves(histories, metric)])]
    if compared.held_out_rows:
        scores = {label: _site_scores(trials, metric) for label, trials in by_method.items()}
        sections.append(Section("Sites", [parts.spread(scores, metric)]))
    sections += [parts.partition_section(compared.partition), _models(compared)]
    lead: list[Block] = [
        _table(outcomes, metric),
        "A score is the mean over sites, averaged over the last rounds and then the seeds. The "
        "interval is Student's over the seeds, on this one split. A tenth of the sites score "
        "worse than the figure under “Worst tenth”.",
        parts.rows_sentence(record, compared.held_out_rows),
    ]
    seeds = counted(len(next(iter(by_method.values()))), "seed")
    methods = (
        f"{', '.join(by_method)} trained one network from the same initial weights, with {seeds}, "
        f"on one split of the rows ({compared.partition['rule']}). The test "
        f"{parts.METRICS[metric]} was averaged over the sites, the last rounds and the seeds."
    )
    return Page("Neural methods compared", _verdict(outcomes, metric), lead, sections, methods)


def _by_method(compared: Comparison) -> dict[str, list[Json]]:
    methods: dict[str, list[Json]] = {}
    for trial in compared.trials:
        methods.setdefault(trial["label"], []).append(trial)
    return methods


def _site_scores(trials: list[Json], metric: str) -> list[float]:
    """Each site's final score, averaged over the seeds."""
    sites = trials[0]["scores"]
    return [float(np.mean([t["scores"][site][metric] for t in trials])) for site in sites]


def _outcome(trials: list[Json], metric: str) -> dict[str, Any]:
    scores = [trial["score"] for trial in trials]
    score = interval = worst = None
    if None not in scores:
        score = float(np.mean(scores))
        worst = np.percentile(_site_scores(trials, metric), 10 if metric == "accuracy" else 90)
    if score is not None and len(scores) > 1:
        error = np.std(scores, ddof=1) / np.sqrt(len(scores))
        interval = float(stdtrit(len(scores) - 1, 0.975) * error)
    return {
        "score": score,
        "interval": interval,
        "worst_tenth": worst,
        "seeds": {trial["seed"]: trial["score"] for trial in trials},
        "bytes_up": float(np.mean([trial["history"][-1]["bytes_up"] for trial in trials])),
        "runs": [f"models/{trial['name']}" for trial in trials],
    }


def _verdict(outcomes: dict[str, Json], metric: str) -> str:
    scored = [label for label, outcome in outcomes.items() if outcome["score"] is not None]
    if not scored:
        return f"Trained {counted(len(outcomes), 'method')}. There were no test rows to score."
    best = (max if metric == "accuracy" else min)(scored, key=lambda name: outcomes[name]["score"])
    score = parts.format_score(outcomes[best]["score"], metric)
    if len(outcomes) == 1:
        return f"{best} reached a mean test {parts.METRICS[metric]} of {score}."
    return f"{best} had the best mean test {parts.METRICS[metric]}, {score}."


def _table(outcomes: dict[str, Json], metric: str) -> Table:
    columns = (f"Test {parts.METRICS[metric]}", "± (95%)", "Worst tenth", "Sent")
    rows = [
        (
            label,
            len(outcome["seeds"]),
            *(parts.format_score(outcome[n], metric) for n in ("score", "interval", "worst_tenth")),
            format_bytes(outcome["bytes_up"]),
        )
        for label, outcome in outcomes.items()
    ]
    return Table(("Method", "Seeds", *columns), rows, right=columns)


def _models(compared: Comparison) -> Section:
    def settings(trial: Json) -> str:
        common = {name: trial["settings"][name] for name in ("rounds", "lr")}
        given = trial["settings"]["method"] | common
        return ", ".join(f"{n} {v}" for n, v in given.items() if n != "name" and v is not None)

    rows = [(t["label"], settings(t), f"models/{t['name']}") for t in compared.trials]
    advice = "Each folder is a run of its own, for fedspan.load and fedspan report."
    return Section("Models", [advice, Table(("Method", "Settings", "Folder"), rows)])
