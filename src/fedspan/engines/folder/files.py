"""The folder through which files are exchanged: a path, or an fsspec address."""

import hashlib
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import fsspec

from fedspan.core.errors import SettingError, SiteError
from fedspan.protocol.sealing import Seal, Unsealable
from fedspan.protocol.transport import Message, Notify

REQUEST, REPLY = ".request", ".reply"
_LONGEST_PAUSE_SECONDS = 5.0


class Awaiting(Exception):
    """All that can be done now is done. The lines say what to carry where, and who is awaited."""


class Unreachable(SiteError):
    """The folder cannot be read or written now."""


def check_address(address: str) -> None:
    """Refuse an address that holds a password, or that could make a site run code."""
    if not address or "::" in address.partition("://")[0] or address.startswith("reference:"):
        raise SettingError(f"folder must be a path or one plain fsspec address, not {address!r}")
    if "://" in address and urlsplit(address).password:
        raise SettingError(
            "folder must not hold a password, since every site reads it: give it in --exchange, "
            "or in fsspec's configuration"
        )


def locate(address: str, beside: Path) -> str:
    """The address, with a relative path read from the folder of the file `beside`."""
    return address if "://" in address else str(beside.parent / Path(address).expanduser())


def file_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def pauses(timeout: float) -> Iterator[None]:
    """Yields at once, and then ever less often until the time is up."""
    began = time.monotonic()
    yield
    while (waited := time.monotonic() - began) < timeout:
        time.sleep(min(0.02 + waited / 10, _LONGEST_PAUSE_SECONDS, timeout - waited))
        yield


class Folder:
    """Reads and writes files by names of the form `SITE/FILE`, and warns of those it ignores."""

    def __init__(self, address: str, notify: Notify) -> None:
        self._notify, self._said = notify, set[str]()
        try:
            if "://" in address:
                self._files, self._root = fsspec.core.url_to_fs(address, use_listings_cache=False)
            else:
                self._files, self._root = fsspec.filesystem("file"), Path(address).as_posix()
        except (ImportError, ValueError, OSError) as error:
            raise SettingError(f"cannot use the folder of the study: {error}") from None
        scheme, slashes, rest = address.rpartition("://")
        self._shown = (scheme + slashes + rest.rpartition("@")[2] if slashes else rest).rstrip("/")

    def show(self, name: str = "") -> str:
        """Where a person finds it."""
        return f"{self._shown}/{name}".rstrip("/")

    def names(self, site: str, suffix: str) -> list[str]:
        with self._reaching(), suppress(FileNotFoundError):
            paths = self._files.ls(f"{self._root}/{site}", detail=False)
            return sorted(f"{site}/{p.rpartition('/')[2]}" for p in paths if p.endswith(suffix))
        return []

    def read(self, name: str) -> bytes | None:
        with self._reaching(), suppress(FileNotFoundError, IsADirectoryError):
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        return None

    def open(self, name: str, seal: Seal, answers: str | None = "") -> tuple[Message, str] | None:
        """A file's message and its digest, if it is there and is to be counted."""
        if (content := self.read(name)) is None:
            return None
        try:
            return seal.open(content, name, answers), file_digest(content)
        except Unsealable as error:
            self.ignore(name, str(error))
            return None

    def ensure(self, name: str, content: bytes) -> None:
        """Write the file, unless it is there and whole."""
        if (found := self.read(name)) == content:
            return
        if found is not None:
            self._notify(f"{self.show(name)} is not as it was written, and is written again.")
        path = f"{self._root}/{name}"
        with self._reaching():
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._files.pipe_file(partial := f"{path}.{secrets.token_hex(4)}.partial", content)
            self._files.mv(partial, path)

    def ignore(self, name: str, why: str) -> None:
        self.say_once(f"warning: {self.show(name)} {why}, and is not counted.")

    def say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._notify(line)

    @contextmanager
    def patiently(self, once: bool) -> Iterator[None]:
        """Warn and carry on if the folder cannot be reached, unless this is the only try."""
        try:
            yield
        except Unreachable as error:
            if once:
                raise
            self.say_once(f"warning: {error}. Still trying.")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each of fsspec's back ends has errors of its own
            raise Unreachable(f"cannot reach {self._shown}: {error}") from error
