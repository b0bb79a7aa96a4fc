"""A fitted model on disk: a JSON manifest, shared arrays, and private arrays apart."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fedspan.core.errors import RunFolderError
from fedspan.core.private import PrivateState
from fedspan.core.provenance import current
from fedspan.core.storage import (
    ArrayStore,
    files_in,
    is_array_file,
    locked,
    naming_damage,
    read_checked,
    read_versioned,
    write_checked,
)
from fedspan.core.types import Arrays, Json

#: Version 1 has no checksum in its manifest.
FORMAT_VERSION = 3
MANIFEST, REPORT = "manifest.json", "report.html"
#: The subfolder of a run that a command has started and not finished.
UNFINISHED = "checkpoint"
#: With a number, a subfolder that holds a study as it was before an amendment.
EARLIER = "earlier@"


@dataclass(frozen=True)
class RunRecord:
    """Everything that a fit produced."""

    #: The estimator's public name. It is looked up in a fixed table, never imported.
    kind: str
    settings: dict[str, Json]
    #: The model's own JSON: its schema, chosen settings and scores.
    facts: dict[str, Json]
    #: How the fit went: seed, sites, dropped rows, history, why it stopped, traffic.
    training: dict[str, Json]
    shared: Arrays
    private: PrivateState = field(default_factory=PrivateState)
    #: fedspan's version, the date and the command. An older run has none.
    provenance: dict[str, str | None] = field(default_factory=current, compare=False)

    @property
    def site_rows(self) -> dict[str, int | None]:
        """Usable rows by site; None where a secure study withheld the number."""
        return dict(self.training["rows"])

    def default_site(self, adapted: Iterable[str] = ()) -> str | None:
        """The site of rows that name none: the one whose own run this is, or the only one."""
        sites = {*self.training["rows"], *adapted}
        return self.training.get("site") or (sites.pop() if len(sites) == 1 else None)

    @property
    def n_rows(self) -> int:
        return int(self.training.get("n_rows") or sum(self.training["rows"].values()))

    @property
    def n_sites(self) -> int:
        """The sites that had rows. A secure study knows how many they are, but not which."""
        return int(self.training.get("n_sites") or len(self.training["rows"]))


def check_writable(folder: Path, overwrite: bool) -> None:
    """Refuse to write over a run unless told to, and over other files at all."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise RunFolderError(f"{folder} is a file; a run needs a folder")
    if (folder / MANIFEST).exists():
        if not overwrite:
            raise RunFolderError(
                f"{folder} already holds a run: choose another folder, or replace it with "
                "--overwrite (overwrite=True in Python)"
            )
        read_versioned(folder / MANIFEST, FORMAT_VERSION)
    elif not (folder / UNFINISHED).is_dir() and not all(map(_is_leftover, files_in(folder))):
        raise RunFolderError(f"{folder} holds other files and is not a run: choose an empty folder")


def write_run(folder: Path, record: RunRecord, overwrite: bool = False) -> None:
    check_writable(folder, overwrite)
    with locked(folder):
        check_writable(folder, overwrite)
        store = ArrayStore(folder)
        shared = store.write("shared", record.shared)
        private = [store.write("private", record.private.pack(s)) for s in record.private.shards()]
        manifest = {
            "format_version": FORMAT_VERSION,
            "kind": record.kind,
            "shared": shared,
            "private": private,
            "settings": record.settings,
            "facts": record.facts,
            "training": record.training,
            "provenance": record.provenance,
        }
        # First, so that the old run's report never stands beside the new run.
        (folder / REPORT).unlink(missing_ok=True)
        write_checked(folder / MANIFEST, manifest)
        store.prune([shared, *private])


def read_run(folder: Path) -> RunRecord:
    if not (folder / MANIFEST).is_file():
        if (folder / UNFINISHED).is_dir():
            raise RunFolderError(f"{folder} is unfinished: run `fedspan resume {folder}`")
        if not folder.exists():
            raise RunFolderError(f"{folder} does not exist")
        raise RunFolderError(f"{folder} is not a run folder: it has no {MANIFEST}")
    manifest, store = read_checked(folder / MANIFEST, FORMAT_VERSION, since=2), ArrayStore(folder)
    with naming_damage(folder / MANIFEST):
        return RunRecord(
            kind=manifest["kind"],
            settings=dict(manifest["settings"]),
            facts=dict(manifest["facts"]),
            training=dict(manifest["training"]),
            shared=store.read(manifest["shared"]),
            private=PrivateState.join(
                PrivateState.unpack(store.read(name)) for name in manifest["private"]
            ),
            provenance=dict(manifest.get("provenance", {})),
        )


def _is_leftover(path: Path) -> bool:
    """Whether a write that was killed could have left this file."""
    is_ours = path.name in (".lock", f"{MANIFEST}.partial") or path.name.startswith(EARLIER)
    return is_ours or is_array_file(path)
