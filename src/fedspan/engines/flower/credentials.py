"""The coordinator's TLS certificate, the invitation that vouches for it, and the sites' keys."""

import ipaddress
import os
import re
import ssl
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec

from fedspan.core.errors import RunFolderError, SettingError
from fedspan.core.storage import read_versioned, write_atomically, write_json

FORMAT_VERSION = 1
VALID_DAYS = 825
LOOPBACK = "127.0.0.1"
AUTHORITY, CERTIFICATE, SERVER_KEY = "authority.pem", "server.pem", "server.key"
SITE_KEY = "site.key"
_PEM = formats.Encoding.PEM


@dataclass(frozen=True)
class Invitation:
    """All that a site needs to find and recognise the coordinator. It holds no secret."""

    address: str
    sites: list[str]
    authority: str

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = read_versioned(path, FORMAT_VERSION)
            invitation = cls(stored["address"], list(stored["sites"]), stored["authority"])
            split_address(invitation.address)
            ssl.create_default_context(cadata=invitation.authority)
        except (RunFolderError, KeyError, TypeError, ValueError, ssl.SSLError):
            raise SettingError(f"{path} is not an invitation from this fedspan") from None
        return invitation


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and address.isascii():
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise SettingError(f"the address must be HOST:PORT, not {address!r}")


def check_site_name(name: object) -> None:
    """It is also the name of a folder and of a key's file."""
    if not isinstance(name, str) or not re.fullmatch(r"\w([\w .-]*\w)?", name):
        raise SettingError(
            f"a site's name is text of letters, digits, spaces, dots and hyphens, not {name!r}"
        )


def ensure_certificate(folder: Path, hosts: list[str]) -> bool:
    """Make a certificate for these hosts unless a valid one is there. Returns whether it did.

    Its authority's key is never stored, so the authority can vouch for nothing else.
    """
    names = [_subject_name(host) for host in dict.fromkeys(hosts)]
    if _covers(folder, names):
        return False
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    (folder / CERTIFICATE).unlink(missing_ok=True)
    authority_key, server_key = _new_key(), _new_key()
    authority = _certificate("fedspan authority", authority_key, authority_key, None)
    write_atomically(folder / AUTHORITY, authority)
    _write_secret(folder / SERVER_KEY, server_key, formats.PrivateFormat.PKCS8)
    server = _certificate("fedspan coordinator", server_key, authority_key, names)
    write_atomically(folder / CERTIFICATE, server)
    return True


def ensure_site_key(folder: Path, name: str) -> Path:
    """Make the site's key unless it has one. Returns the file of its public half."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    if not (folder / SITE_KEY).exists():
        _write_secret(folder / SITE_KEY, _new_key(), formats.PrivateFormat.OpenSSH)
    try:
        key = formats.load_ssh_private_key((folder / SITE_KEY).read_bytes(), None).public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise SettingError(f"{folder / SITE_KEY} is damaged: delete it to make a new key") from None
    public = folder / f"{name}.pub"
    text = key.public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    write_atomically(public, text + b"\n")
    return public


def read_public_key(path: Path) -> str:
    """The key as PEM, which is how the SuperLink registers it."""
    try:
        key = formats.load_ssh_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise SettingError(f"{path} is not a public key made by `fedspan deploy key`")
    return key.public_bytes(_PEM, formats.PublicFormat.SubjectPublicKeyInfo).decode()


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _covers(folder: Path, names: list[x509.GeneralName]) -> bool:
    if not all((folder / file).exists() for file in (AUTHORITY, CERTIFICATE, SERVER_KEY)):
        return False
    try:
        certificate = x509.load_pem_x509_certificate((folder / CERTIFICATE).read_bytes())
    except ValueError:
        return False
    listed = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return certificate.not_valid_after_utc > datetime.now(UTC) and set(names) <= set(listed)


def _certificate(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    names: list[x509.GeneralName] | None,
) -> bytes:
    """A server's certificate for `names`, or with None the authority's own."""
    is_authority, now = names is None, datetime.now(UTC)
    usage = x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False)
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={subject}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=fedspan authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=VALID_DAYS))
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )
    if names is not None:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def _write_secret(path: Path, key: ec.EllipticCurvePrivateKey, form: formats.PrivateFormat) -> None:
    path.unlink(missing_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(key.private_bytes(_PEM, form, formats.NoEncryption()))
