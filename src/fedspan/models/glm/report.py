"""The report of a generalised linear model."""

from dataclasses import replace
from typing import Any

from fedspan.core.runfolder import RunRecord
from fedspan.models.glm.fit import GLMFit
from fedspan.regression import report
from fedspan.regression.blocks import exact_table, forest, interval_table, records
from fedspan.regression.patients import joined_sentence
from fedspan.report.blocks import Aside, Page, Section, counted
from fedspan.report.methods import joined
from fedspan.report.titles import Titles

_USUAL_NAMES = {
    ("binomial", "logit"): "Logistic regression with the logit link",
    ("gaussian", "identity"): "Linear regression",
}


def summary(record: RunRecord) -> dict[str, Any]:
    fit = GLMFit.of(record)
    result = report.summary(fit) | {
        "family": fit.family,
        "link": fit.wording["link"],
        "solver": fit.solver,
        "deviance": fit.deviance,
        "dispersion": fit.dispersion,
    }
    if fit.negbin_alpha is not None:
        result["theta"] = 1 / fit.negbin_alpha if fit.negbin_alpha else None
    if fit.correlation is not None:
        result["correlation"] = fit.correlation
    if fit.site_effects:
        result["site_effects"] = records(fit.site_table(record.private))
    return result


def page(record: RunRecord) -> Page:
    fit, own = GLMFit.of(record), []
    if fit.site_effects and record.private.names:
        effects = fit.site_table(record.private)
        about = "Each site's intercept: its linear predictor where every column is 0."
        plot = forest(effects.sort_values("coef"), None, "intercept")
        printed = interval_table(effects.loc[:, :"ci_high"], "intercept", tested=False)
        printed = replace(printed, exact=exact_table(effects), notes=[about])
        own.append(Section("Site effects", [*plot, printed]))
    zeros = fit.coefficients == 0 if fit.penalty else None
    page = report.page(record, fit, own, _methods(fit, Titles.of(record)), hidden=zeros)
    if zeros is None or not zeros.any():
        return page
    note = f"The penalty set {counted(int(zeros.sum()), 'coefficient')} to 0 (not shown)."
    return replace(page, lead=[page.lead[0], Aside(note), *page.lead[1:]])


def _methods(fit: GLMFit, titles: Titles) -> list[str]:
    outcome = titles.name(fit.target.name) + (f" = {fit.event}" if fit.event else "")
    terms, link = list(fit.encoder.terms), fit.wording["link"]
    covariates = titles.listed(terms) if len(terms) <= 20 else f"{len(terms):,} terms"
    name = fit.title + (f" with the {link} link" if link else "")
    name = _USUAL_NAMES.get((fit.family, link), name)
    extras = [f"{column} as the {role}" for role, column in fit.roles.items() if role != "cluster"]
    extras += [offset.label for offset in fit.encoder.formula.offsets]
    if fit.site_effects:
        extras.append("a fixed intercept for each site")
    if fit.penalty:
        extras.append(f"a penalty of alpha {fit.penalty:g} and l1_ratio {fit.l1_ratio:g}")
    beside = f", with {joined(extras)}" if extras else ""
    text = [f"{name} modelled {outcome} on {covariates or 'an intercept'}{beside}."]
    if fit.negbin_alpha is not None:
        text.append("θ was estimated by maximum likelihood, and held fixed for standard errors.")
    if fit.correlation is not None:
        text.append(
            "It was fitted by generalised estimating equations, with an exchangeable working "
            "correlation."
        )
        text.append(joined_sentence(fit.sizes_joined))
    if fit.cov_type:
        text.append(
            f"Standard errors are {fit.errors}, and tests and intervals are Wald's, by "
            f"{fit.statistic}."
        )
    return text
