"""The report of a mixed model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.runfolder import RunRecord
from fedspan.models.mixed.fit import METHODS, MixedFit
from fedspan.regression import report
from fedspan.regression.blocks import (
    MAX_FOREST_ROWS,
    exact_table,
    forest,
    interval_table,
    records,
    text_table,
)
from fedspan.regression.patients import joined_sentence
from fedspan.regression.tables import number
from fedspan.report.blocks import Aside, Block, Page, Plot, Section, plot_label
from fedspan.report.methods import joined
from fedspan.report.titles import Titles

_FACTS = ("family", "method", "icc", "residual_variance", "restricted_log_likelihood")
_HEADS = {"effect": "Effect", "variance": "Variance", "sd": "SD"}


def summary(record: RunRecord) -> dict[str, Any]:
    fit = MixedFit.of(record)
    return report.summary(fit) | {
        **{name: getattr(fit, name) for name in _FACTS},
        "variance_components": records(fit.variances()),
        "site_effects": records(fit.site_table(record.private)),
    }


def page(record: RunRecord) -> Page:
    fit = MixedFit.of(record)
    variances = fit.variances()
    printed = text_table(variances.map(number).reset_index().rename(columns=_HEADS), variances)
    if fit.icc is not None:
        latent = ", on the latent scale," if fit.family == "binomial" else ""
        printed = replace(printed, notes=[f"The intraclass correlation{latent} is {fit.icc:.3f}."])
    own = [Section("Variance components", [printed]), *_site_sections(record, fit)]
    return report.page(record, fit, own, _methods(fit, Titles.of(record)))


def _methods(fit: MixedFit, titles: Titles) -> list[str]:
    effects = "a random intercept for the site"
    if fit.patient_variance is not None:
        effects = f"a random intercept by {fit.groups}"
    if slopes := fit.effect_names[1:]:
        effects += f" and correlated random slopes for {joined(slopes)}"
    tests = "Intervals and tests are Wald's, from the Hessian in all parameters."
    if fit.family == "gaussian":
        tests = "Intervals and tests use Satterthwaite's degrees of freedom."
    model = fit.title if fit.family == "poisson" else fit.title.lower()
    return [
        f"The outcome, {fit.titled_outcome(titles)}, was analysed by a {model} with {effects}, "
        f"fitted by {METHODS[fit.method]}.",
        *report.terms_sentences(fit, titles),
        *(f"The {role} was {name}." for role, name in fit.other_roles.items()),
        joined_sentence(fit.sizes_joined),
        tests,
    ]


def _site_sections(record: RunRecord, fit: MixedFit) -> list[Section]:
    table = fit.site_table(record.private)
    if table.empty and fit.effect_names:
        where = Aside("Each site's effects are in its own copy of this run.")
        return [Section("Site effects", [where])]
    sections = []
    for name in fit.effect_names if fit.effect_rank else []:
        own = table.xs(name, level="term").sort_values("coef")
        about = (
            f"How far each site's {'intercept' if name == 'intercept' else f'slope of {name!r}'} "
            "is from the fixed effect, shrunk toward 0 by the model. The intervals take the "
            f"fitted parameters{' and imputed values' if fit.imputations else ''} as known."
        )
        text = interval_table(own.loc[:, :"ci_high"], None, tested=False)
        blocks: list[Block] = [
            replace(_plot(own, name), notes=[about]),
            replace(text, exact=exact_table(own)),
        ]
        sections.append(Section(f"Site effects: {name}", blocks))
    return sections


def _plot(effects: pd.DataFrame, name: str) -> Plot:
    """A forest plot of site effects, spread evenly by rank: the strongest would hide the middle."""
    ranks = np.unique(np.linspace(0, len(effects) - 1, MAX_FOREST_ROWS).round().astype(int))
    (plot,) = forest(effects.iloc[ranks], None, f"site's {plot_label(name)} less the fixed effect")
    assert isinstance(plot, Plot)
    some = f" {len(ranks)} of {len(effects):,} sites are shown, evenly spread by rank."
    caption = (
        f"Site effects for {name}, with 95% intervals.{some if len(ranks) < len(effects) else ''}"
    )
    return replace(plot, caption=caption)
