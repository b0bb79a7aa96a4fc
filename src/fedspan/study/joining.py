"""A site's part in a study: its review beforehand, and its answers."""

import json
import logging
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fedspan.core.checks import nearest
from fedspan.core.errors import DataError, SettingError, SiteError
from fedspan.core.portable import only_from
from fedspan.core.release import Floors
from fedspan.core.storage import locked, write_json
from fedspan.core.studyfolder import StudyRecord, check_writable, write_study
from fedspan.engines import require
from fedspan.engines.folder.files import Awaiting, Folder, locate
from fedspan.engines.folder.site import FolderSite
from fedspan.protocol import keys
from fedspan.protocol.envelope import digest
from fedspan.protocol.log import Outgoing
from fedspan.protocol.sealing import Seal
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.site import Site, SiteSettings, log
from fedspan.protocol.transport import Message, Notify, Responder
from fedspan.report.pages.study import write_reports
from fedspan.study.fitting import warn
from fedspan.study.invitation import Invitation
from fedspan.study.member import Member
from fedspan.study.review import Review

FLOWER_TIMEOUT = 86_400.0
#: How long a site that refuses every analysis waits to tell the coordinator so.
REFUSAL_NOTICE_SECONDS = 20.0
NODE_LOG = "node.log"
#: Says where the results of the study under way go and, once they have come, which failed.
_JOINED = "joined.json"


