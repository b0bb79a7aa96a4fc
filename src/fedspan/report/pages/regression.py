"""What the reports of the Cox and mixed models share."""

from collections.abc import Sequence
from typing import Any

from fedspan.core.runfolder import RunRecord
from fedspan.estimators.coefficients import printable_table
from fedspan.estimators.knots import knot_sentences
from fedspan.estimators.regression.result import FittedRegression
from fedspan.report import sections
from fedspan.report.blocks import Block, Page, Section
from fedspan.report.coefficients import (
    by_site_sections,
    by_site_summary,
    forest,
    records,
    text_table,
)
from fedspan.report.methods import joined


def summary(fit: FittedRegression) -> dict[str, Any]:
    result = {
        **{name: getattr(fit, name) for name in ("n_obs", "df_resid", "log_likelihood", "aic")},
        "event": fit.event,
        "collinear": fit.collinear,
        "warnings": fit.cautions(),
        "coefficients": records(fit.table()),
        "joint_tests": records(fit.joint_tests()),
    }
    if fit.imputations:
        result["imputations"] = fit.imputations
    return result | by_site_summary(fit.by_site, fit.heterogeneity, fit.ratio)


def page(
    record: RunRecord, fit: FittedRegression, title: str, own: Sequence[Section], methods: str
) -> Page:
    table, sites = fit.table(), record.n_sites
    lead: list[Block] = list(fit.remarks(sites))
    if len(table):
        lead.insert(0, text_table(printable_table(table, fit.ratio, fit.statistic), table))
    found = [
        Section("Forest plot", forest(table.iloc[int(fit.encoder.intercept) :], fit.ratio)),
        *own,
        *by_site_sections(table, fit.by_site, fit.heterogeneity, fit.ratio, sites),
        sections.convergence_section(record, {"residual": "Newton's step, in standard errors"}),
        sections.traffic_section(record),
    ]
    if fit.heterogeneity:
        methods += (
            " Each site also fitted the terms to its own rows, and its estimates for "
            f"{joined(list(fit.heterogeneity))} were compared by Cochran's Q and I²."
        )
    verdict = f"{fit.description()} {sections.data_sentence(record)}"
    return Page(title, verdict, lead, [section for section in found if section.blocks], methods)


def terms_sentences(fit: FittedRegression) -> list[str]:
    """The sentences of a methods paragraph that list the terms, offsets and knots."""
    encoder = fit.encoder
    found = [f"Its terms were {joined(list(encoder.terms))}." if encoder.terms else ""]
    if offsets := [offset.label for offset in encoder.formula.offsets]:
        found.append(f"It had the fixed term {joined(offsets)}.")
    return found + knot_sentences(encoder)
