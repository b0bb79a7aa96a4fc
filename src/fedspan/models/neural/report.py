"""The report of one neural model."""

import math
from typing import Any

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.models.neural import report_parts as parts
from fedspan.models.neural.result import FittedNetwork
from fedspan.report.blocks import Page, Section, Table, counted
from fedspan.report.sections import traffic_section

#: More sites than this are listed only in the summary.
MAX_LISTED_SITES = 300
_SETTINGS = (
    *("rounds", "participation", "batch_size", "optimizer", "lr", "momentum", "weight_decay"),
    "statistics",
)
_OPTIONS = {
    "momentum": "momentum",
    "weight_decay": "weight decay",
    "clip_norm": "gradients clipped to norm",
    "schedule": "rate schedule",
    "warmup": "warm-up rounds",
}
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
_SCALED = {"normalize": "inputs", "target_scale": "targets"}


def summary(record: RunRecord) -> dict[str, Any]:
    fitted = FittedNetwork.of(record)
    names = ("method", "score", "last_rounds", "held_out_rows")
    return (
        {name: getattr(fitted, name) for name in names}
        | {"metric": fitted.headline.name}
        | {name: fitted.setting(record, name) for name in ("optimizer", "lr")}
        | {"site_scores": fitted.scores, "warnings": fitted.cautions}
        | ({"privacy": fitted.privacy} if fitted.privacy else {})
        | ({"choice": fitted.choice} if fitted.choice else {})
    )


def page(record: RunRecord) -> Page:
    fitted, history = FittedNetwork.of(record), record.training["history"]
    method, metric = fitted.method, fitted.headline
    verdict = f"{method} ran {counted(len(history), 'round')}. No test rows were scored."
    if fitted.score is not None:
        verdict = (
            f"{method} reached a test {metric.words} of "
            f"{parts.format_score(fitted.score, metric)}: the mean over sites, "
            f"{_when(fitted)} of {counted(len(history), 'round')}."
        )
    curves = [] if fitted.privacy else [parts.curves({method: [history]}, metric)]
    sections = [Section("Training", [*curves, _settings(record)])]
    if fitted.choice is not None:
        sections.insert(0, _choice(fitted.choice))
    if fitted.scores and fitted.score is not None:
        sections.append(_sites(fitted))
    elif fitted.score is not None:
        sections.append(Section("Sites", ["Each site's own score stayed at the site."]))
    if fitted.partition is not None:
        sections.append(parts.partition_section(fitted.partition))
    lead = [parts.rows_sentence(record, fitted.held_out_rows)]
    lead += [_promise(fitted.privacy)] if fitted.privacy else []
    lead += [f"Caution: {caution}." for caution in fitted.cautions]
    lead += [_chosen(fitted.choice)] if fitted.choice is not None else []
    return Page(
        f"Neural network by {method}",
        verdict,
        lead,
        [*sections, traffic_section(record)],
        _methods(record, fitted),
    )


def _methods(record: RunRecord, fitted: FittedNetwork) -> str:
    own = _in_effect(record)
    given = (f"{n}={v!r}" for n, v in own["method"].items() if n not in ("name", "own") and v)
    optimizer = _OPTIMIZERS[own["optimizer"]]
    others = "".join(f", {words} {own[n]}" for n, words in _OPTIONS.items() if _is_set(own, n))
    text = (
        f"A neural network was trained by {fitted.method} ({', '.join(given)}) "
        f"for {counted(len(record.training['history']), 'round')}, each at "
        f"{100 * own['participation']:g}% of the sites. Sites used {optimizer} on minibatches of "
        f"{own['batch_size']}, with learning rate {own['lr']}{others}."
    ).replace(" ()", "")
    if fitted.privacy:
        text = _private_methods(record, fitted)
    elif "lr" in fitted.tuning:
        text += " The rate was chosen in short runs, on a fifth of the training rows."
    scaled = [words for name, words in _SCALED.items() if name in fitted.tuning]
    if scaled and not fitted.privacy:
        text += f" The {' and the '.join(scaled)} were standardised from pooled sums."
    if fitted.choice is not None:
        text += (
            f" Validation on {fitted.choice['validation_rows']:,} training rows chose "
            f"{fitted.choice['body']} to train the body. Each site then refitted the last layer, "
            "under Gaussian priors whose mixture over the sites was estimated by EM."
        )
    if fitted.score is None:
        return text
    return (
        f"{text} The {fitted.headline.words} on {fitted.held_out_rows:,} held-out rows was "
        f"the mean over the sites, {_when(fitted)} of the rounds."
    )


