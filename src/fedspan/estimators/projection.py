"""The settings of the estimators that offer the projected solver, `ProjectedGradient`."""

from dataclasses import dataclass
from typing import Any

from fedspan.algorithms.defaults import LOCAL_STEPS
from fedspan.core.errors import SettingError
from fedspan.core.settings import Settings, number, setting, whole_number

_OF_THE_METHOD = ("local_steps", "batch_size", "step", "server_step")


@dataclass(eq=False, repr=False, kw_only=True)
class ProjectedSettings(Settings):
    local_steps: int = setting(
        LOCAL_STEPS, "Projected: a site's steps in each round.", whole_number()
    )
    batch_size: int | None = setting(
        None, "Projected: the rows or users in a step; by default all.", whole_number()
    )
    step: float | None = setting(None, "Projected: a fixed local step.", number(above=0))
    server_step: float | None = setting(
        None, "Projected: a fixed coordinator's step.", number(above=0)
    )
    participation: float = setting(
        1.0, "Projected: the share of sites in each round.", number(above=0, maximum=1)
    )

    @property
    def _projection(self) -> dict[str, Any]:
        """The keywords of `ProjectedGradient`."""
        return {name: vars(self)[name] for name in _OF_THE_METHOD}

    @property
    def _only_projected(self) -> list[str]:
        """The settings that were changed, and that no other solver reads."""
        usual = vars(ProjectedSettings())
        return [n for n in (*_OF_THE_METHOD, "participation") if vars(self)[n] != usual[n]]

    def _check_solver(self, solver: str) -> None:
        """Refuse settings that this solver would ignore in silence."""
        if solver != "projected" and (changed := self._only_projected):
            raise SettingError(
                f"{changed[0]} applies only to the projected solver, and the solver is {solver!r}"
            )
