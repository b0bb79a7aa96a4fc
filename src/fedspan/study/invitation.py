"""What a site is sent: the plan, and how to find and recognise the other parties."""

import re
import ssl
import textwrap
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from fedspan.core.errors import RunFolderError, SettingError
from fedspan.core.storage import read_versioned, write_json
from fedspan.core.types import Json
from fedspan.engines.folder.address import check_address
from fedspan.protocol.envelope import digest
from fedspan.protocol.keys import as_pem, from_pem
from fedspan.study.names import check_name
from fedspan.study.plan import Plan

FORMAT_VERSION = 3
#: Up to this version, sums were plain by default, and some models had other defaults too.
FORMER_DEFAULTS = 2
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Invitation:
    """The file that a site is sent. It is not secret, but people must compare its fingerprint."""

    sites: list[str]
    #: For Flower: HOST:PORT, and the certificate that vouches for the coordinator.
    address: str | None = None
    authority: str | None = None
    #: Otherwise: the folder, and the coordinator's public key.
    folder: str | None = None
    coordinator: str | None = None
    #: As `Plan.to_json` gives it. It states whether the sums are secure.
    plan: Json = None
    #: In a secure study, each site's public key for agreement.
    keys: dict[str, str] = field(default_factory=dict)
    #: And its public key for signing, as PEM. An earlier release's invitation has none.
    signers: dict[str, str] = field(default_factory=dict)
    #: The sites that were not in every earlier run. They must pass the floors by themselves.
    late: list[str] = field(default_factory=list)
    #: The sites that have given results with another key. They may have lost their records too.
    rekeyed: list[str] = field(default_factory=list)
    #: The name of the study, if it began under another key or certificate.
    continues: str | None = None
    format_version: int = field(default=FORMAT_VERSION, compare=False)

    def write(self, path: Path) -> None:
        write_json(path, self._content() | {"format_version": self.format_version})

    @classmethod
    def stored(cls, path: Path) -> Self | None:
        """What the file holds, unchecked; None if it is missing or no invitation."""
        try:
            return cls(**read_versioned(path, FORMAT_VERSION))
        except (FileNotFoundError, RunFolderError, TypeError):
            return None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise ValueError
            invitation = cls(**read_versioned(path, FORMAT_VERSION))
            invitation._check()
        except (RunFolderError, TypeError, ValueError, AttributeError, ssl.SSLError):
            raise SettingError(f"{path} is not an invitation from this fedspan") from None
        if invitation.plan is None:
            raise SettingError(
                f"{path} holds no plan, so it would approve anything that is asked: have the "
                "coordinator make a new invitation with `fedspan deploy invite`. This site's key "
                "and any unfinished run stay valid"
            )
        try:
            invitation.approved.check_sites(invitation.sites)
        except SettingError as error:
            raise SettingError(f"the plan in {path} cannot be run: {error}") from None
        return invitation

    @cached_property
    def approved(self) -> Plan:
        """The plan that a site approves by joining."""
        plan = Plan.parse({"secure": False} | self.plan)
        return plan.with_former_defaults() if self.format_version <= FORMER_DEFAULTS else plan

    @property
    def fingerprint(self) -> str:
        """128 bits of a digest of all of it, in groups that can be read out."""
        return " ".join(textwrap.wrap(digest(self._content())[:32], 4))

    @property
    def study(self) -> str:
        """Names the study through all its amendments, by its coordinator."""
        return self.continues or digest(self.coordinator or self.authority)[:16]

    def _content(self) -> dict[str, Json]:
        content = asdict(self)
        del content["format_version"]
        for key in ("signers", "late", "rekeyed", "continues"):
            if not content[key]:  # so that an earlier release's invitation keeps its fingerprint
                del content[key]
        return content

    def _check(self) -> None:
        """Raise ValueError, or the like, if a field is not as `StudyFile` would write it."""
        for site in self.sites:
            check_name(site, "a site's")
        if self.folder is None:
            split_address(str(self.address))
            ssl.create_default_context(cadata=self.authority or "none")
        else:
            check_address(self.folder)
            from_pem(str(self.coordinator))
        for some in (self.late, self.rekeyed):
            if not (isinstance(some, list) and set(some) <= set(self.sites)):
                raise ValueError
        if not re.fullmatch(r"[0-9a-f]{16}", self.study):
            raise ValueError
        masking = self.sites if self.plan and self.plan.get("secure") else []
        keys = {bytes.fromhex(key) for key in self.keys.values() if len(key) == 64}
        if sorted(self.keys) != sorted(masking) or len(keys) != len(masking):
            raise ValueError
        signing = masking if self.format_version > FORMER_DEFAULTS else []
        signers = {as_pem(from_pem(key)) for key in self.signers.values()}
        if sorted(self.signers) != sorted(signing) or len(signers) != len(signing):
            raise ValueError


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and address.isascii():
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise SettingError(f"the address must be HOST:PORT, not {address!r}")
