"""The report of a personalised model."""

from typing import Any

import numpy as np

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.models.personal.report_curves import curve_sections
from fedspan.models.personal.result import FittedPersonal
from fedspan.models.personal.verdict import BASELINE_PHRASES, metric_name, unbeaten, verdict
from fedspan.report import sections
from fedspan.report.blocks import (
    Block,
    Page,
    Plot,
    Section,
    Table,
    counted,
    natural_order,
    plot_label,
)
from fedspan.report.validation import validation_lead, validation_methods, validation_sections

MODEL_LABELS = {
    "personalized": "Personalised",
    "alone": "Each site alone",
    "global": "One global model",
}
CURVES = {"objective": "minus log-probability", "residual": "residual: its fall in a round"}
MAX_PLOTTED_TERMS = 20
MAX_PLOTTED_DIRECTIONS = 3


def summary(record: RunRecord) -> dict[str, Json]:
    fitted = FittedPersonal.of(record)
    return {
        "target": fitted.target.name,
        "rank": fitted.basis.shape[1],
        "imputed": _imputed(fitted),
        "verdict": _verdict(record, fitted),
        "beats_both": fitted.comparison and not unbeaten(fitted.comparison),
        "comparison": fitted.comparison,
        "nonlinear": fitted.nonlinear,
        **fitted.validation_summary(),
    }


def page(record: RunRecord) -> Page:
    fitted = FittedPersonal.of(record)
    lead = [*_comparison_blocks(fitted.comparison), *validation_lead(fitted)]
    if fitted.comparison and not fitted.leave_site_out and record.n_sites > 1:
        lead.append(
            "These figures are for new rows at these sites. For how a new site would fare, use "
            "--validate leave-site-out."
        )
    parts = [
        *_gain_sections(record, fitted),
        *curve_sections(fitted, _unit(fitted)),
        _direction_section(fitted),
        *validation_sections(fitted),
        _site_section(record, fitted),
        sections.convergence_section(record, CURVES),
        sections.traffic_section(record),
    ]
    title = f"Personalised models of {fitted.target.name}"
    lead.append(_fit_sentence(record, fitted))
    return Page(title, _verdict(record, fitted), lead, parts, _methods(record, fitted))


def _methods(record: RunRecord, fitted: FittedPersonal) -> str:
    kind = "logistic regression" if fitted.target.levels else "regression"
    shared = "piecewise linear curves and their products" if fitted.nonlinear else "linear terms"
    text = [
        f"A personalised {kind} modelled {fitted.target.name} on "
        f"{counted(len(fitted.schema.columns), 'column')}, with {shared} in common to all sites.",
        "Each site had its own intercept and slopes, drawn from a normal distribution with "
        f"{counted(fitted.basis.shape[1], 'shared direction')}. All penalties and variances were "
        "chosen by marginal likelihood.",
    ]
    if _imputed(fitted):
        text.append("Missing values took the pooled mean, and were flagged.")
    if comparison := fitted.comparison:
        held_out = comparison["rows_from"] == "holdout"
        refitted = ", and then refitted on all rows" if held_out else ""
        text.append(
            f"On {counted(comparison['test_rows'], 'held-out row' if held_out else 'test row')} it "
            "was compared by paired t intervals with each site's own ridge regression and with one "
            f"global model, both on the same terms{refitted}."
        )
    return " ".join(filter(None, [*text, validation_methods(fitted)]))


def _unit(fitted: FittedPersonal) -> str:
    target = fitted.target
    if len(target.levels) == 2:
        return f"log-odds of {target.name} = {target.levels[1]}"
    return "log-odds" if target.levels else f"units of {target.name}"


def _verdict(record: RunRecord, fitted: FittedPersonal) -> str:
    if record.n_sites == 1:
        return "There is only one site, so there is nothing to join: this is a ridge fit."
    if fitted.comparison:
        return verdict(fitted.comparison)
    return "No rows were held out, so this run does not say whether joining helped."


def _imputed(fitted: FittedPersonal) -> dict[str, int]:
    return {column.name: column.missing for column in fitted.schema.columns if column.missing}


def _comparison_blocks(comparison: Json) -> list[Block]:
    if not comparison:
        return []
    accuracy = comparison["accuracy"]
    rows = []
    for model, label in MODEL_LABELS.items():
        row = [label, comparison["error"][model], *([f"{accuracy[model]:.1%}"] if accuracy else [])]
        if gain := comparison["gain_over"].get(model):
            interval = gain["interval"] and "{:+.3g} to {:+.3g}".format(*gain["interval"])
            gained = f"{gain['sites_gained']:,} of {comparison['test_sites']:,}"
            rows.append([*row, f"{gain['gain']:+.3g}", interval, gained])
        else:
            rows.append([*row, "", "", ""])
    figures = [metric_name(comparison), *(["Accuracy"] if accuracy else [])]
    figures += ["Gain over it", "95% interval", "Sites that gained"]
    tested = counted(comparison["test_rows"], "row")
    if comparison["rows_from"] == "holdout":
        method = f"Scored on {tested} held out within the sites, then refitted on all rows."
    else:
        method = f"Scored on {tested} of test data."
        if dropped := comparison["dropped_rows"]:
            method += f" Dropped {counted(dropped, 'test row')} with no target or site."
    return [Table(["Model", *figures], rows, right=figures), method]


