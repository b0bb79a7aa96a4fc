"""A site's end: an authenticated Flower node that answers requests in the calling thread."""

import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

import httpx
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from fedspan.core.errors import SettingError, SiteError
from fedspan.engines.flower import internals as flower
from fedspan.engines.flower.certificates import ISSUER
from fedspan.engines.flower.packets import Packet, unpack
from fedspan.protocol.transport import Message, Notify, Responder

NODE_LOG = "node.log"
#: The longest that one call may stall. A part of a message must cross the link in this time.
CALL_SECONDS = 60.0
LONGEST_PAUSE_SECONDS = 2.0
#: OpenSSL's codes for a certificate that is not yet valid, and for one that has expired.
_OUT_OF_DATE = (9, 10)

_Result = TypeVar("_Result")


def serve(
    respond: Responder,
    address: str,
    authority_pem: str,
    key: Path,
    folder: Path,
    timeout: float,
    notify: Notify,
) -> None:
    """Answer the coordinator until a last reply is delivered. `folder` takes the log.

    Raises SiteError after `timeout` seconds without a request, or when it cannot be admitted.
    """
    node = _Node(address, authority_pem, _read_key(key), folder / NODE_LOG, timeout, notify)
    with node.running():
        while True:
            with suppress(_Lost):
                request, metadata = node.receive()
                reply = respond(request)
                node.send(Packet.reply(reply, metadata))
                if request.is_last or reply.is_last:
                    return


class _Lost(Exception):
    """The coordinator no longer holds the request under way: it moved on, or was restarted."""


class _Node:
    """Repeats each call until it succeeds or the site's patience ends."""

    def __init__(
        self,
        address: str,
        authority: str,
        key: ec.EllipticCurvePrivateKey,
        log: Path,
        patience: float,
        notify: Notify,
    ) -> None:
        self._address, self._log, self._patience, self._notify = address, log, patience, notify
        self._public_key = flower.public_key_to_bytes(key.public_key())
        trusted = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusted.load_verify_locations(cadata=authority)
        self._fleet = flower.FleetHttpClient(
            f"https://{address}",
            interceptors=[flower.NodeAuthHttpInterceptor(key, key.public_key())],
            verify=trusted,
            timeout=min(CALL_SECONDS, max(patience, 5.0)),
        )
        #: Its id at the SuperLink, or 0 while it has none.
        self._node = flower.node_pb2.Node()
        self._heard = time.monotonic()

    @contextmanager
    def running(self) -> Iterator[None]:
        stopped = threading.Event()

        def beat() -> None:
            # A site that is busy with a request makes no other call.
            while not stopped.wait(flower.HEARTBEAT_SECONDS / 2):
                call = flower.heartbeat_pb2.SendNodeHeartbeatRequest(
                    node=self._node, heartbeat_interval=flower.HEARTBEAT_SECONDS
                )
                with suppress(httpx.HTTPError, RuntimeError, ValueError):
                    if call.node.node_id:
                        self._fleet.SendNodeHeartbeat(call)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()
            with self._fleet, suppress(httpx.HTTPError):
                if node := self._node.node_id:
                    self._fleet.DeactivateNode(flower.fleet_pb2.DeactivateNodeRequest(node_id=node))

    def receive(self) -> tuple[Message, flower.Metadata]:
        """Wait for the next request."""
        if not self._node.node_id:
            self._connect()
        poll = flower.fleet_pb2.PullMessagesRequest(node=self._node)
        while not (pulled := self._call(lambda: self._fleet.PullMessages(poll))).messages_list:
            self._check_patience()
        self._heard = time.monotonic()
        head = flower.message_from_proto(pulled.messages_list[0])
        names = [part.object_id for part in pulled.message_object_trees[0].children]
        parts = {name: self._pull(head.metadata.run_id, name) for name in dict.fromkeys(names)}
        try:
            return unpack(head, [parts[name] for name in names]), head.metadata
        except ValueError:
            raise SiteError(
                "the coordinator sent a request that cannot be read: install the same release"
            ) from None

    def send(self, reply: Packet) -> None:
        """Returns once the SuperLink holds the whole reply."""
        self._heard = time.monotonic()
        offer = flower.fleet_pb2.PushMessagesRequest(
            node=self._node,
            messages_list=[flower.message_to_proto(reply.head)],
            message_object_trees=[reply.tree],
        )
        while True:
            accepted = self._call(lambda: self._fleet.PushMessages(offer))
            # Of a reply that it accepts it lists what it lacks, and it always lacks the root.
            if not (wanted := set(accepted.objects_to_push)):
                raise _Lost
            names = [name for name in reply.parts if name in wanted]
            if all(self._push(reply, accepted.session_id, name) for name in names):
                return
            self._check_patience()

    def _connect(self) -> None:
        call = flower.fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=flower.HEARTBEAT_SECONDS
        )
        self._node.node_id = self._call(lambda: self._fleet.ActivateNode(call)).node_id
        self._notify(f"Connected to {self._address}.")

    def _pull(self, run: int, name: str) -> bytes:
        call = flower.message_pb2.PullObjectRequest(node=self._node, run_id=run, object_id=name)
        if not (part := self._call(lambda: self._fleet.PullObject(call)).object_content):
            raise _Lost
        self._heard = time.monotonic()
        return part

    def _push(self, reply: Packet, session: str, name: str) -> bool:
        call = flower.message_pb2.PushObjectRequest(
            node=self._node,
            run_id=reply.head.metadata.run_id,
            session_id=session,
            object_id=name,
            object_content=reply.parts[name],
        )
        if stored := self._call(lambda: self._fleet.PushObject(call)).stored:
            self._heard = time.monotonic()
        return stored

    def _call(self, call: Callable[[], _Result]) -> _Result:
        pause, told = 0.05, False
        while True:
            try:
                return call()
            except httpx.HTTPStatusError as error:
                self._check_refusal(error.response)
                trouble = f"it answered with status {error.response.status_code}"
            except httpx.ProxyError as error:
                trouble = f"this network's proxy refused: {error}"
            except httpx.HTTPError as error:
                _check_certificate(error, self._address)
                trouble = str(error) or type(error).__name__
            if not told:
                with self._log.open("a", encoding="utf-8") as log:
                    print(time.strftime("%F %T"), f"{self._address}: {trouble}", file=log)
                if told := pause >= LONGEST_PAUSE_SECONDS:
                    self._notify(f"Cannot reach {self._address} ({trouble}). Still trying.")
            self._check_patience(f" ({trouble})")
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _check_refusal(self, response: httpx.Response) -> None:
        if response.status_code == httpx.codes.PRECONDITION_FAILED and not self._node.node_id:
            raise SiteError("cannot join: the coordinator has not registered this site's key")
        if response.status_code == httpx.codes.UNAUTHORIZED:
            if self._node.node_id:
                self._node.node_id = 0  # a new SuperLink gives new ids
                raise _Lost
            _check_clock(response)

    def _check_patience(self, trouble: str = "") -> None:
        if time.monotonic() - self._heard > self._patience:
            raise SiteError(
                f"no request came from {self._address} for {self._patience:g} s{trouble}: "
                "join again when the coordinator is running"
            )


