"""A message as a file that only its reader can open, and that only its writer can have made.

    MAGIC ‖ header line ‖ HPKE ciphertext ‖ ECDSA signature

The header is not secret. It names the study, the file and the request that a reply answers, and is
covered by both the encryption and the signature, so a file counts only in its own place.
"""

import json
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric import ec

from fedspan.protocol.transport import Message

_MAGIC = b"fedspan sealed 1\n"
_SUITE = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_SIGNING = ec.ECDSA(hashes.SHA256())
#: A signature is padded to this length, so that the header can give the file's.
_SIGNATURE_BYTES = 73
_MAX_HEADER_BYTES = 4096


class Unsealable(ValueError):
    """A file is not to be counted. The message completes "The file ..."."""


@dataclass(frozen=True)
class Seal:
    """One party's end of its correspondence with another, within one study."""

    study: str
    own: ec.EllipticCurvePrivateKey
    other: ec.EllipticCurvePublicKey

    def close(self, message: Message, name: str, answers: str = "") -> bytes:
        """Encrypt and sign a message as the file `name`, which `answers` a request's digest."""
        place = {"study": self.study, "name": name, "answers": answers}
        body = _SUITE.encrypt(message.to_bytes(), self.other, info=json.dumps(place).encode())
        signed = _MAGIC + json.dumps(place | {"bytes": len(body)}).encode() + b"\n" + body
        signature = self.own.sign(signed, _SIGNING)
        return signed + (bytes([len(signature)]) + signature).ljust(_SIGNATURE_BYTES, b"\0")

    def open(self, content: bytes, name: str, answers: str | None = "") -> Message:
        """Check and decrypt a file, or raise `Unsealable`.

        `answers` is the digest of the request that it must answer, or None for any.
        """
        place, body = self.verify(content, name)
        if answers is not None and place["answers"] != answers:
            raise Unsealable("answers another request")
        try:
            return Message.from_bytes(_SUITE.decrypt(body, self.own, json.dumps(place).encode()))
        except (InvalidTag, ValueError):
            raise Unsealable("was written for another key than this party's") from None

    def verify(self, content: bytes, name: str) -> tuple[dict[str, str], bytes]:
        """The header and ciphertext of a file that the other party wrote under this name."""
        place, body = self._parse(content)
        if place["study"] != self.study:
            raise Unsealable("is from another study")
        if place["name"] != name:
            raise Unsealable(f"is a copy of {str(place['name'])[:200]!r}, replayed or swapped")
        signed, tail = content[:-_SIGNATURE_BYTES], content[-_SIGNATURE_BYTES:]
        try:
            if any(tail[1 + tail[0] :]) or tail[0] >= _SIGNATURE_BYTES:
                raise InvalidSignature
            self.other.verify(tail[1 : 1 + tail[0]], signed, _SIGNING)
        except InvalidSignature:
            raise Unsealable("was altered, or was not written with its sender's key") from None
        return place, body

    def _parse(self, content: bytes) -> tuple[dict[str, str], bytes]:
        if not content.startswith(_MAGIC[: len(content)]):
            raise Unsealable("is not one of fedspan's, or was altered")
        end = content.find(b"\n", len(_MAGIC), _MAX_HEADER_BYTES)
        if end < 0 and len(content) < _MAX_HEADER_BYTES:
            raise Unsealable("is incomplete")
        try:
            header = json.loads(content[len(_MAGIC) : max(end, 0)])
            place = {key: header[key] for key in ("study", "name", "answers")}
            missing = end + 1 + header["bytes"] + _SIGNATURE_BYTES - len(content)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Unsealable("was altered") from None
        if missing:
            raise Unsealable("is incomplete" if missing > 0 else "was altered")
        return place, content[end + 1 : -_SIGNATURE_BYTES]
