"""The site's end of the protocol: a cohort of one, with its state on disk."""

import json
import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedspan.core.engine import Census
from fedspan.core.errors import FedspanError, SiteError
from fedspan.core.host import SiteHost
from fedspan.core.messages import Request
from fedspan.core.portable import from_json, only_from
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import RunRecord, write_run
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Json
from fedspan.engines.flower.disclosure import Floors, Refusal, log_sent
from fedspan.engines.flower.letters import PROTOCOL, Letter
from fedspan.engines.flower.versions import StateVersions

#: For the site's own operator. It may quote cells, and never leaves the site.
log = logging.getLogger("fedspan.site")
ERROR = "error: "


@dataclass(frozen=True)
class SiteSettings:
    """What a site decides for itself."""

    name: str
    data: Path
    #: Holds its key, its private state and its logs.
    folder: Path
    #: The run folder that it ends with.
    out: Path
    floors: Floors = field(default_factory=Floors)
    #: The packages besides fedspan whose code a request may name; None means any.
    allow: tuple[str, ...] | None = ()


class Site:
    """All that it holds in memory is a cache: a new one can answer the next letter."""

    def __init__(self, settings: SiteSettings) -> None:
        self._settings = settings
        self._opened: tuple[SiteHost, str] | None = None
        # The same object for the same JSON lets the host keep its prepared rows.
        self._build = lru_cache(maxsize=8)(lambda text: from_json(json.loads(text)))

    def answer(self, letter: Letter) -> Letter:
        heading = {"run": letter.details.get("run"), "step": letter.details.get("kind")}
        allow = self._settings.allow
        try:
            with nullcontext() if allow is None else only_from(allow):
                reply = self._dispatch(letter, heading)
        except FedspanError as error:
            log.error("%s%s", ERROR, error)
            reply = Letter({"error": error.public, "kind": type(error).__name__})
        except Exception as error:
            # Its text could quote a cell.
            log.exception("%s%s: %s", ERROR, type(error).__name__, error)
            reply = Letter({"error": f"it failed with {type(error).__name__}; its log says why"})
        log_sent(self._settings.folder, heading, reply)
        when = f" in round {heading['round']}" if heading.get("round") else ""
        log.info("Answered %s%s.", heading["step"], when)
        return reply

    def _dispatch(self, letter: Letter, heading: dict[str, Json]) -> Letter:
        details = letter.details
        if details.get("protocol") != PROTOCOL:
            raise SiteError("its fedspan and the coordinator's differ: install the same release")
        if details["site"] != self._settings.name:
            raise SiteError(f"its key belongs to a site called {self._settings.name!r}")
        if details["kind"] == "census" or self._opened is None:
            self._opened = None
            data = self._load(details["source"])
            self._opened = SiteHost(data), f"{data.fingerprint():x}"
        host, fingerprint = self._opened
        if details["kind"] == "census":
            heading["about"] = Census.about
            rows, dropped = int(host.data.sizes[0]), dict(host.data.dropped)
            return Letter({"rows": rows, "dropped": dropped, "fingerprint": fingerprint})
        if details["fingerprint"] != fingerprint:
            self._opened = None
            raise SiteError("its data has changed since the run began: restore it and resume")
        if details["kind"] == "result":
            heading["about"] = "That the result was stored."
            return self._store_result(letter)
        request = self._request(letter)
        heading |= {"step": request.label, "round": request.round, "about": request.info.about}
        return self._step(host, request, details)

    def _load(self, source: Json) -> SiteData:
        name = self._settings.name
        own = from_json(source).with_files({name: self._settings.data})
        try:
            data: SiteData = own.load()
        except (FedspanError, OSError) as error:
            # A parser's complaint, or a file's first line taken for names, could quote cells.
            raise Refusal("it cannot use its file; its log says why", str(error)) from None
        if name not in data.names:
            raise SiteError("its file has no usable row for this site")
        if len(data.names) > 1:
            data = data.select(np.array([data.names.index(name)]))
        self._settings.floors.check_rows(int(data.sizes[0]))
        return data

    def _request(self, letter: Letter) -> Request:
        fields: dict[str, Any] = dict(letter.details["request"])
        for name in ("algorithm", "preparer"):
            fields[name] = self._build(json.dumps(fields[name]))
        return Request(message=letter.arrays, sample=None, **fields)

    def _step(self, host: SiteHost, request: Request, details: dict[str, Json]) -> Letter:
        versions = StateVersions(self._settings.folder, details["run"])
        state = [versions.read(details["state"])] if details["state"] else []
        host.ledger.restore(request.generation, state)
        answer = host.answer(request)
        self._settings.floors.check_levels(answer.tally)
        versions.retain(details["retain"])
        if kept := host.ledger.pending_writes > 0:
            versions.write(details["version"], host.private.pack(slice(None)))
        arrays = answer.pack()[1]
        return Letter({"tally": answer.tally, "facts": answer.facts, "kept": kept}, arrays)

    def _store_result(self, letter: Letter) -> Letter:
        details = letter.details
        private = PrivateState([self._settings.name])
        if details["state"]:
            versions = StateVersions(self._settings.folder, details["run"])
            private = PrivateState.unpack(versions.read(details["state"]))
        if details["private"] is not None:
            private = private.only(details["private"])
        record = RunRecord(**details["record"], shared=letter.arrays, private=private)
        write_run(self._settings.out, record, overwrite=True)
        return Letter({"stored": True})
