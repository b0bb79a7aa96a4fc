"""The program of a site on loopback. It reads its settings from standard input."""

import json
import math
import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fedspan.core.errors import FedspanError
from fedspan.core.portable import Factory
from fedspan.engines.flower.client import serve

#: The exit status of a failure that a new process would meet again.
GAVE_UP = 3


def _end_with_parent(parent: int, scratch: str) -> None:
    # Not by waiting for standard input to close: on Windows that blocks the loading of libraries.
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _quiet(line: str) -> None:
    """Progress is the coordinator's to show."""


def main() -> None:
    given = json.loads(sys.stdin.readline())
    watched = given["parent"], given["scratch"]
    threading.Thread(target=_end_with_parent, args=watched, daemon=True).start()
    key, folder = Path(given["key"]), Path(given["folder"])
    try:
        respond = Factory(*given["responder"]).built
        serve(respond, given["address"], given["authority"], key, folder, math.inf, _quiet)
    except FedspanError as error:
        print(*str(error).split(), flush=True)
        sys.exit(GAVE_UP)


if __name__ == "__main__":
    main()
