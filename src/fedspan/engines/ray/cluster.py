"""Starting a Ray that listens on loopback and reports to nobody, or joining the user's."""

import atexit
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import ray
from ray._private import ray_constants

from fedspan.core.errors import SettingError

CONNECT_SECONDS = 10.0
#: The variables that name the home folder. Windows reads only the second.
_HOMES = ("HOME", "USERPROFILE")
#: The nodes that this module started.
_started: set[str] = set()


def ensure_ray(address: str | None) -> None:
    """Use the Ray that this process has, or else the one at `address`, or else start one.

    Ray then stays until the process ends, so that further fits start quickly.
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if ray.is_initialized():
        _check_same(address)
        return
    # Ray would go on with the token of the last cluster that this process used.
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
    if address == "local":
        _start()
    else:
        _join(address)


def is_ours() -> bool:
    return ray.get_runtime_context().get_node_id() in _started


def quiet_environment(home: Path) -> dict[str, str]:
    """The environment for Ray's own processes, given an empty folder."""
    # Even with reports off, Ray asks cloud metadata services unless this file is in its home.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **dict.fromkeys(_HOMES, str(home)),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise kept in the home, which the workers do not share.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        # As a single machine Ray binds to loopback, and does not look up its public address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }


def _start() -> None:
    # Short, because the paths of Ray's sockets lie below it and are limited to about 100 bytes.
    home = Path(tempfile.mkdtemp(prefix="fs-", dir="/tmp" if os.name == "posix" else None))
    atexit.register(_stop, home)
    own_home = str(Path.home())
    with (
        patch.dict(os.environ, quiet_environment(home)),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": dict.fromkeys(_HOMES, own_home)},
            _temp_dir=str(home),
        )
    _started.add(ray.get_runtime_context().get_node_id())


def _stop(home: Path) -> None:
    ray.shutdown()
    shutil.rmtree(home, ignore_errors=True)


def _join(address: str) -> None:
    try:
        if address != "auto":
            # Ray itself would try a wrong address for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ValueError, OverflowError):
        raise SettingError(f"a Ray address is HOST:PORT or auto, not {address!r}") from None
    except OSError as error:
        raise SettingError(f"there is no Ray cluster at {address}: {error}") from None


def _check_same(address: str) -> None:
    if address in ("local", "auto"):
        return
    joined = ray.get_runtime_context().gcs_address
    if joined.rpartition(":")[2] != address.rpartition(":")[2]:
        raise SettingError(
            f"this process is connected to the Ray at {joined}, not {address}: "
            "call ray.shutdown() first"
        )
