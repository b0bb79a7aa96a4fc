"""The bytes of a file that may be compressed or lie in an archive, within stated limits."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fedspan.core.errors import DataError

MAX_UNPACKED_BYTES = 2 << 30
MAX_FOLDER_DEPTH = 16
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_CHUNK_BYTES = 4 << 20
#: A stream that unpacks to more than this is measured before any more of it is kept.
_UNMEASURED_BYTES = 128 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)

#: A file's name within a folder or archive, and a function that returns its bytes.
Member = tuple[PurePosixPath, Callable[[], bytes]]


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Turn the failures of a missing, unreadable or damaged file into one line."""
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{where} does not exist") from None
    except IsADirectoryError:
        raise DataError(f"{where} is a folder") from None
    except PermissionError:
        raise DataError(f"{where} cannot be read: permission is denied") from None
    except _DAMAGE as error:
        raise DataError(f"{where} is truncated or damaged: {error}") from None


@contextmanager
def parsing(path: Path, advice: str = "save it again, or as CSV") -> Iterator[None]:
    """Turn whatever another package raises for a malformed file into one line."""
    try:
        yield
    except (DataError, KeyboardInterrupt, MemoryError, SystemExit):
        raise
    except BaseException as error:  # A panic in a parser written in Rust is no `Exception`.
        raise DataError(f"{path} is truncated or damaged: {advice}", error) from None


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if it is gzip, bzip2 or xz, whatever its name."""
    with reading(path):
        return _unpack(path.read_bytes(), path)


@contextmanager
def open_stream(path: Path) -> Iterator[IO[bytes]]:
    """A file opened to be read piece by piece, and unpacked if it is gzip, bzip2 or xz."""
    with reading(path), path.open("rb") as file:
        decompress = _decompressor(file.peek(10))
        yield decompress(file) if decompress else file


def check_unpacked_size(size: int, where: object) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise DataError(
            f"{where} unpacks to more than {MAX_UNPACKED_BYTES / 2**30:g} GiB, which is the "
            "limit for a compressed file: unpack it first, or split it"
        )


def members(path: Path) -> Iterator[Member]:
    """The files in a folder, a tar or a zip archive, or the one file, leaving out hidden ones.

    Nothing is extracted to disk. Read a member before asking for the next.
    """
    with reading(path):
        if path.is_dir():
            found = _folder_members(path)
        elif path.suffix.lower() == ".zip":
            found = _zip_members(path)
        elif {".tar", ".tgz"} & set(map(str.lower, path.suffixes[-2:])):
            found = _tar_members(path)
        else:
            path.stat()
            found = iter([(PurePosixPath(path.name), partial(read_bytes, path))])
        yield from (member for member in found if not any(map(_is_hidden, member[0].parts)))


def _folder_members(root: Path) -> Iterator[Member]:
    for folder, folders, files in os.walk(root, followlinks=True):
        within = PurePosixPath(Path(folder).relative_to(root).as_posix())
        if len(within.parts) > MAX_FOLDER_DEPTH:
            raise DataError(
                f"{root} has folders nested more than {MAX_FOLDER_DEPTH} deep, which is the limit: "
                "look for a link that leads back up"
            )
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        for name in sorted(files):
            yield within / name, partial(read_bytes, Path(folder, name))


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
            if entry.flag_bits & 1:
                raise DataError(f"{path} is locked with a password: unpack it first")
            if not entry.is_dir():
                name = PurePosixPath(entry.filename)
                opener = partial(archive.open, entry)
                yield name, partial(_read_member, opener, entry.file_size, f"{name} in {path}")


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path) as archive:
        for entry in archive:
            where = f"{entry.name} in {path}"
            # Passing over a member unpacks it too.
            check_unpacked_size(entry.size, where)
            if entry.isfile():
                opener = partial(archive.extractfile, entry)
                yield PurePosixPath(entry.name), partial(_read_member, opener, entry.size, where)


def _read_member(opener: Callable[[], Any], size: int, where: str) -> bytes:
    check_unpacked_size(size, where)
    with reading(where), opener() as stream:
        return _unpack(stream.read(size), where)


def _unpack(content: bytes, where: object) -> bytes:
    if (decompress := _decompressor(content)) is None:
        return content
    with decompress(io.BytesIO(content)) as stream:
        chunks, size = [], 0
        while chunk := stream.read(_CHUNK_BYTES):
            size += len(chunk)
            check_unpacked_size(size, where)
            if size <= _UNMEASURED_BYTES:
                chunks.append(chunk)
        if size > _UNMEASURED_BYTES:
            chunks.clear()
            stream.seek(0)
            chunks.append(stream.read(size))
    content = b"".join(chunks)
    if _decompressor(content):
        raise DataError(f"{where} is compressed twice over: unpack it first")
    return content


def _decompressor(content: bytes) -> Callable[..., Any] | None:
    return next((f for magic, f in _DECOMPRESSORS.items() if content.startswith(magic)), None)


def _is_hidden(name: str) -> bool:
    return name == "__MACOSX" or (name.startswith(".") and name != "..")
