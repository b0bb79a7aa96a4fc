"""Checkpoints of a whole fit, however many loops and single exchanges it is made of."""

import os
import time
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

from fedspan.core.engine import Engine
from fedspan.core.errors import FedspanWarning, RunFolderError, SettingError
from fedspan.core.provenance import VERSION
from fedspan.core.storage import ArrayStore, naming_damage, plain_json, read_checked, write_checked
from fedspan.core.traffic import Traffic
from fedspan.core.types import Arrays, Json

FORMAT_VERSION = 1
INDEX = "checkpoint.json"
#: Checkpoints are spaced so that writing them takes at most this share of a run.
MAX_OVERHEAD = 0.1


@dataclass
class Entry:
    """The outcome of one single exchange, or of one round loop so far."""

    label: str
    details: Json
    arrays: Arrays
    finished: bool = True
    file: str | None = None


class Checkpoint:
    """A journal of the coordinator's outcomes, saved along with the sites' private state.

    The coordinator is deterministic. To resume, it runs again from the top and is handed the
    recorded outcomes in place of asking the sites, until it reaches the point where it stopped.
    """

    def __init__(
        self, folder: Path, settings: Json, defaults: Json = None, same_release: bool = False
    ) -> None:
        """Open the checkpoint in a folder.

        Args:
            defaults: Fill in the settings that an old checkpoint lacks.
            same_release: Start again if another release wrote it, whose steps may differ.
        """
        self._defaults, self._same_release = plain_json(defaults or {}), same_release
        self._folder = folder
        self._store = ArrayStore(folder)
        self._settings = plain_json(settings)
        self._entries: list[Entry] = []
        self._position = 0
        index = folder / INDEX
        self._saved = read_checked(index, FORMAT_VERSION) if index.exists() else None

    def begin(self, engine: Engine, traffic: Traffic, seed: int) -> tuple[Traffic, int]:
        """Take up the saved run if there is one, and return the traffic and seed to go on with."""
        self._engine, self._traffic, self._seed = engine, traffic, seed
        self._fingerprint = f"{engine.fingerprint():x}"
        self._interval = _interval(engine)
        with naming_damage(self._folder / INDEX):
            resumed = self._saved is not None and self._restore(self._saved)
        if not resumed:
            self.save()
        return self._traffic, self._seed

    @property
    def replaying(self) -> bool:
        return self._position < len(self._entries)

    @property
    def next_label(self) -> str | None:
        return self._entries[self._position].label if self.replaying else None

    def replay(self, label: str) -> Entry | None:
        """The recorded outcome of what the coordinator is about to do, if it got that far."""
        if not self.replaying:
            return None
        entry = self._entries[self._position]
        if entry.label != label:
            raise RunFolderError(
                f"the checkpoint in {self._folder} records {entry.label} where this fit runs "
                f"{label}: it was written by another program"
            )
        self._position += 1
        return entry

    def record(self, entry: Entry) -> None:
        """Note an outcome whose private state is committed, and save if it is time."""
        if self._entries and not self._entries[-1].finished:
            self._entries.pop()
        self._entries.append(entry)
        self._position = len(self._entries)
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        started = time.monotonic()
        for entry in self._entries:
            entry.file = entry.file or self._store.write("entry", entry.arrays)
        private = self._engine.save(self._store)
        index = {
            "format_version": FORMAT_VERSION,
            "release": VERSION,
            "settings": self._settings,
            "fingerprint": self._fingerprint,
            "seed": self._seed,
            "traffic": asdict(self._traffic),
            "private": private,
            "entries": [
                {"label": e.label, "details": e.details, "finished": e.finished, "file": e.file}
                for e in self._entries
            ],
        }
        write_checked(self._folder / INDEX, index)
        self._store.prune([*private["files"], *(str(entry.file) for entry in self._entries)])
        ended = time.monotonic()
        pause = self._interval and max(self._interval, (ended - started) / MAX_OVERHEAD)
        self._due = ended + pause

    def _restore(self, saved: Json) -> bool:
        """Take up the saved outcomes, or return False if the fit must start again."""
        # This comes first, since the other release's defaults may differ.
        if self._same_release and saved.get("release") != VERSION:
            message = "another release of fedspan began this fit, so it starts again"
            warnings.warn(message, FedspanWarning, stacklevel=2)
            return False
        before, now = self._defaults | saved["settings"], self._defaults | self._settings
        if before != now:
            changed = sorted(key for key in {*before, *now} if before.get(key) != now.get(key))
            raise RunFolderError(
                f"the checkpoint in {self._folder} was made with other settings "
                f"({', '.join(changed)}): restore them, or start afresh in another folder"
            )
        if saved["fingerprint"] != self._fingerprint:
            raise RunFolderError(
                f"the data has changed since the checkpoint in {self._folder} was written: "
                "restore the data, or start afresh"
            )
        self._entries = [
            Entry(arrays=self._store.read(entry["file"]), **entry) for entry in saved["entries"]
        ]
        self._engine.restore(self._store, saved["private"])
        self._traffic, self._seed = Traffic(**saved["traffic"]), saved["seed"]
        self._due = time.monotonic() + self._interval
        return True


def saved_settings(folder: Path) -> dict[str, Json] | None:
    """The settings of the fit that began in this folder, if one did."""
    index = folder / INDEX
    with naming_damage(index):
        return dict(read_checked(index, FORMAT_VERSION)["settings"]) if index.exists() else None


def _interval(engine: Engine) -> float:
    text = os.environ.get("FEDSPAN_CHECKPOINT_SECONDS")
    try:
        return engine.checkpoint_seconds if text is None else float(text)
    except ValueError:
        raise SettingError(f"FEDSPAN_CHECKPOINT_SECONDS must be a number, not {text!r}") from None
