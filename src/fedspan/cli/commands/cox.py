"""`fedspan cox`."""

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
    out: options.Out,
    table: options.Table,
    time: Annotated[
        str | None, typer.Option(help="The column of times to the event, or to censoring.")
    ] = None,
    status: Annotated[
        str | None, typer.Option(help="The column that says whether the event happened.")
    ] = None,
    formula: options.Formula = None,
    positive: options.Positive = None,
    start: Annotated[
        str | None, typer.Option(help="The column of times at which rows begin to be at risk.")
    ] = None,
    strata: Annotated[
        list[str] | None, typer.Option(help="Further strata within sites (comma-separated).")
    ] = None,
    reference: options.Reference = None,
    weight: Annotated[str | None, typer.Option(help="The column of weights.")] = None,
    cluster: options.Cluster = None,
    cov_type: Annotated[
        str, typer.Option(help="Standard errors: classical, robust, or cluster (by site).")
    ] = "classical",
    by_site: options.BySite = None,
    curves: Annotated[
        bool,
        typer.Option("--curves", help="Add survival curves: one of all rows, without --curves-by."),
    ] = False,
    curves_by: Annotated[
        str | None, typer.Option(help="Add a survival curve for each value of this column.")
    ] = None,
    times: Annotated[
        list[str] | None, typer.Option(help="Where to report the curves (comma-separated).")
    ] = None,
    censored: Annotated[
        list[str] | None,
        typer.Option(help="With a third status, those that are censorings (comma-separated)."),
    ] = None,
    time_transform: Annotated[
        str, typer.Option(help="Test proportional hazards against time (identity), or its log.")
    ] = "identity",
    impute: options.Impute = 0,
    impute_cycles: options.ImputeCycles = 5,
    max_rounds: Annotated[int, typer.Option(help="Give up after this many rounds.")] = 50,
    engine: options.Engine = "local",
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Fit a Cox model with a baseline hazard for each site, and survival curves."""
    from fedspan.cli import job

    roles = {"time": time, "start": start, "weight": weight, "cluster": cluster}
    for number, name in enumerate(options.split_names(strata), 1):
        roles["strata" if number == 1 else f"strata {number}"] = name
    try:
        grid = [float(text) for text in options.split_names(times)]
    except ValueError:
        raise SettingError(f"--times takes numbers such as 30,60,90, not {times}") from None
    arguments = {
        "table": table.arguments(data, status)
        | {"roles": {role: name for role, name in roles.items() if name}},
        "model": {
            "formula": formula,
            "positive": positive,
            "reference": options.reference_levels(reference),
            "cov_type": cov_type,
            "by_site": by_site,
            "curves": curves_by or curves or bool(grid or censored),
            "times": grid or None,
            "censored": options.split_names(censored) or None,
            "time_transform": time_transform,
            "impute": impute,
            "impute_cycles": impute_cycles,
            "random_state": seed,
            "max_rounds": max_rounds,
            "engine": engine,
        },
    }
    job.start("cox", arguments, out, overwrite, as_json)


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    from fedspan.data.sites import Sites
    from fedspan.models.cox.estimator import FederatedCox

    model = FederatedCox(**arguments["model"], checkpoint=job.checkpoint, progress=True)
    return model.fit(Sites(**arguments["table"]))._record
