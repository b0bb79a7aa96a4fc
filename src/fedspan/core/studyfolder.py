"""A finished study on disk: a run folder for each analysis, and a list of them all."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedspan.core import runfolder
from fedspan.core.errors import RunFolderError
from fedspan.core.runfolder import EARLIER, MANIFEST, REPORT, UNFINISHED, RunRecord
from fedspan.core.storage import ArrayStore, locked, read_versioned, write_json
from fedspan.core.types import Json

FORMAT_VERSION = 1
INDEX = "study.json"


@dataclass(frozen=True)
class StudyRecord:
    """Everything that a plan produced."""

    #: Each analysis's model by its name, in the plan's order.
    models: dict[str, str]
    runs: dict[str, RunRecord]
    #: Why each of the other analyses has no run.
    failures: dict[str, str] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)
    #: `sites`, `exchanges`, `fingerprint`, what `Plan.sums` gives, and a site's own name, `site`.
    #: An amended study lists the analyses that it `kept`, and says why any is `outdated`.
    details: dict[str, Json] = field(default_factory=dict)
    #: Whether the study's folder is itself the run folder of its one model.
    single: bool = False
    #: Its editions before each amendment, oldest first. Readers may have seen them too.
    earlier: Sequence["StudyRecord"] = ()

    @classmethod
    def of_run(cls, record: RunRecord) -> "StudyRecord":
        return cls({"main": record.kind}, {"main": record}, single=True)

    def folder_of(self, name: str, out: Path) -> Path:
        return out if self.single else out / name


def is_study(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def check_writable(folder: Path, overwrite: bool) -> None:
    if not is_study(folder):
        return runfolder.check_writable(folder, overwrite)
    if read_versioned(folder / INDEX, FORMAT_VERSION).get("finished") and not overwrite:
        raise RunFolderError(
            f"{folder} already holds a study: choose another folder, or replace it with "
            "--overwrite (overwrite=True in Python)"
        )
    return None


def write_study(folder: Path, study: StudyRecord) -> None:
    """Write a study's runs and index, leaving no result of an earlier study in the folder.

    Call `check_writable` first.
    """
    with locked(folder):
        earlier = _index(folder)["analyses"] if is_study(folder) else []
        for name in (entry["name"] for entry in earlier):
            if (study.single or name not in study.runs) and (folder / name / MANIFEST).exists():
                shutil.rmtree(folder / name)
        if study.single:
            for name in (REPORT, INDEX) if earlier else ():
                (folder / name).unlink(missing_ok=True)
        else:
            _write_index(folder, study, finished=False)
            (folder / MANIFEST).unlink(missing_ok=True)
            ArrayStore(folder).prune([])
        for name, record in study.runs.items():
            runfolder.write_run(study.folder_of(name, folder), record, overwrite=True)
        if not study.single:
            _write_index(folder, study, finished=True)


def read_study(folder: Path) -> StudyRecord:
    """The study in a folder. An ordinary run folder counts as a study of one model."""
    return replace(_read_edition(folder), earlier=earlier_editions(folder))


def earlier_editions(folder: Path) -> list[StudyRecord]:
    """The editions that came before the one in this folder, which may itself be one of them."""
    own = folder.resolve()
    if own in (siblings := _edition_folders(own.parent)):
        return list(map(_read_edition, siblings[: siblings.index(own)]))
    return list(map(_read_edition, _edition_folders(own)))


def set_aside(folder: Path) -> None:
    """Copy the study in a folder, whole or not at all, to be the last of its earlier editions."""
    number = max(map(_number, _edition_folders(folder)), default=0) + 1
    shutil.rmtree(partial := folder / f"{EARLIER}partial", ignore_errors=True)
    others = shutil.ignore_patterns(f"{EARLIER}*", UNFINISHED, ".lock")
    shutil.copytree(folder, partial, ignore=others)
    partial.rename(folder / f"{EARLIER}{number}")


def discard_edition(folder: Path) -> None:
    """Delete the last of the earlier editions. A kill cannot leave half of it."""
    shutil.rmtree(partial := folder / f"{EARLIER}partial", ignore_errors=True)
    shutil.rmtree(_edition_folders(folder)[-1].rename(partial))


def _edition_folders(folder: Path) -> list[Path]:
    found = folder.glob(f"{EARLIER}*")
    return sorted((own for own in found if own.name[len(EARLIER) :].isdecimal()), key=_number)


def _number(edition: Path) -> int:
    return int(edition.name.removeprefix(EARLIER))


def _read_edition(folder: Path) -> StudyRecord:
    if not is_study(folder):
        return StudyRecord.of_run(runfolder.read_run(folder))
    index = _index(folder)
    if not index.get("finished"):
        raise RunFolderError(f"{folder} was not written to its end: run the study again")
    entries = index["analyses"]
    for entry in entries:  # Deleting one analysis's folder must not cost the others.
        if not (entry["error"] or (folder / entry["name"]).exists()):
            entry["error"] = "its result is no longer in the folder"
    return StudyRecord(
        models={entry["name"]: entry["model"] for entry in entries},
        runs={e["name"]: runfolder.read_run(folder / e["name"]) for e in entries if not e["error"]},
        failures={entry["name"]: entry["error"] for entry in entries if entry["error"]},
        warnings={entry["name"]: entry["warnings"] for entry in entries if entry["warnings"]},
        details=index["details"],
    )


def _index(folder: Path) -> dict[str, Json]:
    index = read_versioned(folder / INDEX, FORMAT_VERSION)
    try:
        is_sound = all(
            entry.keys() >= {"model", "error", "warnings"}
            and re.match(r"\w[\w .-]*$", entry["name"])
            for entry in index["analyses"]
        )
    except (KeyError, TypeError, AttributeError):
        is_sound = False
    if not (is_sound and isinstance(index.get("details"), dict)):
        raise RunFolderError(f"{folder / INDEX} is damaged")
    return index


def _write_index(folder: Path, study: StudyRecord, finished: bool) -> None:
    analyses = [
        {
            "name": name,
            "model": model,
            "error": study.failures.get(name),
            "warnings": study.warnings.get(name, []),
        }
        for name, model in study.models.items()
    ]
    index = {"finished": finished, "analyses": analyses, "details": study.details}
    write_json(folder / INDEX, {"format_version": FORMAT_VERSION, **index})
