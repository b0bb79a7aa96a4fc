"""The settings of local training that a fit chooses for itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

#: Means and standard deviations: one of each, or one for each column.
Scale = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Tuning:
    """Values for a `Trainer`'s fields of the same names. None leaves a field as it is.

    They travel apart from the trainer, which a real site holds to its own copy of the plan.
    """

    optimizer: str | None = None
    lr: float | None = None
    momentum: float | None = None
    normalize: Scale | None = None
    target_scale: Scale | None = None
    task: str | None = None

    @property
    def chosen(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}
