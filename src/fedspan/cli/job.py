"""The life of a training command: noted in its run folder first, so that it can be resumed."""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from fedspan import report
from fedspan.cli import commands
from fedspan.cli.output import notify, print_blocks, print_json
from fedspan.core import provenance
from fedspan.core.errors import DataError, RunFolderError, SettingError
from fedspan.core.runfolder import (
    MANIFEST,
    UNFINISHED,
    RunRecord,
    check_writable,
    read_run,
    write_run,
)
from fedspan.core.storage import locked, plain_json, read_versioned, write_json
from fedspan.report.html import REPORT, write_html

FORMAT_VERSION = 1
#: Bad input that shows sooner than this leaves nothing behind. Later, the checkpoint is kept.
WORTH_KEEPING_SECONDS = 120
_JOB = "job.json"
_DISCARDED = f".{UNFINISHED}-discarded"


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
    _check_checkpoint_is_ours(out / UNFINISHED)
    created = not out.exists()
    note = plain_json({"format_version": FORMAT_VERSION, "command": command, "with": arguments})
    note["typed"] = provenance.current()["command"]
    with locked(out):
        if (out / UNFINISHED / _JOB).exists() and not overwrite:
            raise RunFolderError(
                f"{out} holds an unfinished run: finish it with `fedspan resume {out}`, or "
                "replace it with --overwrite"
            )
        _discard_checkpoint(out)
        (out / UNFINISHED).mkdir()
        write_json(out / UNFINISHED / _JOB, note)
        started = time.monotonic()
        try:
            _complete(note, out, as_json)
        except (DataError, SettingError):
            if time.monotonic() - started > WORTH_KEEPING_SECONDS:
                raise
            _discard_checkpoint(out)
            if created:
                shutil.rmtree(out, ignore_errors=True)
            raise


def resume(out: Path, as_json: bool) -> None:
    if not (out / UNFINISHED / _JOB).exists():
        if (out / MANIFEST).exists():
            notify(f"{out} is already finished.")
            return show(read_run(out), out, as_json)
        raise RunFolderError(f"{out} holds no unfinished run: start the command again")
    with locked(out):
        return _complete(read_versioned(out / UNFINISHED / _JOB, FORMAT_VERSION), out, as_json)


def show(record: RunRecord, out: Path, as_json: bool, html: Path | None = None) -> None:
    html = html or out / REPORT
    if as_json:
        print_json(report.summary(record) | {"run": str(out), "report": str(html)})
    else:
        page = report.page(record)
        print_blocks(page.verdict, *page.lead, f"Report: {html}")


def _complete(note: dict[str, Any], out: Path, as_json: bool) -> None:
    if note.get("command") not in [module.name for module in iter_modules(commands.__path__)]:
        raise RunFolderError(f"{out / UNFINISHED / _JOB} names no command of this fedspan")
    try:
        execute = import_module(f"{commands.__name__}.{note['command']}").execute
        with provenance.running(note.get("typed") or provenance.current()["command"]):
            record = execute(note["with"], Job(out))
        write_run(out, record, overwrite=True)
        write_html(report.page(record), out / REPORT)
    except KeyboardInterrupt:
        notify(f"Interrupted. Go on with: fedspan resume {out}")
        raise SystemExit(130) from None
    _discard_checkpoint(out)
    show(record, out, as_json)


def _check_checkpoint_is_ours(folder: Path) -> None:
    """A folder of the user's may have the same name, and starting a job would delete it."""
    if not folder.exists() or (folder / _JOB).exists():
        return
    if not folder.is_dir() or any(not path.name.startswith(_JOB) for path in folder.iterdir()):
        raise RunFolderError(
            f"{folder} was not left by a fedspan command, and a run needs that name: choose "
            "another --out"
        )


def _discard_checkpoint(out: Path) -> None:
    """Rename first, so that a kill cannot leave half a checkpoint."""
    shutil.rmtree(out / _DISCARDED, ignore_errors=True)
    with suppress(FileNotFoundError):
        (out / UNFINISHED).rename(out / _DISCARDED)
    shutil.rmtree(out / _DISCARDED, ignore_errors=True)
