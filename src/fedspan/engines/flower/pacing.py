"""How long to sleep between polls."""

import time

from flwr.supercore.inflatable.inflatable_utils import pull_objects


class Pacer:
    """Sleeps for a quarter of the time already waited: quick answers are seen quickly, and a long
    wait costs few polls."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    @property
    def waited(self) -> float:
        return time.monotonic() - self._since

    def sleep(self, longest: float) -> None:
        time.sleep(min(longest, 0.05 + self.waited / 4))


def retry_pulls_sooner() -> None:
    """Flower announces a message before its content is uploaded, and a reader that comes too
    early sleeps for a second. Quick polls would often come too early."""
    defaults = pull_objects.__kwdefaults__
    assert defaults is not None
    defaults["initial_backoff"] = 0.02
