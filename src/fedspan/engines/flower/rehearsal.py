"""A whole deployment on loopback: keys, TLS, a SuperLink, and a SuperNode for each site."""

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil

from fedspan.core.engine import Census
from fedspan.core.errors import SettingError
from fedspan.core.private import PrivateState
from fedspan.core.sitedata import FileSource, Source
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Json
from fedspan.engines.flower import credentials
from fedspan.engines.flower.coordinator import Coordinator
from fedspan.engines.flower.courier import Courier
from fedspan.engines.flower.credentials import LOOPBACK
from fedspan.engines.flower.link import superlink
from fedspan.engines.flower.node import Node
from fedspan.engines.flower.processes import free_port
from fedspan.engines.flower.saved_rows import SavedRows, save_rows
from fedspan.engines.flower.site import SiteSettings
from fedspan.engines.flower.versions import StateVersions

#: The memory of a site's process, without and with torch.
SITE_BYTES, TORCH_SITE_BYTES = 250_000_000, 600_000_000
#: Beyond this the sites' polling alone keeps a core busy.
SITES_PER_CORE = 16


class Rehearsal(Coordinator):
    """All the sites are the user's own. So they have no floors, run any code, and hand their
    private state to the checkpoint and to the fitted model."""

    def __init__(self, timeout: float = 3600.0) -> None:
        super().__init__(timeout)
        self._nodes: dict[str, Node] = {}

    def open(self, source: Source) -> Census:
        super().open(source)
        return self._census  # which also counts the rows that belong to no site

    def _connect(self, source: Source, resources: ExitStack) -> tuple[Courier, Source]:
        data = source.load()
        self._census = Census.of(data)
        self._check_size(len(data.names))
        temporary = tempfile.TemporaryDirectory(prefix="fedspan-", ignore_cleanup_errors=True)
        scratch = Path(resources.enter_context(temporary))
        files = source.site_files() if isinstance(source, FileSource) else {}
        self.sites: dict[str, SiteSettings] = {}
        for number, name in enumerate(data.names):
            folder = scratch / f"site-{number}"
            folder.mkdir()
            rows = files[name].absolute() if files else save_rows(data, number, folder / "rows")
            self.sites[name] = SiteSettings(name, rows, folder, folder / "run", allow=None)
        return self._start(scratch, resources), source if files else SavedRows()

    def _check_size(self, sites: int) -> None:
        each = TORCH_SITE_BYTES if "torch" in sys.modules else SITE_BYTES
        room = min(psutil.virtual_memory().available // each, SITES_PER_CORE * _cores())
        if sites > room:
            raise SettingError(
                f"a Flower rehearsal starts a process for each of the {sites:,} sites, and this "
                f"machine has room for {room:,}: rehearse on fewer sites, or use the local or "
                "ray engine"
            )

    def _start(self, scratch: Path, resources: ExitStack) -> Courier:
        tls, port = scratch / "coordinator", free_port()
        credentials.ensure_certificate(tls, [LOOPBACK])
        authority = (tls / credentials.AUTHORITY).read_text()
        invitation = credentials.Invitation(f"{LOOPBACK}:{port}", list(self.sites), authority)
        keys = {
            name: credentials.read_public_key(credentials.ensure_site_key(site.folder, "site"))
            for name, site in self.sites.items()
        }
        link = resources.enter_context(superlink(tls, LOOPBACK, port, keys, scratch))
        environment = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": str(max(1, _cores() // max(1, len(keys)))),
        }
        self._nodes = {}
        resources.callback(self._stop_nodes)
        for name, site in self.sites.items():
            node = Node(site, invitation, environment=environment)
            node.start()
            self._nodes[name] = node

        def watch() -> None:
            for node in self._nodes.values():
                node.tend()

        return Courier(link.grid, link.nodes, watch)

    def _stop_nodes(self) -> None:
        for node in self._nodes.values():
            node.program.ask_to_stop()
        for node in self._nodes.values():
            node.stop()

    def _failure(self, site: str, text: str) -> str:
        # The site's log is about to be deleted, so what it withheld is quoted from there.
        node = self._nodes.get(site)
        withheld = node is not None and text.endswith("its log says why")
        return super()._failure(site, node.last_said() if node and withheld else text)

    def save(self, store: ArrayStore) -> Json:
        super().save(store)
        files = [store.write("private", packed) for packed in self._states().values()]
        return {"generation": self._generation, "files": files}

    def restore(self, store: ArrayStore, saved: Json) -> None:
        state = PrivateState.join(PrivateState.unpack(store.read(file)) for file in saved["files"])
        self._generation = saved["generation"]
        for position, site in enumerate(state.names):
            self._committed[site] = "round0-restored"
            packed = state.pack(slice(position, position + 1))
            self._versions(site).write(self._committed[site], packed)

    def collect(self, names: Sequence[str] | None) -> PrivateState:
        parts = map(PrivateState.unpack, self._states().values())
        state = PrivateState.join([PrivateState(list(self.sites)), *parts])
        return state if names is None else state.only(names)

    def _versions(self, site: str) -> StateVersions:
        return StateVersions(self.sites[site].folder, self._run)

    def _states(self) -> Mapping[str, Json]:
        return {site: self._versions(site).read(at) for site, at in self._committed.items()}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
