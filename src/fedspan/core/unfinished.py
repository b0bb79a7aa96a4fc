"""The subfolder in which a command keeps a run that it has started and not finished."""

import shutil
from contextlib import suppress
from pathlib import Path

from fedspan.core import provenance
from fedspan.core.errors import RunFolderError
from fedspan.core.runfolder import UNFINISHED
from fedspan.core.storage import files_in, plain_json, read_versioned, when_released, write_json
from fedspan.core.types import Json

FORMAT_VERSION = 1
JOB = "job.json"
_DISCARDED = f".{UNFINISHED}-discarded"


def read_job(out: Path) -> dict[str, Json] | None:
    """The note of the command that left an unfinished run here, if one did."""
    path = out / UNFINISHED / JOB
    if not path.exists():
        return None
    stored = read_versioned(path, FORMAT_VERSION)
    if (job := _without_password(stored)) != stored:  # an earlier release kept it
        with suppress(OSError):
            write_json(path, job)
    return job


def write_job(out: Path, job: dict[str, Json]) -> None:
    write_json(out / UNFINISHED / JOB, _without_password(job))


def _without_password(job: dict[str, Json]) -> dict[str, Json]:
    """The note less any password in the address of a study's folder."""
    if job.get("command") != "deploy":
        return job
    if exchange := job.get("with", {}).get("exchange"):
        job = job | {"with": job["with"] | {"exchange": provenance.without_password(exchange)}}
    if typed := job.get("typed"):
        job = job | {"typed": provenance.without_password(typed)}
    return job


def begin_job(out: Path, command: str, arguments: dict[str, Json]) -> dict[str, Json]:
    """Replace any unfinished run by the note of a new one."""
    discard(out)
    (out / UNFINISHED).mkdir()
    job = {"format_version": FORMAT_VERSION, "command": command, "with": plain_json(arguments)}
    write_job(out, job := job | {"typed": provenance.current()["command"]})
    return job


def resuming(out: Path) -> str:
    """The command that goes on with the run, to paste into a shell."""
    return provenance.command_line(["resume", str(out)])


def check_is_ours(out: Path) -> None:
    """Refuse a user's own folder in the place of the checkpoint, which a new job would delete."""
    folder = out / UNFINISHED
    if not folder.exists() or (folder / JOB).exists():
        return
    if not folder.is_dir() or any(not path.name.startswith(JOB) for path in files_in(folder)):
        raise RunFolderError(
            f"{folder} was not left by a fedspan command, and a run needs that name: choose "
            "another --out"
        )


def discard(out: Path) -> None:
    """Delete an unfinished run. It is renamed first, so that a kill cannot leave half of it."""
    shutil.rmtree(out / _DISCARDED, ignore_errors=True)
    with suppress(FileNotFoundError):
        when_released((out / UNFINISHED).rename, out / _DISCARDED)
    shutil.rmtree(out / _DISCARDED, ignore_errors=True)
