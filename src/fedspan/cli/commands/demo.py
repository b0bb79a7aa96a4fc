"""`fedspan demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedspan.cli import options
from fedspan.cli.output import notify

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.core.runfolder import RunRecord


def command(
    out: options.Out = Path("fedspan-demo"),
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Train on handwritten digits spread over unlike sites. Needs no download."""
    from fedspan.cli import job

    job.start("demo", {"seed": seed}, out, overwrite, as_json)


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    from fedspan.data.sites import Sites
    from fedspan.data.tables import write_table
    from fedspan.estimators.personal import PersonalizedClassifier
    from fedspan.experiments.demo import SITES, demo_table

    table = job.out / "digits.csv"
    write_table(demo_table(arguments["seed"]), table)
    notify(f"Odd or even? Handwritten digits at {SITES} sites that each see a few kinds: {table}")
    model = PersonalizedClassifier(
        holdout=0.25, random_state=arguments["seed"], checkpoint=job.checkpoint, progress=True
    )
    return model.fit(Sites(table, site="site", target="parity"))._record
