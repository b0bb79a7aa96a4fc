"""Signed replies, from which every site can add up the totals itself.

A site signs its masked reply together with the digest of the request that it answered. The
coordinator passes all sites' replies on with its next message, and each site verifies them. Only
what a total needs is passed on: no value under a site's name, and no reply that is not signed.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedspan.core.errors import Refusal, listed
from fedspan.core.storage import write_atomically
from fedspan.core.types import Array, Json
from fedspan.protocol.envelope import digest, unwrap, wrap
from fedspan.protocol.keys import from_pem
from fedspan.protocol.secure import ring
from fedspan.protocol.secure.guess import GUESS
from fedspan.protocol.secure.table import Table
from fedspan.protocol.secure.terms import COUNTS_TABLE, USUAL_TALLY
from fedspan.protocol.secure.totals import parts_read
from fedspan.protocol.transport import Message

#: Names the part of a message that holds signed replies. No analysis can have this name.
SIGNED = "/signed"
#: The details of a reply that other sites may see.
_SHARED = ("step", "layout", "kept", "fingerprint", "floor")
#: RFC 6979, so that a site that is asked again sends the same bytes.
_SIGNING = ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
#: The arrays of a reply that are tables, of which the first rows may be enough.
_TABLES = {"counts": COUNTS_TABLE, "tally": USUAL_TALLY.table, GUESS: USUAL_TALLY.table}

#: Every site's reply to one request.
Replies = dict[str, Message]


class Signer:
    """Signs one site's replies in one study, and verifies those of all sites.

    Args:
        signers: Every site's public key as PEM, its own included.
        study: The invitation's fingerprint.
    """

    def __init__(
        self, site: str, key: ec.EllipticCurvePrivateKey, signers: Mapping[str, str], study: str
    ) -> None:
        self._site, self._key, self._study = site, key, study
        self._signers = {name: from_pem(signers[name]) for name in sorted(signers)}
        self.sites = list(self._signers)

    def sign(self, reply: Message, request: str) -> Message:
        """The reply with a signature, as the answer to the request with this digest."""
        # Each array has its own digests, so that what is not needed can be left behind.
        arrays = {name: _digests(name, array) for name, array in reply.arrays.items()}
        signed: Json = {"request": request, "arrays": arrays}
        statement = self._statement(self._site, reply, signed)
        signed["signature"] = self._key.sign(statement, _SIGNING).hex()
        return Message(reply.details | {"signed": signed}, reply.arrays)

    def verify(self, passed_on: Message) -> dict[str, Replies]:
        """The replies in a message's `SIGNED` part, by the digest of their request.

        It raises `Refusal` unless every site has signed its reply to that very request.
        """
        try:
            return {
                request: self._verified(request, unwrap(replies))
                for request, replies in unwrap(passed_on).items()
            }
        except (KeyError, TypeError, ValueError, AttributeError):
            raise _refusal("they cannot be read") from None

    def _verified(self, request: str, replies: Replies) -> Replies:
        if missing := sorted(self._signers.keys() - replies.keys()):
            raise _refusal(f"there is none from {listed(missing)}")
        if len(replies) > len(self._signers):
            raise _refusal("one is from a site that is not in the invitation")
        for site, key in self._signers.items():
            reply, signed = replies[site], replies[site].details["signed"]
            try:
                signature = bytes.fromhex(signed["signature"])
                key.verify(signature, self._statement(site, reply, signed), _SIGNING)
            except InvalidSignature:
                raise _refusal(f"that of {site!r} does not bear its signature") from None
            if any(_digest_of(a) not in signed["arrays"][n] for n, a in reply.arrays.items()):
                raise _refusal(f"that of {site!r} was altered")
            if signed["request"] != request:
                raise _refusal(f"that of {site!r} answers another request")
        shared = _shared(replies)
        return {site: shared[site] for site in self._signers}

    def _statement(self, site: str, reply: Message, signed: Json) -> bytes:
        said = [self._study, site, signed["request"], signed["arrays"], _shared_details(reply)]
        return f"fedspan reply 1\n{digest(said)}".encode()


class Relay:
    """The coordinator's end. It keeps signed replies until every site has had them.

    Args:
        file: Keeps them for a coordinator that is resumed.
    """

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        #: By request: the replies, and the sites that may not have had them yet.
        self._kept: dict[str, tuple[Message, list[str]]] = {}
        if file and file.exists():
            saved = Message.from_bytes(file.read_bytes())
            unheard = saved.details["unheard"]
            self._kept = {key: (part, unheard[key]) for key, part in unwrap(saved).items()}

    def parts_for(self, site: str) -> dict[str, Message]:
        """The part to add to this site's next message, if there is any."""
        due = {key: replies for key, (replies, unheard) in self._kept.items() if site in unheard}
        return {SIGNED: wrap(due)} if due else {}

    def update(self, heard: set[str], sites: list[str], answered: Mapping[str, Replies]) -> None:
        """After an exchange: forget what these sites have `heard`, and keep the new replies."""
        before, self._kept = self._kept, {}
        for request, (part, unheard) in before.items():
            if left := [site for site in unheard if site not in heard]:
                self._kept[request] = part, left
        for replies in answered.values():
            # If a reply is missing, unsigned or malformed, there is no total to check.
            with suppress(KeyError, TypeError, ValueError, IndexError, ZeroDivisionError):
                (request,) = {replies[site].details["signed"]["request"] for site in sites}
                self._kept[request] = (
                    wrap(_shortened(_shared({s: replies[s] for s in sites}))),
                    sites,
                )
        if self._file and (before or self._kept):
            parts = {key: part for key, (part, _) in self._kept.items()}
            saved = wrap(parts, unheard={key: left for key, (_, left) in self._kept.items()})
            write_atomically(self._file, saved.to_bytes())


def _shared(replies: Replies) -> Replies:
    """What other sites see of these replies: the arrays from which a total is read, and no more.

    A site that waits sends noise, which it could subtract to read the others' sum too early.
    """
    is_read = parts_read([reply.arrays["header"] for reply in replies.values()])
    return {
        site: Message(
            _shared_details(reply) | {"facts": {}, "signed": (signed := reply.details["signed"])},
            {name: reply.arrays[name] for name in sorted(signed["arrays"]) if is_read(name)},
        )
        for site, reply in replies.items()
    }


def _shortened(replies: Replies) -> Replies:
    """The replies, with only as many rows of each table as it takes to read their sum."""
    for name in _TABLES.keys() & next(iter(replies.values())).arrays.keys():
        total = ring.add([reply.arrays[name] for reply in replies.values()])
        _, columns = _table(name, total).decode(total)
        for reply in replies.values():
            reply.arrays[name] = reply.arrays[name][:, :columns]
    return replies


def _shared_details(reply: Message) -> dict[str, Json]:
    return {key: reply.details[key] for key in _SHARED if key in reply.details}


def _table(name: str, array: Array) -> Table:
    return replace(_TABLES[name], digits=len(array))


def _digests(name: str, array: Array) -> list[str]:
    """An array's digest or, for a table, that of its first row, of its first two, and so on."""
    ends = _table(name, array).ends(array.shape[1]) if name in _TABLES else [array.shape[1]]
    return [_digest_of(array[:, :end]) for end in ends]


def _digest_of(array: Array) -> str:
    return digest(Message({}, {"": array}))


def _refusal(why: str) -> Refusal:
    return Refusal(f"it refuses the sites' replies that the coordinator passed on, since {why}")
