"""Federated methods for torch modules, to pass to `NeuralClassifier` or `NeuralRegressor`."""

from importlib.util import find_spec
from typing import Any

from fedspan.core.errors import FedspanError, installing

if find_spec("torch") is None:
    raise FedspanError(f"neural models need PyTorch: {installing('torch')}")

from fedspan.neural.auto import Auto
from fedspan.neural.methods.apfl import APFL
from fedspan.neural.methods.base import Method
from fedspan.neural.methods.ditto import Ditto
from fedspan.neural.methods.fedadam import FedAdam
from fedspan.neural.methods.fedavg import FedAvg
from fedspan.neural.methods.fedbabu import FedBABU
from fedspan.neural.methods.fedmtl import FedMTL
from fedspan.neural.methods.fedper import FedPer
from fedspan.neural.methods.fedprox import FedProx
from fedspan.neural.methods.fedrep import FedRep
from fedspan.neural.methods.l2gd import L2GD
from fedspan.neural.methods.lgfedavg import LGFedAvg
from fedspan.neural.methods.local import Local
from fedspan.neural.methods.perfedavg import PerFedAvg
from fedspan.neural.methods.scaffold import SCAFFOLD
from fedspan.neural.models import CNN, LSTM, MLP
from fedspan.neural.network import EVERYTHING, Part
from fedspan.neural.transforms import CropAndFlip

#: A method named in a run folder is looked up here, never imported.
METHODS: dict[str, Any] = {
    method.__name__: method
    for method in (
        *(FedRep, FedPer, FedAvg, FedProx, LGFedAvg, FedMTL, PerFedAvg, L2GD, APFL),
        *(Local, Ditto, SCAFFOLD, FedAdam, FedBABU, Auto),
    )
}

__all__ = [
    "APFL",
    "CNN",
    "EVERYTHING",
    "L2GD",
    "LSTM",
    "MLP",
    "SCAFFOLD",
    "Auto",
    "CropAndFlip",
    "Ditto",
    "FedAdam",
    "FedAvg",
    "FedBABU",
    "FedMTL",
    "FedPer",
    "FedProx",
    "FedRep",
    "LGFedAvg",
    "Local",
    "Method",
    "Part",
    "PerFedAvg",
]
