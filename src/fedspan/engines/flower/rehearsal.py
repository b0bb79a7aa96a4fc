"""`engine="flower"`: one fit as a whole deployment on loopback."""

import secrets
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from fedspan.core.engine import Census
from fedspan.core.portable import Factory, from_json, to_json
from fedspan.core.private import PrivateState
from fedspan.core.sitedata import FileSource, Source
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Arrays, Json
from fedspan.disclosure.gate import Policy
from fedspan.engines.flower.loopback import LoopbackSite, check_size, loopback
from fedspan.engines.flower.saved_rows import SavedRows, save_rows
from fedspan.protocol.approval import Approved, Approver, OwnResult
from fedspan.protocol.coordinator import Channel, Coordinator
from fedspan.protocol.exchange import Exchanger
from fedspan.protocol.keys import SITE_KEY, as_pem, identity_key
from fedspan.protocol.site import Site, SiteSettings
from fedspan.protocol.site_state import RunState
from fedspan.protocol.transport import Transport


class Rehearsal(Coordinator):
    """All the sites are the user's own. So they have no floors, run any code, and hand their
    private state to the checkpoint and to the fitted model."""

    def __init__(self, timeout: float = 3600.0) -> None:
        self._timeout, self._resources, self.results = timeout, ExitStack(), {}

    def open(self, source: Source) -> Census:
        data = source.load()
        self._check_size(len(data.names))
        temporary = tempfile.TemporaryDirectory(prefix="fedspan-", ignore_cleanup_errors=True)
        scratch = Path(self._resources.enter_context(temporary))
        files = source.site_files() if isinstance(source, FileSource) else {}
        self._folders = {name: scratch / f"site-{n}" for n, name in enumerate(data.names)}
        sites = {}
        for number, (name, folder) in enumerate(self._folders.items()):
            folder.mkdir()
            if files and isinstance(source, FileSource):
                own = source.with_files({name: files[name].absolute()})
            else:
                own = SavedRows(save_rows(data, number, folder / "rows"))
            arguments = {"name": name, "folder": str(folder), "source": to_json(own)}
            sites[name] = Factory(f"{__name__}:own_site", arguments)
        transport = self._resources.enter_context(self._start(sites, scratch))
        exchange = Exchanger(transport, secrets.token_hex(8), self._timeout, hurry=False)
        self.channel = Channel(
            lambda requests: exchange({"fit": requests})["fit"],
            transport,
            None,
            exchange.run,
            self._timeout,
        )
        super().open(source)
        return Census.of(data)  # which also counts the rows that belong to no site

    def save(self, store: ArrayStore) -> Json:
        super().save(store)
        files = [store.write("private", packed) for packed in self._states()]
        return {"generation": self._generation, "files": files}

    def restore(self, store: ArrayStore, saved: Json) -> None:
        state = PrivateState.join(PrivateState.unpack(store.read(file)) for file in saved["files"])
        self._generation = saved["generation"]
        for position, site in enumerate(state.names):
            self._committed[site] = "round0-restored"
            packed = state.pack(slice(position, position + 1))
            self._state_of(site).write(self._committed[site], packed)

    def collect(self, names: Sequence[str] | None) -> PrivateState:
        parts = map(PrivateState.unpack, self._states())
        state = PrivateState.join([PrivateState(list(self._folders)), *parts])
        return state if names is None else state.only(names)

    def close(self) -> None:
        self._resources.close()

    def _check_size(self, sites: int) -> None:
        check_size(sites)

    def _start(
        self, sites: Mapping[str, Factory], scratch: Path
    ) -> AbstractContextManager[Transport]:
        return on_loopback(sites, scratch)

    def _state_of(self, site: str) -> RunState:
        return RunState(self._folders[site], self._run, durable=False)

    def _states(self) -> list[Arrays]:
        return [self._state_of(site).read(at) for site, at in self._committed.items()]


def on_loopback(sites: Mapping[str, Factory], scratch: Path) -> AbstractContextManager[Transport]:
    """Give each site a key and a process. `scratch` is deleted at the end."""
    check_size(len(sites))
    started = {}
    for number, (name, responder) in enumerate(sites.items()):
        key = scratch / f"site-{number}" / SITE_KEY
        started[name] = LoopbackSite(
            key.parent, key, as_pem(identity_key(key).public_key()), responder
        )
    return loopback(started, scratch)


class _Anything(Approver):
    """Approves whatever is asked about one source."""

    def __init__(self, source: Source) -> None:
        self._approved = Approved(source.load, Policy())

    def approve(self, name: str, analysis: Json) -> Approved:
        return self._approved

    def finish(self, results: Mapping[str, OwnResult], study: Json) -> None:
        """The fit reads the sites' private state from their folders."""


def own_site(name: str, folder: str, source: Json) -> Site:
    settings = SiteSettings(name, Path(folder), allow=None, rehearsal=True)
    return Site(settings, _Anything(from_json(source)))
