"""Where site steps run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path

from fedspan.core.checkpoint import Checkpoint
from fedspan.core.checks import check_choice
from fedspan.core.engine import Engine
from fedspan.core.federation import Federation
from fedspan.core.sitedata import Source
from fedspan.core.storage import locked
from fedspan.core.types import Json
from fedspan.engines.local import LocalEngine


@contextmanager
def connect(
    source: Source,
    engine: str | Engine = "local",
    *,
    seed: int = 0,
    checkpoint: str | PathLike[str] | None = None,
    settings: dict[str, Json] | None = None,
    progress: bool = False,
) -> Iterator[Federation]:
    """Open a federation over the sites of `source`.

    With a `checkpoint` folder, the work done inside is saved as it goes, and doing it again
    takes up where it stopped, provided that the data and `settings` are the same.
    """
    with ExitStack() as stack:
        journal = None
        if checkpoint is not None:
            stack.enter_context(locked(Path(checkpoint)))
            journal = Checkpoint(Path(checkpoint), settings or {})
        opened = engine if isinstance(engine, Engine) else _named(engine)
        stack.callback(opened.close)
        yield Federation(opened, source, seed, journal, progress)


def _named(engine: str) -> Engine:
    check_choice("engine", engine, ["local"])
    return LocalEngine()
