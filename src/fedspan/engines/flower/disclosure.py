"""What a site lets out: its floors, and the log of all that it sent."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedspan.core.checks import check_integer
from fedspan.core.errors import SiteError
from fedspan.core.storage import plain_json
from fedspan.core.types import Json

if TYPE_CHECKING:
    from fedspan.engines.flower.letters import Letter

SENT_LOG = "sent.jsonl"


class Refusal(SiteError):
    """A site will not answer. The `detail` is for its own operator."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(f"{message} ({detail})" if detail else message)
        self._message = message

    @property
    def public(self) -> str:
        return self._message


@dataclass(frozen=True)
class Floors:
    """The fewest rows, and the fewest of any category level that occurs, for a site to answer."""

    rows: int = 1
    level_count: int = 1

    def __post_init__(self) -> None:
        check_integer("--min-rows", self.rows)
        check_integer("--min-level-count", self.level_count)

    def check_rows(self, rows: int) -> None:
        if rows < self.rows:
            message = f"it refuses to answer with fewer than {self.rows:,} usable rows"
            raise Refusal(message, f"it has {rows:,}")

    def check_levels(self, tally: dict[str, Json]) -> None:
        """Only "levels" is held to the floor: item ids travel under "items"."""
        for column, level, count in _counts(tally.get("levels", {}), ""):
            if 0 < count < self.level_count:
                name = column.split(":", 1)[-1]
                raise Refusal(
                    f"it refuses to answer, because a level of column {name!r} has fewer than "
                    f"{self.level_count:,} rows: group rare levels or leave the column out",
                    f"{level!r} has {count:,}",
                )


def _counts(tally: dict[str, Json], column: str) -> Iterator[tuple[str, str, int]]:
    for key, value in tally.items():
        yield from _counts(value, key) if isinstance(value, dict) else [(column, key, value)]


def log_sent(folder: Path, heading: dict[str, Json], reply: "Letter") -> None:
    """Append a line, before the reply leaves. JSON is logged whole, and arrays by shape."""
    details, arrays = reply.encode()
    line = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        **heading,
        "bytes": len(details) + len(arrays),
        "arrays": {name: list(array.shape) for name, array in reply.arrays.items()},
        "json": {key: value for key, value in plain_json(reply.details).items() if value},
    }
    with (folder / SENT_LOG).open("a", encoding="utf-8") as log:
        log.write(json.dumps(line, ensure_ascii=False) + "\n")
        log.flush()
        os.fsync(log.fileno())


def read_sent(folder: Path) -> Iterator[dict[str, Json]]:
    """The log's lines, less any that a crash cut short."""
    with (folder / SENT_LOG).open(encoding="utf-8", errors="replace") as log:
        for line in log:
            try:
                yield json.loads(line)
            except ValueError:
                continue
