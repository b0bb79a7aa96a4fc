"""What a neural method says: which weights are shared, and what a sampled site does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

from fedspan.core.checks import check_integer
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.types import Arrays
from fedspan.neural.group import Group
from fedspan.neural.network import EVERYTHING, NOTHING, Part
from fedspan.neural.weights import Weights

#: One submodule's name or pattern, or several.
Names = str | Sequence[str]


@dataclass(frozen=True)
class Method(ABC):
    #: False: the coordinator averages the weights that the sampled sites send, by their rows.
    #: True: sites send changes, from which it keeps the plain mean of all sites' private models.
    tracks_mean: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name.endswith("epochs"):
                check_integer(field.name, value, minimum=0 if "_" in field.name else 1)
            elif field.name == "head" and not (value is None and field.default is None):
                object.__setattr__(self, "head", _checked_names(value))

    @property
    def shared(self) -> Part:
        """What the coordinator holds."""
        return EVERYTHING

    @property
    def private(self) -> Part:
        """What each site holds between rounds."""
        return ~self.shared

    @property
    def personal(self) -> Part:
        """What `personalize` changes."""
        return NOTHING

    @property
    def adapted(self) -> Part:
        """What a new site trains for itself."""
        return EVERYTHING if self.private == NOTHING else self.private

    def draw(self, federation: Federation) -> Arrays:
        """What the coordinator draws at random for a round. `update` gets it by keyword."""
        return {}

    @abstractmethod
    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        """A round at the sampled sites: the weights to send, and those to keep.

        Only the shared part of the first is sent, and only the private part of the second kept.
        """

    def personalize(self, sites: Group, shared: Weights, private: Weights) -> Weights:
        """The model that a site is tested with, and is left with at the end."""
        return shared | private


def _checked_names(names: object) -> Names:
    if isinstance(names, str):
        return names
    if isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names):
        return tuple(names)
    raise SettingError(f"head must be the name of a submodule, or a list of names, not {names!r}")
