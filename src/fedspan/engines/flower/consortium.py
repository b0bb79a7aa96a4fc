"""The engine for sites that others run: it starts only the SuperLink."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from fedspan.core.sitedata import Source
from fedspan.engines.flower.coordinator import Coordinator
from fedspan.engines.flower.courier import Courier
from fedspan.engines.flower.link import superlink


class ConsortiumEngine(Coordinator):
    def __init__(
        self,
        tls: Path,
        listen: tuple[str, int],
        keys: Mapping[str, str],
        timeout: float,
        notify: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`tls` is the folder of the certificate, and `keys` holds each site's public key."""
        super().__init__(timeout)
        self._tls, self._listen, self._keys, self._notify = tls, listen, keys, notify

    def _connect(self, source: Source, resources: ExitStack) -> tuple[Courier, Source]:
        link = resources.enter_context(superlink(self._tls, *self._listen, self._keys))
        self._notify(f"Listening on port {self._listen[1]} for {', '.join(self._keys)}.")
        return Courier(link.grid, link.nodes, notify=self._notify), source
