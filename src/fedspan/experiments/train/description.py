"""An experiment file, read and checked."""

import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

from fedspan.core.checks import check_choice, check_integer, check_keys
from fedspan.core.errors import SettingError
from fedspan.core.tomlfile import read_toml
from fedspan.core.types import Json
from fedspan.data.partition import PARTITIONERS, Partitioner
from fedspan.models.neural.estimator import NeuralClassifier
from fedspan.models.neural.settings import as_method
from fedspan.neural import Auto, Method

#: The entries of [data] that are paths.
PATHS = ("path", "glove")
_SET_ELSEWHERE = (
    *("module", "method", "holdout", "engine", "random_state", "checkpoint", "progress"),
    *("dataset", "collate", "input_keys", "target_key"),
)
_TRAINING = [n for n in inspect.signature(NeuralClassifier).parameters if n not in _SET_ELSEWHERE]


@dataclass(frozen=True)
class Contender:
    """A method, with any training settings of its own."""

    label: str
    method: Method | Auto
    training: Mapping[str, Json]


@dataclass(frozen=True)
class Experiment:
    data: Mapping[str, Json]
    partitioner: Partitioner
    partition_seed: int
    model: Mapping[str, Json]
    contenders: tuple[Contender, ...]
    seeds: tuple[int, ...]
    #: Relative paths and the user's modules are looked for here.
    folder: Path

    @classmethod
    def read(cls, path: str | PathLike[str], changes: Mapping[str, Json] | None = None) -> Self:
        """`changes` replace the file's entries, as in `{"training.rounds": 5}`."""
        path = Path(path)
        document = read_toml(path, "an experiment file")
        for entry, value in (changes or {}).items():
            table, _, key = entry.partition(".")
            if not key or not isinstance(document.setdefault(table, {}), dict):
                raise SettingError(f"cannot set {entry!r}: name an entry such as training.rounds")
            document[table][key] = value
        return cls.from_dict(document, path.absolute().parent)

    @classmethod
    def from_dict(cls, document: Mapping[str, Json], folder: Path | None = None) -> Self:
        check_keys("a table", document, ["data", "partition", "model", "training", "method"])
        data, partition, model = (_table(document, name) for name in ("data", "partition", "model"))
        training = _table(document, "training") if "training" in document else {}
        check_keys("an entry of [training]", training, [*_TRAINING, "seeds"])
        seeds = _seeds(training.pop("seeds", [0]))
        partition_seed = partition.pop("seed", 0)
        partitioner, folder = _partitioner(partition), folder or Path.cwd()
        with importing_from(folder):
            contenders = _contenders(document.get("method"), training)
        return cls(data, partitioner, partition_seed, model, contenders, seeds, folder)


def _table(document: Mapping[str, Json], name: str) -> dict[str, Json]:
    if not isinstance(document.get(name), Mapping):
        raise SettingError(f"the experiment needs a [{name}] table")
    return dict(document[name])


def _seeds(seeds: Json) -> tuple[int, ...]:
    for seed in seeds if isinstance(seeds, list | tuple) else ():
        check_integer("a seed", seed, minimum=0)
    if not isinstance(seeds, list | tuple) or not seeds or len(set(seeds)) < len(seeds):
        raise SettingError(f"seeds must be a list of different whole numbers, not {seeds!r}")
    return tuple(seeds)


def _partitioner(table: dict[str, Json]) -> Partitioner:
    rule = table.pop("rule", None)
    check_choice("the partition's rule", rule, PARTITIONERS)
    parameters = inspect.signature(PARTITIONERS[rule]).parameters
    check_keys(f"an entry of the {rule} partition", table, [*parameters, "seed"])
    if missing := [n for n, p in parameters.items() if p.default is p.empty and n not in table]:
        raise SettingError(f"the {rule} partition needs {' and '.join(missing)}")
    return PARTITIONERS[rule](**table)


def _contenders(tables: Json, training: dict[str, Json]) -> tuple[Contender, ...]:
    tables = [tables] if isinstance(tables, Mapping) else tables
    if not (tables and isinstance(tables, list) and all(isinstance(t, Mapping) for t in tables)):
        raise SettingError("the experiment needs at least one [[method]] table")
    contenders: dict[str, Contender] = {}
    for table in tables:
        own = {name: value for name, value in table.items() if name in _TRAINING}
        method = as_method({n: v for n, v in table.items() if n not in (*own, "label")})
        label = str(table.get("label", table["name"].rpartition(":")[2]))
        if label in contenders:
            raise SettingError(f"two methods are called {label!r}: give each its own label")
        contenders[label] = Contender(label, method, training | own)
    return tuple(contenders.values())


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Modules beside the experiment file can be imported, here and in workers started here."""
    before = os.environ.get("PYTHONPATH")
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [before, str(folder)]))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        os.environ.pop("PYTHONPATH")
        os.environ.update({} if before is None else {"PYTHONPATH": before})
