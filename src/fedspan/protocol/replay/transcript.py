"""The requests that a site has checked, from which a new process can replay a fit from the top."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedspan.core.errors import Refusal
from fedspan.core.storage import append_json, read_json_lines, write_atomically
from fedspan.core.types import Json
from fedspan.protocol.envelope import digest
from fedspan.protocol.replay.comparison import content
from fedspan.protocol.replay.coordinator import without_states
from fedspan.protocol.secure.screening import Progress
from fedspan.protocol.site_state import STATE, Heard
from fedspan.protocol.transport import Message

#: How many ways one step of a run may be rounded, as by a coordinator that moves to another
#: machine. Each gets fresh noise, which many would average away.
MAX_ROUNDINGS = 3


class Transcript:
    """`state/asked/`: each request under its digest, and an index of them in order."""

    def __init__(self, site_folder: Path, durable: bool) -> None:
        self._folder, self._durable = site_folder / STATE / "asked", durable
        self._index, self._screening = self._folder / "index.jsonl", self._folder / "screening.json"
        self.heard = Heard(site_folder, durable)
        lines = read_json_lines(self._index) if self._index.exists() else ()
        self._lines = {line["digest"]: line for line in lines}

    def has(self, analysis: str, part: Message) -> bool:
        return bool(self._lines.get(digest(part), {}).get("analysis") == analysis)

    def add(self, run: str, analysis: str, part: Message) -> None:
        details, key = part.details, digest(part)
        line = {"digest": key, "run": run, "analysis": analysis}
        if details["kind"] == "step":
            request, sites = details["request"], content(part)["details"]["sites"]
            position = [request.get(key) for key in ("stage", "round", "exchange", "step")]
            # The sites' entries hold digests of their rows, so corrected files make a new place.
            line["place"] = digest([details["run"], sites, position])
            line["form"] = digest(Message(request, without_states(part.arrays)))
            others = (each for each in self._lines.values() if each.get("place") == line["place"])
            if len({line["form"], *(each["form"] for each in others)}) > MAX_ROUNDINGS:
                raise Refusal(
                    f"it has answered this step in {MAX_ROUNDINGS} slightly different forms: begin "
                    "a new run"
                )
        self._write(self._folder / key, part.to_bytes())
        append_json(self._index, line, self._durable)
        self._lines[key] = line

    def leading_to(self, part: Message, since: str | None) -> list[Any]:
        """The requests that lead to `part`, and then `part`.

        They begin with the one that has the digest `since`, or else with None and the first of all.
        """
        chain: list[Any] = [part]
        while (after := chain[-1].details.get("after")) is not None:
            chain.append(self._read(after))
            if after == since:
                return chain[::-1]
        return [None, *chain[::-1]]

    def latest(self, run: str, analyses: Collection[str]) -> dict[str, Message]:
        """The last request of each of these analyses in this run, if it had any."""
        last = {line["analysis"]: key for key, line in self._lines.items() if line["run"] == run}
        return {name: self._read(key) for name, key in last.items() if name in analyses}

    def screening(self, run: str) -> Progress | None:
        """Where the screening stood at its last request in this run."""
        with suppress(FileNotFoundError):
            if (saved := json.loads(self._screening.read_bytes()))["run"] == run:
                return Progress(**saved["progress"])
        return None

    def add_screening(self, run: str, progress: Progress) -> None:
        self._write(self._screening, json.dumps({"run": run, "progress": vars(progress)}).encode())

    def _read(self, key: Json) -> Message:
        with suppress(FileNotFoundError, ValueError):
            if key in self._lines:
                return Message.from_bytes((self._folder / key).read_bytes())
        raise Refusal(
            "it refuses to go on from a request that it has no record of: if its folder was lost, "
            "the analysis must start again"
        )

    def _write(self, path: Path, content: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, self._durable)
