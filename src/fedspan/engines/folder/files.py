"""The folder through which files are exchanged."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from fedspan.core.errors import FedspanError, SiteError
from fedspan.core.provenance import without_password
from fedspan.core.storage import is_clutter
from fedspan.engines.folder.address import connect, explained, is_path
from fedspan.protocol.keys import AGREEMENT_KEY, COORDINATOR_KEY, SITE_KEY
from fedspan.protocol.sealing import Seal, Unsealable
from fedspan.protocol.transport import Message, Notify

REQUEST, REPLY = ".request", ".reply"
MARKER = "fedspan.txt"
_MARKER_TEXT = b"This folder carries the encrypted files of a fedspan study. Keep this file.\n"
_LONGEST_PAUSE_SECONDS = 5.0
#: A party that watches names a bad file only after it has stayed the same for this long. Until
#: then it may still be arriving.
SETTLING_SECONDS = 10.0
#: The errors that say something about a path, and not that the connection has failed.
_ANSWERS = FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError

Value = TypeVar("Value")


class Awaiting(Exception):
    """All that can be done now is done. The lines say what to carry where, and who is awaited."""


class Unreachable(SiteError):
    """The folder cannot be read or written now, and may be later."""


def file_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def reply_to(request: str) -> str:
    return request.removesuffix(REQUEST) + REPLY


def pauses(timeout: float) -> Iterator[None]:
    """Yields at once, and then ever less often until the time is up."""
    began = time.monotonic()
    yield
    while (waited := time.monotonic() - began) < timeout:
        time.sleep(min(0.02 + waited / 10, _LONGEST_PAUSE_SECONDS, timeout - waited))
        yield


class Folder:
    """Reads and writes files by names of the form `SITE/FILE`, and warns of those it ignores.

    Args:
        sites: Those whose subfolders this party uses.
        once: Whether the party makes one pass, and does not watch.
    """

    def __init__(self, address: str, sites: Sequence[str], notify: Notify, once: bool) -> None:
        self.once, self._address, self._sites = once, address, sites
        self._notify, self._said = notify, set[str]()
        self._connection: tuple[Any, str] | None = None
        #: By a bad file's name and digest, when it was first seen.
        self._bad_since: dict[str, float] = {}

    def show(self, name: str = "") -> str:
        """Where a person finds it."""
        shown = re.sub(r"://[^/]*@", "://", without_password(self._address))
        return f"{shown.rstrip('/')}/{name}".rstrip("/")

    def check(self, may_be_new: bool = False) -> None:
        """Raise unless this is a study's folder. With `may_be_new`, any that exists becomes one."""
        if any(self._list(site) is not None for site in self._sites) or self.read(MARKER):
            return None
        if may_be_new:
            with suppress(FileNotFoundError, NotADirectoryError):
                return self._write(MARKER, _MARKER_TEXT)
        why, site = "does not exist", self._sites[0]
        if self._list("") is not None:
            why = f"is not the study's folder, since it has no subfolder {site}"
        raise SiteError(
            f"{self.show()} {why}: check the address, and that any drive is mounted. If it is "
            f"right, make {self.show(site)} and copy any files of the study there"
        )

    def warn_if_inside(self, path: Path, what: str) -> None:
        """Warn if something private lies where the other parties can read it."""
        if is_path(self._address) and path.resolve().is_relative_to(Path(self._address).resolve()):
            self._warn_of_exposure(str(path), what)

    def names(self, site: str) -> list[str]:
        """The requests and replies in a site's subfolder, in order."""
        if (found := self._list(site)) is None:
            self.check()
        for key in {SITE_KEY, AGREEMENT_KEY, COORDINATOR_KEY}.intersection(found or ()):
            self._warn_of_exposure(self.show(f"{site}/{key}"), "a private key")
        return sorted(f"{site}/{name}" for name in found or () if name.endswith((REQUEST, REPLY)))

    def read(self, name: str) -> bytes | None:
        with suppress(*_ANSWERS):
            return bytes(self._call(name, lambda files, path: files.cat_file(path)))
        return None

    def open(self, name: str, seal: Seal, answers: str | None = "") -> tuple[Message, str] | None:
        """A file's message and its digest, if it is there and is to be counted."""
        if (content := self.read(name)) is None:
            return None
        digest, now = file_digest(content), time.monotonic()
        try:
            return seal.open(content, name, answers), digest
        except Unsealable as error:
            if self.once or now - self._bad_since.setdefault(name + digest, now) > SETTLING_SECONDS:
                self.ignore(name, str(error))
            return None

    def ensure(self, name: str, content: bytes) -> None:
        """Write the file, unless it is there and whole.

        It is written in place, since part of a sealed file is never counted. So a server needs no
        way to rename or delete, and no temporary file can be left behind.
        """
        if (found := self.read(name)) == content:
            return
        if found is not None:
            self.say_once(f"{self.show(name)} is not as it was written, and is written again.")
        try:
            self._write(name, content)
        except FileNotFoundError:
            self.check()  # or the subfolder would be made where a drive should be mounted
            with suppress(FileExistsError):
                site = name.partition("/")[0]
                self._call(site, lambda files, path: files.mkdir(path, create_parents=False))
            self._write(name, content)

    def ignore(self, name: str, why: str) -> None:
        self.say_once(f"warning: {self.show(name)} {why}, and is not counted.")

    def say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._notify(line)

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """Warn and carry on if the folder cannot be reached, unless this is the only try."""
        try:
            yield
        except Unreachable as error:
            if self.once:
                raise
            self.say_once(f"warning: {error}. Still trying.")

    def _warn_of_exposure(self, path: str, what: str) -> None:
        self.say_once(
            f"warning: {path} holds {what}, which whoever reads the exchange folder can copy: "
            f"move it out of {self.show()}."
        )

    def _list(self, name: str) -> list[str] | None:
        """The names in a subfolder, or None if it is not there."""
        with suppress(*_ANSWERS):
            paths = self._call(name, lambda files, path: files.ls(path, detail=False))
            return [own for path in paths if not is_clutter(own := path.rpartition("/")[2])]
        return None

    def _write(self, name: str, content: bytes) -> None:
        self._call(name, lambda files, path: files.pipe_file(path, content))

    def _call(self, name: str, operation: Callable[[Any, str], Value]) -> Value:
        """Apply the operation to the file system and the name's path, reconnecting if need be."""
        was_open = self._connection is not None
        try:
            files, root = self._connection = self._connection or connect(self._address)
            return operation(files, f"{root}/{name}" if name else root)
        except Exception as error:  # each library has errors of its own
            is_answer = isinstance(error, _ANSWERS) and self._connection is not None
            if is_answer or isinstance(error, FedspanError):
                raise
            self._connection, why = None, explained(error, self._address)
        if was_open:
            return self._call(name, operation)
        raise Unreachable(f"cannot reach {self.show()}: {why}")
