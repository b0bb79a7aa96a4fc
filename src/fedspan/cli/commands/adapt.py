"""`fedspan adapt`."""

from pathlib import Path
from typing import Annotated

import typer

from fedspan.cli import options
from fedspan.cli.output import print_blocks, print_json
from fedspan.core.errors import SettingError


@options.grouped()
def command(
    run: options.Run,
    data: Annotated[Path, typer.Argument(help="Rows of the new sites, with their targets.")],
    out: options.Out,
    reading: options.Reading,
    site: Annotated[
        str | None, typer.Option(help="The site column; by default the one used in fitting.")
    ] = None,
    site_name: options.SiteName = None,
    module: options.Module = None,
    target: Annotated[
        str | None, typer.Option(help="The target column; by default the one used in fitting.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Fit the heads of new sites from their rows. The shared part does not move."""
    from fedspan import report
    from fedspan.cli.models import load_model
    from fedspan.cli.rows import read_rows
    from fedspan.core.runfolder import REPORT, check_writable
    from fedspan.data.columns import find_column
    from fedspan.data.tables import Dialect
    from fedspan.report.blocks import counted
    from fedspan.report.html import write_html

    check_writable(out, overwrite)
    model = load_model(run, module)
    target = target or (model._record.training["columns"] or {}).get("target")
    if target is None:
        raise SettingError(f"{run} does not say which column is the target: give --target")
    rows = read_rows(data, model._record, Dialect(**reading.given()), site, site_name)
    y = rows.frame[find_column(rows.frame.columns, target, str(data))]
    adapted = model._adapt_table(rows.frame, y, rows.sites, rows.describe_row, str(data))
    model.save(out, overwrite)
    write_html(report.page(model._record), out / REPORT)
    used = sum(adapted.values())
    if as_json:
        print_json({"sites": adapted, "dropped_rows": len(y) - used, "run": str(out)})
    else:
        dropped = f" Dropped {counted(len(y) - used, 'row')} that it could not use."
        print_blocks(
            f"Adapted {counted(len(adapted), 'site')} from {counted(used, 'row')}, "
            f"and wrote {out}.{dropped if used < len(y) else ''}"
        )
