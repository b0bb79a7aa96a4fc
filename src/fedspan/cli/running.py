"""The life of a training command: noted in its run folder first, so that it can be resumed."""

import shutil
import time
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from fedspan import report
from fedspan.cli import commands
from fedspan.cli.job import Job
from fedspan.cli.output import notify, print_blocks, print_json, print_study
from fedspan.core import provenance, unfinished
from fedspan.core.errors import DataError, RunFolderError, SettingError
from fedspan.core.runfolder import MANIFEST, REPORT, UNFINISHED, check_writable, write_run
from fedspan.core.storage import locked
from fedspan.core.studyfolder import is_study, read_study
from fedspan.report.html import write_html

#: Bad input that shows sooner than this leaves nothing behind. Later, the checkpoint is kept.
WORTH_KEEPING_SECONDS = 120


def start(command: str, arguments: dict[str, Any], job: Job) -> None:
    """Run a command's `execute`. An earlier run stays whole until the new one replaces it."""
    out = job.out
    check_writable(out, job.overwrite)
    unfinished.check_is_ours(out)
    created = not out.exists()
    with locked(out):
        if unfinished.read_job(out) and not job.overwrite:
            raise RunFolderError(
                f"{out} holds an unfinished run: finish it with `{unfinished.resuming(out)}`, or "
                "replace it with --overwrite"
            )
        note = unfinished.begin_job(out, command, arguments)
        started = time.monotonic()
        try:
            _complete(note, job)
        except (DataError, SettingError):
            if time.monotonic() - started > WORTH_KEEPING_SECONDS:
                raise
            unfinished.discard(out)
            if created:
                shutil.rmtree(out, ignore_errors=True)
            raise


def resume(job: Job) -> None:
    out = job.out
    if (note := unfinished.read_job(out)) is None:
        if not (is_study(out) or (out / MANIFEST).exists()):
            raise RunFolderError(f"{out} holds no unfinished run: start the command again")
        notify(f"{out} is already finished.")
        return print_study(read_study(out), out, job.as_json)
    if note.get("command") == "deploy":  # a study has its own way to go on
        from fedspan.cli.commands import deploy

        return deploy.resume(note["with"], job)
    with locked(out):
        return _complete(note, job)


def _complete(note: dict[str, Any], job: Job) -> None:
    out, html = job.out, job.out / REPORT
    if note.get("command") not in [module.name for module in iter_modules(commands.__path__)]:
        raise RunFolderError(f"{out / UNFINISHED} names no command of this fedspan")
    try:
        execute = import_module(f"{commands.__name__}.{note['command']}").execute
        with provenance.running(note.get("typed") or provenance.current()["command"]):
            record = execute(note["with"], job)
        write_run(out, record, overwrite=True)
        write_html(page := report.page(record), html)
    except KeyboardInterrupt:
        notify(f"Interrupted. Go on with: {unfinished.resuming(out)}")
        raise SystemExit(130) from None
    unfinished.discard(out)
    if job.as_json:
        print_json(report.summary(record) | {"run": str(out), "report": str(html)})
    else:
        print_blocks(page.verdict, *page.lead, f"Report: {html}")
