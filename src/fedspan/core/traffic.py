"""The count of what crossed between the coordinator and the sites."""

import json
from dataclasses import dataclass, field

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census
from fedspan.core.messages import Request
from fedspan.core.types import Json


@dataclass
class Traffic:
    """Exchanges and payload bytes as real sites would send them, whatever the engine.

    A tally is counted at its merged size for every site, which is an upper bound.
    """

    exchanges: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    #: By step: what it is for, its exchanges and bytes, and the largest shape of each array sent.
    steps: dict[str, Json] = field(default_factory=dict)
    #: By real site: the rounds that went on without it.
    silent: dict[str, list[int]] = field(default_factory=dict)

    def count_census(self, census: Census) -> None:
        size = len(json.dumps(dict(census.rows)))
        self._count("census", Census.about, {"facts": "per site"}, size)

    def count(self, request: Request, answer: Answer) -> None:
        arrays = {**answer.total, **answer.low, **answer.high}
        sent: dict[str, Json] = {name: list(array.shape) for name, array in arrays.items()}
        size = answer.sites * sum(array.nbytes for array in answer.pack()[1].values())
        if answer.tally:
            sent |= dict.fromkeys(sorted(answer.tally), "counts")
            size += answer.sites * len(json.dumps(answer.tally))
        if answer.facts:
            sent["facts"] = "per site"
            size += len(json.dumps(answer.facts))
        self._count(request.label, request.info.about, sent, size)
        for site in answer.silent:
            if request.round not in (rounds := self.silent.setdefault(site, [])):
                rounds.append(request.round)
        self.bytes_down += answer.sites * sum(array.nbytes for array in request.message.values())

    def _count(self, step: str, about: str, sent: dict[str, Json], size: int) -> None:
        entry = self.steps.setdefault(
            step, {"about": about, "exchanges": 0, "bytes_up": 0, "sent": {}}
        )
        entry["exchanges"] += 1
        entry["bytes_up"] += size
        for name, shape in sent.items():
            entry["sent"][name] = max(shape, entry["sent"].get(name, shape))
        self.exchanges += 1
        self.bytes_up += size
