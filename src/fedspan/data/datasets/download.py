"""Fetching a file whose checksum is known."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedspan.core.errors import DataError, SettingError


def fetch(url: str, checksum: str, folder: Path, progress: bool = False) -> Path:
    """The file in `folder`, downloaded unless it is there with this checksum, as "md5:..."."""
    pooch = _pooch()
    name = url.rpartition("/")[2]
    logger = pooch.get_logger()
    silenced, logger.disabled = logger.disabled, True
    try:
        with _bar(name, progress) as bar:
            downloader = pooch.HTTPDownloader(progressbar=bar)
            return Path(pooch.retrieve(url, checksum, name, folder, downloader=downloader))
    except OSError as error:
        raise DataError(
            f"cannot download {url} ({type(error).__name__}): fetch it yourself into {folder}"
        ) from None
    except ValueError:
        raise DataError(f"{url} does not have the expected checksum, and was not kept") from None
    finally:
        logger.disabled = silenced


def cache_folder() -> Path:
    return Path(_pooch().os_cache("fedspan"))


def _pooch() -> Any:
    try:
        import pooch
    except ImportError:
        raise SettingError("downloads need pooch: pip install pooch") from None
    return pooch


class _Bar:
    """A Rich task behind the part of tqdm's interface that pooch calls."""

    def __init__(self, display: Any, label: str) -> None:
        self.total = 0
        self._display = display
        self._task = display.add_task(label, total=None)

    def update(self, count: int) -> None:
        self._display.update(self._task, total=self.total or None, advance=count)

    def reset(self) -> None:
        self._display.reset(self._task)

    def close(self) -> None:
        self._display.refresh()


@contextmanager
def _bar(label: str, show: bool) -> Iterator[_Bar | bool]:
    if not show:
        yield False
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    ) as display:
        yield _Bar(display, label)
