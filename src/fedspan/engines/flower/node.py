"""Keeps a site's SuperNode running until the coordinator dismisses it."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fedspan.core.errors import SiteError
from fedspan.core.portable import to_json
from fedspan.core.storage import locked, write_atomically
from fedspan.engines.flower.credentials import AUTHORITY, Invitation
from fedspan.engines.flower.processes import Program
from fedspan.engines.flower.site import ERROR, SiteSettings

NODE_LOG = "node.log"
#: The line with which the SuperNode says that it was dismissed.
DONE = "The run is finished."
#: How often in a row a SuperNode may stop without having answered anything.
MAX_IDLE_STARTS = 5
_FATAL = {
    "Failed to activate SuperNode": "the coordinator has not registered this site's key",
    "CERTIFICATE_VERIFY_FAILED": "the coordinator's certificate is not the invitation's",
}


@dataclass
class Node:
    """A SuperNode stops when its SuperLink is replaced, as on a resume, and is started again."""

    settings: SiteSettings
    invitation: Invitation
    notify: Callable[[str], None] = lambda text: None
    environment: Mapping[str, str] = field(default_factory=dict)
    finished: bool = False
    _heard: float = field(default_factory=time.monotonic)
    _idle_starts: int = 0

    def start(self) -> None:
        folder = self.settings.folder
        write_atomically(folder / AUTHORITY, self.invitation.authority.encode())
        given = {"site": to_json(self.settings), "address": self.invitation.address}
        environment = {"FLWR_HOME": str(folder / ".flwr"), **self.environment}
        self.program = Program("supernode", given, folder / NODE_LOG, environment)
        self._idle_starts += 1
        self._relay = threading.Thread(target=self._relay_lines, daemon=True)
        self._relay.start()

    def tend(self) -> None:
        """Start the SuperNode again if it has stopped, unless that cannot help."""
        if self.program.process.poll() is None:
            return
        self.stop()
        if self.finished:
            return
        logged = self.program.logged()
        for sign, reason in _FATAL.items():
            if sign in logged:
                raise SiteError(f"site {self.settings.name!r} cannot join: {reason}")
        if self._idle_starts >= MAX_IDLE_STARTS:
            raise SiteError(
                f"the SuperNode of site {self.settings.name!r} keeps stopping: "
                f"{self.program.last_words()}"
            )
        self.notify("The connection ended. Connecting again.")
        self.start()

    def last_said(self) -> str:
        """The site's latest error in full, as its own operator reads it."""
        lines = [line for line in self.program.logged().splitlines() if line.startswith(ERROR)]
        return lines[-1].removeprefix(ERROR) if lines else self.program.last_words()

    def stop(self) -> None:
        self.program.stop()
        self._relay.join()

    def run(self, patience: float) -> None:
        """Take part in one run. Gives up after `patience` seconds without a request."""
        with locked(self.settings.folder):
            self.start()
            try:
                while not self.finished:
                    if time.monotonic() - self._heard > patience:
                        raise SiteError(
                            f"no request came from {self.invitation.address} for {patience:g} s: "
                            "join again when the coordinator is running"
                        )
                    time.sleep(0.1)
                    self.tend()
            finally:
                self.stop()

    def _relay_lines(self) -> None:
        with self.program.output as lines:
            for line in lines:
                self._heard, self._idle_starts = time.monotonic(), 0
                self.finished |= line.strip() == DONE
                self.notify(line.strip())
