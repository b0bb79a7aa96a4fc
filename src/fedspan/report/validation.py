"""A model's validation: discrimination and calibration, overall and by site."""

from typing import Any

import numpy as np

from fedspan.core.types import Json
from fedspan.estimators.validation import Validated
from fedspan.report.blocks import Block, Plot, Section, Table, counted, format_cell, natural_order

MEASURES = {
    "rows": "Rows",
    "rmse": "RMSE",
    "log_loss": "log-loss",
    "concordance": "Concordance",
    "auc": "AUC",
    "brier": "Brier score",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "observed": "Observed rate",
    "predicted": "Predicted rate",
}
_ROWS_FROM = {"holdout": "Held-out rows", "test": "Test rows", "training": "Rows of the fit"}
_LEFT_OUT = "Sites left out"


def validation_lead(fitted: Validated) -> list[Block]:
    if not (results := _results(fitted)):
        return []
    has_intervals = any("calibration_slope_low" in result for result in results.values())
    blocks: list[Block] = [_by_measure(results) if has_intervals else _table("Scored on", results)]
    if time := (fitted.validation or {}).get("horizon"):
        blocks.append(
            f"But for the concordance and the slope, the measures are of the risk by {time:g}. "
            "Unless the baseline is common, a site that is left out is scored with its own, which "
            "flatters those measures."
        )
    if fitted.validation and fitted.validation["rows_from"] == "training":
        blocks.append("The rows of the fit flatter a model: new rows will fare worse.")
    if fitted.leave_site_out:
        blocks.append(
            f"“{_LEFT_OUT}” is how a new site would fare: each was scored by the shared part of "
            f"one of {counted(fitted.leave_site_out['folds'], 'refit')}, with none of its rows."
        )
    return blocks


def validation_sections(fitted: Validated) -> list[Section]:
    results = _results(fitted)
    curves = {label: result["curve"] for label, result in results.items() if "curve" in result}

    def draw(figure: Any) -> None:
        panels = figure.subplots(1, len(curves), squeeze=False, sharex=True, sharey=True)[0]
        for axes, (label, curve) in zip(panels, curves.items(), strict=True):
            rows, predicted, observed = (
                np.array([p[k] for p in curve]) for k in ("rows", "predicted", "observed")
            )
            # Wilson's interval.
            extra = 1.96**2 / rows
            middle = (observed + extra / 2) / (1 + extra)
            margin = np.sqrt(extra * observed * (1 - observed) + extra**2 / 4) / (1 + extra)
            axes.axline((0, 0), slope=1, color="#555555", linewidth=1)
            axes.vlines(predicted, middle - margin, middle + margin, linewidth=1)
            axes.plot(predicted, observed, "o")
            axes.set(title=label, xlabel="predicted risk")
        panels[0].set_ylabel("observed rate")

    blocks: list[Block] = []
    if curves:
        caption = (
            "Calibration in tenths of predicted risk, with 95% intervals. A slope under 1 means "
            "that the risks are too extreme."
        )
        blocks.append(Plot(caption, draw, (1 + 3.25 * len(curves), 3.6)))
    for label, result in results.items():
        if sites := result["sites"]:
            blocks += [
                f"{label}, by site. Few rows make these noisy.",
                _table("Site", {site: sites[site] for site in sorted(sites, key=natural_order)}),
            ]
    return [Section("Validation", blocks)] if blocks else []


def validation_methods(fitted: Validated) -> str:
    text = []
    if fitted.validation and "auc" in fitted.validation:
        rows = _ROWS_FROM[fitted.validation["rows_from"]].lower()
        text.append(
            f"The AUC, Brier score and calibration were measured on the {rows}, from "
            "summed counts in narrow bins of predicted risk."
        )
        if "auc_low" in fitted.validation:
            text.append("The AUC's interval is DeLong's.")
    if fitted.validation and "horizon" in fitted.validation:
        text.append("Censoring was allowed for by inverse probability weights within each site.")
    if fitted.validation and "concordance" in fitted.validation:
        text.append(
            "Harrell's concordance compared pairs within a site, with the infinitesimal "
            "jackknife's interval, and the calibration slope was the linear predictor's "
            "coefficient in a Cox model."
        )
    if fitted.leave_site_out:
        text.append(
            "In internal-external cross-validation the model was refitted "
            f"{fitted.leave_site_out['folds']} times, each without one site or group of sites, "
            "and scored on those left out."
        )
    return " ".join(text)


def _results(fitted: Validated) -> dict[str, Json]:
    within, left_out = fitted.validation_summary().values()
    results = {_ROWS_FROM[within["rows_from"]]: within} if within else {}
    return results | ({_LEFT_OUT: left_out} if left_out else {})


def _by_measure(results: dict[str, Json]) -> Table:
    """A line for each measure, with its 95% interval if it has one."""

    def cell(result: Json, key: str) -> str:
        figures = [result.get(key + end) for end in ("", "_low", "_high")]
        if key == "rows" or figures[0] is None:
            return format_cell(figures[0])
        text = [f"{round(x, 3) + 0:.3f}" for x in figures if x is not None]
        return "{} ({} to {})".format(*text) if len(text) == 3 else text[0]

    keys = [key for key in MEASURES if any(key in result for result in results.values())]
    rows = [[MEASURES[key], *(cell(result, key) for result in results.values())] for key in keys]
    exact = Table(
        ["measure", "scored on", "estimate", "ci_low", "ci_high"],
        [
            [key, label, *(result.get(key + end) for end in ("", "_low", "_high"))]
            for key in keys
            for label, result in results.items()
        ],
    )
    caption = "Discrimination and calibration, with 95% intervals"
    return Table(["Measure", *results], rows, list(results), exact, caption)


def _table(heading: str, results: dict[str, Json]) -> Table:
    keys = [key for key in MEASURES if any(key in result for result in results.values())]
    rows = [[label, *map(result.get, keys)] for label, result in results.items()]
    return Table([heading, *map(MEASURES.__getitem__, keys)], rows)