def _fit_sentence(record: RunRecord, fitted: FittedPersonal) -> str:
    text = sections.data_sentence(record)
    if imputed := _imputed(fitted):
        listed = ", ".join(f"{name} ({count:,})" for name, count in list(imputed.items())[:8])
        text += (
            f" Imputed and flagged {counted(sum(imputed.values()), 'missing cell')}: "
            f"{listed}{', ...' if len(imputed) > 8 else ''}."
        )
    target = fitted.target
    kind = f"{len(target.levels)} classes" if target.levels else "a number"
    rank = fitted.shared.basis.shape[1]
    text += f" Modelled {target.name} as {kind}, with {counted(rank, 'shared direction')}."
    if fitted.nonlinear:
        return f"{text} It has curves and interactions, so its coefficients are a linear summary."
    if record.settings.get("nonlinear") and len(fitted.mean) > 1:
        return f"{text} With {len(fitted.mean):,} features, too many for curves, it stays linear."
    return text


def _gain_sections(record: RunRecord, fitted: FittedPersonal) -> list[Section]:
    scores, rows = fitted.site_scores, record.site_rows
    if not scores or None in rows.values():
        return []
    metric = metric_name(fitted.comparison)
    sizes = np.array([rows.get(site, 0) for site in scores])
    weights = np.array([score["test_rows"] for score in scores.values()])

    def draw(figure: Any) -> None:
        panels = figure.subplots(1, 2)
        for axes, (baseline, phrase) in zip(panels, BASELINE_PHRASES.items(), strict=True):
            gains = np.array([score[baseline] - score["personalized"] for score in scores.values()])
            axes.axhline(0, color="#555555", linewidth=1)
            axes.scatter(sizes, gains, s=16, alpha=float(np.clip(10 / len(sizes) ** 0.5, 0.2, 0.8)))
            if len(sizes) >= 20:
                groups = np.array_split(np.argsort(sizes, kind="stable"), 5)
                means = [np.average(gains[group], weights=weights[group]) for group in groups]
                middles = [np.median(sizes[group]) for group in groups]
                axes.plot(middles, means, "o-", color="C1")
            axes.set(title=f"over {phrase}", xlabel="rows at the site")
            if sizes.max() > 20 * max(1, sizes.min()):
                axes.set_xscale("symlog", linthresh=1)
                axes.xaxis.set_major_formatter("{x:,g}")
        panels[0].set_ylabel(f"gain in {metric}")

    caption = "Each dot is a site. Above the line, personalising did better on its test rows."
    if len(sizes) >= 20:
        caption += " The orange curve is the mean over each fifth of the sites."
    return [Section("Gain against site size", [Plot(caption, draw)])]


def _site_section(record: RunRecord, fitted: FittedPersonal) -> Section:
    scores = fitted.site_scores
    rows = record.site_rows | fitted.adapted
    sites = sorted({*rows, *scores}, key=natural_order)
    if not scores:
        return Section("Sites", [Table(("Site", "Rows"), [(site, rows[site]) for site in sites])])
    table = [
        [
            site,
            rows.get(site, 0),
            *(scores.get(site, {}).get(k) for k in ("test_rows", *MODEL_LABELS)),
        ]
        for site in sites
    ]
    note = f"Each site's {metric_name(fitted.comparison)}. Few test rows make it noisy."
    columns = ("Site", "Rows", "Test rows", *MODEL_LABELS.values())
    return Section("Sites", [note, Table(columns, table)])


def _direction_section(fitted: FittedPersonal) -> Section:
    names = fitted.encoder.feature_names
    directions, lengths = fitted.directions
    # The indicator of a yes/no column is standardised as a number is.
    categories = {column.name for column in fitted.schema.columns if column.levels}
    steps = np.array([f.scale if f.column in categories else 1 for f in fitted.encoder.features])
    spreads, mean = fitted.spreads / steps, fitted.shared.mean / steps[:, None]
    target = fitted.target
    unit = _unit(fitted)
    blocks: list[Block] = []
    if len(directions):
        shown = directions[:MAX_PLOTTED_DIRECTIONS]
        top = np.argsort(-(lengths[: len(shown)] ** 2 @ shown**2))[:MAX_PLOTTED_TERMS][::-1]

        def draw(figure: Any) -> None:
            panels = figure.subplots(1, len(shown), sharex=True, sharey=True, squeeze=False)[0]
            for number, (axes, direction) in enumerate(zip(panels, shown, strict=True)):
                axes.barh(range(len(top)), direction[top])
                axes.set_title(f"direction {number + 1}, spread {lengths[number]:.2g}", size=10)
                axes.set_xlabel("loading")
            panels[0].set_yticks(range(len(top)), [plot_label(names[term]) for term in top])

        caption = "Sites' coefficients move together along these directions."
        blocks.append(Plot(caption, draw, (7.5, 1.2 + 0.22 * len(top))))
    else:
        blocks.append(
            "No shared direction earned its cost. Each site still has its own intercept and "
            "slopes, shrunk towards the shared ones by the spreads below."
        )
    columns: dict[str, Any] = {"Term": names}
    if mean.shape[1] == 1:
        effects = mean[:, 0] * (target.scale or 1.0)
        columns["Shared effect"] = effects.round(12) + target.mean * (np.arange(len(mean)) == 0)
    columns["Spread between sites"] = spreads
    for number, direction in enumerate(directions, start=1):
        columns[f"Direction {number}"] = [f"{loading:z.2f}" for loading in direction]
    key = (
        f"Effects and spreads are in {unit}, for one standard deviation of a number or for the "
        "presence of a level. The intercept is for an average row."
    )
    if fitted.nonlinear:
        key += " They are the best linear summary of the curves."
    blocks += [
        key,
        Table(list(columns), list(zip(*columns.values(), strict=True)), right=list(columns)[1:]),
    ]
    return Section("Shared directions", blocks)
