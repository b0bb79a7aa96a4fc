"""`fedspan report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedspan.cli import options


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
    write_html(report.page(record), path)
    show(record, run, as_json, path)
