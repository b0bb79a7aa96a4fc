"""`fedspan describe`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options
from fedspan.cli.output import notify

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.core.runfolder import RunRecord


@options.grouped()
def command(
    data: options.Data,
    out: options.Out,
    table: options.Table,
    by: Annotated[
        str | None, typer.Option(help="The column whose levels are the table's groups.")
    ] = None,
    weight: Annotated[str | None, typer.Option(help="The column of weights.")] = None,
    min_level_count: Annotated[
        int, typer.Option(help="Hide cells of fewer rows, and any that would give them away.")
    ] = 5,
    engine: options.Engine = "local",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Make the Table 1 of a paper, overall, by group and by site, and draft a codebook."""
    from fedspan.cli import job

    arguments = {
        "table": table.arguments(data, by) | {"roles": {"weight": weight} if weight else {}},
        "settings": {"min_level_count": min_level_count, "engine": engine},
    }
    job.start("describe", arguments, out, overwrite, as_json)


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    import json

    from fedspan.core.storage import write_atomically
    from fedspan.data.sites import Sites
    from fedspan.models.summary.estimator import FederatedSummary

    model = FederatedSummary(**arguments["settings"], checkpoint=job.checkpoint)
    model.fit(source := Sites(**arguments["table"]))
    # One that is already there may have been edited.
    if source.codebook is None and not (draft := job.out / "codebook.json").exists():
        write_atomically(draft, json.dumps(model.codebook_, indent=2, ensure_ascii=False).encode())
        notify(f"Drafted a codebook: {draft}")
    return model._record
