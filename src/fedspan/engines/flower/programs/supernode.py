"""A SuperNode, and beside it the ClientApp that answers its messages.

In Flower's `process` isolation the SuperNode starts nothing itself. So the site runs its own
installed fedspan, never a bundle from the coordinator, and reads its file only once.
"""

import logging
import os
import secrets
import signal
import sys
import threading
import traceback
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import (
    RuntimeTokenHttpInterceptor,
    RuntimeVersionHttpInterceptor,
    SuperExecAuthHttpInterceptor,
)
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode import start_client_internal
from flwr.supernode.cli.flower_supernode import flower_supernode
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedspan.core.portable import from_json
from fedspan.engines.flower.credentials import AUTHORITY, LOOPBACK, SITE_KEY
from fedspan.engines.flower.letters import Letter
from fedspan.engines.flower.node import DONE
from fedspan.engines.flower.pacing import Pacer, retry_pulls_sooner
from fedspan.engines.flower.processes import free_port, read_settings
from fedspan.engines.flower.site import Site, SiteSettings, log


class Dismissed(Exception):
    """The coordinator has finished with this site."""


def client_app(site: Site) -> ClientApp:
    app = ClientApp()

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        letter = Letter.from_content(message.content)
        if letter.details.get("kind") == "leave":
            raise Dismissed
        return Message(site.answer(letter).to_content(), reply_to=message)

    return app


def serve(app: ClientApp, address: str, secret: bytes, awaited: threading.Event) -> None:
    """Run the app on each message that the SuperNode receives."""

    def client(credential: ProtobufClientInterceptor) -> RuntimeHttpClient:
        version = RuntimeVersionHttpInterceptor(component_name="flwr-clientapp")
        return RuntimeHttpClient.from_server_address(address, True, None, [version, credential])

    methods = frozenset({"/flwr.proto.Runtime/AcquireTask"})
    tasks = client(SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods))
    while awaited.wait():
        awaited.clear()
        task = tasks.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
        if not task.token:
            continue
        with client(RuntimeTokenHttpInterceptor(task.token)) as runtime:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(runtime))
            heartbeat.start()
            message, context, _, _ = pull_task_input(runtime)
            push_message(runtime, app(message, context), context)
            heartbeat.stop()
            push_task_output(runtime, None, SubStatus.COMPLETED, "")


class _PacedClock:
    """Stands in for `time` in the SuperNode's loop, which sleeps a fixed 3 s between polls for a
    message and 0.5 s between polls for its reply. A change of interval starts a new wait."""

    def __init__(self) -> None:
        #: Set while the SuperNode holds a whole message and waits for the reply.
        self.reply_awaited = threading.Event()
        self._interval = 0.0

    def sleep(self, seconds: float) -> None:
        if seconds < 1:
            self.reply_awaited.set()
        if seconds != self._interval:
            self._interval, self._pacer = seconds, Pacer()
        self._pacer.sleep(seconds)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return " ".join(record.getMessage().split())


def _shut_down() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    given = read_settings(_shut_down)
    settings: SiteSettings = from_json(given["site"])
    # Standard output goes to the operator, and standard error to the log.
    operator = logging.StreamHandler(sys.stdout)
    operator.setFormatter(_OneLine())
    log.handlers, log.propagate = [operator, logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    port, secret, secret_file = free_port(), secrets.token_bytes(32), settings.folder / ".secret"
    secret_file.touch(0o600)
    secret_file.write_bytes(secret)

    clock = vars(start_client_internal)["time"] = _PacedClock()
    retry_pulls_sooner()

    def run_app() -> None:
        try:
            serve(client_app(Site(settings)), f"{LOOPBACK}:{port}", secret, clock.reply_awaited)
        except Dismissed:
            print(DONE, flush=True)
        except Exception:
            traceback.print_exc()
        _shut_down()

    threading.Thread(target=run_app, daemon=True).start()
    sys.argv = [
        *("flower-supernode", "--superlink", given["address"], "--isolation", "process"),
        *("--root-certificates", str(Path(settings.folder, AUTHORITY))),
        *("--auth-supernode-private-key", str(settings.folder / SITE_KEY)),
        *("--host", LOOPBACK, "--port", str(port)),
        *("--superexec-auth-secret-file", str(secret_file)),
    ]
    try:
        flower_supernode()
    except Exception:
        traceback.print_exc()
    finally:
        # After a lost connection Flower returns with its server's thread still running.
        os._exit(0)


if __name__ == "__main__":
    main()
