"""`fedspan resume`."""

from fedspan.cli import options
from fedspan.cli.job import Job


def command(run: options.Run, as_json: options.AsJson = False) -> None:
    """Finish an interrupted run, with the same result as an unbroken one."""
    from fedspan.cli import running

    running.resume(Job(run, as_json=as_json))
