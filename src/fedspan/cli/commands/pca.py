"""`fedspan pca`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.algorithms.defaults import LOCAL_STEPS
from fedspan.cli import options, projection
from fedspan.core.errors import SettingError

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.core.runfolder import RunRecord


@options.grouped(without=["categorical"])
def command(
    data: options.Data,
    out: options.Out,
    table: options.Table,
    components: Annotated[
        str,
        typer.Option(
            "--components",
            "--n-components",
            "-k",
            help="How many to keep: a count, a share of the variance such as 0.9, or all.",
        ),
    ] = "2",
    scale: Annotated[
        bool, typer.Option("--scale", help="Give every column unit variance first.")
    ] = False,
    whiten: Annotated[
        bool, typer.Option("--whiten", help="Give the scores unit variance.")
    ] = False,
    solver: Annotated[str, typer.Option(help="auto, covariance, krylov or projected.")] = "auto",
    local_steps: projection.LocalSteps = LOCAL_STEPS,
    batch_size: projection.BatchSize = None,
    step: projection.Step = None,
    server_step: projection.ServerStep = None,
    participation: projection.Participation = 1.0,
    max_rounds: projection.MaxRounds = 1000,
    tol: projection.Tolerance = 1e-8,
    seed: options.Seed = 0,
    engine: options.Engine = "local",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the principal components that pooling would give. Incomplete rows are left out."""
    from fedspan.cli import job

    arguments = {
        "table": table.arguments(data),
        "settings": {
            "n_components": _count_or_share(components),
            "scale": scale,
            "whiten": whiten,
            "solver": solver,
            "local_steps": local_steps,
            "batch_size": batch_size,
            "step": step,
            "server_step": server_step,
            "participation": participation,
            "max_rounds": max_rounds,
            "tol": tol,
            "random_state": seed,
            "engine": engine,
        },
    }
    job.start("pca", arguments, out, overwrite, as_json)


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    from fedspan.data.sites import Sites
    from fedspan.models.pca.estimator import FederatedPCA

    model = FederatedPCA(**arguments["settings"], checkpoint=job.checkpoint, progress=True)
    return model.fit(Sites(**arguments["table"], complete=True))._record


def _count_or_share(text: str) -> int | float | None:
    if text == "all":
        return None
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise SettingError(f"--components must be a count, a share or all, not {text!r}") from None
