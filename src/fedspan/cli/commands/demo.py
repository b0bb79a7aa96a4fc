"""`fedspan demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options
from fedspan.cli.output import notify

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.core.runfolder import RunRecord


def command(
    out: options.Out = Path("fedspan-demo"),
    linear: Annotated[
        bool, typer.Option("--linear", help="Fit a linear model to handwritten digits instead.")
    ] = False,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Train on made-up patients at unlike clinics. Needs no download."""
    from fedspan.cli import job

    job.start("demo", {"seed": seed, "nonlinear": not linear}, out, overwrite, as_json)


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    from fedspan.data.sites import Sites
    from fedspan.data.tables import write_table
    from fedspan.estimators.personal import PersonalizedClassifier, PersonalizedRegressor
    from fedspan.experiments.demo import CLINICS, SITES, clinic_table, digit_table

    seed = arguments["seed"]
    kind: type[PersonalizedClassifier | PersonalizedRegressor]
    if nonlinear := arguments.get("nonlinear", False):
        kind, target, table = PersonalizedRegressor, "pressure_fall", job.out / "clinics.csv"
        about = f"How far will blood pressure fall? Made-up patients at {CLINICS} clinics"
    else:
        kind, target, table = PersonalizedClassifier, "parity", job.out / "digits.csv"
        about = f"Odd or even? Handwritten digits at {SITES} sites that each see a few kinds"
    write_table((clinic_table if nonlinear else digit_table)(seed), table)
    notify(f"{about}: {table}")
    model = kind(
        nonlinear=nonlinear,
        holdout=0.25,
        random_state=seed,
        checkpoint=job.checkpoint,
        progress=True,
    )
    return model.fit(Sites(table, site="site", target=target))._record
