"""Opening a saved model."""

import inspect
from os import PathLike
from pathlib import Path
from typing import Any

from fedspan.core.errors import RunFolderError, SettingError
from fedspan.core.runfolder import RunRecord, read_run
from fedspan.core.storage import naming_damage
from fedspan.estimators.registry import MODELS, estimator_class


def load(path: str | PathLike[str], **supplied: Any) -> Any:
    """The estimator saved in a run folder. Loading runs no code from the folder.

    Args:
        path: The run folder.
        **supplied: Code that the model needs, such as a neural `module`.

    Examples:
        >>> fedspan.FederatedPCA(2).fit(np.eye(3)).save("run")
        >>> fedspan.load("run").n_components_
        2
    """
    record = read_run(Path(path))
    if not isinstance(record.kind, str) or record.kind not in MODELS:
        raise RunFolderError(f"{path} holds a {record.kind!r}, which is not a model fedspan loads")
    if not record.training.keys() >= {"rows", "columns"}:
        raise RunFolderError(f"{path} is damaged: it does not say what it was fitted on")
    parameters = inspect.signature(estimator_class(record.kind)).parameters
    if unknown := [name for name in supplied if name not in parameters]:
        raise SettingError(f"{path} holds a {record.kind}, which takes no {unknown[0]}")
    with naming_damage(Path(path)):
        return from_record(record, **supplied)


def from_record(record: RunRecord, **supplied: Any) -> Any:
    model = estimator_class(record.kind)._from_settings(record.settings, **supplied)
    model._adopt(record)
    return model
