"""A fit in words and as a printable table, for `summary()`, the terminal and the report."""

from fedspan.core.runfolder import RunRecord
from fedspan.estimators.coefficients import number, printable_table
from fedspan.estimators.glm.cautions import cautions
from fedspan.estimators.glm.result import FittedGLM
from fedspan.estimators.glm.settings import GLMSettings

_ERRORS = {"classical": "classical", "robust": "robust (HC0)", "cluster": "clustered by site"}
_SOLVERS = {"newton": "federated Newton", "fedsplit": "FedSplit"}
#: Counts that vary this much more than a Poisson model allows deserve a remark.
OVERDISPERSED = 1.5


def model_sentence(fit: FittedGLM, settings: GLMSettings) -> str:
    outcome = repr(fit.target.name)
    if fit.classes:
        outcome += f" = {fit.classes[1]!r}"
    extras = [f"{role} {name!r}" for role, name in fit.roles.items()]
    extras += ["site effects"] * settings.site_effects
    if settings.alpha:
        kind = {0.0: "ridge", 1.0: "lasso"}.get(settings.l1_ratio, "elastic net")
        share = f", l1_ratio {settings.l1_ratio:g}" * (kind == "elastic net")
        extras.append(f"{kind} penalty (alpha {settings.alpha:g}{share})")
    text = f"{settings.family.capitalize()} regression of {outcome}, {fit.link} link"
    return ", ".join([text, *extras]) + "."


def remarks(record: RunRecord) -> list[str]:
    """The sentences under the coefficient table."""
    fit, settings, training = FittedGLM.of(record), GLMSettings.of(record.settings), record.training
    references = ", ".join(f"{name}={level}" for name, level in fit.reference_levels.items())
    figures = [f"Deviance {number(fit.deviance, 7)}"]
    if fit.df_resid >= 0:
        figures[0] += f" on {fit.df_resid:,} degrees of freedom"
    if fit.aic is not None:
        figures.append(f"AIC {number(fit.aic, 7)}")
    if fit.dispersion is not None and fit.dispersion != 1:
        figures.append(f"dispersion {number(fit.dispersion)}")

    if fit.cov_type:
        errors = f"Standard errors are {_ERRORS[fit.cov_type]}."
    else:
        errors = f"No standard errors: {fit.no_standard_errors}."
    spread = fit.pearson_ratio or 0
    if settings.family == "poisson" and fit.cov_type == "classical" and spread > OVERDISPERSED:
        errors += (
            f" The counts vary {spread:.1f} times as much as a Poisson model allows, so these are"
            " too small: robust ones allow for that."
        )

    rounds = len(training["history"])
    solver = f"Solver: {_SOLVERS[fit.solver]}"
    if settings.solver == "auto":
        width = len(fit.terms)
        solver += f" (the cheaper for {width:,} coefficient{'s' * (width != 1)})"
    if fit.finished_by != fit.solver:
        solver += ", then Newton where the loss became flat"
    outcome = "converged in" if training["converged"] else "did not converge in"
    solver += f"; {outcome} {rounds:,} round{'s' * (rounds != 1)}."
    return [
        *[f"Reference levels: {references}."] * bool(references),
        "; ".join(figures) + ".",
        errors,
        solver,
        *(f"Warning: {message}." for message in cautions(fit, settings)),
    ]


def as_text(record: RunRecord, level: float) -> str:
    fit, settings = FittedGLM.of(record), GLMSettings.of(record.settings)
    table = printable_table(fit.table(level), fit.ratio, fit.statistic, level)
    dropped = sum(record.training["dropped"].values())
    lines = [
        model_sentence(fit, settings),
        f"Rows used: {fit.n_obs:,}; dropped: {dropped:,}; sites: {len(record.site_rows):,}.",
        "",
        table.set_index("term").rename_axis(None).to_string(),
        "",
        *remarks(record),
    ]
    return "\n".join(lines)
