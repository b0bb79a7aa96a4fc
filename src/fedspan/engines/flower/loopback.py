"""A whole deployment on this machine: TLS, a SuperLink, and a process for each site."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedspan.core.errors import SettingError, SiteError
from fedspan.core.portable import Factory
from fedspan.core.types import Json
from fedspan.engines.flower.certificates import AUTHORITY, LOOPBACK, ensure_certificate
from fedspan.engines.flower.client import NODE_LOG
from fedspan.engines.flower.loopback_site import GAVE_UP
from fedspan.engines.flower.mailbox import Mailbox
from fedspan.engines.flower.server import bind, superlink
from fedspan.protocol.transport import Message, Transport

#: The memory of a site's process, without and with torch.
SITE_BYTES, TORCH_SITE_BYTES = 250_000_000, 600_000_000
#: Beyond this, starting the processes alone takes most of a minute.
SITES_PER_CORE = 16
#: How often in a row a site's process may be started without answering anything.
MAX_IDLE_STARTS = 5


@dataclass(frozen=True)
class LoopbackSite:
    #: Takes its log.
    folder: Path
    #: The file of its private key, and the public half as PEM.
    key: Path
    public_key: str
    #: Built in the site's process, it gives the site's `Responder`.
    responder: Factory


def check_size(sites: int) -> None:
    """Refuse more sites than this machine can give a process each."""
    each = TORCH_SITE_BYTES if "torch" in sys.modules else SITE_BYTES
    room = min(psutil.virtual_memory().available // each, SITES_PER_CORE * _cores())
    if sites > room:
        raise SettingError(
            f"a Flower rehearsal starts a process for each of the {sites:,} sites, and this "
            f"machine has room for {room:,}: rehearse on fewer sites, or use the local or "
            "ray engine"
        )


@contextmanager
def loopback(sites: Mapping[str, LoopbackSite], scratch: Path) -> Iterator[Transport]:
    """Run the sites. The folder `scratch` is deleted at the end, even if this process is killed."""
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        tls = scratch / "coordinator"
        ensure_certificate(tls, [LOOPBACK])
        listener = stack.enter_context(bind(LOOPBACK, 0))
        settings = {
            "address": f"{LOOPBACK}:{listener.getsockname()[1]}",
            "authority": (tls / AUTHORITY).read_text("ascii"),
            "scratch": str(scratch.absolute()),
            "parent": os.getpid(),
        }
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": str(max(1, _cores() // max(1, len(sites)))),
            **_bypassing_proxies(),
        }
        processes = {
            name: stack.enter_context(closing(_Process(name, site, settings, environment)))
            for name, site in sites.items()
        }
        keys = {name: site.public_key for name, site in sites.items()}
        mailbox = stack.enter_context(superlink(tls, listener, keys, lambda line: None))
        yield _Supervised(mailbox, processes)


class _Process:
    """A site's process. It ends by itself if this one dies."""

    def __init__(
        self, name: str, site: LoopbackSite, settings: Json, environment: Mapping[str, str]
    ) -> None:
        self._name, self._log, self._environment = name, site.folder / NODE_LOG, environment
        self._settings = settings | {
            "folder": str(site.folder),
            "key": str(site.key),
            "responder": [site.responder.name, dict(site.responder.arguments)],
        }
        self.idle_starts = 0
        self._start()

    def restart_if_ended(self, wanted: bool) -> None:
        """Start it again if it died, or if it left and is `wanted`, unless that cannot help."""
        status = self._child.poll()
        if status is None or (status == 0 and not wanted):
            return
        if status == GAVE_UP or self.idle_starts >= MAX_IDLE_STARTS:
            lines = self._log.read_text(errors="replace").strip().splitlines()
            said = lines[-1] if lines and status > 0 else f"it ended with status {status}"
            raise SiteError(f"the process of site {self._name!r} cannot go on: {said}")
        self.close()
        self._start()

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()

    def _start(self) -> None:
        line = json.dumps(self._settings).encode() + b"\n"
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.loopback_site"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                # So that Ctrl-C goes to the parent alone, on POSIX and on Windows.
                process_group=0,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self.idle_starts += 1
        assert self._child.stdin is not None
        with suppress(BrokenPipeError):
            self._child.stdin.write(line)
            self._child.stdin.flush()


class _Supervised(Transport):
    def __init__(self, mailbox: Mailbox, processes: Mapping[str, _Process]) -> None:
        self.sites, self._mailbox, self._processes = mailbox.sites, mailbox, processes
        mailbox.watch = self._restart_ended

    def ask(
        self, requests: Mapping[str, Message], timeout: float
    ) -> Generator[tuple[str, Message], None, None]:
        with closing(self._mailbox.ask(requests, timeout)) as replies:
            for site, reply in replies:
                self._processes[site].idle_starts = 0
                yield site, reply

    def _restart_ended(self, waiting: Collection[str]) -> None:
        for site, process in self._processes.items():
            process.restart_if_ended(site in waiting)


def _bypassing_proxies() -> dict[str, str]:
    before = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = before if before == "*" else ",".join(filter(None, [before, LOOPBACK]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
