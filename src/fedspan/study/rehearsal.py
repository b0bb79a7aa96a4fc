"""A plan run on files that one person holds, through the same protocol as on real sites."""

import json
import math
import secrets
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedspan.core.errors import FedspanError, SettingError, SiteError
from fedspan.core.portable import Factory, from_json, only_from, to_json
from fedspan.core.private import PrivateState
from fedspan.core.release import Floors
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Json
from fedspan.data.sites import Sites
from fedspan.engines import own_sites
from fedspan.protocol.envelope import unwrap
from fedspan.protocol.exchange import BySite, Exchanger
from fedspan.protocol.keys import as_pem
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.secure.signing import Signer
from fedspan.protocol.site import Site, SiteSettings
from fedspan.protocol.transport import Message, Responder
from fedspan.study.fitting import Fitting
from fedspan.study.member import Member
from fedspan.study.plan import Plan


def rehearse(
    plan: Plan,
    files: Sequence[Path],
    engine: str,
    floors: Floors,
    allow: Collection[str],
    reading: Mapping[str, Any],
    progress: bool,
    replay: bool = False,
) -> Fitting:
    """Run the plan with a site for each file. The fitted estimators hold all private parts.

    With `replay` each site checks the coordinator, which changes no result.
    """
    with only_from(allow):
        plan.check()
    run = secrets.token_hex(8)
    try:
        sites, siteless = _site_files(plan, [file.absolute() for file in files], reading, run)
        plan = replace(plan, checked=replay).for_sites(list(sites))
        with only_from(allow):
            plan.check()  # again, now that it is known which sums are secure
        keys = {name: X25519PrivateKey.generate() for name in sites if plan.secure}
        signing = {name: ec.generate_private_key(ec.SECP256R1()) for name in keys if plan.checked}
        shared = {
            "run": run,
            "plan": plan.to_json(),
            "sites": list(sites),
            "floors": asdict(floors),
            "allow": list(allow),
            "reading": dict(reading),
            "keys": {name: key.public_key().public_bytes_raw().hex() for name, key in keys.items()},
            "signers": {name: as_pem(key.public_key()) for name, key in signing.items()},
        }
        private = {name: [key.private_bytes_raw().hex()] for name, key in keys.items()}
        for name, key in signing.items():
            private[name].append(hex(key.private_numbers().private_value))
        responders = {
            name: Factory(
                f"{__name__}:rehearsed_site",
                {"name": name, "files": list(map(str, own)), "study": shared}
                | {"keys": private.get(name)},
            )
            for name, own in sites.items()
        }
        with own_sites(responders, engine) as transport:
            exchanger = Exchanger(transport, run, math.inf, hurry=False)
            fitting = Fitting(plan, exchanger, progress=progress)
            fitting.run()
            _take_over(fitting, fitting.tell_sites(math.inf) if fitting.fitted else {}, siteless)
    finally:
        _read_once.cache_clear()
    return fitting


def rehearsed_site(name: str, files: list[str], study: Json, keys: list[str] | None) -> Responder:
    """One site, built where it runs. Its folder lasts as long as it does."""
    folder = tempfile.TemporaryDirectory(prefix="fedspan-", ignore_cleanup_errors=True)
    plan, floors = _parsed(json.dumps(study["plan"])), Floors(**study["floors"])
    plan = replace(plan, checked=bool(study["signers"]))
    member = Member(name, list(map(Path, files)), study["sites"], plan, floors, study["reading"])
    member.read = lambda source: _read(source, study["run"])
    masks = signer = None
    if keys is not None:
        own = X25519PrivateKey.from_private_bytes(bytes.fromhex(keys[0]))
        masks = Masks(name, own, study["keys"], study["run"])
        masks.secret = _secret_of(name)
    if keys is not None and plan.checked:
        signing = ec.derive_private_key(int(keys[1], 16), ec.SECP256R1())
        signer = Signer(name, signing, study["signers"], study["run"])
    settings = SiteSettings(name, Path(folder.name), study["allow"], masks, True, signer=signer)
    site = Site(settings, member)

    def respond(request: Message) -> Message:
        reply = site(request)
        if request.is_last:
            folder.cleanup()
        return reply

    return respond


def _secret_of(site: str) -> bytes:
    """A rehearsal's keys are new each time, but its results must be the same to the last bit."""
    return site.encode()


def _site_files(
    plan: Plan, files: list[Path], reading: Mapping[str, Any], run: str
) -> tuple[dict[str, list[Path]], dict[str, int]]:
    """Return the files that each site reads, and the count of rows that name no site.

    Where a column names the sites, each site reads all the files.
    """
    whole = Sites(files)
    for file in files:
        file.open("rb").close()
    if len(columns := {analysis.data.get("site") for analysis in plan.analyses}) > 1:
        raise SettingError("all analyses have the same sites: give `site` once, under [data]")
    if columns == {None}:
        return {name: [file] for name, file in whole.site_files().items()}, {}
    data = _read_for_any(plan, files, reading, run)
    siteless = {why: rows for why, rows in data.dropped.items() if why == "missing site" and rows}
    return dict.fromkeys(data.all_names, files), siteless


def _read_for_any(plan: Plan, files: list[Path], reading: Mapping[str, Any], run: str) -> SiteData:
    """The rows of the first analysis that can read the files, from which to learn the sites."""
    errors = []
    for analysis in plan.analyses:
        try:
            return _read(analysis.rows({str(n): f for n, f in enumerate(files)}, **reading), run)
        except FedspanError as error:
            errors.append(error)
    raise errors[0]


def _read(source: Any, run: str) -> SiteData:
    """Load a source. A file that holds all sites is read only once in each process."""
    if source.site is None:
        own: SiteData = source.load()
        return own
    return _read_once(json.dumps(to_json(replace(source, names=None))), run)


@lru_cache(maxsize=16)
def _read_once(source: str, run: str) -> SiteData:
    with only_from(None):
        data: SiteData = from_json(json.loads(source)).load()
    return data


@lru_cache(maxsize=1)
def _parsed(plan: str) -> Plan:
    return Plan.parse(json.loads(plan))


def _take_over(fitting: Fitting, receipts: BySite, siteless: dict[str, int]) -> None:
    """Give the fitted models what the sites kept and noted."""
    for site, receipt in receipts.items():
        if "error" in receipt.details:
            raise SiteError(f"site {site!r}: {receipt.details['error']}")
    handed = [unwrap(receipt) for _, receipt in sorted(receipts.items())]
    for name, estimator in fitting.fitted.items():
        record, parts = estimator._record, [own[name] for own in handed]
        private = PrivateState.join(PrivateState.unpack(part.arrays) for part in parts)
        notes = {site: said for part in parts for site, said in part.details["notes"].items()}
        estimator.set_params(engine="local", progress=False)
        training = record.training | {
            "notes": notes,
            "dropped": record.training["dropped"] | siteless,
        }
        estimator._adopt(replace(record, private=private, training=training))