def _promise(privacy: Json) -> str:
    epsilon = math.ceil(100 * privacy["epsilon"]) / 100
    return (
        f"The shared weights are differentially private for each {privacy['unit']}, with ε = "
        f"{epsilon:g} and δ = {privacy['delta']:g}. That does not cover a site's own weights and "
        "scores, which stayed at the site."
    )


def _private_methods(record: RunRecord, fitted: FittedNetwork) -> str:
    own, privacy = _in_effect(record), fitted.privacy
    term = "gradient" if privacy["unit"] == "row" else "change in the weights"
    rounds, optimizer = len(record.training["history"]), _OPTIMIZERS[own["optimizer"]]
    return (
        f"A neural network was trained by {fitted.method} for {counted(rounds, 'round')}, with "
        f"{optimizer} at learning rate {own['lr']}. In each, a {privacy['unit']} was sampled with "
        f"probability {privacy['sampling']:g} and its {term} clipped to norm "
        f"{privacy['clip_norm']:g}. The sites added Gaussian noise of "
        f"{privacy['noise_multiplier']:.3g} times that, as the library dp-accounting requires. "
        f"{_promise(privacy)}"
    )


def _when(fitted: FittedNetwork) -> str:
    count = fitted.last_rounds
    return "after the last" if count == 1 else f"averaged over the last {count}"


def _chosen(choice: Json) -> str:
    losses = " and ".join(f"{v:.4g} under {n}" for n, v in choice["validation_loss"].items())
    return f"Auto chose {choice['body']} for the body: the validation loss was {losses}."


def _choice(choice: Json) -> Section:
    columns = ("Factor on the trained head", "Variance of biases", "Variance of weights", "Sites")
    keys = ("trained_head", "bias_variance", "weight_variance", "share")
    common = [[prior[key] for key in keys] for prior in choice["priors"] if prior["share"] >= 0.02]
    rows = [[*(f"{v:g}" for v in prior), f"{share:.0%}"] for *prior, share in common]
    text = (
        "Each site's head is the trained one times a factor, plus a change fitted to its own rows. "
        "A larger variance allows a larger change, and 0 allows none. The commonest choices:"
    )
    return Section("What Auto chose", [text, Table(columns, rows, right=columns)])


def _in_effect(record: RunRecord) -> dict[str, Any]:
    fitted = FittedNetwork.of(record)
    return {name: fitted.setting(record, name) for name in record.settings}


def _is_set(settings: dict[str, Any], name: str) -> bool:
    return settings.get(name) not in (None, 0, "constant")


def _settings(record: RunRecord) -> Table:
    own = _in_effect(record)
    settings = own["method"] | {name: own[name] for name in _SETTINGS}
    settings |= {name: own[name] for name in _OPTIONS if _is_set(own, name)}
    rows = [(name, str(value)) for name, value in settings.items() if name != "name"]
    return Table(("Setting", "Value"), rows)


def _sites(fitted: FittedNetwork) -> Section:
    metric = fitted.headline
    scores = {site: own for site, own in fitted.scores.items() if own[metric.name] is not None}
    worst_first = sorted(scores, key=lambda s: scores[s][metric.name])
    worst_first = worst_first if metric.more_is_better else worst_first[::-1]
    own = [name for name in scores[worst_first[0]] if name not in ("rows", "loss", metric.name)]
    rows = [
        (
            site,
            scores[site]["rows"],
            parts.format_score(scores[site][metric.name], metric),
            *(scores[site][name] for name in own),
        )
        for site in worst_first[:MAX_LISTED_SITES]
    ]
    column = f"Test {metric.words}"
    values = [score[metric.name] for score in scores.values()]
    return Section(
        "Sites",
        [
            parts.spread({fitted.method: values}, metric),
            f"{len(rows):,} of the {counted(len(scores), 'site')}, worst first:",
            Table(("Site", "Test rows", column, *own), rows, right=(column,)),
        ],
    )
