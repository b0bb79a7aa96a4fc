"""A site's part in a study: its review beforehand, and its answers."""

import json
import logging
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from fedspan.core.checks import nearest
from fedspan.core.errors import DataError, SettingError, SiteError
from fedspan.core.portable import only_from
from fedspan.core.release import Floors
from fedspan.core.storage import locked, write_json
from fedspan.core.studyfolder import StudyRecord, check_writable
from fedspan.engines import require
from fedspan.engines.folder.address import is_path, locate
from fedspan.engines.folder.files import Awaiting, Folder
from fedspan.engines.folder.site import FolderSite
from fedspan.protocol import keys
from fedspan.protocol.envelope import digest, unwrap
from fedspan.protocol.exchange import grounds_in
from fedspan.protocol.log import Outgoing
from fedspan.protocol.sealing import Seal
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.secure.signing import Signer
from fedspan.protocol.site import SiteSettings, log
from fedspan.protocol.transport import Message, Notify, Responder
from fedspan.study.amending import Heading, Results
from fedspan.study.fitting import warn
from fedspan.study.invitation import Invitation
from fedspan.study.participant import Participant, ParticipatingSite
from fedspan.study.review import Review

#: How long a site on Flower waits for a request, unless it is told otherwise.
PATIENCE_SECONDS = 86_400.0
#: How long a site that refuses every analysis waits to tell the coordinator so.
REFUSAL_NOTICE_SECONDS = 20.0
NODE_LOG = "node.log"
_JOINED = "joined.json"