@dataclass(frozen=True)
class Invited:
    """A site, its file, and the invitation that it holds."""

    name: str
    data: Path
    invitation_path: Path
    #: Holds its keys, its private state and its logs.
    folder: Path
    floors: Floors = field(default_factory=Floors)
    allow: Collection[str] = ()
    reading: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sites = self.invitation.sites
        if self.name not in sites:
            hint = nearest(self.name, sites)
            raise SettingError(
                f"the study's sites are {', '.join(sites)}, and not {self.name!r}{hint}"
            )
        if not self.data.is_file():
            raise DataError(f"{self.data} is not a file")
        if self.allow:
            sys.path.append(str(Path.cwd()))  # an allowed package may lie there
        if self.invitation.plan is None:
            warn(
                f"{self.invitation_path} is an older invitation that holds no plan, so it approves "
                "anything that the coordinator asks: ask for a new one"
            )

    @cached_property
    def invitation(self) -> Invitation:
        return Invitation.read(self.invitation_path)

    @cached_property
    def member(self) -> Member:
        sites, plan = self.invitation.sites, self.invitation.approved
        return Member(self.name, [self.data], sites, plan, self.floors, self.reading)

    def review(self) -> dict[str, Review]:
        """It writes nothing, and reaches nobody."""
        if self.invitation.keys and (self.folder / keys.AGREEMENT_KEY).exists():
            self._masks()
        with only_from(self.allow):
            return self.member.reviews

    def join(
        self,
        out: Path,
        notify: Notify,
        overwrite: bool = False,
        timeout: float | None = None,
        exchange: str | None = None,
        once: bool = False,
        confirm: Callable[[Sequence[Outgoing]], None] = lambda replies: None,
    ) -> list[str]:
        """Answer until the study ends, and return the analyses that failed.

        With `once` it raises `Awaiting` where it would wait for a file.
        """
        invitation = self.invitation
        if invitation.folder is None:
            if once or exchange:
                raise SettingError("--once and --exchange are for a study with a `folder`")
            require("flower")
        joined = self._check_out(out, overwrite)
        refused = {name: found.refusals for name, found in self.review().items() if found.refusals}
        for name, refusals in refused.items():
            for refusal in refusals:
                notify(f"{name}: {refusal}")
        refuses_all = bool(refused) and len(refused) == len(self.member.reviews)
        masks = self._masks() if invitation.keys else None
        keys.ensure_site_keys(self.folder, self.name)
        settings = SiteSettings(self.name, self.folder, self.member.policy, self.allow, masks)
        with locked(self.folder), self._logging(notify):
            write_json(self.folder / _JOINED, joined)
            site = Site(replace(settings, confirm=confirm), self.member)
            self.member.keep = lambda study: self._keep(study, out, joined)
            if refuses_all:
                wait = min(timeout or math.inf, REFUSAL_NOTICE_SECONDS)
                with suppress(SiteError, Awaiting):
                    self._serve(_leaving(site), wait, notify, exchange, once, may_be_done=False)
                first = next(iter(refused.values()))[0]
                raise SiteError(f"site {self.name!r} cannot take part: {first}")
            is_done = joined["failed"] is not None and (once or not (overwrite or joined["failed"]))
            self._serve(site, timeout, notify, exchange, once, is_done)
        if "" in site.errors or joined["failed"] is None:
            raise SiteError(
                f"the study's result was not stored: {site.errors.get('', 'join again')}"
            )
        if not joined["kept"]:
            why = "; ".join(site.errors.values()) or "the coordinator knows why"
            raise SiteError(f"the study ended with no result: {why}")
        return list(joined["failed"])

    def _check_out(self, out: Path, overwrite: bool) -> dict[str, Any]:
        """The same command may come again, to go on or to learn that the study is over."""
        joined = {"out": str(out.absolute()), "invitation": self.invitation.fingerprint}
        with suppress(FileNotFoundError, ValueError):
            before: dict[str, Any] = json.loads((self.folder / _JOINED).read_bytes())
            goes_on = before["failed"] != [] or self.invitation.folder is not None
            if (
                joined.items() <= before.items()
                and goes_on
                and (out.exists() or not before["kept"])
            ):
                return before
        check_writable(out, overwrite)
        return joined | {"failed": None, "kept": False}

    def _keep(self, study: StudyRecord, out: Path, joined: dict[str, Any]) -> None:
        if study.runs:
            study.details["fingerprint"] = self.invitation.fingerprint
            write_study(out, study)
            write_reports(study, out)
        joined |= {"failed": list(study.failures), "kept": bool(study.runs)}
        write_json(self.folder / _JOINED, joined)

    def _masks(self) -> Masks:
        listed, path = self.invitation.keys, self.folder / keys.AGREEMENT_KEY
        key = keys.agreement_key(self.folder) if path.exists() else None
        if key is None or key.public_key().public_bytes_raw().hex() != listed[self.name]:
            raise SettingError(
                f"the invitation holds another key for {self.name!r} than that in {self.folder}: "
                "give the folder of `fedspan deploy key` with --folder, or send the coordinator "
                "this site's public key and ask for a new invitation"
            )
        return Masks(self.name, key, listed, self.invitation.fingerprint)

    def _serve(
        self,
        respond: Responder,
        timeout: float | None,
        notify: Notify,
        exchange: str | None,
        once: bool,
        may_be_done: bool,
    ) -> None:
        invitation, key = self.invitation, self.folder / keys.SITE_KEY
        if invitation.folder is None:
            from fedspan.engines.flower.client import serve

            address, authority = str(invitation.address), str(invitation.authority)
            notify(f"Joining {address} as {self.name}, with the key in {self.folder}.")
            return serve(
                respond, address, authority, key, self.folder, timeout or FLOWER_TIMEOUT, notify
            )
        folder = Folder(exchange or locate(invitation.folder, self.invitation_path), notify)
        if not once:
            notify(f"Watching {folder.show(self.name)} as {self.name}.")
        coordinator = keys.from_pem(str(invitation.coordinator))
        seal = Seal(digest(keys.as_pem(coordinator)), keys.identity_key(key), coordinator)
        own = FolderSite(self.name, folder, seal, self.folder)
        return own.serve(respond, timeout or math.inf, once, may_be_done)

    @contextmanager
    def _logging(self, notify: Notify) -> Iterator[None]:
        """The site's lines go to its operator, and with any traceback to its own file."""
        to_file = logging.FileHandler(self.folder / NODE_LOG, encoding="utf-8")
        to_file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        handlers, level = [to_file, _Notifying(notify)], log.level
        log.setLevel(logging.DEBUG)
        for handler in handlers:
            log.addHandler(handler)
        try:
            yield
        finally:
            log.setLevel(level)
            for handler in handlers:
                log.removeHandler(handler)
                handler.close()


class _Notifying(logging.Handler):
    def __init__(self, notify: Notify) -> None:
        super().__init__(logging.INFO)
        self._notify = notify

    def emit(self, record: logging.LogRecord) -> None:
        self._notify(" ".join(record.getMessage().split()))


def _leaving(respond: Responder) -> Responder:
    """Gives one reply, after which the site leaves."""

    def once(request: Message) -> Message:
        reply = respond(request)
        return replace(reply, details=reply.details | {"last": True})

    return once
