"""A site's private state on its own disk, in the versions that the coordinator names."""

import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fedspan.core.errors import RunFolderError, SiteError
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Arrays


class StateVersions:
    """`state/RUN/VERSION/` holds one packed `PrivateState`. A version's name has its round."""

    def __init__(self, site_folder: Path, run: str) -> None:
        self._folder = site_folder / "state" / _plain(run)

    def read(self, version: str) -> Arrays:
        folder = self._folder / _plain(version)
        for file in folder.glob("*.safetensors"):
            with suppress(RunFolderError):
                return ArrayStore(folder).read(file.name)
        number = version.partition("-")[0].removeprefix("round")
        raise SiteError(
            f"its private state from round {number} is lost or damaged: restore its folder "
            "and resume, or start the run afresh"
        )

    def write(self, version: str, packed: Arrays) -> None:
        folder = self._folder / _plain(version)
        folder.mkdir(parents=True, exist_ok=True)
        store = ArrayStore(folder)
        store.prune([store.write("private", packed)])

    def retain(self, versions: Collection[str | None]) -> None:
        for folder in self._folder.glob("*"):
            if folder.name not in versions:
                shutil.rmtree(folder)


def _plain(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise SiteError(f"{name!r} cannot name a version of the private state")
    return name
