"""`fedspan fit`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options
from fedspan.core.errors import SettingError

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.core.runfolder import RunRecord

HOLDOUT = 0.25


class Task(StrEnum):
    auto = "auto"
    regression = "regression"
    classification = "classification"


@options.grouped()
def command(
    data: options.Data,
    target: options.Target,
    out: options.Out,
    table: options.Table,
    task: Annotated[
        Task, typer.Option(help="Auto: classes if the target is text or has two values.")
    ] = Task.auto,
    test: Annotated[
        list[Path] | None,
        typer.Option(help="Score on this table, and hold no rows out. Repeatable."),
    ] = None,
    holdout: Annotated[
        float, typer.Option(help="The share of each site's rows to score on; 0 skips scoring.")
    ] = HOLDOUT,
    linear: Annotated[
        bool, typer.Option("--linear", help="Fit no curves or interactions.")
    ] = False,
    validate: Annotated[
        str | None, typer.Option(help="leave-site-out: also score each site as if it were new.")
    ] = None,
    rank: Annotated[str, typer.Option(help="The number of shared directions, or auto.")] = "auto",
    max_rounds: Annotated[int, typer.Option(help="The most rounds for one fit.")] = 85,
    seed: options.Seed = 0,
    engine: options.Engine = "local",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Fit a model for every site, and see whether joining beat training alone."""
    from fedspan.cli import job

    if test and holdout not in (0, HOLDOUT):
        raise SettingError("give --test or --holdout, not both: with --test no rows are held out")
    arguments = {
        "table": table.arguments(data, target),
        "task": task.value,
        "test": [str(path.absolute()) for path in test or []],
        "settings": {
            "rank": int(rank) if rank.isdecimal() else rank,
            "nonlinear": not linear,
            "validate": validate,
            "holdout": None if test else holdout or None,
            "baselines": bool(test),
            "max_rounds": max_rounds,
            "random_state": seed,
            "engine": engine,
        },
    }
    job.start("fit", arguments, out, overwrite, as_json)


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    from fedspan.cli.rows import check_test_files, read_test_rows
    from fedspan.data.sites import Sites
    from fedspan.models.personal.estimator import PersonalizedClassifier, PersonalizedRegressor
    from fedspan.models.personal.task import has_classes

    sites = Sites(**arguments["table"])
    check_test_files(arguments["test"], sites)
    task = arguments["task"]
    classes = has_classes(sites) if task == "auto" else task == "classification"
    kind = PersonalizedClassifier if classes else PersonalizedRegressor
    model = kind(**arguments["settings"], checkpoint=job.checkpoint, progress=True).fit(sites)
    if arguments["test"]:
        model._compare_table(*read_test_rows(arguments["test"], model._record, sites.dialect))
    return model._record
