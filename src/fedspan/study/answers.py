"""What a site has answered in a study, kept on its own disk to test later analyses against.

For each analysis it holds the footprint: the values of the columns that were summed, and which rows
were used. No id is among them. Digests would be no safer, since most columns have few values.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedspan.core.storage import ArrayStore, files_in, read_checked, write_checked
from fedspan.core.types import Array, Arrays, Json
from fedspan.disclosure.cells import Variable
from fedspan.disclosure.footprints import Footprint

ANSWERS = "answers"
FORMAT_VERSION = 1
_RECORD = "run.json"
_STORED: Mapping[str, Any] = {"Footprint": Footprint, "Variable": Variable}


@dataclass
class Answer:
    """One analysis, as the site last answered it in a run."""

    identity: str
    #: Its entry in the plan.
    entry: Json
    secure: bool
    #: Digests of its rows as they were read, and of those that the screening left.
    read: str
    used: str
    #: Its footprints as `packed` gives them, and the files of their arrays and the rows left out.
    footprints: Json
    arrays: str
    left_out: str


@dataclass
class AnsweredRun:
    """All that a site answered after one screening of the plan."""

    name: str
    invitation: str
    sites: list[str]
    kept: list[str]
    #: A digest of the site's file.
    file: str
    analyses: dict[str, Answer] = field(default_factory=dict)
    #: How many tables of pooled counts it has had, the last of them, and where it `relied` on
    #: the other sites' people in that.
    tables: int = 0
    pooled: list[Json] = field(default_factory=list)
    relied: list[int] = field(default_factory=list)
    #: The run's `Participant.basis`, if events were counted exactly on a grid of times.
    grid: str | None = None
    #: The analyses whose results came, once the run has ended.
    results: list[str] | None = None


class Answers:
    """The runs in a site's folder for one study, oldest first."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.store = folder, ArrayStore(folder)
        self.runs: list[AnsweredRun] = []
        for path in sorted(files_in(folder, f"*-{_RECORD}")) if folder.is_dir() else ():
            stored = read_checked(path, FORMAT_VERSION, since=1)["run"]
            analyses = {name: Answer(**own) for name, own in stored.pop("analyses").items()}
            self.runs.append(AnsweredRun(**stored, analyses=analyses))

    def named(self, name: str) -> AnsweredRun | None:
        return next((run for run in self.runs if run.name == name), None)

    def version(self, file: str) -> int:
        """The number of a file among those from which the site has answered, or would."""
        files = dict.fromkeys([*(run.file for run in self.runs if run.analyses), file])
        return list(files).index(file) + 1

    def write_arrays(self, arrays: Arrays) -> str:
        self._make_folder()
        return self.store.write("rows", arrays)

    def write(self, run: AnsweredRun) -> None:
        """Store a run, in place of any of its name."""
        self._make_folder()
        names = [each.name for each in self.runs]
        place = names.index(run.name) if run.name in names else len(names)
        self.runs[place : place + 1] = [run]
        stored = {"format_version": FORMAT_VERSION, "run": asdict(run)}
        write_checked(self.folder / f"{place + 1:05}-{_RECORD}", stored)
        answers = [answer for each in self.runs for answer in each.analyses.values()]
        self.store.prune(name for answer in answers for name in (answer.arrays, answer.left_out))

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)


def packed(footprints: Sequence[Footprint]) -> tuple[Json, Arrays]:
    """Footprints as JSON, and the arrays that it names. Each array has an entry for each row."""
    arrays: dict[int, Array] = {}

    def pack(value: Any) -> Json:
        if isinstance(value, np.ndarray):
            arrays[id(value)] = value
            return {"array": str(list(arrays).index(id(value)))}
        if is_dataclass(value):
            own = {each.name: pack(getattr(value, each.name)) for each in fields(value)}
            return {"class": type(value).__name__, "fields": own}
        if isinstance(value, Mapping):
            return {"pairs": [[pack(key), pack(own)] for key, own in value.items()]}
        if isinstance(value, set | frozenset):
            return {"set": sorted(value)}
        return list(map(pack, value)) if isinstance(value, list | tuple) else value

    return pack(footprints), {str(number): own for number, own in enumerate(arrays.values())}


def unpacked(stored: Json, array: Callable[[str], Array]) -> Any:
    """The inverse of `packed`, given each array by its name."""
    match stored:
        case {"array": name}:
            return array(name)
        case {"class": name, "fields": own}:
            return _STORED[name](**{key: unpacked(value, array) for key, value in own.items()})
        case {"pairs": pairs}:
            return dict(unpacked(pairs, array))
        case {"set": members}:
            return frozenset(members)
        case list():
            return tuple(unpacked(value, array) for value in stored)
    return stored
