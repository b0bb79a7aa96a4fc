"""`fedspan complete`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedspan.cli.flags import grouped
from fedspan.cli.job import Job
from fedspan.cli.options import Table
from fedspan.core.settings import setting
from fedspan.models.completion.settings import CompletionSettings


@dataclass(frozen=True)
class Ratings:
    user: str = setting("user", "The column that names the user.")
    item: str = setting("item", "The column that names the item.")
    rating: str = setting("rating", "The column of ratings.", flag="--rating --target")
    items: Path | None = setting(
        None, "A table whose item column is the catalogue; else sites send their ids."
    )
    test: Path | None = setting(None, "Score the model on this table.")


@grouped(without=["features", "drop", "categorical", "derive", "codebook", "mapping"])
def command(table: Table, own: Ratings, settings: CompletionSettings, job: Job) -> None:
    """Learn to predict ratings from (user, item, rating) rows. Users stay at their sites.

    The site column may be the user's.
    """
    from fedspan.data.columns import find_column
    from fedspan.data.tables import Dialect, read_table

    if own.items:
        cells = read_table(own.items, Dialect(**table.given())).cells
        settings.items = list(cells[find_column(cells.columns, own.item, str(own.items))])
    ratings = table.arguments(own.rating) | {"features": [own.user, own.item]}
    test = own.test and str(own.test.absolute())
    job.start("complete", table=ratings, test=test, settings=vars(settings))


def execute(arguments: dict[str, Any], job: Job) -> Any:
    from fedspan.cli.rows import check_test_ratings, read_rows
    from fedspan.data.sites import Sites

    sites, test = Sites(**arguments["table"]), arguments["test"]
    if test:
        check_test_ratings(Path(test), sites)
    model = job.fit("MatrixCompletion", arguments)
    if test:
        rows = read_rows(Path(test), model._record, sites.dialect, select=True)
        y = rows.column(arguments["table"]["target"])
        model._score_table(rows.frame, y, rows.sites, rows.describe_row, test)
    return model._record
