"""Starts the coordinator's SuperLink, and attaches to it as the run's ServerApp."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import httpx
from flwr.common.serde import run_from_proto
from flwr.proto.runtime_pb2 import PullTaskInputRequest
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from fedspan.core.errors import SiteError
from fedspan.engines.flower.credentials import AUTHORITY, LOOPBACK
from fedspan.engines.flower.pacing import retry_pulls_sooner
from fedspan.engines.flower.processes import Program, direct

LINK_LOG = "superlink.log"
_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True)
class Link:
    grid: HttpGrid
    #: Each site's id in Flower.
    nodes: dict[str, int]


def own_address(listen: str) -> str:
    """The host at which this machine reaches a server that listens there."""
    return _WILDCARDS.get(listen, listen)


@contextmanager
def superlink(
    tls: Path, host: str, port: int, keys: Mapping[str, str], scratch: Path | None = None
) -> Iterator[Link]:
    """A SuperLink that admits only these public keys. It deletes `scratch` when it ends."""
    settings = {"tls": str(tls), "host": host, "port": port, "keys": dict(keys)}
    settings["scratch"] = scratch and str(scratch)
    program = Program("superlink", settings, tls / LINK_LOG, {"FLWR_HOME": str(tls / ".flwr")})
    try:
        with program.output:
            line = program.output.readline()
        if not line:
            program.stop()
            raise SiteError(f"the SuperLink did not start: {program.last_words()}")
        started = json.loads(line)
        grid = _attach(own_address(host), port, (tls / AUTHORITY).read_bytes(), started["token"])
        try:
            yield Link(grid, started["nodes"])
        finally:
            grid.close()
    finally:
        program.stop()


def _attach(host: str, port: int, authority: bytes, token: str) -> HttpGrid:
    """What Flower does before it calls a ServerApp, which here is the fit that is under way."""
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    grid = HttpGrid(address, root_certificates=authority, token=token)
    grid._retry_invoker.max_tries = 3  # by default it tries a dead SuperLink for ever
    retry_pulls_sooner()
    with patch.dict(os.environ, direct(host)):
        client = grid._runtime_client
    try:
        task = client.PullTaskInput(PullTaskInputRequest())
    except httpx.HTTPError as error:
        raise SiteError(f"cannot reach the SuperLink at {address}: {error}") from None
    TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
    TaskIdentity.node_id = task.context.node_id
    grid.set_run(run_from_proto(task.run))
    return grid
