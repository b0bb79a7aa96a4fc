"""Adding the sites' terms. Every engine combines replies here."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.messages import Reply, as_arrays
from fedspan.core.types import Arrays, Json


@dataclass
class Answer:
    """The replies of several sites, combined."""

    total: Arrays = field(default_factory=dict)
    low: Arrays = field(default_factory=dict)
    high: Arrays = field(default_factory=dict)
    tally: dict[str, Json] = field(default_factory=dict)
    facts: dict[str, Json] = field(default_factory=dict)
    #: How many sites answered.
    sites: int = 0
    #: The real sites that were asked and gave no answer.
    silent: tuple[str, ...] = ()

    @classmethod
    def of(cls, reply: Reply, sites: int) -> "Answer":
        total, low, high = map(as_arrays, (reply.send, reply.low, reply.high))
        return cls(total, low, high, dict(reply.tally), dict(reply.facts), sites)

    def add(self, other: "Answer") -> None:
        _combine(self.total, other.total, np.add)
        _combine(self.low, other.low, np.minimum)
        _combine(self.high, other.high, np.maximum)
        add_tally(self.tally, other.tally)
        self.facts.update(other.facts)
        self.sites += other.sites

    def pack(self) -> tuple[Json, Arrays]:
        arrays = {
            f"{part}/{name}": array
            for part in ("total", "low", "high")
            for name, array in getattr(self, part).items()
        }
        return {"tally": self.tally, "facts": self.facts, "sites": self.sites}, arrays

    @classmethod
    def unpack(cls, details: Json, arrays: Arrays) -> "Answer":
        answer = cls(tally=details["tally"], facts=details["facts"], sites=details["sites"])
        for key, array in arrays.items():
            part, _, name = key.partition("/")
            {"total": answer.total, "low": answer.low, "high": answer.high}[part][name] = array
        return answer


def _combine(into: Arrays, arrays: Arrays, operation: np.ufunc) -> None:
    for name, array in arrays.items():
        if name not in into:
            into[name] = array
        elif into[name].shape == array.shape:
            into[name] = np.asarray(operation(into[name], array))
        else:
            raise DataError(f"sites sent {name!r} as both {into[name].shape} and {array.shape}")


def add_tally(into: dict[str, Json], tally: Mapping[str, Json]) -> None:
    for key, value in tally.items():
        if isinstance(value, Mapping):
            add_tally(into.setdefault(key, {}), value)
        else:
            into[key] = into.get(key, 0) + value
