"""A site's log of all that it sent."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from fedspan.core.storage import append_json, plain_json, read_json_lines
from fedspan.core.types import Arrays, Json
from fedspan.protocol.transport import Message

SENT_LOG = "sent.jsonl"


@dataclass
class Outgoing:
    """One analysis's reply, before it is logged and sent."""

    #: The run, analysis, step and round that it answers, and what the step is about.
    heading: dict[str, Json]
    message: Message = field(default_factory=lambda: Message({}))
    #: In a secure study, what lies under the masks: arrays, and JSON.
    masked: tuple[Arrays, dict[str, Json]] | None = None

    @property
    def arrays(self) -> Arrays:
        """The site's own terms."""
        return self.message.arrays if self.masked is None else self.masked[0]

    @property
    def refuses(self) -> bool:
        return "error" in self.message.details or bool(self.masked and self.masked[1]["refusal"])

    def line(self) -> dict[str, Json]:
        """The log's line for this reply. It holds any JSON in full, and each array's shape."""
        line = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            **self.heading,
            "bytes": self.message.size,
            "arrays": {name: list(array.shape) for name, array in self.arrays.items()},
            "json": _filled(self.message.details),
        }
        return line if self.masked is None else line | {"masked": _filled(self.masked[1])}


def log_sent(folder: Path, outgoing: Outgoing, durable: bool) -> None:
    append_json(folder / SENT_LOG, outgoing.line(), durable)


def read_sent(folder: Path) -> Iterator[dict[str, Json]]:
    return read_json_lines(folder / SENT_LOG)


def _filled(details: dict[str, Json]) -> dict[str, Json]:
    return {key: value for key, value in plain_json(details).items() if value and key != "step"}
