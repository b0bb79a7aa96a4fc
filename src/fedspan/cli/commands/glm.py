"""`fedspan glm`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.core.runfolder import RunRecord


@options.grouped()
def command(
    data: options.Data,
    out: options.Out,
    table: options.Table,
    target: Annotated[
        str | None, typer.Option(help="The column to predict, unless the formula names it.")
    ] = None,
    formula: options.Formula = None,
    family: Annotated[
        str, typer.Option(help="gaussian, binomial, poisson, negbin or gamma.")
    ] = "gaussian",
    positive: options.Positive = None,
    reference: options.Reference = None,
    weight: Annotated[str | None, typer.Option(help="The column of weights.")] = None,
    offset: Annotated[str | None, typer.Option(help="A column added to the predictor.")] = None,
    exposure: Annotated[
        str | None, typer.Option(help="A column, such as time at risk, that multiplies the mean.")
    ] = None,
    intercept: Annotated[bool, typer.Option(help="Fit an intercept.")] = True,
    site_effects: Annotated[
        bool, typer.Option("--site-effects", help="Give each site an intercept of its own.")
    ] = False,
    cov_type: Annotated[
        str, typer.Option(help="Standard errors: classical, robust, or cluster (by site).")
    ] = "classical",
    cluster: options.Cluster = None,
    by_site: options.BySite = None,
    impute: options.Impute = 0,
    impute_cycles: options.ImputeCycles = 5,
    validate: Annotated[
        str | None,
        typer.Option(help="apparent: AUC and calibration. leave-site-out: also at new sites."),
    ] = None,
    alpha: Annotated[float, typer.Option(help="The strength of the penalty.")] = 0.0,
    l1_ratio: Annotated[
        float, typer.Option(help="0 is ridge, 1 lasso, between elastic net.")
    ] = 0.0,
    solver: Annotated[str, typer.Option(help="auto, fedsplit or newton.")] = "auto",
    tol: Annotated[
        float | None, typer.Option(help="Stop within this many standard errors.")
    ] = None,
    max_rounds: Annotated[int | None, typer.Option(help="Give up after this many rounds.")] = None,
    engine: options.Engine = "local",
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Fit the regression that pooling would give, with standard errors."""
    from fedspan.cli import job

    if target is None and (formula is None or not formula.partition("~")[0].strip()):
        raise typer.BadParameter("give --target, or a --formula that names the outcome")
    roles = {"weight": weight, "offset": offset, "exposure": exposure, "cluster": cluster}
    arguments = {
        "table": table.arguments(data, target)
        | {"roles": {role: name for role, name in roles.items() if name is not None}},
        "model": {
            "family": family.lower(),
            "formula": formula,
            "positive": positive,
            "by_site": by_site,
            "impute": impute,
            "impute_cycles": impute_cycles,
            "validate": validate,
            "alpha": alpha,
            "l1_ratio": l1_ratio,
            "fit_intercept": intercept,
            "reference": options.reference_levels(reference),
            "site_effects": site_effects,
            "cov_type": cov_type,
            "solver": solver,
            "tol": tol,
            "max_rounds": max_rounds,
            "engine": engine,
            "random_state": seed,
        },
    }
    job.start("glm", arguments, out, overwrite, as_json)


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    from fedspan.data.sites import Sites
    from fedspan.models.glm.estimator import FederatedGLM

    model = FederatedGLM(**arguments["model"], checkpoint=job.checkpoint, progress=True)
    return model.fit(Sites(**arguments["table"]))._record
