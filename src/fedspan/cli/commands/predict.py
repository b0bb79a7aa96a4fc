"""`fedspan predict`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedspan.cli import options
from fedspan.cli.flags import grouped
from fedspan.cli.output import print_result
from fedspan.cli.saved import ModelAndTable
from fedspan.core.errors import DataError, SettingError


@grouped()
def command(
    given: ModelAndTable,
    out: Annotated[Path, typer.Option(help="The table to write: CSV, TSV, xlsx or Parquet.")],
    interval: Annotated[
        float | None,
        typer.Option(help="Add `lower` and `upper` bounds at this level, such as 0.9."),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Copy a table with a `prediction` column added."""
    from fedspan.cli.rows import column_names
    from fedspan.core.storage import check_replaceable
    from fedspan.data.tables import write_table

    data = given.data
    if out.exists() and data.exists() and out.samefile(data):
        raise SettingError(f"--out would replace the input {data}: choose another file")
    model, rows = given.open()
    predict = model._predict_columns
    if interval is not None:
        if model._record.kind != "PersonalizedRegressor":
            raise SettingError(
                f"--interval is for a personalised model of a number, not a {model._record.kind}"
            )
        predict = partial(model._interval_columns, level=interval)
    added = predict(rows.frame, rows.sites, rows.describe_row, str(data))
    if taken := [name for name in added if name in rows.table.cells.columns]:
        raise DataError(f"{data} already has a column {taken[0]!r}: rename or remove it")
    own, new = list(rows.table.cells.columns), list(added)
    check_replaceable(out, overwrite, lambda path: _is_prediction(column_names(path), own, new))
    write_table(rows.table.cells.assign(**added), out, like=rows.table)
    text = f"Wrote {len(rows.frame):,} rows to {out}, adding {', '.join(new)}."
    print_result(as_json, {"rows": len(rows.frame), "columns": new, "out": str(out)}, text)


def _is_prediction(found: list[str], own: list[str], added: list[str]) -> bool:
    """Whether a table has these columns added, or is the same input with another model's."""
    return found[-len(added) :] == added or found[: len(own) + 1] == [*own, added[0]]
