"""Opening the GLM runs of fedspan 0.1, which stored their results under other names."""

from dataclasses import asdict, replace

import numpy as np

from fedspan.core.runfolder import RunRecord
from fedspan.data.formula import EVERY_COLUMN, Formula, FormulaEncoder
from fedspan.data.levels import is_yes_no
from fedspan.data.schema import Schema
from fedspan.models.glm.model import GLM
from fedspan.regression.imputation.rubin import Pooled


def upgraded(record: RunRecord) -> RunRecord:
    """The record with the fields of a `GLMFit`."""
    facts, settings, shared = dict(record.facts), record.settings, dict(record.shared)
    encoder, classes = _encoder(record), facts["classes"]
    chosen = settings.get("positive") is not None or facts.get("ordered_classes")
    facts |= {
        "encoder": encoder.to_json(),
        "wording": asdict(GLM(settings["family"]).wording),
        "family": settings["family"],
        "site_effects": settings["site_effects"],
        "penalty": settings["alpha"],
        "l1_ratio": settings["l1_ratio"],
        "event": classes[1] if classes else None,
        "event_guessed": bool(classes) and not (chosen or is_yes_no(classes)),
    }
    if facts["cov_type"] in ("classical", None):
        facts["clusters"] = None
    if separation := facts["separation"]:
        facts |= {"unbounded": separation["by"], "completely_separated": separation["complete"]}
    if settings["family"] == "poisson" and "overdispersion_score" not in facts:
        freedom = max(facts["df_resid"], 0)
        facts["overdispersion_score"] = ((facts["pearson_ratio"] or 0) - 1) * (freedom / 2) ** 0.5
    shared["baseline"] = np.atleast_1d(shared["baseline"])
    if (freedom := facts["degrees_of_freedom"]) is not None:
        shared["freedom"] = np.full(len(shared["coefficients"]), float(freedom))
        facts["term_freedom"] = dict.fromkeys(encoder.terms, freedom)
    if "between" in shared:
        spread = shared["covariance"], shared["between"], facts["imputations"]
        shared["freedom"] = Pooled(shared["coefficients"], *spread, freedom).freedom
    return replace(record, facts=facts, shared=shared)


def _encoder(record: RunRecord) -> FormulaEncoder:
    """A model without a formula stored no encoder, but its terms show each reference level."""
    if stored := record.facts.get("formula_encoder"):
        return FormulaEncoder.from_json(stored)
    schema, terms = Schema.from_json(record.facts["schema"]), set(record.facts["terms"])
    levels = ((column.name, level) for column in schema.columns for level in column.levels)
    reference = {name: level for name, level in levels if f"{name}={level}" not in terms}
    site_effects, has_intercept = record.settings["site_effects"], record.settings["fit_intercept"]
    coding = has_intercept and not site_effects, has_intercept or site_effects
    encoder = FormulaEncoder(Formula(EVERY_COLUMN), schema, *coding, reference=reference)
    return replace(encoder, moments=encoder.schema_moments() or ())
