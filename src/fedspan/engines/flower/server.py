"""The coordinator's end: Flower's SuperLink, served over TLS from a thread of this process."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import uvicorn
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as Event

from fedspan.core.errors import SiteError
from fedspan.engines.flower import internals as flower
from fedspan.engines.flower.certificates import CERTIFICATE, SERVER_KEY
from fedspan.engines.flower.mailbox import Mailbox
from fedspan.engines.flower.packets import PART_BYTES
from fedspan.protocol.transport import Notify, Transport

LINK_LOG = "superlink.log"
#: How long a site's poll is held open while there is no request for it.
HOLD_SECONDS = 2.0
#: The longest wait, at the end, for sites to confirm that they are leaving.
LEAVE_SECONDS = 5.0
_ROUTES = {
    f"/v1/fleet/{name}"
    for name in (
        *("activate-node", "deactivate-node", "send-node-heartbeat"),
        *("pull-messages", "pull-object", "push-messages", "push-object"),
    )
}


@contextmanager
def listen(
    tls: Path, host: str, port: int, keys: Mapping[str, str], notify: Notify
) -> Iterator[Transport]:
    """Admit the holders of these keys. `tls` is the certificate's folder, and takes the log."""
    with bind(host, port) as listener, superlink(tls, listener, keys, notify) as mailbox:
        notify(f"Listening on port {port} for {', '.join(keys)}.")
        yield mailbox


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise SiteError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    # Accepted sockets inherit this. Without it each reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def superlink(
    tls: Path, listener: socket.socket, keys: Mapping[str, str], notify: Notify
) -> Iterator[Mailbox]:
    with _logging_to(tls / LINK_LOG):
        app, state = flower.create_superlink()
        mailbox = Mailbox(state, keys, notify)
        calls = _SiteCalls(state, mailbox)
        mailbox.wake = calls.wake
        # Innermost, so that Flower has authenticated each call that reaches it.
        app.user_middleware.append(Middleware(calls.around))
        config = uvicorn.Config(
            _fleet_only(app),
            ssl_certfile=tls / CERTIFICATE,
            ssl_keyfile=tls / SERVER_KEY,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=1,
        )
        try:
            config.load()
        except OSError as error:
            raise SiteError(f"cannot use the certificate in {tls}: {error.strerror}") from None
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
        thread.start()
        try:
            yield mailbox
            mailbox.wait_for_leavers(LEAVE_SECONDS)
        finally:
            server.should_exit = True
            for site in keys:
                calls.wake(site)
            thread.join()


def _fleet_only(app: ASGIApp) -> ASGIApp:
    """Serve only the calls that a site makes, none of which is large.

    Flower offers its Control API on the same port without authentication, so whoever could
    connect could otherwise register a node or start a run.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        length = dict(scope["headers"]).get(b"content-length", b"")
        small = length.isdigit() and int(length) <= 4 * PART_BYTES
        allowed = small and scope["method"] == "POST" and scope["path"] in _ROUTES
        await (app if allowed else Response(status_code=403))(scope, receive, send)

    return serve


class _SiteCalls:
    """Tells the mailbox what sites do, and holds an idle site's poll until it has a request."""

    def __init__(self, state: flower.LinkState, mailbox: Mailbox) -> None:
        self._state, self._mailbox = state, mailbox
        self._sites = {node: site for site, node in mailbox.nodes.items()}
        self._woken = {site: asyncio.Event() for site in mailbox.sites}
        self._loop: asyncio.AbstractEventLoop | None = None

    def wake(self, site: str) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._woken[site].set)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            route, call = scope["path"].rpartition("/")[2], scope["state"]["protobuf_request"]

            async def report_and_send(event: Event) -> None:
                if event["type"] == "http.response.start":
                    if route.startswith("push-"):
                        self._mailbox.pushed(self._heard(call.node.node_id))
                    elif route == "deactivate-node":
                        self._mailbox.left()
                await send(event)

            if route == "pull-messages":
                await self._hold(self._heard(call.node.node_id))
            elif route == "activate-node":
                # A site that crashed is let back in at once, not when its heartbeat runs out.
                node = self._state.get_node_id_by_public_key(call.public_key)
                self._state.deactivate_node(node or 0)
            await app(scope, receive, report_and_send)

        return serve

    def _heard(self, node: int) -> str:
        self._state.acknowledge_node_heartbeat(node, flower.HEARTBEAT_SECONDS)
        return self._sites[node]

    async def _hold(self, site: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken[site].clear()
        if not self._mailbox.polled(site):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken[site].wait(), HOLD_SECONDS)


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Keep Flower's and its server's lines off the terminal, and their warnings in a file."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setLevel(logging.WARNING)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    with ExitStack() as stack:
        stack.callback(handler.close)
        for logger in map(logging.getLogger, ("flwr", "uvicorn")):
            stack.enter_context(patch.multiple(logger, handlers=[handler], propagate=False))
        yield
