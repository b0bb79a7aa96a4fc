"""Where site steps run."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from fedspan.core.checkpoint import Checkpoint
from fedspan.core.checks import check_choice
from fedspan.core.engine import Engine
from fedspan.core.errors import SettingError, installing
from fedspan.core.federation import Federation
from fedspan.core.portable import Factory
from fedspan.core.sitedata import Source
from fedspan.core.storage import locked
from fedspan.core.types import Json
from fedspan.engines.local import LocalEngine, LocalTransport
from fedspan.protocol.transport import Transport

_PACKAGES = {"ray": "ray", "flower": "flwr", "sftp": "paramiko", "s3": "s3fs"}


@contextmanager
def connect(
    source: Source,
    engine: str | Engine = "local",
    *,
    seed: int = 0,
    checkpoint: str | PathLike[str] | None = None,
    settings: dict[str, Json] | None = None,
    defaults: dict[str, Json] | None = None,
    same_release: bool = False,
    progress: bool = False,
) -> Iterator[Federation]:
    """Open a federation over the sites of `source`.

    With a `checkpoint` folder, the work done inside is saved as it goes, and doing it again
    takes up where it stopped, provided that the data and `settings` are the same. A setting
    that the checkpoint lacks counts as its value in `defaults`. With `same_release`, work that
    another release of fedspan began starts again.
    """
    with ExitStack() as stack:
        journal = None
        if checkpoint is not None:
            stack.enter_context(locked(Path(checkpoint)))
            journal = Checkpoint(Path(checkpoint), settings or {}, defaults, same_release)
        opened = engine if isinstance(engine, Engine) else _named(engine)
        stack.callback(opened.close)
        yield Federation(opened, source, seed, journal, progress)


@contextmanager
def own_sites(sites: Mapping[str, Factory], engine: str) -> Iterator[Transport]:
    """Run sites that the user holds on an engine. Each factory builds its site's `Responder`."""
    name, address = _parse(engine)
    if name == "local":
        yield LocalTransport({site: factory.built for site, factory in sites.items()})
    elif name == "ray":
        from fedspan.engines.ray.transport import on_ray

        with on_ray(sites, address) as transport:
            yield transport
    else:
        from fedspan.engines.flower.rehearsal import on_loopback

        with on_loopback(sites, Path(tempfile.mkdtemp(prefix="fedspan-"))) as transport:
            yield transport


def require(extra: str) -> None:
    """Say what to install if the extra is missing."""
    if find_spec(_PACKAGES[extra]) is None:
        raise SettingError(f"the {extra} engine is not installed: {installing(extra)}")


def is_portable_only(engine: str | Engine) -> bool:
    """Whether the engine needs a user's code as a `Factory`."""
    return engine.portable_only if isinstance(engine, Engine) else engine == "flower"


def __getattr__(name: str) -> Any:
    if name != "RayEngine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("ray")
    from fedspan.engines.ray.engine import RayEngine

    return RayEngine


def _named(engine: str) -> Engine:
    name, address = _parse(engine)
    if name == "local":
        return LocalEngine()
    if name == "ray":
        ray: Engine = __getattr__("RayEngine")(address)
        return ray
    from fedspan.engines.flower.rehearsal import Rehearsal

    return Rehearsal()


def _parse(engine: str) -> tuple[str, str | None]:
    """An installed engine's name, and any address."""
    if not (isinstance(engine, str) and engine.startswith("ray:")):
        check_choice("engine", engine, ["local", "ray", "ray:HOST:PORT", "flower"])
    name, _, address = engine.partition(":")
    if name != "local":
        require(name)
    return name, address or None
