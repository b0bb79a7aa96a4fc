"""Run a folder study's commands in turn, killing each at a random moment before it may finish.

    python -m tests.support.killing COMMANDS_AS_JSON

Each command is a fork of this process, so that the time goes into its work and not into imports.
"""

import json
import os
import random
import signal
import sys

import fedspan
from fedspan.cli.main import build_app, main


def attempt(command, seconds=0):
    """Its exit status, or None if it was killed after so much processor time; and that time."""
    if not (child := os.fork()):
        try:
            # By default this signal ends the process as SIGKILL does, with no chance to tidy up.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            main(command)
        except SystemExit as end:
            os._exit(end.code or 0)
        finally:
            os._exit(2)
    _, status, used = os.wait4(child, 0)
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else None, used.ru_utime + used.ru_stime


def run(commands):
    """Returns how often each command was killed."""
    rng, killed, took = random.Random(0), [0] * len(commands), [0.2] * len(commands)
    for _ in range(200):
        statuses = []
        for number, command in enumerate(commands):
            for _ in range(1 if number else 2):  # the first is the coordinator, who has most to do
                seconds = rng.uniform(0.2, 1) * took[number]
                while (status := attempt(command, seconds)[0]) is not None:
                    assert status in (0, 75), (command, status)
                    seconds /= 2
                killed[number] += 1
            status, used = attempt(command)
            assert status in (0, 75), (command, status)
            took[number] = max(used, took[number] / 2)
            statuses.append(status)
        if not any(statuses):
            return killed
    raise AssertionError("the study did not end")


if __name__ == "__main__":
    for name in ("Study", "FederatedGLM", "PersonalizedClassifier"):
        getattr(fedspan, name)
    build_app()
    for module in ("study.joining", "study.coordinating", "report.plots"):
        __import__(f"fedspan.{module}")
    print(json.dumps(run(json.loads(sys.argv[1]))))
