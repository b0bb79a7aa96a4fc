"""`fedspan recommend`."""

from pathlib import Path
from typing import Annotated

import typer

from fedspan.cli import options
from fedspan.cli.output import print_blocks, print_json
from fedspan.core.errors import SettingError
from fedspan.report.blocks import Table, counted

_MAX_SHOWN = 100


def command(
    run: options.Run,
    user: Annotated[
        list[str] | None, typer.Option(help="A user's id; repeatable. By default every user.")
    ] = None,
    top: Annotated[int, typer.Option("--top", "-n", help="How many items for each user.")] = 10,
    site_name: Annotated[
        str | None, typer.Option(help="The users' site, if their ids recur at several.")
    ] = None,
    include_rated: Annotated[
        bool, typer.Option("--include-rated", help="Also offer items that the user has rated.")
    ] = False,
    out: Annotated[Path | None, typer.Option(help="A table to write: CSV, TSV or Parquet.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """List the items that users would rate highest, from a run of `fedspan complete`."""
    from fedspan.cli.rows import column_names
    from fedspan.core.storage import check_replaceable
    from fedspan.data import cells
    from fedspan.data.tables import write_table
    from fedspan.estimators.loading import load
    from fedspan.models.completion.estimator import MatrixCompletion

    model = load(run)
    if not isinstance(model, MatrixCompletion):
        raise SettingError(f"{run} holds a {type(model).__name__}, which does not recommend")
    if user:
        table = model.recommend(user, top, site_name, not include_rated)
    else:
        (site,) = cells.identifiers([site_name], set(model.user_sites_))
        held = slice(None) if site_name is None else model.user_sites_ == site
        if not len(users := model.user_ids_[held]):
            at = (
                "; they are in the sites' own run folders" if site_name is None else " at that site"
            )
            raise SettingError(f"{run} holds no users{at}")
        table = model.recommend(users, top, model.user_sites_[held], not include_rated)

    if out is not None:
        check_replaceable(out, overwrite, lambda path: column_names(path) == list(table.columns))
        write_table(table, out)
    if as_json:
        listed = {"recommendations": table.to_dict("records")}
        print_json({"rows": len(table)} | (listed if out is None else {"out": str(out)}))
    elif out is not None:
        print_blocks(f"Wrote {counted(len(table), 'recommendation')} to {out}.")
    else:
        shown = table.head(_MAX_SHOWN).astype({"user": str, "item": str})
        print_blocks(Table(list(table.columns), shown.to_numpy(object).tolist()))
        if len(table) > _MAX_SHOWN:
            print_blocks(f"... and {len(table) - _MAX_SHOWN:,} more rows: write them with --out.")
