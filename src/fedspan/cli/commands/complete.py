"""`fedspan complete`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.algorithms.defaults import LOCAL_STEPS
from fedspan.cli import options, projection
from fedspan.core.errors import DataError, SettingError

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.core.runfolder import RunRecord
    from fedspan.data.tables import Dialect


@options.grouped(without=["site", "features", "drop", "categorical", "codebook", "mapping"])
def command(
    data: options.Data,
    out: options.Out,
    table: options.Table,
    user: Annotated[str, typer.Option(help="The column that names the user.")] = "user",
    item: Annotated[str, typer.Option(help="The column that names the item.")] = "item",
    rating: Annotated[
        str, typer.Option("--rating", "--target", help="The column of ratings.")
    ] = "rating",
    site: Annotated[
        str | None,
        typer.Option(
            help="The site column, which may be the user's. Without it, a file is a site."
        ),
    ] = None,
    items: Annotated[
        Path | None,
        typer.Option(help="A table whose item column is the catalogue; else sites send their ids."),
    ] = None,
    test: Annotated[Path | None, typer.Option(help="Score the model on this table.")] = None,
    rank: Annotated[int, typer.Option(help="The most factors.")] = 10,
    biases: Annotated[bool, typer.Option(help="Fit a bias for each user and item.")] = True,
    ridge: Annotated[str, typer.Option(help="A fixed penalty, or auto to learn it.")] = "auto",
    bounds: Annotated[
        str | None, typer.Option(help="Clip predictions to LOW,HIGH, such as 1,5.")
    ] = None,
    solver: Annotated[str, typer.Option(help="auto, als or projected.")] = "auto",
    local_steps: projection.LocalSteps = LOCAL_STEPS,
    batch_size: projection.BatchSize = None,
    step: projection.Step = None,
    server_step: projection.ServerStep = None,
    participation: projection.Participation = 1.0,
    max_rounds: projection.MaxRounds = 300,
    tol: projection.Tolerance = 5e-3,
    seed: options.Seed = 0,
    engine: options.Engine = "local",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Learn to predict ratings from (user, item, rating) rows. Users stay at their sites."""
    from fedspan.cli import job

    arguments = {
        "table": table.arguments(data, rating) | {"site": site, "features": [user, item]},
        "test": test and str(test.absolute()),
        "settings": {
            "rank": rank,
            "biases": biases,
            "ridge": ridge if ridge == "auto" else _number("--ridge", ridge),
            "items": items and _read_catalogue(items, item, table),
            "bounds": bounds and [_number("--bounds", x) for x in bounds.split(",")],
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
    job.start("complete", arguments, out, overwrite, as_json)


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    from fedspan.cli.rows import read_rows
    from fedspan.data.columns import find_column
    from fedspan.data.sites import Sites
    from fedspan.models.completion.estimator import MatrixCompletion

    table, test = arguments["table"], arguments["test"]
    sites = Sites(**table)
    if test:
        user, item = table["features"]
        _check_test(Path(test), user, item, table["target"], sites.dialect)
    model = MatrixCompletion(**arguments["settings"], checkpoint=job.checkpoint, progress=True)
    model.fit(sites)
    if test:
        rows = read_rows(Path(test), model._record, sites.dialect, select=True)
        y = rows.frame[find_column(rows.frame.columns, table["target"], test)]
        model._score_table(rows.frame, y, rows.sites, rows.describe_row, test)
    return model._record


def _check_test(path: Path, user: str, item: str, rating: str, dialect: "Dialect") -> None:
    """Refuse a faulty test file before the fit, and not after it."""
    import numpy as np

    from fedspan.cli.rows import NewRows
    from fedspan.data.columns import find_column
    from fedspan.data.ratings import read_ids
    from fedspan.data.reading import number_column
    from fedspan.data.tables import read_table

    table = read_table(path, dialect)
    user, item, rating = (
        find_column(table.cells.columns, n, str(path)) for n in (user, item, rating)
    )
    rows = NewRows(table, table.typed(keep_text=[user, item]), None)
    read_ids(rows.frame[user], "user", rows.describe_row)
    read_ids(rows.frame[item], "item", rows.describe_row)
    if np.isnan(number_column(rows.frame[rating], rows.describe_row)).all():
        raise DataError(f"{path} has no ratings to score on")


def _read_catalogue(path: Path, item: str, reading: options.Reading) -> list[str]:
    from fedspan.data.columns import find_column
    from fedspan.data.tables import Dialect, read_table

    cells = read_table(path, Dialect(**reading.given())).cells
    return list(cells[find_column(cells.columns, item, str(path))])


def _number(option: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise SettingError(f"{option} needs a number, not {text!r}") from None
