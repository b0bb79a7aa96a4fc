"""Real processes that start at once, as forks of one that has done the slow imports."""

import multiprocessing
import os
import runpy
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_LOADED = ["study.joining", "study.coordinating", "study.api", "cli.main", "report.plots", "neural"]
_LOADED += ["engines.flower.client", "engines.flower.server", "models.glm.estimator"]
_LOADED += ["models.pca.estimator", "models.personal.estimator", "models.neural.estimator"]
_CONTEXT.set_forkserver_preload([f"fedspan.{name}" for name in _LOADED])


def start(arguments, folder, output):
    """As `python ARGUMENTS >> OUTPUT 2>&1` in that folder. Returns a `multiprocessing.Process`."""
    output.touch()
    process = _CONTEXT.Process(target=_python, args=([*map(str, arguments)], folder, output))
    process.start()
    return process


def _python(arguments, folder, output):
    os.chdir(folder)
    with output.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.stdout.reconfigure(line_buffering=True)
    sys.path.insert(0, str(folder))
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
