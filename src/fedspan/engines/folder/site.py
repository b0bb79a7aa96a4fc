"""A site's end of a folder."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedspan.core.errors import SiteError
from fedspan.core.storage import write_atomically
from fedspan.engines.folder.files import REPLY, REQUEST, Awaiting, Folder, pauses, reply_to
from fedspan.protocol.sealing import Seal
from fedspan.protocol.transport import Responder


@dataclass
class FolderSite:
    """Answers the latest request, and never one older than the last that it answered."""

    name: str
    folder: Folder
    seal: Seal
    #: The site's own folder, which keeps its last reply.
    home: Path

    def serve(self, respond: Responder, timeout: float, may_be_done: bool) -> None:
        """Answer requests until the study's last one.

        With `may_be_done`, return also if an earlier command has answered that one.
        """
        kept, once = self._kept(), self.folder.once
        while True:
            for _ in pauses(0 if once else timeout):
                with self.folder.patiently():
                    if kept is not None and not kept.written:
                        self.folder.ensure(reply_to(kept.name), kept.reply)
                        kept.written = True
                        if kept.is_last and kept.is_new:
                            return
                    if answered := self._answer(respond, kept):
                        kept = answered
                        break
                    if kept is not None and kept.is_last and may_be_done:
                        return
            else:
                raise self._waiting(kept) if once else self._gave_up(timeout)

    def _answer(self, respond: Responder, kept: "_Kept | None") -> "_Kept | None":
        """Answer the newest request, if there is one after `kept`, and store the reply."""
        names, latest = set(self.folder.names(self.name)), None
        if kept is not None and reply_to(kept.name) not in names:
            kept.written = False
        for name in sorted((name for name in names if name.endswith(REQUEST)), reverse=True):
            is_newer = kept is None or name > kept.name
            if (is_newer and latest is None) or reply_to(name) not in names:
                opened = self.folder.open(name, self.seal)
                if opened and is_newer and latest is None:
                    latest = name, *opened
                elif opened and kept is not None and name < kept.name:
                    self.folder.ignore(name, "is older than a request that was answered")
                    # That reply tells a coordinator that it has fallen behind.
                    self.folder.say_once(self._carry(kept.name))
        if latest is None:
            return None
        name, request, answers = latest
        reply = respond(request)
        sealed = self.seal.close(reply, reply_to(name), answers)
        is_last = request.is_last or reply.is_last
        if reply.is_last:
            self.folder.say_once(self._carry(name))
        write_atomically(self._path, json.dumps([name, is_last]).encode() + b"\n" + sealed)
        return _Kept(name, is_last, sealed, is_new=True)

    def _kept(self) -> "_Kept | None":
        with suppress(FileNotFoundError):
            heading, _, sealed = self._path.read_bytes().partition(b"\n")
            name, is_last = json.loads(heading)
            return _Kept(name, is_last, sealed)
        return None

    @property
    def _path(self) -> Path:
        return self.home / f"last-{self.seal.study[:16]}{REPLY}"

    def _waiting(self, kept: "_Kept | None") -> Awaiting:
        again = f"Put its next request in {self.folder.show(self.name)}, and run this again."
        if kept is None or kept.is_last:
            return Awaiting("The coordinator is awaited: no request has come yet.", again)
        return Awaiting("The coordinator is awaited.", self._carry(kept.name), again)

    def _carry(self, request: str) -> str:
        reply = self.folder.show(reply_to(request))
        return f"Unless the folder is shared, carry {reply} to the coordinator."

    def _gave_up(self, timeout: float) -> SiteError:
        return SiteError(
            f"no request came in {self.folder.show(self.name)} for {timeout:g} s: join again "
            "when the coordinator is running"
        )


@dataclass
class _Kept:
    """The last request that was answered, and the reply's file."""

    name: str
    is_last: bool
    reply: bytes
    #: Whether this process answered it, and whether it has seen the reply in the folder.
    is_new: bool = False
    written: bool = False
