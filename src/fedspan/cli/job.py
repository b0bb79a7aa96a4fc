"""The life of a training command: noted in its run folder first, so that it can be resumed."""

import shutil
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from fedspan import report
from fedspan.cli import commands, studies
from fedspan.cli.output import notify, print_blocks, print_json
from fedspan.core import provenance, unfinished
from fedspan.core.errors import DataError, RunFolderError, SettingError
from fedspan.core.runfolder import (
    MANIFEST,
    REPORT,
    UNFINISHED,
    RunRecord,
    check_writable,
    write_run,
)
from fedspan.core.storage import locked
from fedspan.core.studyfolder import is_study, read_study
from fedspan.report.html import write_html

#: Bad input that shows sooner than this leaves nothing behind. Later, the checkpoint is kept.
WORTH_KEEPING_SECONDS = 120


@dataclass(frozen=True)
class Job:
    out: Path

    @property
    def checkpoint(self) -> Path:
        """The folder for the estimator's `checkpoint`, which is deleted when the job ends."""
        return self.out / UNFINISHED / "fit"


def start(
    command: str, arguments: dict[str, Any], out: Path, overwrite: bool, as_json: bool
) -> None:
    """Run a command's `execute`. An earlier run stays whole until the new one replaces it."""
    check_writable(out, overwrite)
    unfinished.check_is_ours(out)
    created = not out.exists()
    with locked(out):
        if unfinished.read_job(out) and not overwrite:
            raise RunFolderError(
                f"{out} holds an unfinished run: finish it with `{unfinished.resuming(out)}`, or "
                "replace it with --overwrite"
            )
        note = unfinished.begin_job(out, command, arguments)
        started = time.monotonic()
        try:
            _complete(note, out, as_json)
        except (DataError, SettingError):
            if time.monotonic() - started > WORTH_KEEPING_SECONDS:
                raise
            unfinished.discard(out)
            if created:
                shutil.rmtree(out, ignore_errors=True)
            raise


def resume(out: Path, as_json: bool) -> None:
    if (note := unfinished.read_job(out)) is None:
        if not (is_study(out) or (out / MANIFEST).exists()):
            raise RunFolderError(f"{out} holds no unfinished run: start the command again")
        notify(f"{out} is already finished.")
        return studies.show(read_study(out), out, as_json)
    if note.get("command") == "deploy":  # a study has its own way to go on
        from fedspan.cli.commands import deploy

        return deploy.resume(note["with"], out, as_json)
    with locked(out):
        return _complete(note, out, as_json)


def show(record: RunRecord, out: Path, as_json: bool) -> None:
    html = out / REPORT
    if as_json:
        print_json(report.summary(record) | {"run": str(out), "report": str(html)})
    else:
        page = report.page(record)
        print_blocks(page.verdict, *page.lead, f"Report: {html}")


def _complete(note: dict[str, Any], out: Path, as_json: bool) -> None:
    try:
        execute = _module(note, out).execute
        with provenance.running(note.get("typed") or provenance.current()["command"]):
            record = execute(note["with"], Job(out))
        write_run(out, record, overwrite=True)
        write_html(report.page(record), out / REPORT)
    except KeyboardInterrupt:
        notify(f"Interrupted. Go on with: {unfinished.resuming(out)}")
        raise SystemExit(130) from None
    unfinished.discard(out)
    show(record, out, as_json)


def _module(note: dict[str, Any], out: Path) -> ModuleType:
    if note.get("command") not in [module.name for module in iter_modules(commands.__path__)]:
        raise RunFolderError(f"{out / UNFINISHED} names no command of this fedspan")
    return import_module(f"{commands.__name__}.{note['command']}")
