"""`fedspan resume`."""

from fedspan.cli import options


def command(run: options.Run, as_json: options.AsJson = False) -> None:
    """Finish an interrupted run, with the same result as an unbroken one."""
    from fedspan.cli import job

    job.resume(run, as_json)
