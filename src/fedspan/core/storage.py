"""Files that are either whole or absent, whenever the process dies."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np
import safetensors.numpy

from fedspan.core.errors import FedspanError, RunFolderError, SettingError
from fedspan.core.types import Arrays, Json

#: The pauses between tries at a file that another program holds, in seconds. They add up to 10.
_PAUSES = tuple(0.01 * 2**n for n in range(10))
_ARRAY_FILE = re.compile(r"[a-z]+-(?P<digest>[0-9a-f]{20})\.safetensors")


class ArrayStore:
    """Safetensors files named by their content.

    A new version never touches an old one's files, so replacing the one JSON file that lists
    them switches versions atomically. The name also proves that a file is undamaged.
    """

    def __init__(self, folder: Path, durable: bool = True) -> None:
        self.folder, self._durable = folder, durable

    def write(self, prefix: str, arrays: Arrays) -> str:
        content = safetensors.numpy.save({n: np.asarray(a, order="C") for n, a in arrays.items()})
        name = f"{prefix}-{_digest(content)}.safetensors"
        write_atomically(self.folder / name, content, self._durable)
        return name

    def read(self, name: str) -> Arrays:
        if not (match := _ARRAY_FILE.fullmatch(name)):
            raise RunFolderError(f"{self.folder} lists {name!r}, which is not an array file's name")
        path = self.folder / name
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise RunFolderError(f"{path} is missing: copy the whole run folder") from None
        if _digest(content) != match["digest"]:
            raise RunFolderError(f"{path} is truncated or damaged: its checksum does not match")
        try:
            return dict(sorted(safetensors.numpy.load(content).items()))
        except safetensors.SafetensorError as error:
            raise RunFolderError(f"{path} is not a safetensors file: {error}") from None

    def prune(self, keep: Iterable[str]) -> None:
        """Delete our array files that are no longer listed, and unfinished ones."""
        wanted = set(keep)
        for path in self.folder.iterdir():
            if path.name not in wanted and is_array_file(path):
                when_released(path.unlink)


def is_array_file(path: Path) -> bool:
    return _ARRAY_FILE.fullmatch(path.name.removesuffix(".partial")) is not None


def is_clutter(name: str) -> bool:
    """Whether macOS or Windows leaves a file of this name in folders that it shows or copies."""
    return name in (".DS_Store", "Thumbs.db", "desktop.ini") or name.startswith("._")


def files_in(folder: Path, pattern: str = "*") -> list[Path]:
    """The files and subfolders whose names match, in order and less the clutter."""
    return sorted(path for path in folder.glob(pattern) if not is_clutter(path.name))


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Write a file whole or not at all. Unless `durable`, a power cut may still lose it."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            _flush(file, durable)
        when_released(partial.replace, path)
        if durable:
            _sync_folder(path.parent)
    except OSError as error:
        # A full disk names no file, and any other failure would name the temporary one.
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def when_released(change: Callable[..., object], *paths: Path) -> None:
    """Rename or delete. Windows refuses while a virus scanner or an indexer has a file open."""
    for pause in _PAUSES:
        try:
            change(*paths)
            return
        except PermissionError:
            time.sleep(pause)
    change(*paths)


def check_replaceable(out: Path, overwrite: bool, is_earlier: Callable[[Path], bool]) -> None:
    """Refuse to replace a file that is neither empty nor an earlier output, unless told to."""
    if out.is_file() and out.stat().st_size and not overwrite and not is_earlier(out):
        raise SettingError(
            f"{out} exists, and is not an earlier output of this command: choose another --out, "
            "or replace it with --overwrite"
        )


def write_json(path: Path, value: Json) -> None:
    write_atomically(path, json.dumps(value, indent=1, default=_plain).encode())


def append_json(path: Path, value: Json, durable: bool = True) -> None:
    """Add a line of JSON to a file, on a new line even if a crash cut the last one short."""
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        start = b"" if file.read() in (b"", b"\n") else b"\n"
        file.write(start + json.dumps(value, ensure_ascii=False).encode(errors="replace") + b"\n")
        _flush(file, durable)


def read_json_lines(path: Path) -> Iterator[dict[str, Json]]:
    """The objects in a file of JSON lines, less any that a crash cut short."""
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                yield json.loads(line)


def plain_json(value: Json) -> Json:
    """The value as it will be after a trip through a file: lists for tuples, no NumPy."""
    return json.loads(json.dumps(value, default=_plain))


def read_versioned(path: Path, newest: int) -> dict[str, Json]:
    """Read a JSON object whose `format_version` this release understands."""
    try:
        document: dict[str, Json] = json.loads(path.read_bytes())
        newer = document["format_version"] > newest
    except (ValueError, KeyError, TypeError, RecursionError):
        raise RunFolderError(f"{path} is truncated or was not written by fedspan") from None
    if newer:
        raise RunFolderError(
            f"{path} has format version {document['format_version']}, and this fedspan reads up "
            f"to {newest}: upgrade fedspan"
        )
    return document


def write_checked(path: Path, document: dict[str, Json]) -> None:
    """Write a JSON object with a checksum of its content."""
    write_json(path, document | {"checksum": _checksum(plain_json(document))})


def read_checked(path: Path, newest: int, since: int | None = None) -> dict[str, Json]:
    """Read a versioned JSON object and verify its checksum, required from version `since` on."""
    document = read_versioned(path, newest)
    checksum = document.pop("checksum", None)
    is_required = since is not None and document["format_version"] >= since
    if (checksum or is_required) and checksum != _checksum(document):
        raise RunFolderError(f"{path} was edited or is damaged: its checksum does not match")
    return document


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turn the errors that a damaged run or checkpoint causes into one that names its path.

    A file of the first release has no checksum, so damage shows only as it is used.
    """
    try:
        yield
    except FedspanError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RunFolderError(f"{path} is damaged: {error!r}") from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder and keep other processes from writing to it. Re-entrant."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.resolve() / ".lock", timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise RunFolderError(f"{folder} is being written by another process") from None
    try:
        yield
    finally:
        lock.release()


def _flush(file: BinaryIO, durable: bool) -> None:
    file.flush()
    if durable:
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut. Windows and some network drives cannot, or need not."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _checksum(document: dict[str, Json]) -> str:
    """A digest of the JSON content, whatever its line ends or indentation."""
    return _digest(json.dumps(document).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _plain(value: object) -> Json:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")
