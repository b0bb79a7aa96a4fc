"""One large reply from a site through a slow link, which is a relay on loopback.

Usage: PYTHONPATH=. python benchmarks/flower_slow_link.py [MEGABYTES [MEGABYTES_A_SECOND]]
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from measure import print_table

from fedspan.protocol.transport import Message
from tests.engines.flower.test_transport import LAST, Network
from tests.support.flaky_link import FlakyLink


def main(megabytes: float = 200, rate: float = 2) -> None:
    values = np.random.default_rng(0).random(int(megabytes * 1e6 / 8))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        network = Network(Path(folder), pool)
        with closing(FlakyLink(network.port, rate * 1e6)) as link:
            with network.listen() as transport:
                site = network.join("a", lambda _: Message({}, {"x": values}), link.port)
                began = time.perf_counter()
                ((_, reply),) = transport.ask({"a": LAST}, 3600)
                arrived = time.perf_counter()
            site.result()
            ended = time.perf_counter()
    print_table(
        ["Reply, MB", "Link, MB/s", "Sent, MB", "Seconds", "Intact", "Seconds more to both ends"],
        [
            [
                *(f"{value:.0f}" for value in (megabytes, rate, link.sent_up / 1e6)),
                f"{arrived - began:.0f}",
                np.array_equal(reply.arrays["x"], values),
                f"{ended - arrived:.1f}",
            ]
        ],
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
