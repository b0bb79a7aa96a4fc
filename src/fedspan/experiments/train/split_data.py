"""An experiment's data, split over sites, and its model."""

import inspect
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedspan.core.checks import check_choice, check_integer
from fedspan.core.errors import SettingError
from fedspan.core.portable import Factory, import_name
from fedspan.core.types import Json
from fedspan.data.datasets import Dataset, Glove, load_dataset, read_dataset, read_glove, vocabulary
from fedspan.data.partition import partition
from fedspan.experiments.train.description import PATHS, Experiment
from fedspan.neural.trainer import build_module

MODELS = {name.lower(): f"fedspan.neural:{name}" for name in ("CNN", "MLP", "LSTM")}
#: Pixels are standardised by the statistics of about this many training images.
_SAMPLE_IMAGES = 2000
#: The picture of the partition shows at most this many sites.
_PICTURED_SITES = 200


@dataclass(frozen=True)
class SplitData:
    """A data set whose rows have their sites, with any text as token numbers."""

    dataset: Dataset
    glove: Glove | None = None

    @classmethod
    def load(cls, experiment: Experiment, progress: bool = False) -> "SplitData":
        options = dict(experiment.data)
        path, glove = (
            experiment.folder / _path(options.pop(key)) if key in options else None for key in PATHS
        )
        length = options.pop("length", 25)
        if name := options.pop("name", None):
            dataset = load_dataset(name, path, options.pop("download", False) is True, progress)
            if options:
                raise SettingError(f"a named data set takes no {next(iter(options))!r} in [data]")
        elif path is not None:
            dataset = read_dataset(path, **options)
        else:
            raise SettingError("[data] needs the name of a data set, or a path")
        dataset = partition(dataset, experiment.partitioner, experiment.partition_seed)
        if dataset.train.X.dtype != object:
            if unused := [key for key in ("glove", "length") if key in experiment.data]:
                raise SettingError(f"{unused[0]} in [data] is for text, and these rows are numbers")
            return cls(dataset)
        if glove is None:
            raise SettingError("text needs word vectors: give a GloVe file as glove in [data]")
        return cls.of_text(dataset, glove, length)

    @classmethod
    def of_text(cls, dataset: Dataset, glove: Path, length: int = 25) -> "SplitData":
        """Each text as `length` token numbers, by the word vectors in the file `glove`."""
        check_integer("length", length)
        vectors = read_glove(glove, vocabulary(text for part in dataset.parts for text in part.X))
        train, *test = (replace(part, X=vectors.encode(part.X, length)) for part in dataset.parts)
        return cls(replace(dataset, train=train, test=next(iter(test), None)), vectors)

    @property
    def normalization(self) -> list[list[float]] | None:
        """Each channel's mean and standard deviation, if the rows are images in bytes."""
        X = self.dataset.train.X
        if X.dtype != np.uint8 or X.ndim != 4:
            return None
        sample = X[:: max(1, len(X) // _SAMPLE_IMAGES)]
        mean, spread = sample.mean(axis=(0, 2, 3)), sample.std(axis=(0, 2, 3))
        return [mean.tolist(), np.maximum(spread, 1).tolist()]

    def module(self, model: Json, seed: int) -> Any:
        """The [model]. Its function is given those facts about the data that it has names for."""
        arguments = dict(model)
        name, function = arguments.pop("name", None), arguments.pop("module", None)
        if (name is None) == (function is None):
            raise SettingError('[model] needs either a name, or module = "module:function"')
        if function is None:
            check_choice("the model's name", name, MODELS)
            function = MODELS[name]
        if not callable(make := import_name(str(function))):
            raise SettingError(f"{function} must be a function that returns a module")
        train = self.dataset.train
        known = {
            "classes": len(self.dataset.classes) or train.y[0].size,
            "shape": list(train.X.shape[1:]),
            "inputs": math.prod(train.X.shape[1:]),
        } | ({} if self.glove is None else {"vectors": self.glove.vectors})
        wanted = inspect.signature(make).parameters
        factory = Factory(function, {n: v for n, v in known.items() if n in wanted} | arguments)
        # Word vectors are too large to travel as a setting.
        return build_module(factory, seed) if "vectors" in factory.arguments else factory

    def describe(self) -> Json:
        """Training rows by class for some of the sites, evenly spaced by size."""
        train, classes = self.dataset.train, self.dataset.classes
        names, sites = np.unique(np.asarray(train.groups, str), return_inverse=True)
        sizes = np.bincount(sites)
        spaced = np.linspace(0, len(names) - 1, min(len(names), _PICTURED_SITES)).astype(int)
        place = np.full(len(names), -1)
        place[np.argsort(sizes, kind="stable")[spaced]] = np.arange(len(spaced))
        counts = np.zeros((len(spaced), len(classes) or 1), int)
        shown = place[sites] >= 0
        labels = train.y if classes else np.zeros(len(train), int)
        np.add.at(counts, (place[sites][shown], labels[shown]), 1)
        return {
            "sites": len(names),
            "sizes": np.percentile(sizes, [0, 50, 100], method="nearest").tolist(),
            "classes": classes,
            "counts": counts.tolist(),
        }


def _path(value: Json) -> Path:
    if not isinstance(value, str):
        raise SettingError(f"a path in [data] must be text, not {value!r}")
    return Path(value).expanduser()
