"""The data sets, splits, networks and methods of the FedRep paper's Section 5.2 and A.2.

`SETTINGS` follows the paper's text, and `CODE_SETTINGS` the authors' published code, which trains
differently. `SMALL_SETTINGS` is the text's protocol with no augmentation in FedRep's head epochs,
and `TENTH_SETTINGS` is that at a tenth of the sites, which is cheap enough for the baselines.
"""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedspan.core.errors import DataError, SettingError
from fedspan.core.types import Json
from fedspan.data.datasets import Dataset, Examples, load_dataset, read_dataset
from fedspan.data.partition import ByColumn, FemnistLetters, Shards, partition
from fedspan.experiments.reproduction import Setup

if TYPE_CHECKING:
    from fedspan.experiments.train.split_data import SplitData

#: Where each data set's path may begin in the data folder, unless it is in a subfolder of its name.
_PATTERNS = {
    "cifar10": ("cifar10[!0]*", "cifar-10[!0]*"),
    "cifar100": ("cifar100*", "cifar-100*"),
    "femnist": ("femnist*",),
    "sent140": ("sent140*",),
}
#: No default of the estimator has a say. Outside CIFAR, the rate is that of the authors' code.
_TRAINING: dict[str, Json] = {
    "rounds": 200,
    "participation": 0.1,
    "optimizer": "sgd",
    "lr": 0.01,
    "momentum": 0.5,
    "weight_decay": 0.0,
    "clip_norm": None,
    "schedule": "constant",
    "warmup": 0,
    "last_rounds": 10,
    "evaluate_every": None,
}
_PLAIN_HEAD = "fedspan.experiments.papers.fedrep_plain_head:PlainHeadFedRep"
#: LG-FedAvg's shared layers in each network.
_LAST_LAYERS = {"cnn": ["fc2", "head"], "mlp": ["hidden.1", "head"], "lstm": ["decoder", "head"]}


@dataclass(frozen=True)
class Setting:
    dataset: str
    partitioner: Any
    model: dict[str, Json]
    batch_size: int
    #: FedRep's accuracy in Table 1, whole part.
    paper: int | None = None
    #: FedProx's local epochs.
    proximal_epochs: int = 5
    training: dict[str, Json] = field(default_factory=dict)
    body_epochs: int = 1
    fedavg_epochs: int = 10
    #: The name of the class that stands for FedRep.
    fedrep: str = "FedRep"
    #: The rates among which each method but FedRep chooses; none to keep the protocol's.
    rates: tuple[float, ...] = ()
    #: Whether a rate is tried for fewer rounds than the run itself has.
    short_trials: bool = False
    #: How many of the partition's sites take part; None for all.
    sites: int | None = None
    #: The methods that are not run.
    without: tuple[str, ...] = ()

    @property
    def rate(self) -> float:
        return float((_TRAINING | self.training)["lr"])

    def with_training(self, **changes: Json) -> "Setting":
        return replace(self, training=self.training | changes)

    def trial(self, method: Json, rate: float) -> "Setting":
        """The run that scores a rate, on a fifth of the training rows."""
        trial = self.with_training(lr=rate, holdout=0.2)
        if not self.short_trials:
            return trial
        # L2GD has five epochs too, but learns in only one round of ten.
        costly = method.get("epochs", 1) > 1 and method["name"] != "L2GD"
        return trial.with_training(rounds=15 if costly else 60, last_rounds=1)

    def methods(self) -> dict[str, dict[str, Json]]:
        """With the paper's local epochs, cheapest first."""
        fedrep: dict[str, Json] = {"name": self.fedrep, "head": "head", "head_epochs": 10}
        fedrep |= {"body_epochs": self.body_epochs} if self.body_epochs > 1 else {}
        methods: dict[str, dict[str, Json]] = {
            "FedRep": fedrep,
            **({"FedRep-searched": fedrep} if self.rates else {}),
            "FedPer": {"name": "FedPer", "head": "head"},
            "LG-FedAvg": {"name": "LGFedAvg", "head": _LAST_LAYERS[self.model["name"]]},
            "Fed-MTL": {"name": "FedMTL"},
            "Local": {"name": "Local"},
            "L2GD": {"name": "L2GD", "epochs": 5, "probability": 0.9, "penalty": 1.0},
            "FedAvg": {"name": "FedAvg", "epochs": self.fedavg_epochs},
            "APFL": {"name": "APFL", "epochs": 5, "alpha": 0.75},
            "FedProx": {"name": "FedProx", "epochs": self.proximal_epochs, "mu": 0.1},
            "Per-FedAvg": {"name": "PerFedAvg", "epochs": 10},
            "Auto": {"name": "Auto", "head": "head", "epochs": self.body_epochs},
        }
        return {name: method for name, method in methods.items() if name not in self.without}

    def split(self, setup: Setup, seed: int) -> "SplitData":
        from fedspan.experiments.train.split_data import SplitData

        dataset = find_dataset(self.dataset, setup.data)
        if self.dataset == "sent140":
            return SplitData.of_text(
                partition(_frequent_users(dataset, seed), ByColumn(), seed), _glove(setup)
            )
        dataset = partition(dataset, self.partitioner, seed)
        return SplitData(dataset if self.sites is None else _some_sites(dataset, self.sites, seed))

    def fit(self, setup: Setup, split: "SplitData", method: Json, seed: int, trial: str) -> Any:
        from fedspan.models.neural.estimator import NeuralClassifier

        train, test = split.dataset.train, split.dataset.test
        assert test is not None
        tested = None if self.training.get("holdout") else (test.X, test.y, test.groups)
        return NeuralClassifier(
            split.module(self.model, seed),
            method,
            **_TRAINING | self.training,
            batch_size=self.batch_size,
            normalize=split.normalization,
            random_state=seed,
            checkpoint=setup.scratch(trial),
            progress=True,
        ).fit(train.X, train.y, train.groups, test=tested)


