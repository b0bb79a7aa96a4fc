"""What a neural method says: which weights are shared, and what sites and coordinator do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor

from fedspan.core.checks import check_integer
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.types import Arrays
from fedspan.neural.group import Group
from fedspan.neural.network import EVERYTHING, NOTHING, Part
from fedspan.neural.paths.own_loss import Minibatch
from fedspan.neural.weights import Weights

#: One submodule's name or pattern, or several.
Names = str | Sequence[str]


@dataclass(frozen=True)
class Method(ABC):
    """A federated method for networks. A subclass is a frozen dataclass that writes `update`.

    Attributes:
        shared_state: Names of further tensors that go to the sites and back, each shaped like the
            parameters and zero at first. Sites read them with `shared.state(name)`, and send
            their terms with `weights.as_state(name)`.
        coordinator_state: The same, for tensors that never travel. `aggregate` finds them in
            `before`, and returns their new values.
        private_state: The same, for tensors that each site keeps between its rounds.
        by_rows: Whether the mean of what sites send is weighted by their rows, or plain.

    Example:
        >>> @dataclass(frozen=True)
        ... class HalfSteps(Method):
        ...     def update(self, sites, shared, private):
        ...         return sites.train(shared, epochs=1), private
        ...
        ...     def aggregate(self, before, mean, sampled):
        ...         return before.toward(mean, 0.5)
    """

    shared_state: ClassVar[tuple[str, ...]] = ()
    coordinator_state: ClassVar[tuple[str, ...]] = ()
    private_state: ClassVar[tuple[str, ...]] = ()
    by_rows: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        """A class that writes `personalize` may change anything, unless it says what."""
        latest = next(c for c in cls.__mro__ if {"personal", "personalize"} & vars(c).keys())
        if "personal" not in vars(latest):
            cls.personal = property(lambda self: EVERYTHING)  # type: ignore[assignment,method-assign]

    def __post_init__(self) -> None:
        check_fields(self)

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

    def loss(self, batch: Minibatch) -> Tensor:
        """What the steps in `update` minimise, on one site's minibatch."""
        return batch.loss

    def aggregate(self, before: Weights, mean: Weights, sampled: float) -> Weights:
        """The coordinator's step, from the mean of what a `sampled` share of the sites sent.

        torch's random stream is seeded by the run and the round.
        """
        return mean

    def personalize(self, sites: Group, shared: Weights, private: Weights) -> Weights:
        """The model that a site is tested with, and is left with at the end."""
        return shared | private


@dataclass(frozen=True)
class MeanTracking(Method):
    """Private models, whose plain mean over all sites the coordinator keeps from their changes."""

    by_rows = False

    @property
    def private(self) -> Part:
        return EVERYTHING

    def aggregate(self, before: Weights, mean: Weights, sampled: float) -> Weights:
        return before.plus(sampled, mean)


def check_fields(method: Any) -> None:
    """Check the settings that many methods have: numbers of epochs, and `head`."""
    for field in fields(method):
        value = getattr(method, field.name)
        if field.name.endswith("epochs"):
            check_integer(field.name, value, minimum=0 if "_" in field.name else 1)
        elif field.name == "head" and not (value is None and field.default is None):
            object.__setattr__(method, "head", _checked_names(value))


def _checked_names(names: object) -> Names:
    if isinstance(names, str):
        return names
    if isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names):
        return tuple(names)
    raise SettingError(f"head must be the name of a submodule, or a list of names, not {names!r}")
