"""What every regression's report has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.regression.blocks import by_site_sections, by_site_summary, forest, records, text_table
from fedspan.regression.effects import report as effects
from fedspan.regression.estimates import Estimates, estimates_table
from fedspan.regression.fit import Fit
from fedspan.regression.knots import knot_sentences
from fedspan.regression.tables import printable_table
from fedspan.regression.weighting import report as weights
from fedspan.report import sections
from fedspan.report.blocks import Aside, Block, Page, Section
from fedspan.report.methods import imputation_methods, joined
from fedspan.report.titles import Titles
from fedspan.report.validation import validation_lead, validation_methods, validation_sections

FOREST = "Forest plot"


def summary(fit: Fit) -> dict[str, Any]:
    """What `--json` prints of any regression."""
    result = {
        "n_obs": fit.n_obs,
        "df_resid": fit.df_resid,
        "log_likelihood": fit.log_likelihood,
        "aic": fit.aic,
        "cov_type": fit.cov_type,
        "event": fit.event,
        "collinear": fit.collinear,
        **({"withheld": fit.withheld} if fit.withheld else {}),
        "warnings": fit.cautions(),
        "coefficients": records(fit.table()),
        "joint_tests": records(fit.joint_tests()),
    }
    if fit.validation:
        result |= fit.validation_summary()
    if fit.imputations:
        result["imputations"] = fit.imputations
    result |= effects.summary(fit) | weights.summary(fit.weighting)
    return result | by_site_summary(fit.by_site, fit.heterogeneity, fit.ratio)


def page(
    record: RunRecord,
    fit: Fit,
    own: Sequence[Section],
    methods: Sequence[str],
    hidden: Array | None = None,
) -> Page:
    """The report, with the model's `own` sections and sentences on its methods.

    `hidden` is a mask of the coefficients that are not shown.
    """
    whole, estimates, titles = fit.table(), Estimates(record, fit), Titles.of(record)
    table = whole if hidden is None else whole[~hidden]
    lead: list[Block] = [
        *effects.tables(fit, titles=titles),
        *map(Aside, [*effects.notes(fit), *fit.remarks(record)]),
        *validation_lead(fit),
    ]
    in_full = []
    if len(table):
        in_full = [text_table(printable_table(table, fit.ratio, fit.statistic), table)]
        printed = estimates_table({"": estimates})
        lead.insert(0, replace(printed, exact=in_full[0].exact, console=in_full[0]))
    plotted = estimates.plotted().query("coef != 0")
    found = [
        Section(FOREST, forest(plotted, fit.ratio, measure=fit.measure)),
        *effects.sections(fit, titles),
        *weights.sections(fit.weighting, titles),
        *own,
        *by_site_sections(whole, fit.by_site, fit.heterogeneity, fit.ratio, record.n_sites, titles),
        *validation_sections(fit),
        Section(f"{fit.title}: coefficients", in_full, technical=True),
        sections.convergence_section(record, {"residual": "the step, in standard errors"}),
        sections.traffic_section(record),
    ]
    verdict = Aside(f"{fit.description()} {sections.data_sentence(record)}")
    text = " ".join(filter(None, [*methods, *_shared_methods(fit, titles)]))
    return Page(fit.title, verdict, lead, [section for section in found if section.blocks], text)


def terms_sentences(fit: Fit, titles: Titles) -> list[str]:
    """The sentences of a methods paragraph that list the terms and offsets."""
    encoder = fit.encoder
    found = [f"Its terms were {titles.listed(encoder.terms)}." if encoder.terms else ""]
    if offsets := [offset.label for offset in encoder.formula.offsets]:
        found.append(f"It had the fixed term {joined(offsets)}.")
    return found


def _shared_methods(fit: Fit, titles: Titles) -> list[str]:
    sentences = [
        *knot_sentences(fit.encoder),
        weights.methods(fit.weighting, titles),
        *effects.methods(fit, titles),
    ]
    if fit.imputations:
        sentences.append(imputation_methods(fit.imputations, fit.cycles))
    if fit.heterogeneity:
        sentences.append(
            "Each site also fitted the model alone, and its estimates for "
            f"{titles.listed(fit.heterogeneity)} were compared by Cochran's Q and I²."
        )
    return [*sentences, validation_methods(fit)]
