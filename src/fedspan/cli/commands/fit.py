"""`fedspan fit`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fedspan.cli.flags import grouped
from fedspan.cli.job import Job
from fedspan.cli.options import Table
from fedspan.core.errors import SettingError
from fedspan.models.personal.settings import PersonalSettings

HOLDOUT = 0.25


class Task(StrEnum):
    auto = "auto"
    regression = "regression"
    classification = "classification"


@grouped(without=["nonlinear", "baselines"])
def command(
    *,
    table: Table,
    target: Annotated[str, typer.Option(help="The column to predict.")],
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
    settings: PersonalSettings,
    job: Job,
) -> None:
    """Fit a model for every site, and see whether joining beat training alone."""
    if test and holdout not in (0, HOLDOUT):
        raise SettingError("give --test or --holdout, not both: with --test no rows are held out")
    settings.nonlinear, settings.baselines = not linear, bool(test)
    settings.holdout = None if test else holdout or None
    tests = [str(path.absolute()) for path in test or []]
    job.start("fit", table=table.arguments(target), task=task, test=tests, settings=vars(settings))


def execute(arguments: dict[str, Any], job: Job) -> Any:
    from fedspan.cli.rows import check_test_files, read_test_rows
    from fedspan.data.sites import Sites
    from fedspan.models.personal.task import has_classes

    sites, task = Sites(**arguments["table"]), arguments["task"]
    check_test_files(arguments["test"], sites)
    classes = has_classes(sites) if task == Task.auto else task == Task.classification
    model = job.fit("PersonalizedClassifier" if classes else "PersonalizedRegressor", arguments)
    if arguments["test"]:
        model._compare_table(*read_test_rows(arguments["test"], model._record, sites.dialect))
    return model._record