def _check_clock(refusal: httpx.Response) -> None:
    """Flower refuses a call whose signed time is too far from its own, and does not say so."""
    with suppress(KeyError, ValueError):
        ahead = time.time() - parsedate_to_datetime(refusal.headers["date"]).timestamp()
        if not -300 < ahead < 5:
            raise SiteError(
                f"cannot join: this machine's clock is about {abs(ahead):,.0f} s "
                f"{'ahead of' if ahead > 0 else 'behind'} the coordinator's, and Flower allows 5 s "
                "ahead or 5 minutes behind: set the clock that is wrong"
            )


def _check_certificate(error: BaseException | None, address: str) -> None:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if error is None:
        return
    if (issuer := _issuer(address)) is not None and issuer != f"CN={ISSUER}":
        raise SiteError(
            f"cannot join: the certificate shown for {address} was issued by {issuer[:200]!r}, and "
            "not by a coordinator. If the address is right, a proxy or a virus scanner inspects "
            "TLS: have this address exempted from that, or run the study through a `folder`"
        )
    if error.verify_code in _OUT_OF_DATE:
        raise SiteError(
            f"cannot join: by this machine's clock ({time.strftime('%F')}) the coordinator's "
            f"{error.verify_message}: set the clock, or ask for a new invitation"
        )
    raise SiteError(
        "cannot join: the coordinator's certificate is not the invitation's "
        f"({error.verify_message}): ask for the current invitation"
    )


def _issuer(address: str) -> str | None:
    """Who issued the certificate that was just refused, if it is shown again.

    Only an unverified connection can read it, so it is dropped before any request is sent.
    """
    shown: list[bytes] = []

    def trace(event: str, details: dict[str, Any]) -> None:
        if event.endswith("start_tls.complete"):
            shown.append(details["return_value"].get_extra_info("ssl_object").getpeercert(True))
        elif event.endswith("send_request_headers.started") and details["request"].method == b"GET":
            raise httpx.CloseError("the certificate was all that was wanted")

    with suppress(httpx.HTTPError), httpx.Client(verify=False) as client:
        client.get(f"https://{address}", extensions={"trace": trace})
    return x509.load_der_x509_certificate(shown[-1]).issuer.rfc4514_string() if shown else None


def _read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = load_ssh_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise SettingError(f"{path} is not a key made by `fedspan deploy key`")
