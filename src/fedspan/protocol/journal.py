"""The replies that a checkpoint does not hold yet, so that no site is asked twice."""

from contextlib import suppress
from pathlib import Path

from fedspan.core.storage import write_atomically
from fedspan.protocol.envelope import digest, unwrap, wrap
from fedspan.protocol.exchange import Ask, BySite
from fedspan.protocol.transport import Message


class ReplyJournal:
    """Keeps each exchange's replies on disk, and answers a repeated request from there.

    A checkpoint holds only whole rounds, but a round may have several exchanges, and the
    coordinator stops after each when files are carried by hand.
    """

    def __init__(self, folder: Path, ask: Ask) -> None:
        self._folder, self._ask = folder, ask
        self._recent: set[Path] = set()
        folder.mkdir(parents=True, exist_ok=True)

    def ask(self, requests: BySite) -> BySite:
        kind = next(iter(requests.values())).details["kind"]
        asked = digest({site: digest(request) for site, request in requests.items()})
        self._recent.add(path := self._folder / f"{kind}-{asked[:32]}")
        with suppress(FileNotFoundError, ValueError):
            return unwrap(Message.from_bytes(path.read_bytes()))
        replies = self._ask(requests)
        if len(replies) == len(requests) or any("error" in r.details for r in replies.values()):
            write_atomically(path, wrap(replies).to_bytes())
        return replies

    def prune(self) -> None:
        """Delete the replies that the last checkpoint already covers. Call it before the next."""
        for path in set(self._folder.glob("step-*")) - self._recent:
            path.unlink()
        self._recent = set()
