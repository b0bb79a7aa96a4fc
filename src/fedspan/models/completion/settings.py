"""The settings of `MatrixCompletion`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fedspan.core.checks import check_integer, check_number
from fedspan.core.errors import SettingError
from fedspan.core.settings import number, one_of, setting, whole_number
from fedspan.estimators.projection import ProjectedSettings

#: Each user and item holds rank² numbers, and takes rank³ operations a round.
MAX_RANK = 500


def _check_rank(name: str, rank: Any) -> None:
    check_integer(name, rank)
    if rank > MAX_RANK:
        raise SettingError(f"rank is {rank:,}, and the limit is {MAX_RANK}")


def _check_ridge(name: str, ridge: Any) -> None:
    if not isinstance(ridge, str):
        check_number(name, ridge, minimum=0)
    elif ridge != "auto":
        raise SettingError(f"ridge must be a number or 'auto', not {ridge!r}")


def _check_bounds(name: str, bounds: Any) -> None:
    if isinstance(bounds, str | set) or not isinstance(bounds, Collection) or len(bounds) != 2:
        raise SettingError(f"{name} must be the lowest and the highest rating, not {bounds!r}")
    lower, upper = bounds
    check_number("the lower bound", lower)
    check_number("the upper bound", upper, above=lower)


@dataclass(eq=False, repr=False)
class CompletionSettings(ProjectedSettings):
    rank: int = setting(
        10,
        f"The most factors, up to {MAX_RANK}. Those that the ratings do not support shrink to 0.",
        _check_rank,
        positional=True,
    )
    biases: bool = setting(True, "Fit the intercept, and a bias for each user and item.")
    ridge: float | str = setting(
        "auto",
        "A fixed penalty on biases and factors, for ratings scaled to unit variance; or auto to "
        "learn it from the training rows.",
        _check_ridge,
    )
    items: Sequence[Any] | None = setting(
        None, "The catalogue of item ids. Without it, the sites send the ids that they hold."
    )
    bounds: tuple[float, float] | None = setting(
        None, "The lowest and highest rating, to clip predictions to.", _check_bounds
    )
    solver: str = setting(
        "auto",
        "als is alternating least squares from sums, and projected has smaller messages. auto is "
        "als, unless a setting needs the other.",
        one_of("auto", "als", "projected"),
    )
    max_rounds: int = setting(300, "The most rounds.", whole_number())
    tol: float = setting(
        5e-3,
        "Stop when a round moves the fitted ratings by this share of their noise.",
        number(minimum=0),
    )

    @property
    def _solver(self) -> str:
        """The solver that `solver` stands for."""
        if self.solver != "auto":
            return self.solver
        return "projected" if self._only_projected else "als"

    def _check_settings(self) -> None:
        super()._check_settings()
        self._check_solver(self._solver)
