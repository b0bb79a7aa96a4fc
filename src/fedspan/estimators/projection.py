"""The settings that only the projected solver reads, for the estimators that offer it."""

from typing import Any

from fedspan.core.errors import SettingError

_DEFAULTS = {
    "local_steps": 5,
    "batch_size": None,
    "step": None,
    "server_step": None,
    "participation": 1.0,
}


def projected_settings(model: Any) -> dict[str, Any]:
    """The model's keywords for `ProjectedGradient`."""
    return {name: getattr(model, name) for name in _DEFAULTS if name != "participation"}


def refuse_projected_settings(model: Any) -> None:
    """For another solver, which would otherwise ignore them in silence."""
    for name, default in _DEFAULTS.items():
        if (value := getattr(model, name)) != default:
            raise SettingError(
                f"{name}={value!r} applies only to the projected solver, and the solver is "
                f"{model.solver!r}"
            )
