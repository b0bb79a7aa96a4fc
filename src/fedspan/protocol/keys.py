"""The keys with which the parties sign, and with which sites agree on their masks."""

import codecs
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedspan.core.errors import SettingError
from fedspan.core.storage import when_released, write_atomically

SITE_KEY, AGREEMENT_KEY, COORDINATOR_KEY = "site.key", "agreement.key", "coordinator.key"
_PEM = formats.Encoding.PEM
#: In a `.pub` file, the key for agreement stands where OpenSSH has a comment.
_AGREEMENT = re.compile(rb" x25519:([0-9a-f]{64})\b")


@dataclass(frozen=True)
class PublicKeys:
    """What a site hands over."""

    #: P-256 as PEM. It identifies the site, and files for the site are encrypted to it.
    identity: str
    #: X25519 in hexadecimal, for secure sums. A key from the first release has none.
    agreement: str | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8).strip()
        try:
            key = formats.load_ssh_public_key(content)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise SettingError(f"{path} is not a public key made by `fedspan deploy key`")
        agreement = _AGREEMENT.search(content)
        return cls(as_pem(key), agreement[1].decode() if agreement else None)


def as_pem(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(_PEM, formats.PublicFormat.SubjectPublicKeyInfo).decode()


def from_pem(text: str) -> ec.EllipticCurvePublicKey:
    key = formats.load_pem_public_key(text.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("the key is of another kind")
    return key


def ensure_site_keys(folder: Path, name: str) -> Path:
    """Make the keys that the site lacks. Returns the file of their public halves."""
    public = identity_key(folder / SITE_KEY).public_key()
    text = public.public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    agreement = agreement_key(folder).public_key().public_bytes_raw().hex()
    write_atomically(folder / f"{name}.pub", text + f" x25519:{agreement}\n".encode())
    return folder / f"{name}.pub"


def identity_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """The key in this file, which is made if it is not there."""
    if not path.exists():
        new = ec.generate_private_key(ec.SECP256R1())
        form = formats.PrivateFormat.OpenSSH
        write_secret(path, new.private_bytes(_PEM, form, formats.NoEncryption()))
    try:
        key = formats.load_ssh_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise _damaged(path)
    return key


def agreement_key(folder: Path) -> X25519PrivateKey:
    """The site's key for secure sums, which is made if it is not there."""
    if not (path := folder / AGREEMENT_KEY).exists():
        form = formats.PrivateFormat.PKCS8
        write_secret(
            path, X25519PrivateKey.generate().private_bytes(_PEM, form, formats.NoEncryption())
        )
    try:
        key = formats.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, X25519PrivateKey):
        raise _damaged(path)
    return key


def write_secret(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    partial = path.with_name(path.name + ".partial")
    partial.unlink(missing_ok=True)
    with open(partial, "xb", opener=_create_private) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    when_released(partial.replace, path)


def _create_private(path: str, flags: int) -> int:
    if sys.platform == "win32":
        from fedspan.protocol.windows import create_private

        return create_private(path)
    return os.open(path, flags, 0o600)


def _damaged(path: Path) -> SettingError:
    return SettingError(f"{path} is damaged: delete it to make a new key")
