"""`fedspan.Study`."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from fedspan.core import unfinished
from fedspan.core.checks import check_keys
from fedspan.core.errors import RunFolderError
from fedspan.core.release import STRICT_FLOOR, Floors
from fedspan.core.studyfolder import StudyRecord, check_writable, write_study
from fedspan.data.sites import FilePath
from fedspan.report.blocks import counted
from fedspan.study.fitting import warn
from fedspan.study.rehearsal import rehearse
from fedspan.study.report import write_reports
from fedspan.study.studyfile import StudyFile

#: The other keywords of `Sites` belong to the plan.
_READING = ("encoding", "separator", "decimal", "date_format", "mapping")


class StudyResult(Mapping[str, Any]):
    """The fitted estimators, by the names of their analyses.

    Attributes:
        failures: Why each analysis that is not among them failed.
        n_exchanges: The exchanges that the plan took, as it will on real sites.
    """

    def __init__(self, fitted: Mapping[str, Any], record: StudyRecord) -> None:
        self._fitted, self._record = fitted, record
        self.failures, self.n_exchanges = record.failures, record.details["exchanges"]

    def __getitem__(self, name: str) -> Any:
        if name in self.failures:
            raise KeyError(f"analysis {name!r} failed: {self.failures[name]}")
        return self._fitted[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fitted)

    def __len__(self) -> int:
        return len(self._fitted)


class Study:
    """A plan of analyses, to run on files that you hold just as real sites would run it.

    Args:
        plan: A study file, or a mapping with the same keys. Its mistakes are raised at once.

    Examples:
        >>> x = np.arange(20.0)
        >>> for site in ("north", "south"):
        ...     pd.DataFrame({"x": x, "y": 2 * x + np.sin(x)}).to_csv(f"{site}.csv", index=False)
        >>> line = {"name": "line", "model": "FederatedGLM", "data": {"target": "y"}}
        >>> results = fedspan.Study({"analysis": [line]}).run(["north.csv", "south.csv"])
        >>> results["line"].coef_.round(1).tolist()
        [2.0]
    """

    def __init__(self, plan: FilePath | Mapping[str, Any]) -> None:
        if isinstance(plan, Mapping):
            self._file = StudyFile.parse(plan, Path("study.toml").absolute())
            given = [entry.get("model") for entry in [plan, *plan.get("analysis", ())]]
        else:
            self._file, given = StudyFile.read(Path(plan)), []
        # Whoever hands over a class has imported it already.
        self._allowed = [m.__module__.partition(".")[0] for m in given if isinstance(m, type)]

    def run(
        self,
        files: FilePath | Sequence[FilePath],
        out: FilePath | None = None,
        *,
        engine: str = "local",
        min_rows: int = Floors.rows,
        min_level_count: int = Floors.level_count,
        strict: bool = False,
        allow: Collection[str] = (),
        overwrite: bool = False,
        progress: bool = False,
        replay: bool = False,
        **reading: Any,
    ) -> StudyResult:
        """Fit every analysis of the plan.

        One that fails gives a warning, and the others finish. A file's one `model` raises instead.

        Args:
            files: One for each site, or any number in which the plan's `site` column names them.
            out: A folder for the report and for each analysis's run folder.
            engine: Where the sites run: "local", "ray", "ray:HOST:PORT" or "flower".
            min_rows, min_level_count: Every site's floors.
            strict: Raise both floors to at least 10.
            allow: The packages besides fedspan whose code the plan may name.
            replay: Have each site check the coordinator, as real sites do. It takes longer, and
                shows whether an analysis of your own can be checked.
            reading: Keywords of `Sites` that say how the files are written, such as `decimal`.
        """
        check_keys("a keyword for reading files", reading, _READING)
        floors, plan = Floors(min_rows, min_level_count), self._file.plan
        if strict:
            floors = floors.at_least(STRICT_FLOOR)
        paths = [Path(file) for file in ([files] if isinstance(files, str | PathLike) else files)]
        if out is not None:
            check_writable(Path(out), overwrite)
            if unfinished.read_job(Path(out)) is not None:
                raise RunFolderError(f"{out} holds an unfinished run: choose another folder")
        if allow := [*([allow] if isinstance(allow, str) else allow), *self._allowed]:
            sys.path += [str(self._file.path.parent), str(Path.cwd())]  # a package may lie there
        fitting = rehearse(plan, paths, engine, floors, allow, reading, progress, replay)
        if fitting.lone_error:
            raise fitting.lone_error
        record = fitting.record(self._file.contents)
        for names, text in _notes_in_brief(record):
            warn(fitting.titled(names, text))
        for name, why in record.failures.items():
            warn(f"analysis {name!r} failed: {why}")
        if out is not None:
            write_study(Path(out), record)
            write_reports(record, Path(out))
        return StudyResult(fitting.fitted, record)


def _notes_in_brief(record: StudyRecord) -> Iterator[tuple[str, str]]:
    """The first of each kind of note from the sites, with the analyses that have its like."""
    kinds: dict[str, list[tuple[str, str, str]]] = {}
    for name, run in record.runs.items():
        for site, notes in run.training["notes"].items():
            for note in notes:
                # Notes are alike if they differ only in the site and in figures.
                kind = re.sub(r"(?<![\w'])\d[\d.,]*", "", note.replace(repr(site), ""))
                kinds.setdefault(kind, []).append((name, site, note))
    for alike in kinds.values():
        names, sites, notes = (list(dict.fromkeys(part)) for part in zip(*alike, strict=True))
        more = f" (and the like at {counted(len(sites) - 1, 'other site')}: see the report)"
        yield ", ".join(names), f"site {sites[0]!r}: {notes[0]}" + more * (len(sites) > 1)
