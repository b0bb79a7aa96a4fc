"""What passes between the coordinator and the sites."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from fedspan.core.errors import Refusal
from fedspan.core.release import Sends, declared, per_site
from fedspan.core.types import Arrays, Json

if TYPE_CHECKING:
    from fedspan.core.cohort import Cohort


@dataclass(frozen=True)
class Reply:
    """What a site step returns for its cohort. Only `keep` stays at the sites.

    Examples:
        >>> reply = fedspan.Reply(send={"total": 12.0}, keep={"own total": np.array([5.0, 7.0])})
    """

    #: Arrays summed over the cohort's sites.
    send: Mapping[str, ArrayLike] = field(default_factory=dict)
    #: Private arrays, with one entry a site.
    keep: Mapping[str, ArrayLike] = field(default_factory=dict)
    #: Minima and maxima over the cohort's sites.
    low: Mapping[str, ArrayLike] = field(default_factory=dict)
    high: Mapping[str, ArrayLike] = field(default_factory=dict)
    #: Nested counts, added key by key, for when sites do not yet share an order of keys.
    tally: Mapping[str, Json] = field(default_factory=dict)
    #: JSON by site name, for what is per site by nature.
    facts: Mapping[str, Json] = field(default_factory=dict)


Step = TypeVar("Step", bound=Callable[..., Reply])


@dataclass(frozen=True)
class StepInfo:
    """What `site_step` records of a step."""

    id: str
    about: str
    #: None for a step that declares nothing.
    sends: Sends | None


@overload
def site_step(method: Step) -> Step: ...
@overload
def site_step(
    id: str | None = None, /, *, sends: Sends | None = None
) -> Callable[[Step], Step]: ...
def site_step(method: Any = None, *, sends: Sends | None = None) -> Any:
    """Mark a method as one that sites run. It must be a pure function of its arguments.

    The first line of its docstring tells readers of the report what the sites send.

    Args:
        method: The method or, where the decorator is called, the step's id. The id names it in
            checkpoints, logs and reports, and must outlast a renaming of the code. By default it
            is `Class.method`.
        sends: Each entry that its reply may hold, as `Sum`, `Counts`, `Extreme` or `PerSite`.
            Any other is stopped at the site. Without it, all that the step sends counts as sums.

    Examples:
        >>> class Total:
        ...     @fedspan.site_step("total.add", sends={"y": fedspan.Sum()})
        ...     def add(self, cohort):
        ...         "The sum of the outcome."
        ...         return fedspan.Reply(send={"y": cohort.rows["y"].sum()})
        >>> data = fedspan.SiteData.from_sites({"a": {"y": np.ones(2)}, "b": {"y": np.ones(3)}})
        >>> with fedspan.connect(data) as federation:
        ...     federation.sum(Total().add)
        {'y': array(5.)}
    """

    def mark(step: Any) -> Any:
        about = (step.__doc__ or "").strip().split("\n")[0]
        step.step_info = StepInfo(name or step.__qualname__, about, sends)
        return step

    name = None if callable(method) else method
    return mark(method) if callable(method) else mark


def check_declared(step: StepInfo, reply: Reply) -> None:
    """Stop a reply that holds anything that its step does not declare."""
    if step.sends is None:
        return
    for part in ("send", "low", "high", "tally"):
        for name in getattr(reply, part):
            if declared(step.sends, part, name) is None:
                raise Refusal(f"step {step.id} would send {name!r}, which it does not declare")
    if reply.facts and per_site(step.sends) is None:
        raise Refusal(f"step {step.id} would send values by site, which it does not declare")


def find_step(owner: object, name: str) -> Callable[..., Reply]:
    step: Callable[..., Reply] | None = getattr(owner, name, None)
    if step is None or not hasattr(step, "step_info"):
        raise TypeError(f"{type(owner).__name__}.{name} is not marked with @site_step")
    return step


class Preparer(Protocol):
    """Turns a cohort's raw rows into the arrays that steps see, row for row."""

    def prepare(self, cohort: "Cohort") -> Arrays: ...


@dataclass(frozen=True)
class Request:
    """All that a site needs to run one step, even in a fresh process."""

    algorithm: Any
    step: str
    message: Arrays
    preparer: Preparer | None
    #: The sites that take part; None means all.
    sample: tuple[str, ...] | None
    seed: int
    #: Counts the round loops of a run. Caches last for one stage.
    stage: int
    #: Counts the calls of `Federation.forget`. Private state lasts for one generation.
    generation: int
    #: From 1 within a round loop, and 0 outside its rounds.
    round: int
    exchange: int
    #: Whether the run can go on without a site that stays silent.
    tolerant: bool = False

    @property
    def info(self) -> StepInfo:
        info: StepInfo = find_step(self.algorithm, self.step).step_info  # type: ignore[attr-defined]
        return info

    @property
    def label(self) -> str:
        return self.info.id

    @property
    def when(self) -> str:
        return f"in round {self.round}" if self.round else f"in step {self.step!r}"


def as_arrays(values: Mapping[str, ArrayLike]) -> Arrays:
    """In C order, as they come back from a file or a network: BLAS rounds by layout."""
    return {name: np.asarray(value, order="C") for name, value in values.items()}
