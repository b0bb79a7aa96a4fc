"""The report that compares neural methods."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.models.neural import report_parts as parts
from fedspan.models.neural.result import Comparison, Headline
from fedspan.report.blocks import Block, Page, Section, Table, counted, format_bytes


def summary(record: RunRecord) -> dict[str, Any]:
    compared = Comparison.of(record)
    metric = Headline.of(compared.metric)
    methods = {label: _outcome(trials, metric) for label, trials in _by_method(compared).items()}
    return {"metric": metric.name, "winner": _winner(methods, metric), "methods": methods}


def page(record: RunRecord) -> Page:
    compared = Comparison.of(record)
    metric, by_method = Headline.of(compared.metric), _by_method(compared)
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
        *(f"Caution for {n}: {text}." for n, own in outcomes.items() for text in own["warnings"]),
    ]
    seeds = counted(len(next(iter(by_method.values()))), "seed")
    methods = (
        f"{', '.join(by_method)} trained one network from the same initial weights, with {seeds}, "
        f"on one split of the rows ({compared.partition['rule']}). The test "
        f"{metric.words} was averaged over the sites, the last rounds and the seeds."
    )
    return Page("Neural methods compared", _verdict(outcomes, metric), lead, sections, methods)


def _by_method(compared: Comparison) -> dict[str, list[Json]]:
    methods: dict[str, list[Json]] = {}
    for trial in compared.trials:
        methods.setdefault(trial["label"], []).append(trial)
    return methods


def _site_scores(trials: list[Json], metric: Headline) -> list[float]:
    """Each site's final score, averaged over the seeds."""
    by_site = ([t["scores"][site][metric.name] for t in trials] for site in trials[0]["scores"])
    return [float(np.mean(scores)) for scores in by_site if None not in scores]


def _outcome(trials: list[Json], metric: Headline) -> dict[str, Any]:
    scores = [trial["score"] for trial in trials]
    score = interval = worst = None
    if None not in scores:
        score = float(np.mean(scores))
        worst = np.percentile(_site_scores(trials, metric), 10 if metric.more_is_better else 90)
    if score is not None and len(scores) > 1:
        interval = _half_interval(scores)
    return {
        "score": score,
        "interval": interval,
        "worst_tenth": worst,
        "seeds": {trial["seed"]: trial["score"] for trial in trials},
        "bytes_up": float(np.mean([trial["history"][-1]["bytes_up"] for trial in trials])),
        "lr": [trial["settings"]["lr"] for trial in trials],
        "warnings": sorted({text for trial in trials for text in trial.get("cautions", ())}),
        "runs": [f"models/{trial['name']}" for trial in trials],
    }


def _ranked(outcomes: dict[str, Json], metric: Headline) -> list[str]:
    """The methods that have a score, best first."""
    scored = [label for label, outcome in outcomes.items() if outcome["score"] is not None]
    return sorted(scored, key=lambda n: outcomes[n]["score"], reverse=metric.more_is_better)


def _unbeaten(outcomes: dict[str, Json], metric: Headline) -> list[str]:
    """The best method, and those that a paired t-test over the seeds cannot tell from it."""
    ranked = _ranked(outcomes, metric)

    def is_beaten(label: str) -> bool:
        best, own = outcomes[ranked[0]]["seeds"], outcomes[label]["seeds"]
        gains = [best[seed] - own[seed] for seed in best]
        return len(gains) > 1 and abs(np.mean(gains)) > _half_interval(gains)

    return [label for label in ranked if not is_beaten(label)]


def _winner(outcomes: dict[str, Json], metric: Headline) -> str | None:
    unbeaten = _unbeaten(outcomes, metric)
    return unbeaten[0] if len(unbeaten) == 1 < len(outcomes) else None


def _half_interval(values: list[float]) -> float:
    """Of Student's 95% interval for their mean."""
    error = np.std(values, ddof=1) / np.sqrt(len(values))
    return float(stdtrit(len(values) - 1, 0.975) * error)


def _verdict(outcomes: dict[str, Json], metric: Headline) -> str:
    if not (unbeaten := _unbeaten(outcomes, metric)):
        return f"Trained {counted(len(outcomes), 'method')}. There were no test rows to score."
    best, name = unbeaten[0], metric.words
    score = parts.format_score(outcomes[best]["score"], metric)
    seeds = len(outcomes[best]["seeds"])
    if len(outcomes) == 1:
        return f"{best} reached a mean test {name} of {score}."
    if seeds == 1:
        return "One seed cannot show which method is best: list three or more as seeds."
    test = f"a paired t-test over {seeds} seeds, at the 5% level"
    if len(unbeaten) > 1:
        return f"No method won: {test}, cannot tell {best} from {' or '.join(unbeaten[1:])}."
    return f"{best} had the best mean test {name}, {score}, and beat every other in {test}."


def _table(outcomes: dict[str, Json], metric: Headline) -> Table:
    columns = (f"Test {metric.words}", "± (95%)", "Worst tenth", "Sent")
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
        common = {name: trial["settings"][name] for name in ("rounds", "optimizer", "lr")}
        given = trial["settings"]["method"] | common
        return ", ".join(f"{n} {v}" for n, v in given.items() if n != "name" and v is not None)

    rows = [(t["label"], settings(t), f"models/{t['name']}") for t in compared.trials]
    advice = "Each folder is a run of its own, for fedspan.load and fedspan report."
    return Section("Models", [advice, Table(("Method", "Settings", "Folder"), rows)])
