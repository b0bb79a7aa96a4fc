"""All that one analysis may ask of a site."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fedspan.core.branches import Branches, View
from fedspan.core.errors import Refusal
from fedspan.core.messages import StepInfo, steps_of
from fedspan.core.portable import class_id, from_json, to_json
from fedspan.core.storage import plain_json
from fedspan.core.types import Json

if TYPE_CHECKING:
    from fedspan.data.formula import Formula

#: By dataclass, the fields that the plan fixes, with their values.
Parts = Mapping[type, Mapping[str, Any]]


class AnyOf(tuple[Any, ...]):
    """In `Parts`, the values that a field may have where the plan leaves the choice to the data."""


@dataclass(frozen=True)
class Budget:
    """A promise of differential privacy for each `unit`, "row" or "site".

    It holds for `rounds` noisy answers, in each of which a unit has the chance `sampling` to count.
    """

    epsilon: float
    delta: float
    unit: str
    rounds: int
    sampling: float


@dataclass(frozen=True)
class Scope:
    """The steps, settings and number of exchanges that one analysis may ask of a site.

    A site works this out from its own copy of the plan, and refuses whatever lies outside it.

    Args:
        parts: Every dataclass that a request may hold: owners of steps, preparers, and what they
            contain. A field that is not fixed carries what the sites agreed, such as a schema.
        exchanges: The most that the analysis can need.
        unused: The ids of steps that the parts have, but that the analysis never runs.
        identifiers: Whether X holds ids, the first of which names the person.
        categorical, target_kind: As `agree_schema` is told them, so that the floors apply to the
            levels of categories that are written as numbers.
        formulas: Their terms split its sums, as each column that it reads does by itself. Only
            the first has coefficients.
        one_by_one: Whether the columns of X split no sums, as in a descriptive table: each is
            summed or counted alone, by the groups of the target.
        by_site: Whether even secure totals give values by site, though not under their names.
        budget: If it is differentially private. Its columns are then neither counted nor screened.
    """

    parts: Parts
    exchanges: int
    unused: Collection[str] = ()
    identifiers: bool = False
    categorical: Collection[str] = ()
    target_kind: str | None = None
    formulas: Sequence["Formula"] = ()
    one_by_one: bool = False
    by_site: bool = False
    budget: Budget | None = None

    def __post_init__(self) -> None:
        if any(issubclass(part, View) for part in self.parts):
            object.__setattr__(self, "parts", {**self.parts, Branches: {}})
        if len(ids := list(map(class_id, self.parts))) > len(set(ids)):
            raise TypeError(f"two of these classes have the same name in requests: {ids}")

    @cached_property
    def steps(self) -> dict[str, StepInfo]:
        """The steps that may run, by id, in the order of the parts and of their definitions."""
        found = (step for part in self.parts for step in steps_of(part).values())
        return {step.id: step for step in found if step.id not in self.unused}

    def cautions(self, secure: bool) -> list[str]:
        """The risks of disclosure that the steps declare, which no floor covers."""
        texts = [step.caution for step in self.steps.values()]
        if secure:
            texts += [step.secure_caution for step in self.steps.values()]
        return list(dict.fromkeys(filter(None, texts)))

    def build(self, described: Json) -> Any:
        """Rebuild a request's dataclass without importing, and with the plan's fixed fields."""
        return from_json(described, self._build_part)

    def _build_part(self, name: str, fields: Mapping[str, Json]) -> Any:
        part = next((part for part in self.parts if class_id(part) == name), None)
        if part is None:
            raise Refusal(f"it refuses {str(name)[:100]!r}, which is no part of the approved plan")
        fixed = {}
        for field, planned in self.parts[part].items():
            for value in planned if isinstance(planned, AnyOf) else [planned]:
                if field in fields and fields[field] == plain_json(to_json(value, class_id)):
                    fixed[field] = value
            if field not in fixed:
                raise Refusal(f"it refuses another setting of {field!r} than the approved plan's")
        free = {field: self.build(value) for field, value in fields.items() if field not in fixed}
        return part(**free, **fixed)
