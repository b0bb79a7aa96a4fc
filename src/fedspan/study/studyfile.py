"""A study file: the plan, and who takes part in it and how."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

from fedspan.core.checks import check_keys, check_number
from fedspan.core.errors import SettingError, listed
from fedspan.core.storage import files_in
from fedspan.core.tomlfile import read_toml
from fedspan.core.types import Json
from fedspan.data.codebook.files import read_codebook
from fedspan.engines.flower import certificates
from fedspan.engines.folder.address import check_address
from fedspan.estimators.registry import is_network
from fedspan.protocol import keys as keyfiles
from fedspan.protocol.keys import PublicKeys
from fedspan.protocol.transport import Notify
from fedspan.study import contents as listing
from fedspan.study import plan as plans
from fedspan.study.invitation import FORMAT_VERSION, FORMER_DEFAULTS, Invitation, split_address
from fedspan.study.names import as_folder, check_name, check_not_device, composed
from fedspan.study.plan import MIN_SECURE_SITES, Plan
from fedspan.study.roster import Roster

FLOWER_TIMEOUT = 600.0
#: The keys of [data] that may also stand at the top.
_DATA_KEYS = ("codebook", "where", "derive")


@dataclass(frozen=True)
class StudyFile:
    path: Path
    #: As the file has it. Real sites run `deployed`.
    plan: Plan
    #: Its title and list of tables and figures, which are no part of the invitation.
    contents: Mapping[str, Json] = field(default_factory=dict)
    sites: Sequence[str] = ()
    #: HOST:PORT at which the sites reach the coordinator, or else the folder that they share.
    address: str | None = None
    folder: str | None = None
    #: The host to listen on, if it is not that of the address.
    listen: str = ""
    #: The folder of the sites' public keys, from that of the study file.
    keys: str = "keys"
    #: The longest wait for a site, in seconds.
    timeout: float | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        given = read_toml(path, "a study file")
        try:
            return cls.parse(given, path.absolute())
        except ValueError as error:
            raise SettingError(f"{path}: {error}") from None

    @classmethod
    def parse(cls, given: Mapping[str, Json], path: Path) -> Self:
        own = [each.name for each in fields(cls)[3:]]
        check_keys("a key", given, [*plans.KEYS, *_DATA_KEYS, *listing.KEYS, *own])
        plan = Plan.parse(_with_codebooks(given, path.parent))
        if plan.single and (stray := sorted(given.keys() & listing.KEYS)):
            raise SettingError(f"`{stray[0]}` is for a plan of [[analysis]] tables")
        contents = listing.parse_contents(given, [analysis.name for analysis in plan.analyses])
        return cls(path, plan, contents, **{key: given[key] for key in own if key in given})

    def __post_init__(self) -> None:
        for name in ("address", "folder", "listen", "keys"):
            if not isinstance(value := getattr(self, name), str | None):
                raise SettingError(f"{name} must be text, not {value!r}")
        if not isinstance(self.sites, list | tuple):
            raise SettingError(f"sites must be a list, not {self.sites!r}")
        for site in self.sites:
            check_name(site, "a site's")
        object.__setattr__(self, "sites", list(map(composed, self.sites)))
        # Each has a subfolder, and many drives take no notice of letter case.
        if len(set(map(as_folder, self.sites) if self.folder else self.sites)) < len(self.sites):
            raise SettingError(f"sites must name each site once, not {self.sites!r}")
        if self.sites:
            self.plan.check_sites(self.sites)
        if self.timeout is not None:
            check_number("timeout", self.timeout, above=0)
        if self.address is not None and self.folder is not None:
            raise SettingError("give `address` or `folder`, not both")
        if self.address is not None:
            split_address(self.address)
        if self.folder is not None:
            check_address(self.folder)

    @cached_property
    def deployed(self) -> Plan:
        """The plan for the file's own `sites`, with `secure` settled."""
        plan = self.plan.with_former_defaults() if self.was_sent_earlier else self.plan
        return plan.for_sites(self.sites)

    @cached_property
    def was_sent_earlier(self) -> bool:
        """Whether this very plan went out under an earlier release, whose defaults it keeps."""
        sent = Invitation.stored(self.invitation_path)
        if sent is None or sent.format_version > FORMER_DEFAULTS or sent.sites != list(self.sites):
            return False
        # The first invitations held no plan.
        return sent.plan in (None, self.plan.with_former_defaults().to_json())

    @property
    def secrets(self) -> Path:
        """The coordinator's folder of keys and certificates."""
        return self.path.with_suffix(".tls")

    @property
    def invitation_path(self) -> Path:
        return self.path.with_suffix(".invitation")

    @property
    def listening(self) -> tuple[str, int]:
        host, port = split_address(str(self.address))
        return self.listen or host, port

    @property
    def patience(self) -> float:
        """The longest wait for a site. Files may take weeks, so a folder has none by default."""
        return self.timeout or (FLOWER_TIMEOUT if self.folder is None else math.inf)

    def check_deployable(self) -> None:
        if self.address is None and self.folder is None:
            raise SettingError(f"{self.path}: it needs `address`, or `folder`")
        if not self.sites:
            raise SettingError(f"{self.path}: it needs `sites`, which must name each site once")

    def invitation(self) -> Invitation:
        """The study's invitation. It makes the coordinator's key or certificate if need be."""
        self.check_deployable()
        sent = Invitation.stored(self.invitation_path)
        for site in self.sites:
            if sent is None or site not in sent.sites:  # a study under way keeps its names
                check_not_device(site)
        keys = self.public_keys() if self.deployed.secure else {}
        way: dict[str, Json] = {"folder": self.folder}
        if self.address is None:
            key = keyfiles.identity_key(self.secrets / keyfiles.COORDINATOR_KEY)
            way["coordinator"] = keyfiles.as_pem(key.public_key())
        else:
            hosts = [split_address(self.address)[0], certificates.own_address(self.listening[0])]
            certificates.ensure_certificate(self.secrets, hosts)
            authority = (self.secrets / certificates.AUTHORITY).read_text("ascii")
            way = {"address": self.address, "authority": authority}
        agreement = {site: str(own.agreement) for site, own in keys.items()}
        way["format_version"] = FORMER_DEFAULTS if self.was_sent_earlier else FORMAT_VERSION
        if not self.was_sent_earlier:
            way["signers"] = {site: own.identity for site, own in keys.items()}
        roster = Roster.read(self.secrets)
        way["late"] = roster.late(self.sites) if keys else []
        way["rekeyed"] = roster.rekeyed(self.public_keys()) if roster.keys else []
        own = Invitation(list(self.sites), plan=self.deployed.to_json(), keys=agreement, **way)
        return own if roster.study in (None, own.study) else replace(own, continues=roster.study)

    def invite(self, notify: Notify) -> bool:
        """Write the invitation, unless it is there already. Returns whether it is new."""
        invitation, path = self.invitation(), self.invitation_path
        if (
            self.was_sent_earlier
            and self.plan.secure is None
            and len(self.sites) >= MIN_SECURE_SITES
        ):
            notify(
                f"The sums stay plain, as they were when {path.name} was first sent. For secure "
                "sums, say `secure = true` and begin a new run."
            )
        if is_new := Invitation.stored(path) != invitation:
            for analysis in self.deployed.analyses:
                if is_network(analysis.model) and "epsilon" not in analysis.settings:
                    raise SettingError(
                        f"{self.path}: the network {analysis.name!r} must state `epsilon` in its "
                        "settings: a number for differential privacy, or inf for none"
                    )
            invitation.write(path)
        return is_new

    def public_keys(self) -> dict[str, PublicKeys]:
        folder = self.path.parent / self.keys
        found = {composed(file.stem): file for file in files_in(folder, "*.pub")}
        files = {site: found.get(site, folder / f"{site}.pub") for site in self.sites}
        if missing := [file.name for file in files.values() if not file.is_file()]:
            strays = [file.name for site, file in found.items() if site not in files]
            hint = f". No site has the name of {listed(strays)}" if strays else ""
            raise SettingError(
                f"{folder} lacks {', '.join(missing)}: each site makes its own with "
                f"`fedspan deploy key NAME`{hint}"
            )
        keys = {site: PublicKeys.read(file) for site, file in files.items()}
        holders: dict[str, str] = {}
        for site, own in keys.items():
            if self.deployed.secure and own.agreement is None:
                raise SettingError(
                    f"{files[site]} has no key for secure sums: the site adds one with "
                    f"`fedspan deploy key {site}`, which keeps the key that it has, and sends the "
                    "file again"
                )
            for key in filter(None, (own.identity, own.agreement)):
                if (holder := holders.setdefault(key, site)) != site:
                    raise SettingError(f"sites {holder!r} and {site!r} need keys of their own")
        return keys


def _with_codebooks(given: Mapping[str, Json], folder: Path) -> Mapping[str, Json]:
    """The plan with each codebook's content in place of its path, so that sites approve it."""

    def filled(entry: Json) -> Json:
        data = entry.get("data") if isinstance(entry, Mapping) else None
        if not isinstance(data, Mapping) or (book := data.get("codebook")) is None:
            return entry
        content = read_codebook(folder / book if isinstance(book, str | PathLike) else book)
        return {**entry, "data": {**data, "codebook": content}}

    top, data = {key: given[key] for key in _DATA_KEYS if key in given}, given.get("data", {})
    if top and isinstance(data, Mapping):
        if twice := sorted(top.keys() & data.keys()):
            raise SettingError(f"give `{twice[0]}` at the top or under [data], not both")
        given = {**given, "data": {**data, **top}}
    if isinstance(given.get("analysis"), list | tuple):
        given = {**given, "analysis": list(map(filled, given["analysis"]))}
    return dict(filled(given))
