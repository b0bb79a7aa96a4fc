"""A neural estimator's settings as JSON, and back. The way back never takes code from the JSON."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields, replace
from typing import Any

import numpy as np

from fedspan.core.checks import check_choice, check_keys
from fedspan.core.errors import SettingError
from fedspan.core.portable import LISTED_FACTORIES, Factory, import_name
from fedspan.core.types import Json
from fedspan.neural import METHODS, Auto, FedAvg
from fedspan.neural.methods.base import Method
from fedspan.neural.objectives import LOSSES

#: Parameters that hold the user's code.
CODE = ("module", "loss", "augment", "collate", "dataset")


#: The defaults of release 0.2, under which its checkpoints go on.
FORMER_DEFAULTS = {
    "method": {"name": "FedAvg", "epochs": 1, "head": None, "finetune_epochs": 0},
    "optimizer": "sgd",
    "lr": 0.01,
    "schedule": "constant",
    "normalize": None,
}


class NotSupplied:
    """Stands for code that a saved model was trained with and was not given on loading."""

    def __init__(self, described: Json) -> None:
        self.described = described

    def __repr__(self) -> str:
        return "<not supplied>"


def as_code(value: Any) -> Any:
    """A "package:function" or {"factory", "arguments"} as a `Factory`; anything else as it is."""
    if isinstance(value, Mapping) and set(value) - {"arguments"} == {"factory"}:
        return Factory(value["factory"], value.get("arguments", {}))
    return Factory(value) if isinstance(value, str) and value not in LOSSES else value


def as_method(value: Any) -> Method | Auto:
    """From a method, its name, `{"name": ..., settings}`, or None for FedAvg.

    A user's own method is named as "package.module:Class".
    """
    if value is None or isinstance(value, Method | Auto):
        return value or FedAvg()
    if not isinstance(value, str | Mapping):
        raise SettingError(f"method must be such as fedspan.neural.FedRep(head=...), not {value!r}")
    settings: dict[str, Any] = {"name": value} if isinstance(value, str) else dict(value)
    name = settings.pop("name", None)
    if isinstance(name, str) and ":" in name:
        kind = import_name(name)
        if not (isinstance(kind, type) and issubclass(kind, Method)):
            raise SettingError(f"{name} is not a subclass of fedspan.neural.Method")
    else:
        check_choice("method", name, METHODS)
        kind = METHODS[name]
    _check_settings(kind, settings)
    required = (f.name for f in fields(kind) if f.default is f.default_factory is MISSING)
    if missing := [setting for setting in required if setting not in settings]:
        about = ", the name of the module's last part" if missing[0] == "head" else ""
        raise SettingError(f"{name} needs {missing[0]}{about}")
    method: Method | Auto = kind(**settings)
    return method


def as_metrics(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise SettingError(f"metrics must be a dict of functions by name, not {value!r}")
    for name in value or ():
        if not isinstance(name, str) or name in ("rows", "sites", "loss", "accuracy", "rmse"):
            raise SettingError(f"a metric cannot be called {name!r}: give it another name")
    return {name: as_code(function) for name, function in (value or {}).items()}


def changed(method: Method | Auto, settings: Mapping[str, Any]) -> Method | Auto:
    _check_settings(type(method), settings)
    return replace(method, **settings)


def is_auto(normalize: Any) -> bool:
    return isinstance(normalize, str) and normalize == "auto"


def as_normalization(value: Any) -> list[list[float]] | None:
    if value is None or is_auto(value):
        return None
    try:
        mean, spread = (np.asarray(part, float).ravel() for part in value)
        valid = bool(np.isfinite([*mean, *spread]).all() and (spread > 0).all())
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise SettingError(
            f'normalize must be "auto", None or (mean, std), with std above 0, not {value!r}'
        )
    return [mean.tolist(), spread.tolist()]


def to_settings(parameters: dict[str, Any]) -> dict[str, Json]:
    method = as_method(parameters["method"])
    name, scale = type(method).__name__, parameters["normalize"]
    own = {} if METHODS.get(name) is type(method) else {"own": True}
    metrics = {name: _described(f) for name, f in as_metrics(parameters["metrics"]).items()}
    return {name: value for name, value in parameters.items() if name != "callback"} | {
        "metrics": metrics or None,
        "method": parameters["method"] and {"name": name, **asdict(method), **own},
        "normalize": "auto" if is_auto(scale) else as_normalization(scale),
        "epsilon": None if parameters["epsilon"] == np.inf else parameters["epsilon"],
        "device": str(parameters["device"]),
        **{role: _described(as_code(parameters[role])) for role in CODE},
    }


def from_settings(settings: dict[str, Json], supplied: dict[str, Any]) -> dict[str, Any]:
    # A model trained on a GPU must open on a machine without one.
    parameters = settings | {"device": "cpu", "metrics": None, "callback": None} | supplied
    for name in CODE:
        stored: Json = settings.get(name)
        given = supplied.get(name)
        factory = stored.get("factory") if isinstance(stored, dict) else None
        if factory is not None and (
            given == factory or (given is None and factory in LISTED_FACTORIES)
        ):
            parameters[name] = Factory(factory, dict(stored["arguments"]))
        elif given is None and stored not in (None, *LOSSES):
            parameters[name] = NotSupplied(stored)
    method = parameters.get("method")
    if "method" not in supplied and isinstance(method, dict) and method.get("own"):
        method = FedAvg()  # the user's own class; a fitted model does not need it
    elif "method" not in supplied and method is not None:
        check_choice("method", method["name"] if isinstance(method, dict) else method, METHODS)
    return {"module": NotSupplied(None)} | parameters | {"method": method and as_method(method)}


def _check_settings(kind: type[Method | Auto], settings: Mapping[str, Any]) -> None:
    check_keys(f"a setting of {kind.__name__}", settings, (field.name for field in fields(kind)))


def _described(value: Any) -> Json:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, NotSupplied):
        return value.described
    if isinstance(value, Factory):
        return {"factory": value.name, "arguments": dict(value.arguments)}
    return {"object": getattr(value, "__name__", type(value).__name__)}
