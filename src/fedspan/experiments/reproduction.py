"""What every reproduction of a paper's experiment has in common."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from fedspan.core.seeding import stream_key
from fedspan.core.storage import plain_json, write_json
from fedspan.core.types import Json

Size = TypeVar("Size")


@dataclass(frozen=True)
class Setup:
    """How to run an experiment."""

    #: A small version that needs no data and takes seconds.
    quick: bool
    #: The folder of data sets, if the user gave one.
    data: Path | None
    seed: int
    #: Holds finished trials and checkpoints, so that a long experiment resumes.
    work: Path
    #: How many seeds to repeat over; None leaves it to the experiment.
    seeds: int | None = None
    #: Words that pick parts of a large experiment, such as methods; empty for all.
    only: tuple[str, ...] = ()
    notify: Callable[[str], None] = lambda message: None

    def size(self, full: Size, quick: Size) -> Size:
        return quick if self.quick else full

    def trial(self, name: str, compute: Callable[[], Json]) -> Json:
        """The JSON result of one trial: computed once, and read back when resuming."""
        path = self.scratch(name).with_suffix(".json")
        if path.exists():
            return json.loads(path.read_bytes())
        self.notify(name)
        result = plain_json(compute())
        write_json(path, result)
        return result

    def scratch(self, name: str) -> Path:
        """A path of this trial's own, such as for an estimator's `checkpoint`."""
        self.work.mkdir(parents=True, exist_ok=True)
        return self.work / f"{stream_key(name, self.quick, self.seed, str(self.data)):016x}"


@dataclass(frozen=True)
class Reproduction:
    name: str
    #: One line for the list of experiments.
    about: str
    #: Returns the table that becomes the CSV.
    run: Callable[[Setup], pd.DataFrame]
    #: Draws that table on a Matplotlib figure.
    draw: Callable[[Any, pd.DataFrame], None]
    size: tuple[float, float] = (7.5, 3.6)
    #: Which of a setup's `seeds` and `only` it reads.
    takes: tuple[str, ...] = ()


def catalogue() -> dict[str, Reproduction]:
    """Every paper's experiments, by name."""
    # These modules import this one.
    from fedspan.experiments.papers import fedrep_linear, fedrep_neural, fedsplit, manifolds

    papers = (fedrep_linear, fedrep_neural, fedsplit, manifolds)
    return {each.name: each for paper in papers for each in paper.REPRODUCTIONS}
