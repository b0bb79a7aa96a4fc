"""Opening a saved model for a command."""

import sys
from pathlib import Path
from typing import Any

from fedspan.estimators.loading import load


def load_model(run: Path, module: str | None) -> Any:
    """Load a run. `module` names the user's function, which may lie in the working directory."""
    if module is None:
        return load(run)
    sys.path.append(str(Path.cwd()))
    return load(run, module=module)
