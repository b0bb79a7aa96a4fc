"""A fit in words and as a printable table, for `summary()`, the terminal and the report."""

from fedspan.core.runfolder import RunRecord
from fedspan.estimators.by_site import heterogeneity_sentences
from fedspan.estimators.coefficients import joint_sentences, number, printable_table, summary_text
from fedspan.estimators.glm.cautions import cautions
from fedspan.estimators.glm.result import FittedGLM
from fedspan.estimators.glm.settings import GLMSettings
from fedspan.estimators.imputed import imputation_sentence
from fedspan.estimators.knots import knot_sentences

_ERRORS = {"classical": "classical", "robust": "robust (HC0)", "cluster": "clustered by site"}
_SOLVERS = {"newton": "federated Newton", "fedsplit": "FedSplit"}
#: Counts deserve a remark if they vary this much more than a Poisson model allows, and if their
#: score test is this far beyond chance.
OVERDISPERSED, BEYOND_CHANCE = 1.5, 3.0


def title(settings: GLMSettings) -> str:
    family = "negative binomial" if settings.family == "negbin" else settings.family
    return f"{family.capitalize()} regression"


def model_sentence(fit: FittedGLM, settings: GLMSettings) -> str:
    outcome = repr(fit.target.name)
    if fit.classes:
        outcome += f" = {fit.classes[1]!r}"
    extras = [f"{role} {name!r}" for role, name in fit.roles.items()]
    extras += [offset.label for offset in settings.parsed.offsets] if settings.parsed else []
    extras += ["site effects"] * settings.site_effects
    if settings.alpha:
        kind = {0.0: "ridge", 1.0: "lasso"}.get(settings.l1_ratio, "elastic net")
        share = f", l1_ratio {settings.l1_ratio:g}" * (kind == "elastic net")
        extras.append(f"{kind} penalty (alpha {settings.alpha:g}{share})")
    text = f"{title(settings)} of {outcome}, {fit.link} link"
    return ", ".join([text, *extras]) + "."


def remarks(record: RunRecord) -> list[str]:
    """The sentences under the coefficient table."""
    fit, settings, training = FittedGLM.of(record), GLMSettings.of(record.settings), record.training
    references = ", ".join(f"{name}={level}" for name, level in fit.reference_levels.items())
    figures = [f"{'Mean deviance' if fit.imputations else 'Deviance'} {number(fit.deviance, 7)}"]
    if fit.df_resid >= 0:
        figures[0] += f" on {fit.df_resid:,} degrees of freedom"
    if fit.aic is not None:
        figures.append(f"AIC {number(fit.aic, 7)}")
    if fit.dispersion is not None and fit.dispersion != 1:
        figures.append(f"dispersion {number(fit.dispersion)}")

    if fit.negbin_alpha:
        theta, error = 1 / fit.negbin_alpha, fit.negbin_alpha_error
        figures.append(f"θ {number(theta)}")
        figures[-1] += f" (standard error {number(error * theta**2)})" if error else ""
    elif fit.negbin_alpha == 0:
        figures.append("θ is infinite, since the counts vary no more than a Poisson model allows")

    errors = f"No standard errors: {fit.no_standard_errors}."
    if fit.cov_type:
        errors = f"Standard errors are {kind_of_errors(fit)}."
    if settings.family == "poisson" and fit.cov_type == "classical" and (spread := _excess(fit)):
        errors += (
            f" The counts vary {spread:.1f} times as much as a Poisson model allows, so these are"
            " too small: robust ones, or the family negbin, allow for that."
        )

    rounds = len(training["history"])
    solver = f"Solver: {_SOLVERS[fit.solver]}"
    if settings.solver == "auto" and not (settings.family == "negbin" or settings.impute):
        width = len(fit.terms)
        solver += f" (the cheaper for {width:,} coefficient{'s' * (width != 1)})"
    if fit.finished_by != fit.solver:
        solver += ", then Newton where the loss became flat"
    outcome = "converged in" if training["converged"] else "did not converge in"
    solver += f"; {outcome} {rounds:,} round{'s' * (rounds != 1)}."
    return [
        *[f"Reference levels: {references}."] * bool(references),
        *knot_sentences(fit.formula_encoder),
        *joint_sentences(fit.joint_tests(settings)),
        *heterogeneity_sentences(fit.heterogeneity, record.n_sites),
        *_imputation(fit, settings),
        "; ".join(figures) + ".",
        errors,
        solver,
        *(f"Warning: {message}." for message in cautions(fit, settings)),
    ]


def kind_of_errors(fit: FittedGLM) -> str:
    if "cluster" in fit.roles:
        return f"clustered by {fit.roles['cluster']!r} ({fit.clusters:,} clusters)"
    return _ERRORS[fit.cov_type or "classical"]


def _excess(fit: FittedGLM) -> float | None:
    """How many times too widely the counts vary, if they clearly do."""
    ratio, score = (fit.pearson_ratio or 0) / fit.copies, fit.overdispersion_score
    if score is None:  # an older run has only Pearson's statistic
        score = (ratio - 1) * (max(fit.df_resid, 0) / 2) ** 0.5
    return ratio if ratio > OVERDISPERSED and score > BEYOND_CHANCE else None


def _imputation(fit: FittedGLM, settings: GLMSettings) -> list[str]:
    if not fit.imputations:
        return ["No feature had a gap, so nothing was imputed."] * bool(settings.impute)
    return [imputation_sentence(fit.schema, fit.imputations, fit.pooled, fit.terms)]


def as_text(record: RunRecord, level: float) -> str:
    fit, settings = FittedGLM.of(record), GLMSettings.of(record.settings)
    table = printable_table(fit.table(level), fit.ratio, fit.statistic, level)
    return summary_text(record, model_sentence(fit, settings), fit.n_obs, table, remarks(record))
