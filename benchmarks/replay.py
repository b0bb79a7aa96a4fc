"""Whether sites refuse an honest coordinator, and how much room they leave a dishonest one.

    python -m benchmarks.replay refusals 0 5
    python -m benchmarks.replay refusals 0 5 env OPENBLAS_CORETYPE=Nehalem python
    python -m benchmarks.replay resumed 0 5
    python -m benchmarks.replay tolerance

`refusals` runs every case of `tests/support/replaying.py` for the seeds from the first number up to
the second. By default the coordinator's libraries are made to round otherwise. If a command for
Python follows, the coordinator is left alone, and the sites run in a process of that Python.
`resumed` does the same with a coordinator that is stopped at every exchange.
The variable CASES may name some of the cases, with commas between them.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

import numpy as np
import scipy
from threadpoolctl import threadpool_info

from fedspan.core.portable import Factory
from fedspan.protocol.replay import checker, comparison
from fedspan.protocol.replay.replica import Replica
from fedspan.protocol.transport import Message, Transport
from fedspan.study import rehearsal
from tests.support import replaying


def send(pipe: IO[bytes], message: Message) -> None:
    content = message.to_bytes()
    pipe.write(len(content).to_bytes(8) + content)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Message | None:
    size = int.from_bytes(pipe.read(8))
    return Message.from_bytes(pipe.read(size)) if size else None


@contextmanager
def counting_replicas() -> Iterator[list[int]]:
    """Yields the seeds of the replicas that sites make, of which only 0 is not shaken."""
    seeds: list[int] = []

    def counted(*given: Any) -> Replica:
        seeds.append(given[-1])
        return Replica(*given)

    with patch.object(checker, "Replica", counted):
        yield seeds


def serve() -> None:
    """Be the sites of one study after another, for the process that started this one."""
    kernels = {(own.get("architecture"), own["num_threads"]) for own in threadpool_info()}
    print("Sites:", sys.platform, np.__version__, scipy.__version__, kernels, file=sys.stderr)
    with counting_replicas() as seeds:
        while message := receive(sys.stdin.buffer):
            if factories := message.details.get("factories"):
                sites = {site: Factory(*own).built for site, own in factories.items()}
                continue
            reply = sites[message.details["site"]](message)
            send(sys.stdout.buffer, Message(reply.details | {"seeds": seeds}, reply.arrays))
            seeds.clear()


class Elsewhere(Transport):
    """A rehearsal's sites in another process."""

    def __init__(self, process: Any, seeds: list[int]) -> None:
        self._process, self._seeds = process, seeds

    @contextmanager
    def holding(self, sites: Mapping[str, Factory], engine: str) -> Iterator[Transport]:
        self.sites = list(sites)
        factories = {site: [own.name, own.arguments] for site, own in sites.items()}
        send(self._process.stdin, Message({"factories": factories}))
        yield self

    def ask(
        self, requests: Mapping[str, Message], timeout: float
    ) -> Generator[tuple[str, Message], None, None]:
        for site, request in requests.items():
            send(self._process.stdin, request)
            reply = receive(self._process.stdout)
            assert reply is not None
            self._seeds += reply.details.pop("seeds")
            yield site, reply


def refusals(folder: Path, seeds: range, python: list[str] | None) -> None:
    cases = os.environ["CASES"].split(",") if "CASES" in os.environ else replaying.CASES
    shaken, failures = Counter[int](), 0
    with ExitStack() as stack:
        made = stack.enter_context(counting_replicas())
        if python:
            command, pipe = [*python, "-m", "benchmarks.replay", "serve"], subprocess.PIPE
            process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
            stack.enter_context(
                patch.object(rehearsal, "own_sites", Elsewhere(process, made).holding)
            )
        elif python is not None:
            stack.enter_context(replaying.rounding_otherwise(seeds.start))
        for seed in seeds:
            for case in cases:
                made.clear()
                try:
                    why = replaying.run(folder, case, seed=seed).failures.get(case)
                except Exception as error:
                    why = str(error)
                if why or max(made) > 8:
                    print(f"seed {seed}, {case}: {why or f'{max(made)} replicas':.300}", flush=True)
                failures += bool(why)
                shaken[max(made, default=0)] += 1
    print(f"{failures} of {shaken.total()} studies failed.")
    print(f"Studies by the shaken replicas that they needed: {dict(sorted(shaken.items()))}")


def tolerance(folder: Path) -> None:
    """The most that a site lets a coordinator move a point, after consulting all its replicas."""
    room: dict[str, float] = {}

    def measure(site: checker.Checker, analysis: checker.Replayed, part: Message) -> None:
        if site._site != "east" or part.details["kind"] != "step":
            return
        replicas = [own for own in site._expected(analysis, part) if isinstance(own, Message)]
        for name, array in part.arrays.items():
            if array.dtype.kind == "f" and name.rpartition("/")[2] in ("x", "theta", "basis"):
                alike = [own.arrays[name] for own in replicas if name in own.arrays]
                allowed = comparison.allowance(alike, comparison.REQUEST_TOLERANCE, name[0] == "/")
                kind = "basis" if name.endswith("basis") else "point"
                size = np.abs(array).max() if kind == "basis" else 1
                room[kind] = max(room.get(kind, 0), float(allowed.sum(axis=0).max() / size))

    print("| Case | Sum of the room in all coefficients | Room in the basis |\n|---|---|---|")
    cases = "linear,logistic,ill-conditioned logistic,separated,partly separated,Fine and Gray"
    for case in cases.split(","):
        room.clear()
        with patch.object(checker.Checker, "_departure", measure):
            replaying.run(folder, case)
        print(f"| {case} | {room['point']:.0e} | {room.get('basis', 0):.0e} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        match sys.argv[1:]:
            case ["serve"]:
                serve()
            case ["tolerance"]:
                tolerance(Path(scratch))
            case ["refusals", first, end, *python]:
                refusals(Path(scratch), range(int(first), int(end)), python)
            case ["resumed", first, end]:
                with replaying.resuming():
                    refusals(Path(scratch), range(int(first), int(end)), None)
            case _:
                sys.exit(__doc__)
