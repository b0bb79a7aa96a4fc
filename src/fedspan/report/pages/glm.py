"""The report of a generalised linear model."""

from dataclasses import replace
from typing import Any

from fedspan.core.runfolder import RunRecord
from fedspan.estimators.coefficients import printable_table
from fedspan.estimators.glm import summary as words
from fedspan.estimators.glm.cautions import cautions
from fedspan.estimators.glm.result import FittedGLM, site_table
from fedspan.estimators.glm.settings import GLMSettings
from fedspan.estimators.knots import knot_sentences
from fedspan.report import sections
from fedspan.report.blocks import Block, Page, Section, counted
from fedspan.report.coefficients import (
    by_site_sections,
    by_site_summary,
    forest,
    records,
    text_table,
)
from fedspan.report.methods import imputation_methods, joined
from fedspan.report.validation import validation_lead, validation_methods, validation_sections

_FACTS = (
    "link",
    "solver",
    "cov_type",
    "n_obs",
    "df_resid",
    "deviance",
    "dispersion",
    "log_likelihood",
    "aic",
    "collinear",
)


def summary(record: RunRecord) -> dict[str, Any]:
    fit, settings = FittedGLM.of(record), GLMSettings.of(record.settings)
    result = {
        "family": settings.family,
        **{name: getattr(fit, name) for name in _FACTS},
        "warnings": cautions(fit, settings),
        "coefficients": records(fit.table()),
    }
    result["joint_tests"] = records(fit.joint_tests(settings))
    if fit.negbin_alpha is not None:
        result["theta"] = 1 / fit.negbin_alpha if fit.negbin_alpha else None
    if settings.validate:
        result |= fit.validation_summary()
    if fit.imputations:
        result["imputations"] = fit.imputations
    result |= by_site_summary(fit.by_site, fit.heterogeneity, fit.ratio)
    if settings.site_effects:
        result["site_effects"] = records(site_table(record))
    return result


def page(record: RunRecord) -> Page:
    fit, settings = FittedGLM.of(record), GLMSettings.of(record.settings)
    table, notes = fit.table(), []
    slopes = table.iloc[1:] if settings.intercept else table
    if settings.alpha and (zeros := table["coef"] == 0).any():
        table, slopes = table[~zeros], slopes[slopes["coef"] != 0]
        notes = [f"The penalty set {counted(int(zeros.sum()), 'coefficient')} to 0 (not shown)."]
    printed = text_table(printable_table(table, fit.ratio, fit.statistic), table)
    lead: list[Block] = [printed, *notes, *words.remarks(record), *validation_lead(fit)]
    found = [Section("Forest plot", forest(slopes, fit.ratio))]
    sites = record.n_sites
    found += by_site_sections(table, fit.by_site, fit.heterogeneity, fit.ratio, sites)
    if settings.site_effects and record.private.names:
        effects = site_table(record)
        about = "Each site's intercept: its linear predictor where every column is 0."
        plot = forest(effects.sort_values("coef"), None, "intercept")
        printed = text_table(printable_table(effects, None, fit.statistic), effects)
        found.append(Section("Site effects", [about, *plot, printed]))
    return Page(
        words.title(settings),
        f"{words.model_sentence(fit, settings)} {sections.data_sentence(record)}",
        lead,
        [
            *(section for section in found if section.blocks),
            *validation_sections(fit),
            _convergence(record, fit),
            sections.traffic_section(record),
        ],
        f"{_methods(fit, settings)} {validation_methods(fit)}".strip(),
    )


def _convergence(record: RunRecord, fit: FittedGLM) -> Section:
    """A round measures the point that it started from, and the last exchange the answer."""
    errors = [*(line["error"] for line in record.training["history"]), fit.solver_error]
    history = [{"round": done, "error": error} for done, error in enumerate(errors)]
    shown = replace(record, training=record.training | {"history": history})
    return sections.convergence_section(shown, {"error": "scaled pooled gradient"})


def _methods(fit: FittedGLM, settings: GLMSettings) -> str:
    outcome = fit.target.name + (f" = {fit.classes[1]}" if fit.classes else "")
    terms = list(fit.encoder(settings).terms)
    covariates = joined(terms) if len(terms) <= 20 else f"{len(terms):,} terms"
    name = "Logistic regression" if settings.family == "binomial" else words.title(settings)
    extras = [f"{column} as the {role}" for role, column in fit.roles.items() if role != "cluster"]
    extras += [f.label for f in settings.parsed.offsets] if settings.parsed else []
    extras += ["a fixed intercept for each site"] * settings.site_effects
    if settings.alpha:
        extras.append(f"a penalty of alpha {settings.alpha:g} and l1_ratio {settings.l1_ratio:g}")
    text = [
        f"{name} with the {fit.link} link modelled {outcome} on {covariates or 'an intercept'}"
        f"{', with ' * bool(extras)}{joined(extras)}.",
        *knot_sentences(fit.formula_encoder),
    ]
    if fit.negbin_alpha is not None:
        text.append("θ was estimated by maximum likelihood, and held fixed for standard errors.")
    if fit.imputations:
        text.append(imputation_methods(fit.imputations, settings.impute_cycles))
    if fit.cov_type:
        text.append(
            f"Standard errors are {words.kind_of_errors(fit)}, and tests and intervals are "
            f"Wald's, by {fit.statistic}."
        )
    if fit.heterogeneity:
        text.append(
            f"Each site also fitted the model alone, and its estimates for "
            f"{joined(list(fit.heterogeneity))} were compared by Cochran's Q and I²."
        )
    return " ".join(text)
