"""`fedspan report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedspan.cli import options
from fedspan.core.errors import SettingError


def command(
    run: options.Run,
    out: Annotated[Path | None, typer.Option(help="The HTML file; by default in the run.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a run's HTML report, and print its summary."""
    from fedspan import report
    from fedspan.cli.job import show
    from fedspan.core.runfolder import read_run
    from fedspan.report.html import REPORT, write_html

    record = read_run(run)
    path = out or run / REPORT
    if path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm")):
        raise SettingError(f"{path} exists and is not an HTML file: choose another --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_html(report.page(record), path)
    show(record, run, as_json, path)
