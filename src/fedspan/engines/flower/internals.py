"""Every name that fedspan takes from Flower. Most lie below its public interface, which is why
the extra pins one minor release."""

import os
from typing import Any
from unittest.mock import patch

# Flower reads these as it is imported.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_TRACING_ENABLED="0")

from flwr.app import ConfigRecord, Metadata, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.app.message import make_message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from flwr.server.superlink.linkstate import LinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

__all__ = [
    "SUPERLINK_NODE_ID",
    "ArrayChunk",
    "ConfigRecord",
    "FleetHttpClient",
    "FlowerMessage",
    "LinkState",
    "Metadata",
    "NodeAuthHttpInterceptor",
    "RecordDict",
    "fleet_pb2",
    "heartbeat_pb2",
    "make_message",
    "message_from_proto",
    "message_pb2",
    "message_to_proto",
    "node_pb2",
    "public_key_to_bytes",
]

#: Flower's shortest. A node is online for twice as long after it was last heard.
HEARTBEAT_SECONDS = 10.0


def create_superlink() -> tuple[Any, LinkState]:
    """The SuperLink's web application, which admits only registered keys, and its state."""
    # Not above: it takes seconds to import, and a site does not need it.
    from flwr.superlink.main import create_app

    with patch.dict(os.environ, FLWR_DATABASE=":flwr-in-memory:", FLWR_ENABLE_EVENT_LOG="0"):
        app = create_app()
    app.state.enable_supernode_auth = True
    # These would serve only the closed Control API and an absent log, yet slow every request.
    app.user_middleware = [
        layer
        for layer in app.user_middleware
        if not getattr(layer.cls, "__name__", "").startswith(("Control", "FleetEventLog"))
    ]
    return app, app.state.linkstate_factory.state()


def register_node(state: LinkState, public_key: str) -> int:
    """Admit the holder of a key, and return its id. Raises ValueError if the key has one."""
    owner = NOOP_FLWR_AID, NOOP_ACCOUNT_NAME
    node = state.create_node(*owner, public_key.encode(), HEARTBEAT_SECONDS)
    # Flower stores no message for a node that has never been online.
    state.activate_node(node, HEARTBEAT_SECONDS)
    state.deactivate_node(node)
    return node


def start_run(state: Any) -> int:
    """Start a run that has no bundle of code: each side runs its own fedspan."""
    run: int = state.create_run(
        None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
    )
    (task,) = state.get_tasks()
    state.claim_task(task.task_id)
    state.activate_task(task.task_id)
    # With no token the task cannot expire, as it would while the machine sleeps for a minute.
    state.task_token_store.clear()
    return run
