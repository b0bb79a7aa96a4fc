"""Flower's programs as child processes that report to nobody and end with their parent."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from fedspan.core.types import Json

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_TRACING_ENABLED": "0",
}
STOP_SECONDS = 5.0


class Program:
    """A module of `programs`. It reads its settings from standard input, and ends when that closes,
    as it does even if this process is killed."""

    def __init__(
        self, name: str, settings: Json, log: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self.log = log
        with log.open("ab") as errors:
            self._log_start = errors.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.programs.{name}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**os.environ, **direct("127.0.0.1"), **(environment or {}), **QUIET},
                # Ctrl-C goes to the parent alone, which then stops its children in order.
                process_group=0,
                text=True,
            )
        assert self.process.stdin is not None and self.process.stdout is not None
        self._input, self.output = self.process.stdin, self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(settings), file=self._input, flush=True)

    def logged(self) -> str:
        """What this process has written to its log."""
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def last_words(self) -> str:
        return (self.logged().strip().splitlines() or ["it left no message"])[-1]

    def ask_to_stop(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def read_settings(on_close: Callable[[], None]) -> Json:
    """In the child: its settings. `on_close` is called once the parent has let go."""
    settings = json.loads(sys.stdin.readline())

    def watch() -> None:
        # Not through sys.stdin, whose lock a thread must not hold when Python exits.
        while os.read(0, 1):
            pass
        on_close()

    threading.Thread(target=watch, daemon=True).start()
    return settings


def direct(host: str) -> dict[str, str]:
    """The environment in which calls to this host bypass any proxy."""
    before = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = before if before == "*" else ",".join(filter(None, [before, host]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
