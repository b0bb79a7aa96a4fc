"""The coordinator's TLS certificate, and the authority that vouches for it."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec

from fedspan.core.storage import write_atomically
from fedspan.protocol.keys import write_secret

VALID_DAYS = 825
LOOPBACK = "127.0.0.1"
AUTHORITY, CERTIFICATE, SERVER_KEY = "authority.pem", "server.pem", "server.key"
#: Who issues every coordinator's certificate.
ISSUER = "fedspan authority"
_PEM = formats.Encoding.PEM


def own_address(listen: str) -> str:
    """The host at which this machine reaches a server that listens there."""
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(listen, listen)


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
    authority = _certificate(ISSUER, authority_key, authority_key, None)
    write_atomically(folder / AUTHORITY, authority)
    form = formats.PrivateFormat.PKCS8
    write_secret(folder / SERVER_KEY, server_key.private_bytes(_PEM, form, formats.NoEncryption()))
    server = _certificate("fedspan coordinator", server_key, authority_key, names)
    write_atomically(folder / CERTIFICATE, server)
    return True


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
        .issuer_name(x509.Name.from_rfc4514_string(f"CN={ISSUER}"))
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
