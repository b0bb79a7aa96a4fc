"""An exchange for the methods that are exact only if every site takes part."""

from collections.abc import Callable

from numpy.typing import ArrayLike

from fedspan.core.aggregate import Answer
from fedspan.core.errors import FedspanError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply


def ask_all(federation: Federation, step: Callable[..., Reply], /, **message: ArrayLike) -> Answer:
    """One exchange that is worth nothing unless every site answers."""
    if federation.sample is not None:
        name = type(step.__self__).__name__  # type: ignore[attr-defined]
        raise SettingError(f"{name} needs every site in every round: use participation=1")
    answer = federation.ask(step, **message)
    if answer.sites < federation.size:
        raise FedspanError(
            f"only {answer.sites} of {federation.size} sites answered, and an exact fit needs "
            "them all: bring the others back, and resume"
        )
    return answer
