"""Run a folder study's commands in turn, killing some at random moments.

    python -m tests.support.killing KILLS COMMANDS_AS_JSON

Each command is a fork of this process, so that the time goes into its work and not into imports.
"""

import json
import os
import random
import signal
import sys
import time

import fedspan
from fedspan.cli.main import build_app, main


def attempt(command, seconds=None):
    """Its exit status, or None if it was killed."""
    if not (child := os.fork()):
        try:
            main(command)
        except SystemExit as end:
            os._exit(end.code or 0)
        finally:
            os._exit(2)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else None


def run(kills, commands):
    rng, killed, took = random.Random(0), [0] * len(commands), [0.1] * len(commands)
    for _ in range(200):
        statuses = []
        for number, command in enumerate(commands):
            while sum(killed) < kills and rng.random() < (0.5 if number else 0.8):
                status = attempt(command, rng.uniform(0.3, 1) * took[number])
                killed[number] += status is None
                assert status in (None, 0, 75), (command, status)
            started = time.monotonic()
            statuses.append(attempt(command))
            took[number] = time.monotonic() - started
            assert statuses[-1] in (0, 75), (command, statuses)
        if not any(statuses):
            return killed
    raise AssertionError("the study did not end")


if __name__ == "__main__":
    for name in ("Study", "FederatedGLM", "PersonalizedClassifier"):
        getattr(fedspan, name)
    build_app()
    for module in ("study.joining", "study.coordinating", "report.plots"):
        __import__(f"fedspan.{module}")
    print(json.dumps(run(int(sys.argv[1]), json.loads(sys.argv[2]))))
