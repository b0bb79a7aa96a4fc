"""Steps that show or kill their process. A worker imports this, so it imports little."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from fedspan import Reply, site_step
from tests.support.toy import Drift


@dataclass(frozen=True)
class Inspect:
    @site_step
    def process(self, cohort):
        return Reply(facts=dict.fromkeys(cohort.names, os.getpid()))

    @site_step
    def die(self, cohort):
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Fragile(Drift):
    """Kills its worker once, in the second exchange of round 4, with writes pending."""

    fuse: Path | None = None

    @site_step
    def look(self, cohort):
        if cohort.round == 4 and "s3" in cohort.names and self.fuse.exists():
            self.fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().look(cohort)