def _cifar(name: str, sites: int, classes: int, paper: int) -> Setting:
    # The paper takes its CIFAR code and rates from Liang et al. 2020, which has these.
    training: dict[str, Json] = {"lr": 0.1, "augment": "fedspan.neural:CropAndFlip"}
    model: dict[str, Json] = {"name": "cnn", "channels": [6, 16], "hidden": [120, 100]}
    epochs = 10 if sites == 100 else 5
    return Setting(name, Shards(sites, classes), model, 50, paper, epochs, training)


_CIFAR = {
    "cifar10-100-2": _cifar("cifar10", 100, 2, 86),
    "cifar10-1000-2": _cifar("cifar10", 1000, 2, 76),
    "cifar10-100-5": _cifar("cifar10", 100, 5, 72),
    "cifar10-1000-5": _cifar("cifar10", 1000, 5, 53),
    "cifar100-100-20": _cifar("cifar100", 100, 20, 38),
    "cifar100-500-20": _cifar("cifar100", 500, 20, 21),
}
SETTINGS = _CIFAR | {
    "femnist-letters": Setting("femnist", FemnistLetters(), {"name": "mlp"}, 10, 65),
    # Not in the paper: all 62 classes with each writer a site, which suits a sample of FEMNIST.
    "femnist-writers": Setting("femnist", ByColumn(), {"name": "mlp"}, 10),
    "sent140": Setting("sent140", ByColumn(), {"name": "lstm"}, 4, 72),
}
SMALL_SETTINGS = {
    name: replace(setting, fedrep=_PLAIN_HEAD, rates=(0.01, 0.03, 0.1, 0.3), short_trials=True)
    for name, setting in _CIFAR.items()
}
#: These would more than double the time.
_NOT_IN_TABLE_1 = ("L2GD", "APFL", "FedProx", "Per-FedAvg", "Auto")
TENTH_SETTINGS = {
    name: replace(
        SMALL_SETTINGS[name], sites=sites, paper=None, fedavg_epochs=5, without=_NOT_IN_TABLE_1
    )
    for name, sites in {"cifar10-1000-2": 100, "cifar100-500-20": 50}.items()
}
_CODE_NETWORKS: dict[str, dict[str, Json]] = {
    "cifar10": {"channels": [64, 64], "hidden": [120, 64]},
    "cifar100": {"channels": [64, 128], "hidden": [256, 128], "dropout": 0.6},
}
CODE_SETTINGS = {
    name: replace(
        setting.with_training(rounds=100, lr=0.01, weight_decay=1e-4),
        model=setting.model | _CODE_NETWORKS[setting.dataset],
        batch_size=10,
        body_epochs=1 if name == "cifar10-100-2" else 5,
        rates=(0.003, 0.01, 0.03, 0.1),
    )
    for name, setting in _CIFAR.items()
}

#: Stands in for every setting under --quick.
QUICK = Setting(
    "digits",
    Shards(10, 2),
    {"name": "mlp", "hidden": [16, 8]},
    batch_size=100,
    training={"rounds": 3, "participation": 0.5, "lr": 0.05, "last_rounds": 2},
)
QUICK_CODE = replace(QUICK, body_epochs=2, rates=(0.003, 0.1))
QUICK_SMALL = replace(QUICK, fedrep=_PLAIN_HEAD, rates=(0.003, 0.1))
QUICK_TENTH = replace(QUICK_SMALL, sites=4, without=_NOT_IN_TABLE_1)


@lru_cache(maxsize=1)
def find_dataset(name: str, folder: Path | None) -> Dataset:
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return Dataset.numbered(
            Examples(digits.images.astype(np.uint8)[:, None], digits.target), None
        )
    if folder is None:
        raise SettingError(
            f"this experiment needs {name}: give its folder with --data, or use --quick"
        )
    if (folder / name).is_dir():
        return load_dataset(name, folder)
    if found := [path for pattern in _PATTERNS[name] for path in sorted(folder.rglob(pattern))]:
        return read_dataset(found[0])
    raise DataError(f"{folder} holds no file or folder whose name begins with {name}")


def _some_sites(dataset: Dataset, count: int, seed: int) -> Dataset:
    names = np.unique(np.asarray(dataset.train.groups))
    chosen = np.random.default_rng(seed).permutation(names)[:count]
    train, test = (part.select(np.isin(np.asarray(part.groups), chosen)) for part in dataset.parts)
    return replace(dataset, train=train, test=test)


def _frequent_users(dataset: Dataset, seed: int) -> Dataset:
    """183 of the users who have at least 50 tweets."""
    tweets = Examples.join(dataset.parts)
    groups = np.asarray(tweets.groups, str)
    users, counts = np.unique(groups, return_counts=True)
    if not (counts >= 50).any():
        raise DataError("no user in this copy of sent140 has 50 tweets")
    chosen = np.random.default_rng(seed).permutation(users[counts >= 50])[:183]
    return replace(dataset, train=tweets.select(np.isin(groups, chosen)), test=None)


def _glove(setup: Setup) -> Path:
    if setup.data is None or not (found := sorted(setup.data.rglob("glove*.txt*"))):
        raise DataError(f"sent140 needs word vectors, and {setup.data} holds no glove*.txt")
    return max(found, key=lambda path: path.stat().st_size)
