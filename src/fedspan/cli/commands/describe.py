"""`fedspan describe`."""

import json
from typing import Annotated, Any

import typer

from fedspan.cli.flags import grouped
from fedspan.cli.job import Job
from fedspan.cli.options import Table, Weight
from fedspan.cli.output import notify
from fedspan.models.summary.settings import SummarySettings

By = Annotated[str | None, typer.Option(help="The column whose levels are the table's groups.")]


@grouped(without=["random_state"])
def command(
    *, table: Table, by: By = None, weight: Weight = None, settings: SummarySettings, job: Job
) -> None:
    """Make the Table 1 of a paper, overall, by group and by site, and draft a codebook."""
    job.start("describe", table=table.arguments(by, weight=weight), settings=vars(settings))


def execute(arguments: dict[str, Any], job: Job) -> Any:
    from fedspan.core.storage import write_atomically

    model, draft = job.fit("FederatedSummary", arguments), job.out / "codebook.json"
    # One that is already there may have been edited.
    if arguments["table"]["codebook"] is None and not draft.exists():
        write_atomically(draft, json.dumps(model.codebook_, indent=2, ensure_ascii=False).encode())
        notify(f"Drafted a codebook: {draft}")
    return model._record
