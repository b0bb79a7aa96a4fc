"""Who has answered what, in a study through a folder."""

import re
from dataclasses import dataclass

from fedspan.core.errors import SettingError
from fedspan.engines.folder.address import locate
from fedspan.engines.folder.files import REPLY, REQUEST, Folder, file_digest
from fedspan.protocol.envelope import unwrap
from fedspan.protocol.exchange import SCREENING
from fedspan.protocol.sealing import Seal
from fedspan.protocol.transport import Notify
from fedspan.study.latest import LatestRun
from fedspan.study.studyfile import StudyFile
from fedspan.study.through_folder import seals

#: The most exchanges of a site that are opened, counted from the latest.
MAX_EXCHANGES = 50


@dataclass(frozen=True)
class SiteStatus:
    """One site's part in one exchange of the latest run."""

    exchange: int
    site: str
    #: "answered", "refused", "awaited" or "finished".
    state: str
    #: By analysis, the step that it answered or its error.
    steps: dict[str, str]
    request: str


def status(study: StudyFile, exchange: str | None, notify: Notify) -> list[SiteStatus]:
    if study.folder is None:
        raise SettingError(
            f"{study.path} has no `folder`: on Flower, `deploy run` itself says who is awaited"
        )
    if (latest := LatestRun.read(study)) is None:
        return []
    address = exchange or latest.exchange or locate(study.folder, study.path)
    folder = Folder(address, study.sites, notify, once=True)
    found = [
        _site_status(folder, seal, site, name)
        for site, seal in seals(study).items()
        for name in folder.names(site)[-2 * MAX_EXCHANGES :]
        if re.fullmatch(rf"{latest.run}-\d+{REQUEST}", name.partition("/")[2])
    ]
    return sorted(found, key=lambda standing: standing.exchange)


def _site_status(folder: Folder, seal: Seal, site: str, request: str) -> SiteStatus:
    stem, state, steps = request.removesuffix(REQUEST), "awaited", {}
    if opened := folder.open(stem + REPLY, seal, file_digest(folder.read(request) or b"")):
        parts = {name: part.details for name, part in unwrap(opened[0]).items()}
        steps = {name: str(own.get("error") or own.get("step", "")) for name, own in parts.items()}
        state = "refused" if any("error" in own for own in parts.values()) else "answered"
        if state == "answered":
            steps.pop(SCREENING, None)  # it rides along, and is no analysis
        if parts.get("", {}).get("stored"):
            state, steps = "finished", {}
    return SiteStatus(int(stem.rpartition("-")[2]), site, state, steps, folder.show(request))
