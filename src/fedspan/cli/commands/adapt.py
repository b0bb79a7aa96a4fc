"""`fedspan adapt`."""

from typing import Annotated

import typer

from fedspan.cli.flags import grouped
from fedspan.cli.job import Job
from fedspan.cli.output import print_result
from fedspan.cli.saved import ModelAndTable
from fedspan.core.errors import SettingError
from fedspan.report.blocks import counted

Target = Annotated[
    str | None, typer.Option(help="The target column; by default the one used in fitting.")
]


@grouped(without=["family"])
def command(*, given: ModelAndTable, target: Target = None, job: Job) -> None:
    """Fit the heads of new sites from their rows. The shared part does not move."""
    from fedspan.core.runfolder import check_writable
    from fedspan.core.studyfolder import StudyRecord
    from fedspan.study.report import write_reports

    check_writable(job.out, job.overwrite)
    model, rows = given.open()
    target = target or (model._record.training["columns"] or {}).get("target")
    if target is None:
        raise SettingError(f"{given.run} does not say which column is the target: give --target")
    y = rows.column(target)
    adapted = model._adapt_table(rows.frame, y, rows.sites, rows.describe_row, str(given.data))
    model.save(job.out, job.overwrite)
    write_reports(StudyRecord.of_run(model._record), job.out)
    used = sum(adapted.values())
    text = f"Adapted {counted(len(adapted), 'site')} from {counted(used, 'row')}"
    text += f", and wrote {job.out}."
    if dropped := len(y) - used:
        text += f" Dropped {counted(dropped, 'row')} that it could not use."
    print_result(
        job.as_json, {"sites": adapted, "dropped_rows": dropped, "run": str(job.out)}, text
    )