@dataclass
class _Joined:
    """How far a site has come in a study, so that the same command can go on."""

    out: str
    invitation: str
    #: The analyses with no result, once the study has ended, and whether any has one.
    failed: list[str] | None = None
    has_results: bool = False

    @property
    def is_complete(self) -> bool:
        return self.failed == []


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

    @cached_property
    def invitation(self) -> Invitation:
        return Invitation.read(self.invitation_path)

    @cached_property
    def member(self) -> Participant:
        invitation = self.invitation
        own = self.name, [self.data], invitation.sites, invitation.approved, self.floors
        return Participant(*own, self.reading, invitation=invitation, folder=self.folder)

    def review(self) -> dict[str, Review]:
        """What each analysis would do with the file. It writes nothing, and reaches nobody."""
        if self.invitation.keys and (self.folder / keys.AGREEMENT_KEY).exists():
            self._masks()
            self._signer()
        elif self.invitation.keys:
            warn(
                f"{self.folder} holds no key, so the review cannot tell whether the invitation "
                "lists this site's own: give the folder of `fedspan deploy key` with --folder"
            )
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
        elif not (self.folder / keys.SITE_KEY).exists():
            raise SettingError(
                f"{self.folder} holds no key: give the folder of `fedspan deploy key` with --folder"
            )
        masks = self._masks() if invitation.keys else None
        member = self.member
        member.out = out
        results = member.results()
        has_answered = results.have_any or self.name in invitation.rekeyed
        if has_answered and not (member.answers.runs or overwrite):
            raise SettingError(
                f"{member.answers.folder} is missing, so new totals cannot be tested against those "
                "that it has given: restore it, or go on without that test with --overwrite"
            )
        may_write = overwrite or results.are_ours
        joined = self._check_out(out, may_write)
        refused = {name: found.refusals for name, found in self.review().items() if found.refusals}
        for name, refusals in refused.items():
            for refusal in refusals:
                notify(f"{name}: {refusal}")
        refuses_all = bool(refused) and len(refused) == len(member.reviews) and not results.have_any
        if joined.is_complete and member.reviews and member.rows.correction:
            notify(
                f"The file has changed since it gave {', '.join(member.reviews)}. The coordinator "
                "asks for that again with `fedspan deploy run --corrected`."
            )
        keys.ensure_site_keys(self.folder, self.name)
        settings = SiteSettings(self.name, self.folder, self.allow, masks, signer=self._signer())
        with locked(self.folder), self._logging(notify):
            site = ParticipatingSite(replace(settings, confirm=confirm), self.member)
            self.member.keep = lambda study: self._keep(study, out, joined)

            @cache
            def begin(is_last: bool) -> None:
                if not is_last:  # a run is under way, even if an earlier one has ended
                    if joined.is_complete:
                        check_writable(out, may_write)
                    joined.failed = None
                write_json(self.folder / _JOINED, asdict(joined))

            def respond(request: Message) -> Message:
                begin(request.is_last)
                reply = site(request)
                return _as_last(reply) if grounds_in(unwrap(reply)).get("stale") else reply

            def refuse(request: Message) -> Message:
                reply = site(request)
                return reply if grounds_in(unwrap(reply)).keys() - {"stale"} else _as_last(reply)

            if refuses_all:
                wait = min(timeout or math.inf, REFUSAL_NOTICE_SECONDS)
                with suppress(SiteError, Awaiting):
                    self._serve(refuse, wait, notify, exchange, once, may_be_done=False)
                first = next(iter(refused.values()))[0]
                raise SiteError(f"site {self.name!r} cannot take part: {first}")
            # After a failure, a site that can wait does so, since the study may be resumed.
            has_ended = joined.is_complete or (once and joined.failed is not None)
            self._serve(respond, timeout, notify, exchange, once, has_ended and not overwrite)
        if "" in site.errors or joined.failed is None:
            raise SiteError(
                f"the study's result was not stored: {site.errors.get('', 'join again')}"
            )
        if not joined.has_results:
            earlier = f"the coordinator knows why, and {self.folder / NODE_LOG} has any error here"
            why = "; ".join(site.errors.values()) or earlier
            raise SiteError(f"the study ended with no result: {why}")
        return joined.failed

    def _check_out(self, out: Path, overwrite: bool) -> _Joined:
        """Return how far the same command came before; if it is new, check that `out` is free."""
        joined = _Joined(str(out.absolute()), self.invitation.fingerprint)
        with suppress(FileNotFoundError, ValueError, TypeError):
            before = _Joined(**json.loads((self.folder / _JOINED).read_bytes()))
            is_same = (before.out, before.invitation) == (joined.out, joined.invitation)
            goes_on = not before.is_complete or self.invitation.folder is not None
            if is_same and goes_on and (out.exists() or not before.has_results):
                return before
        check_writable(out, overwrite)
        return joined

    def _keep(self, study: StudyRecord, out: Path, joined: _Joined) -> None:
        """Write the site's results, and note that the study has ended."""
        results = Results(out, self.invitation, self.member.plan)
        heading = self.member.heading or Heading(self.invitation.fingerprint)
        if (study := results.completed(study, heading)).runs:
            study.details["fingerprint"] = self.invitation.fingerprint
            results.write(study)
        for name, why in study.details.get("outdated", {}).items():
            log.warning("warning: %s keeps its earlier result: %s", name, why)
        joined.failed, joined.has_results = list(study.failures), bool(study.runs)
        write_json(self.folder / _JOINED, asdict(joined))

    def _masks(self) -> Masks:
        """The site's masks. It raises if the invitation lists another key than the site holds."""
        listed, path = self.invitation.keys, self.folder / keys.AGREEMENT_KEY
        key = keys.agreement_key(self.folder) if path.exists() else None
        if key is None or key.public_key().public_bytes_raw().hex() != listed[self.name]:
            raise self._another_key()
        return Masks(self.name, key, listed, self.invitation.fingerprint)

    def _signer(self) -> Signer | None:
        """The site's signer. It raises if the invitation lists another key than the site holds."""
        listed, path = self.invitation.signers, self.folder / keys.SITE_KEY
        if not listed:
            return None
        key = keys.identity_key(path) if path.exists() else None
        if key is None or key.public_key() != keys.from_pem(listed[self.name]):
            raise self._another_key()
        return Signer(self.name, key, listed, self.invitation.fingerprint)

    def _another_key(self) -> SettingError:
        return SettingError(
            f"the invitation holds another key for {self.name!r} than that in {self.folder}: "
            "give the folder of `fedspan deploy key` with --folder, or send the coordinator "
            "this site's public key and ask for a new invitation"
        )

    def _serve(
        self,
        respond: Responder,
        timeout: float | None,
        notify: Notify,
        exchange: str | None,
        once: bool,
        may_be_done: bool,
    ) -> None:
        """Answer requests with `respond`, over Flower or through the folder."""
        invitation, key = self.invitation, self.folder / keys.SITE_KEY
        if invitation.folder is None:
            from fedspan.engines.flower.client import serve

            address, authority = str(invitation.address), str(invitation.authority)
            notify(f"Joining {address} as {self.name}, with the key in {self.folder}.")
            return serve(
                respond, address, authority, key, self.folder, timeout or PATIENCE_SECONDS, notify
            )
        address = exchange or locate(invitation.folder, self.invitation_path)
        folder = Folder(address, [self.name], notify, once)
        # A server that the invitation names is neither mistyped here, nor unmounted.
        folder.check(may_be_new=not exchange and not is_path(address))
        folder.warn_if_inside(self.folder, "this site's private keys")
        folder.warn_if_inside(self.data, "this site's data")
        if not once:
            notify(f"Watching {folder.show(self.name)} as {self.name}.")
        coordinator = keys.from_pem(str(invitation.coordinator))
        seal = Seal(digest(keys.as_pem(coordinator)), keys.identity_key(key), coordinator)
        own = FolderSite(self.name, folder, seal, self.folder)
        return own.serve(respond, timeout or math.inf, may_be_done)

    @contextmanager
    def _logging(self, notify: Notify) -> Iterator[None]:
        """Show the site's log to its operator, and write it with any traceback to its folder."""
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


def _as_last(reply: Message) -> Message:
    """The site leaves once this reply is delivered."""
    return replace(reply, details=reply.details | {"last": True})
