"""What passes between the coordinator and the sites."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from fedspan.core.errors import Refusal
from fedspan.core.release import Sends, declared, per_site
from fedspan.core.rows import Prepared
from fedspan.core.types import Array, Arrays, Json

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
    caution: str = ""
    secure_caution: str = ""


class _MarkedStep:
    """A method that `site_step` has marked. It is called like any other method."""

    def __init__(self, method: Callable[..., Reply], info: StepInfo) -> None:
        update_wrapper(self, method)
        self._method, self.step_info = method, info

    def __get__(self, owner: object, kind: type | None = None) -> Callable[..., Reply]:
        return self if owner is None else MethodType(self, owner)

    def __call__(self, /, *arguments: Any, **message: Any) -> Reply:
        return self._method(*arguments, **message)


@overload
def site_step(id: Step, /) -> Step: ...
@overload
def site_step(
    id: str | None = None,
    /,
    *,
    sends: Sends | None = None,
    caution: str = "",
    secure_caution: str = "",
) -> Callable[[Step], Step]: ...
def site_step(
    id: Any = None, /, *, sends: Sends | None = None, caution: str = "", secure_caution: str = ""
) -> Any:
    """Mark a method as one that sites run. It must be a pure function of its arguments.

    The first line of its docstring tells readers of the report what the sites send.

    Args:
        id: Names the step in checkpoints, logs and reports, and must outlast a renaming of the
            code. By default, and with a bare `@site_step`, it is `Class.method`.
        sends: Each entry that its reply may hold, as `Sum`, `Counts`, `Extreme` or `PerSite`.
            Any other is stopped at the site. Without it, all that the step sends counts as sums.
        caution: A risk of disclosure that no floor covers, which a review shows to the steward.
        secure_caution: Such a risk that needs saying only in a study with secure sums.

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

    if callable(id):
        return site_step()(id)

    def mark(method: Callable[..., Reply]) -> _MarkedStep:
        about = (method.__doc__ or "").strip().split("\n")[0]
        info = StepInfo(id or method.__qualname__, about, sends, caution, secure_caution)
        return _MarkedStep(method, info)

    return mark


def steps_of(kind: type) -> dict[str, StepInfo]:
    """The steps of a class, by the names of their methods, in the order of their definitions."""
    members = {name: member for base in kind.__mro__[::-1] for name, member in vars(base).items()}
    return {name: m.step_info for name, m in members.items() if isinstance(m, _MarkedStep)}


def step_info(owner: object, name: str) -> StepInfo:
    """What `site_step` recorded of the owner's method of this name."""
    step = getattr(type(owner), name, None)
    if not isinstance(step, _MarkedStep):
        raise TypeError(f"{type(owner).__name__}.{name} is not marked with @site_step")
    return step.step_info


def find_step(owner: object, name: str) -> Callable[..., Reply]:
    """The owner's method of this name, which must be marked as a step."""
    step_info(owner, name)
    step: Callable[..., Reply] = getattr(owner, name)
    return step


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


class Preparer(Protocol):
    """Turns a cohort's raw rows into the arrays that steps see, row for row.

    Each has a type from `core.rows`. A bare array passes only where there are no floors.
    """

    def prepare(self, cohort: "Cohort") -> Mapping[str, Prepared | Array]: ...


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
        return step_info(self.algorithm, self.step)

    @property
    def label(self) -> str:
        return self.info.id

    @property
    def when(self) -> str:
        return f"in round {self.round}" if self.round else f"in step {self.step!r}"


def as_arrays(values: Mapping[str, ArrayLike]) -> Arrays:
    """In C order, as they come back from a file or a network: BLAS rounds by layout."""
    return {name: np.asarray(value, order="C") for name, value in values.items()}
