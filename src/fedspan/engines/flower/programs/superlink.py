"""The SuperLink, with the sites registered, one run started, and its Control API closed.

Flower serves that API on the sites' port without authentication, so whoever could connect could
otherwise register a node or start a run.
"""

import json
import os
import secrets
import shutil
import socket
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import uvicorn
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.server.superlink.linkstate import LinkState
from flwr.supercore.auth.typing import AccountInfo
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app
from flwr.superlink.servicer.control import control_handlers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedspan.engines.flower.credentials import AUTHORITY, CERTIFICATE, SERVER_KEY
from fedspan.engines.flower.processes import read_settings

#: Flower wants a bundle for every run. This one has no code: each side runs its own fedspan.
BUNDLE = b"""
[project]
name = "fedspan"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedspan"

[tool.flwr.app.components]
serverapp = "unused:app"
clientapp = "unused:app"
"""
OWNER = AccountInfo(flwr_aid=NOOP_FLWR_AID, account_name=NOOP_ACCOUNT_NAME)


def gated(app: ASGIApp) -> ASGIApp:
    """Serve the Fleet API, which checks a site's key, and to this machine alone the Runtime API,
    which checks the coordinator's token."""

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        allowed = scope["type"] == "lifespan" or (
            scope["path"].startswith("/v1/fleet/")
            or (scope["path"].startswith("/v1/runtime/") and _from_here(scope))
        )
        await (app if allowed else Response(status_code=403))(scope, receive, send)

    return gate


def _from_here(scope: Scope) -> bool:
    return scope["client"][0] in (scope["server"][0], "127.0.0.1")


def _admit_restarts(state: LinkState) -> None:
    """Let a site that crashed back in at once. Flower would wait a minute for it to expire."""
    activate = state.activate_node

    def activate_again(node_id: int, heartbeat_interval: float) -> bool:
        state.deactivate_node(node_id)
        return activate(node_id, heartbeat_interval)

    state.activate_node = activate_again  # type: ignore[method-assign]


def _start_run(state: LinkState) -> str:
    """Start the run, and return the token with which the coordinator acts as its ServerApp."""
    bundle, _ = build_fab_from_files({"pyproject.toml": BUNDLE})
    control_handlers.start_run(StartRunRequest(fab=Fab(content=bundle)), OWNER, state, None)
    (task,) = state.get_tasks()
    token = state.claim_task(task.task_id)
    assert token is not None

    def keep_alive() -> None:
        # This process ends with the coordinator, so its heartbeat stands for both.
        while state.acknowledge_task_heartbeat(task.task_id):
            time.sleep(5)

    threading.Thread(target=keep_alive, daemon=True).start()
    return token


def main() -> None:
    def leave() -> None:
        if settings["scratch"]:
            shutil.rmtree(settings["scratch"], ignore_errors=True)
        os._exit(0)

    settings = read_settings(leave)
    tls, host, port = Path(settings["tls"]), settings["host"], settings["port"]
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        sys.exit(f"cannot listen on {host}:{port}: {error.strerror}")
    # Accepted sockets inherit this. Without it each reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sys.argv = [
        *("flower-superlink", "--host", host, "--port", str(port), "--isolation", "process"),
        *("--ssl-ca-certfile", str(tls / AUTHORITY), "--ssl-certfile", str(tls / CERTIFICATE)),
        *("--ssl-keyfile", str(tls / SERVER_KEY), "--enable-supernode-auth"),
    ]
    config = _parse_superlink_lifespan_config()
    # A secret that nobody knows: no other process may take up a task.
    config = replace(config, superexec_auth_secret=secrets.token_bytes(32))
    app = create_app(config, SuperLinkLifespan)
    state: LinkState = app.state.linkstate_factory.state()
    _admit_restarts(state)
    nodes = {
        site: control_handlers.register_node(
            RegisterNodeRequest(public_key=key.encode()), OWNER, state
        ).node_id
        for site, key in settings["keys"].items()
    }
    print(json.dumps({"nodes": nodes, "token": _start_run(state)}), flush=True)
    served = uvicorn.Config(
        gated(app),
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
        access_log=False,
        proxy_headers=False,
    )
    uvicorn.Server(served).run([listener])


if __name__ == "__main__":
    main()
