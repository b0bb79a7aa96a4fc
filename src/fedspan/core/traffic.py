"""The count of what crossed between the coordinator and the sites."""

import json
from dataclasses import dataclass, field

from fedspan.core.engine import Census
from fedspan.core.messages import Answer, Request, find_step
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

    def count_census(self, census: Census) -> None:
        about = "Each site's name, its number of rows, and how many it dropped."
        self._count("census", about, {"facts": "per site"}, len(json.dumps(dict(census.rows))))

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
        about = (find_step(request.algorithm, request.step).__doc__ or "").strip().split("\n")[0]
        self._count(f"{type(request.algorithm).__name__}.{request.step}", about, sent, size)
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
