"""The settings that only the projected solver reads, for the estimators that offer it."""

from typing import Any

from fedspan.core.checks import check_integer, check_number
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


def changed_settings(model: Any) -> list[str]:
    return [name for name, default in _DEFAULTS.items() if getattr(model, name) != default]


def check_solver(model: Any, solver: str) -> None:
    """Check the stopping rule, and refuse settings that this solver would ignore in silence."""
    check_integer("max_rounds", model.max_rounds)
    check_number("tol", model.tol, minimum=0)
    check_number("participation", model.participation, above=0, maximum=1)
    if solver != "projected" and (changed := changed_settings(model)):
        raise SettingError(
            f"{changed[0]} applies only to the projected solver, and the solver is {solver!r}"
        )
