"""A study file: the model, its settings and the expected sites of a real deployment."""

import inspect
import tomllib
from dataclasses import dataclass, field, fields
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from fedspan.core.checks import check_choice, check_number
from fedspan.core.errors import SettingError
from fedspan.core.portable import Factory
from fedspan.data.sites import Sites
from fedspan.engines.flower import credentials
from fedspan.engines.flower.link import own_address
from fedspan.estimators import ESTIMATORS

_NOT_SETTINGS = ("engine", "checkpoint", "progress")
_COLUMN_OPTIONS = [f.name for f in fields(Sites) if f.name not in ("paths", "names")]


@dataclass(frozen=True)
class Study:
    path: Path
    model: str
    #: HOST:PORT, as the sites reach the coordinator.
    address: str
    sites: list[str]
    #: The host to listen on, if it is not that of the address.
    listen: str = ""
    #: The folder of the sites' public keys, from that of the study file.
    keys: str = "keys"
    #: The longest wait for a site, in seconds.
    timeout: float = 600.0
    data: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            _check_names("key", given, [f.name for f in fields(cls)[1:]])
            if missing := [name for name in ("model", "address", "sites") if name not in given]:
                raise SettingError(f"it needs `{missing[0]}`")
            return cls(path.absolute(), **given)
        except ValueError as error:
            raise SettingError(f"{path}: {error}") from None

    def __post_init__(self) -> None:
        kinds = {"address": str, "listen": str, "keys": str, "sites": list}
        for name, kind in (kinds | {"data": dict, "settings": dict}).items():
            if not isinstance(value := getattr(self, name), kind):
                wanted = {str: "text", list: "a list", dict: "a table"}[kind]
                raise SettingError(f"{name} must be {wanted}, not {value!r}")
        check_choice("model", self.model, ESTIMATORS)
        check_number("timeout", self.timeout, above=0)
        credentials.split_address(self.address)
        for site in self.sites:
            credentials.check_site_name(site)
        if not self.sites or len(set(self.sites)) < len(self.sites):
            raise SettingError(f"sites must name each site once, not {self.sites!r}")
        self.source()
        self.estimator()

    @property
    def tls(self) -> Path:
        return self.path.with_suffix(".tls")

    @property
    def invitation(self) -> Path:
        return self.path.with_suffix(".invitation")

    @property
    def listening(self) -> tuple[str, int]:
        host, port = credentials.split_address(self.address)
        return self.listen or host, port

    def source(self) -> Sites:
        """The columns of every site's file. Each site puts its own file in place of these."""
        _check_names("[data] key", self.data, _COLUMN_OPTIONS)
        try:
            return Sites(self.sites, names=self.sites, **self.data)
        except TypeError:
            raise SettingError("[data] must give columns by name") from None

    def estimator(self, **runtime: Any) -> Any:
        kind = getattr(import_module(ESTIMATORS[self.model]), self.model)
        known = [name for name in inspect.signature(kind).parameters if name not in _NOT_SETTINGS]
        _check_names("[settings] key", self.settings, known)
        if "module" in known and "module" not in self.settings:
            raise SettingError("[settings] needs `module`")
        return kind(**{name: _setting(value) for name, value in self.settings.items()}, **runtime)

    def invite(self) -> bool:
        """Write the invitation. Returns whether its certificate is new."""
        hosts = [credentials.split_address(self.address)[0], own_address(self.listening[0])]
        is_new = credentials.ensure_certificate(self.tls, hosts)
        authority = (self.tls / credentials.AUTHORITY).read_text()
        credentials.Invitation(self.address, self.sites, authority).write(self.invitation)
        return is_new

    def public_keys(self) -> dict[str, str]:
        files = {site: self.path.parent / self.keys / f"{site}.pub" for site in self.sites}
        if missing := [file.name for file in files.values() if not file.is_file()]:
            raise SettingError(
                f"{self.path.parent / self.keys} lacks {', '.join(missing)}: each site makes "
                "its own with `fedspan deploy key NAME`"
            )
        keys = {site: credentials.read_public_key(file) for site, file in files.items()}
        if twins := [site for site, key in keys.items() if list(keys.values()).count(key) > 1]:
            raise SettingError(f"sites {twins[0]!r} and {twins[1]!r} need keys of their own")
        return keys


def _setting(value: Any) -> Any:
    """A table with the key `factory` names the user's code."""
    if not (isinstance(value, dict) and "factory" in value):
        return value
    _check_names("factory's key", value, ["factory", "arguments"])
    return Factory(str(value["factory"]), value.get("arguments", {}))


def _check_names(what: str, given: dict[str, Any], known: list[str]) -> None:
    for name in given:
        check_choice(f"a {what}", name, known)
