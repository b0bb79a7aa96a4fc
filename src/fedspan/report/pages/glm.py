"""The report of a generalised linear model."""

from typing import Any

from fedspan.core.runfolder import RunRecord
from fedspan.estimators.coefficients import printable_table
from fedspan.estimators.glm import summary as words
from fedspan.estimators.glm.cautions import cautions
from fedspan.estimators.glm.result import FittedGLM, site_table
from fedspan.estimators.glm.settings import GLMSettings
from fedspan.report import sections
from fedspan.report.blocks import Block, Page, Section, counted
from fedspan.report.coefficients import forest, text_table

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
        "coefficients": fit.table().reset_index().to_dict("records"),
    }
    if settings.site_effects:
        result["site_effects"] = site_table(record).reset_index().to_dict("records")
    return result


def page(record: RunRecord) -> Page:
    fit, settings = FittedGLM.of(record), GLMSettings.of(record.settings)
    table, notes = fit.table(), []
    slopes = table.iloc[1:] if settings.intercept else table
    if settings.alpha and (zeros := table["coef"] == 0).any():
        table, slopes = table[~zeros], slopes[slopes["coef"] != 0]
        notes = [f"The penalty set {counted(int(zeros.sum()), 'coefficient')} to 0 (not shown)."]
    printed = text_table(printable_table(table, fit.ratio, fit.statistic), table)
    lead: list[Block] = [printed, *notes, *words.remarks(record)]
    found = [Section("Forest plot", forest(slopes, fit.ratio))]
    if settings.site_effects and record.private.names:
        effects = site_table(record)
        about = "Each site's intercept: its linear predictor where every column is 0."
        plot = forest(effects.sort_values("coef"), None, "intercept")
        printed = text_table(printable_table(effects, None, fit.statistic), effects)
        found.append(Section("Site effects", [about, *plot, printed]))
    return Page(
        f"{settings.family.capitalize()} regression",
        f"{words.model_sentence(fit, settings)} {sections.data_sentence(record)}",
        lead,
        [
            *(section for section in found if section.blocks),
            sections.convergence_section(record, {"error": "scaled pooled gradient"}),
            sections.traffic_section(record),
        ],
    )
