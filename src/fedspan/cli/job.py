"""What a command that trains needs, without the heavy imports that `running` has."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedspan.cli import options
from fedspan.estimators.registry import MODELS, estimator_class

if TYPE_CHECKING:
    from fedspan.core.runfolder import RunRecord


@dataclass(frozen=True)
class Job:
    """Where a run goes, and how its result is shown."""

    out: options.Out
    overwrite: options.Overwrite = False
    as_json: options.AsJson = False

    def start(self, command: str, **arguments: Any) -> None:
        """Note the arguments in the run folder, and give them to the command's `execute`."""
        from fedspan.cli import running

        running.start(command, arguments, self)

    @property
    def checkpoint(self) -> Path:
        """The folder for the estimator's `checkpoint`, which is deleted when the job ends."""
        from fedspan.core.runfolder import UNFINISHED

        return self.out / UNFINISHED / "fit"

    def fit(self, model: str, arguments: dict[str, Any]) -> Any:
        """A listed estimator with the arguments' `settings`, fitted on their `table`."""
        from fedspan.data.sites import Sites

        # An unfinished regression of an earlier release has its settings under "model".
        settings = arguments.get("model") or arguments["settings"]
        if ":" in settings.get("family", ""):
            sys.path.append(str(Path.cwd()))  # the user's own family may lie there
        runtime = {"checkpoint": self.checkpoint, "progress": True}
        estimator = estimator_class(model)(**settings | runtime)
        return estimator.fit(Sites(**arguments["table"], **MODELS[model].data))


def fitting(model: str) -> Callable[[dict[str, Any], Job], "RunRecord"]:
    """The `execute` of a command that only fits this model."""
    return lambda arguments, job: job.fit(model, arguments)._record
