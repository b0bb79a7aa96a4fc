"""Which folder the coordinator of a study uses, and which run it holds there."""

import json
from contextlib import suppress
from pathlib import Path

from fedspan.core.errors import SiteError
from fedspan.core.provenance import without_password
from fedspan.core.storage import write_json
from fedspan.engines.folder.address import is_path, locate
from fedspan.engines.folder.files import Folder
from fedspan.engines.folder.order import Superseded, newest_run, run_after
from fedspan.protocol.envelope import digest
from fedspan.protocol.keys import COORDINATOR_KEY, as_pem, from_pem, identity_key
from fedspan.protocol.sealing import Seal
from fedspan.protocol.transport import Notify
from fedspan.study.latest import LatestRun
from fedspan.study.studyfile import StudyFile

#: Beside the coordinator's key: the addresses that have been the study's folder.
_USED = "folders.json"


def seals(study: StudyFile) -> dict[str, Seal]:
    """The coordinator's end of its correspondence with each site."""
    own = identity_key(study.secrets / COORDINATOR_KEY)
    name = digest(as_pem(own.public_key()))
    return {s: Seal(name, own, from_pem(key.identity)) for s, key in study.public_keys().items()}


def open_folder(
    study: StudyFile, exchange: str | None, notify: Notify, once: bool, begins: bool
) -> Folder:
    """The study's folder, or `exchange` in its place. It raises if that is not there.

    A run that `begins` may take an empty folder, unless the study has used that address before:
    then it is more likely to be the place where a drive should be mounted.
    """
    address = exchange or locate(str(study.folder), study.path)
    used, record = list[str](), study.secrets / _USED
    with suppress(FileNotFoundError, ValueError):
        used = json.loads(record.read_bytes())
    is_new = without_password(address) not in used
    may_be_new, has_moved = begins and is_new, is_new and used and not begins
    if _lies_beside(study) and not (exchange or has_moved or Path(address).exists()):
        Path(address).mkdir()  # if it was lost, its files are written again
        may_be_new = True
    folder = Folder(address, study.sites, notify, once)
    folder.check(may_be_new)
    folder.warn_if_inside(study.secrets, "the coordinator's private key")
    if is_new and study.secrets.is_dir():
        write_json(record, sorted({*used, without_password(address)}))
    return folder


def prepare_folder(study: StudyFile, notify: Notify) -> None:
    """Mark a folder on this machine as the study's, so that sites can join before a run begins."""
    if study.folder is not None and is_path(study.folder):
        try:
            open_folder(study, None, notify, once=True, begins=True)
        except SiteError as error:  # --exchange may yet replace it
            notify(f"warning: {error}.")


def next_run(study: StudyFile, folder: Folder | None, overwrite: bool) -> str:
    """Name a new run, after all that the coordinator remembers or can see in the folder."""
    if folder is None:
        return run_after("")
    latest, newest = LatestRun.read(study), newest_run(folder, seals(study))
    remembered = latest.run if latest else ""
    if newest > remembered and not overwrite:
        raise Superseded(f"{folder.show()} holds a later run than its own, {newest}")
    return run_after(max(newest, remembered))


def _lies_beside(study: StudyFile) -> bool:
    """Whether its folder is like "exchange" or "../exchange", where no drive can be missing."""
    folder = str(study.folder)
    return is_path(folder) and set(Path(folder).expanduser().parent.parts) <= {".."}
