"""The settings that only the projected solver reads, for the estimators that offer it."""

from typing import Any

from fedspan.core.checks import check_integer, check_number
from fedspan.core.errors import SettingError

_METHOD_SETTINGS = ("local_steps", "batch_size", "step", "server_step")


def projected_settings(model: Any) -> dict[str, Any]:
    """The model's keywords for `ProjectedGradient`."""
    return {name: getattr(model, name) for name in _METHOD_SETTINGS}


def changed_settings(model: Any) -> list[str]:
    defaults = model._default_settings()
    return [n for n in (*_METHOD_SETTINGS, "participation") if getattr(model, n) != defaults[n]]


def check_solver(model: Any, solver: str) -> None:
    """Check the stopping rule, and refuse settings that this solver would ignore in silence."""
    check_integer("max_rounds", model.max_rounds)
    check_number("tol", model.tol, minimum=0)
    check_number("participation", model.participation, above=0, maximum=1)
    if solver != "projected" and (changed := changed_settings(model)):
        raise SettingError(
            f"{changed[0]} applies only to the projected solver, and the solver is {solver!r}"
        )
