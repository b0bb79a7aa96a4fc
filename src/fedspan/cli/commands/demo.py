"""`fedspan demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedspan.cli import options
from fedspan.cli.job import Job
from fedspan.cli.output import notify, print_study


def command(
    out: options.Out = Path("fedspan-demo"),
    linear: Annotated[
        bool, typer.Option("--linear", help="Fit a linear model to handwritten digits instead.")
    ] = False,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Fit a model for every site, and run a secure study, on made-up patients. No download."""
    Job(out, overwrite, as_json).start("demo", seed=seed, nonlinear=not linear)
    _run_study(out / "study", out / "study-results", as_json)


def execute(arguments: dict[str, Any], job: Job) -> Any:
    from fedspan.experiments.demo import CLINICS, SITES, write_files

    seed, nonlinear = arguments["seed"], arguments.get("nonlinear", False)
    if nonlinear:
        model, target, file = "PersonalizedRegressor", "pressure_fall", job.out / "clinics.csv"
        about = f"How far will blood pressure fall? Made-up patients at {CLINICS} clinics"
    else:
        model, target, file = "PersonalizedClassifier", "parity", job.out / "digits.csv"
        about = f"Odd or even? Handwritten digits at {SITES} sites that each see a few kinds"
    write_files(job.out, seed)
    notify(f"{about}: {file}")
    table = {"paths": file, "site": "site", "target": target}
    settings = {"nonlinear": nonlinear, "holdout": 0.25, "random_state": seed}
    return job.fit(model, {"table": table, "settings": settings})._record


def _run_study(folder: Path, out: Path, quiet: bool) -> None:
    from fedspan.experiments.demo_study import PATIENTS
    from fedspan.study.api import Study

    plan, files = folder / "plan.toml", [folder / f"{site}.csv" for site in PATIENTS]
    notify(f"Does a treatment lower mortality? A study of made-up patients, to edit: {plan}")
    result = Study(plan).run(files, out, overwrite=True, progress=True)
    if not quiet:
        print_study(result._record, out, as_json=False)
