"""The latest run of a study through a folder, which the coordinator notes beside its key.

Sites answer only the newest run. So a second one, begun by a mistyped `--out`, would cost all the
hand-overs of the first.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from fedspan.core import unfinished
from fedspan.core.errors import RunFolderError
from fedspan.core.provenance import without_password
from fedspan.core.runfolder import MANIFEST
from fedspan.core.storage import write_json
from fedspan.core.studyfolder import INDEX
from fedspan.engines.folder.files import file_digest
from fedspan.engines.folder.order import Superseded
from fedspan.study.studyfile import StudyFile

_FILE = "latest-run.json"


@dataclass(frozen=True)
class LatestRun:
    """The run's name, its output folder, and how it ended."""

    run: str
    out: str
    #: Digests of the plan and, once the run has ended, of what it wrote.
    plan: str
    result: str | None = None
    #: What stood in place of the study file's `folder`.
    exchange: str | None = None

    @classmethod
    def read(cls, study: StudyFile) -> Self | None:
        with suppress(FileNotFoundError, ValueError, TypeError):
            latest = cls(**json.loads((study.secrets / _FILE).read_bytes()))
            if latest == (clean := latest._without_password()):
                return latest
            with suppress(OSError, RunFolderError):  # an earlier release kept it, in both files
                clean.write(study)
                unfinished.read_job(Path(latest.out))
            return clean
        return None

    def write(self, study: StudyFile) -> None:
        write_json(study.secrets / _FILE, asdict(self._without_password()))

    def begin(self, study: StudyFile) -> None:
        """Note that the run begins or goes on, unless it has been given up for a later one."""
        if (other := self.read(study)) and other.run > self.run:
            raise Superseded(f"a later run was begun with --out {other.out}")
        self.write(study)

    def _without_password(self) -> Self:
        return replace(self, exchange=self.exchange and without_password(self.exchange))

    def has_ended(self, out: Path, plan: str) -> bool:
        """Whether `out` holds what this run ended with."""
        is_whole = unfinished.read_job(out) is None
        return is_whole and (self.plan, self.result) == (plan, result_digest(out))

    def refuse_other_folder(self, out: Path) -> None:
        """Refuse to write to `out` while this run goes on in another folder."""
        job = unfinished.read_job(Path(self.out)) or {}
        is_under_way = job.get("run") == self.run and not job.get("failed")
        if is_under_way and Path(self.out).resolve() != out.resolve():
            raise RunFolderError(
                f"this study is under way with --out {self.out}: go on with that, or give up "
                "that run with --overwrite"
            )


def result_digest(out: Path) -> str:
    files = [out / name for name in (INDEX, MANIFEST)]
    files += sorted(out.glob(f"*/{MANIFEST}"))
    return file_digest(b"".join(f.read_bytes() for f in files if f.is_file()))
