"""`fedspan study`."""

from pathlib import Path
from typing import Annotated

import typer

from fedspan.cli import options, studies


@options.grouped()
def command(
    plan: studies.StudyFile,
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The folder for the report and each analysis's run.")],
    reading: options.Reading,
    engine: options.Engine = "local",
    min_rows: studies.MinRows = studies.MIN_ROWS,
    min_level_count: studies.MinLevelCount = studies.MIN_LEVEL_COUNT,
    strict: studies.Strict = False,
    allow: studies.Allow = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Run a plan of analyses on files that you hold, as real sites would run it."""
    from fedspan.study.api import Study

    result = Study(plan).run(
        data,
        out,
        engine=engine,
        min_rows=min_rows,
        min_level_count=min_level_count,
        strict=strict,
        allow=allow or (),
        overwrite=overwrite,
        progress=True,
        **reading.given(),
    )
    studies.show(result._record, out, as_json)
