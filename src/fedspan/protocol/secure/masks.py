"""Pairwise masks (Bonawitz et al. 2017, without recovery from dropouts).

Each pair of sites shares a secret by X25519. From it and the request they draw the same ChaCha20
stream, which the site with the earlier name adds and the other subtracts.
"""

import hmac
from collections.abc import Callable, Mapping

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedspan.core.types import Array
from fedspan.protocol.secure import ring

#: Gives the next random digits, in this shape.
Stream = Callable[[tuple[int, int]], Array]


class Masks:
    """One site's masks in one study.

    Args:
        keys: Every site's public key for agreement, in hexadecimal, its own included.
        study: The plan's fingerprint.

    Attributes:
        secret: For `ring.encode`. It is the same in every study, so that results can be repeated.
    """

    def __init__(
        self, site: str, key: X25519PrivateKey, keys: Mapping[str, str], study: str
    ) -> None:
        self._study, self._own = study, key.private_bytes_raw()
        self.sites = set(keys)
        self.secret = hmac.digest(self._own, b"fedspan/lowest bits", "sha256")
        self._shared = [
            (site < other, key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public))))
            for other, public in keys.items()
            if other != site
        ]

    def hide(self, digits: Callable[[slice], Array], shape: tuple[int, int], use: str) -> Array:
        """Elements plus all masks. `use` must never come again with other elements.

        `digits` gives the elements block by block, and may leave them unreduced.
        """
        streams = [(adds, self._stream(secret, use)) for adds, secret in self._shared]
        hidden = np.empty(shape, np.uint32)
        for block in ring.blocks(shape[1]):
            total = digits(block).astype(np.int64)
            for adds, stream in streams:
                (np.add if adds else np.subtract)(total, stream(total.shape), out=total)
            hidden[:, block] = ring.carry(total)
        return hidden

    def noise(self, shape: tuple[int, int], use: str) -> Array:
        """Random elements that only this site can draw, the same each time for the same use."""
        return self._stream(self._own, f"noise/{use}")(shape)

    def tag(self, text: str) -> str:
        """A digest that others cannot match against a guess."""
        return hmac.new(self._key(self._own, "tag"), text.encode(), "sha256").hexdigest()[:32]

    def _key(self, secret: bytes, use: str) -> bytes:
        info = f"fedspan/{self._study}/{use}".encode()
        return HKDF(hashes.SHA256(), 32, salt=None, info=info).derive(secret)

    def _stream(self, secret: bytes, use: str) -> Stream:
        # Each key has one use, so the nonce can be zero.
        cipher = Cipher(algorithms.ChaCha20(self._key(secret, use), bytes(16)), None).encryptor()

        def draw(shape: tuple[int, int]) -> Array:
            content = cipher.update(bytes(4 * shape[0] * shape[1]))
            return np.frombuffer(content, "<u4").reshape(shape)

        return draw
