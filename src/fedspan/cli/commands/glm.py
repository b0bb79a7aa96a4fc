"""`fedspan glm`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options
from fedspan.core.errors import SettingError

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.core.runfolder import RunRecord


@options.grouped()
def command(
    data: options.Data,
    target: options.Target,
    out: options.Out,
    table: options.Table,
    family: Annotated[str, typer.Option(help="gaussian, binomial, poisson or gamma.")] = "gaussian",
    reference: Annotated[
        list[str] | None,
        typer.Option(help="COLUMN=LEVEL: the level to compare with. Repeat it for each column."),
    ] = None,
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

    roles = {"weight": weight, "offset": offset, "exposure": exposure}
    arguments = {
        "table": table.arguments(data, target)
        | {"roles": {role: name for role, name in roles.items() if name}},
        "model": {
            "family": family.lower(),
            "alpha": alpha,
            "l1_ratio": l1_ratio,
            "fit_intercept": intercept,
            "reference": _levels(reference or []),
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
    from fedspan.estimators.glm.estimator import FederatedGLM

    model = FederatedGLM(**arguments["model"], checkpoint=job.checkpoint, progress=True)
    return model.fit(Sites(**arguments["table"]))._record


def _levels(pairs: list[str]) -> dict[str, str]:
    levels = {}
    for pair in pairs:
        column, _, level = (part.strip() for part in pair.partition("="))
        if not (column and level):
            raise SettingError(f"--reference takes COLUMN=LEVEL, not {pair!r}")
        levels[column] = level
    return levels
