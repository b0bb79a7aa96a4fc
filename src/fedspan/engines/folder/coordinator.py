"""The coordinator's end of a folder."""

import json
from collections.abc import Generator, Mapping
from pathlib import Path

from fedspan.core.storage import files_in, write_atomically, write_json
from fedspan.core.types import Json
from fedspan.engines.folder.files import (
    REPLY,
    REQUEST,
    Awaiting,
    Folder,
    file_digest,
    pauses,
    reply_to,
)
from fedspan.engines.folder.order import Superseded, request_of
from fedspan.protocol.envelope import digest
from fedspan.protocol.keys import as_pem
from fedspan.protocol.sealing import Seal
from fedspan.protocol.transport import Message, Transport

_LATEST = "latest.json"


class FolderTransport(Transport):
    """Writes requests as files, and waits for replies. A repeated request keeps its files.

    If the folder is not watched, it raises `Awaiting` where it would wait.

    Args:
        outbox: The coordinator's own folder, for the number and copies of its latest requests.
    """

    def __init__(self, folder: Folder, seals: Mapping[str, Seal], run: str, outbox: Path) -> None:
        self.sites = list(seals)
        self._folder, self._seals, self._run = folder, seals, run
        self._outbox, self._once = outbox, folder.once
        outbox.mkdir(parents=True, exist_ok=True)

    def ask(
        self, requests: Mapping[str, Message], timeout: float
    ) -> Generator[tuple[str, Message], None, None]:
        stem, sealed = self._seal(requests)
        if not self._once:
            self._folder.say_once(f"Watching {self._folder.show()} for {', '.join(self.sites)}.")
        names = {site: f"{site}/{stem}{REQUEST}" for site in requests}
        digests = {site: file_digest(sealed[site]) for site in requests}
        unwritten, waiting = set(requests), list(requests)
        for _ in pauses(0 if self._once else timeout):
            with self._folder.patiently():
                listed = {site: self._folder.names(site) for site in waiting}
                for site, found in listed.items():
                    for name in found:
                        if name > names[site] or (name == names[site] and site in unwritten):
                            self._check_is_own(site, name, digests[site])
                for site, found in listed.items():
                    if site in unwritten or names[site] not in found:
                        self._folder.ensure(names[site], sealed[site])
                        self._warn_of_strays(site, [*found, names[site]])
                        unwritten.discard(site)
                if all(request.is_last for request in requests.values()):
                    # Nobody is kept waiting for a receipt that has to be carried back.
                    return self._folder.say_once(self._carry(stem, waiting))
                for site, found in listed.items():
                    if (name := reply_to(names[site])) not in found:
                        continue
                    if opened := self._folder.open(name, self._seals[site], digests[site]):
                        waiting.remove(site)
                        yield site, opened[0]
                    else:
                        self._check_is_own(site, name, digests[site])
            if not waiting:
                return None
        if self._once:
            raise Awaiting(
                f"Exchange {int(stem.rpartition('-')[2])} awaits {', '.join(waiting)}.",
                self._carry(stem, waiting),
                f"Bring each reply back to {self._folder.show(f'SITE/{stem}{REPLY}')}, and run "
                "the same command again.",
            )
        return None

    def repeat_last(self) -> None:
        """Write the latest requests again where they are missing, unless they were answered."""
        stem, missing = self._stem(self._latest()["number"]), []
        for site in self.sites:
            name, copy = f"{site}/{stem}", self._copy(stem, site)
            if copy.exists() and self._folder.read(name + REPLY) is None:
                self._folder.ensure(name + REQUEST, copy.read_bytes())
                missing.append(site)
        if missing:
            self._folder.say_once(self._carry(stem, missing))

    def _seal(self, requests: Mapping[str, Message]) -> tuple[str, dict[str, bytes]]:
        """Return the stem of these requests' file names, and each site's sealed file."""
        # A site whose key was replaced cannot read the file that was made for the old one.
        keys = {site: as_pem(self._seals[site].other) for site in requests}
        asked = digest({site: [digest(request), keys[site]] for site, request in requests.items()})
        latest, index = self._latest(), self._outbox / _LATEST
        number = latest["number"] + (latest.get("asked") != asked)
        stem = self._stem(number)
        copies = {site: self._copy(stem, site) for site in requests}
        if number > latest["number"]:
            for site, request in requests.items():
                name = f"{site}/{stem}{REQUEST}"
                write_atomically(copies[site], self._seals[site].close(request, name))
            write_json(index, {"run": self._run, "number": number, "asked": asked})
            for stale in set(files_in(self._outbox)) - {index, *copies.values()}:
                stale.unlink()
        return stem, {site: copy.read_bytes() for site, copy in copies.items()}

    def _latest(self) -> Json:
        index = self._outbox / _LATEST
        latest = json.loads(index.read_bytes()) if index.exists() else {}
        return latest if latest.get("run") == self._run else {"number": 0}

    def _stem(self, number: int) -> str:
        return f"{self._run}-{number:06}"

    def _copy(self, stem: str, site: str) -> Path:
        return self._outbox / f"{stem}-{self.sites.index(site)}"

    def _check_is_own(self, site: str, name: str, request: str) -> None:
        """Raise if the file is signed, and belongs to another request than that of this digest."""
        if request_of(self._folder, self._seals[site], name) not in (None, request):
            raise Superseded(f"{self._folder.show(name)} is newer than its latest request")

    def _warn_of_strays(self, site: str, names: list[str]) -> None:
        """Warn of each reply whose name matches no request: it may be the awaited one, renamed."""
        for name in names:
            is_stray = name.endswith(REPLY) and name.removesuffix(REPLY) + REQUEST not in names
            if is_stray and self._folder.open(name, self._seals[site], answers=None):
                self._folder.ignore(name, "answers no request that is in the folder")

    def _carry(self, stem: str, sites: list[str]) -> str:
        files = "; ".join(f"{self._folder.show(f'{s}/{stem}{REQUEST}')} to {s}" for s in sites)
        return f"Unless the folder is shared, carry {files}."
