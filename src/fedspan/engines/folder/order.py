"""The order of a study's runs, and how a coordinator learns that it has fallen behind.

A site never answers a request older than its last, and keeps its last reply in the folder. So a
coordinator that finds a signed file beyond its own knows that it would wait for ever.
"""

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from fedspan.core.errors import RunFolderError
from fedspan.engines.folder.files import REPLY, Folder, file_digest
from fedspan.protocol.sealing import Seal, Unsealable


class Superseded(RunFolderError):
    """The sites have moved on from this coordinator's run."""

    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"this coordinator has been superseded, since {evidence}: go on with the copy of the "
            "study and the --out that are up to date, or begin a new run here with --overwrite"
        )


def run_after(earlier: str) -> str:
    """A new run's name. It sorts after `earlier`, even if that is named by its date."""
    number = re.match(r"run(\d+)-", earlier)
    return f"run{int(number[1]) + 1 if number else 1:04}-{secrets.token_hex(4)}"


def newest_run(folder: Folder, seals: Mapping[str, Seal]) -> str:
    """The latest of this study's runs that has a file in the folder, or "" if none has."""
    runs = [""]
    for site, seal in seals.items():
        signed = (name for name in folder.names(site)[::-1] if request_of(folder, seal, name))
        runs.append(next(signed, "").partition("/")[2].rpartition("-")[0])
    return max(runs)


def request_of(folder: Folder, seal: Seal, name: str) -> str | None:
    """The digest of the request that a file is or answers, unless its signature fails."""
    content = folder.read(name) or b""
    with suppress(Unsealable):
        if name.endswith(REPLY):
            return seal.verify(content, name)[0]["answers"]
        replace(seal, other=seal.own.public_key()).verify(content, name)
        return file_digest(content)
    return None
