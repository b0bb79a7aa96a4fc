"""Each model, listed once. A run folder's kind and a plan's `model` are looked up here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class Model:
    """Where a model's parts are. They are imported on first use."""

    #: The module of its estimator.
    module: str
    #: The module that has its report's `summary(record)` and `page(record)`.
    page: str
    #: What it is, for a data steward.
    about: str
    #: Keywords of `Sites` that a plan need not give.
    data: Mapping[str, Any] = field(default_factory=dict)
    #: Whether it only describes columns, and models no outcome.
    describes: bool = False
    #: Whether its replies are small enough for every site to get them all, and replay the fit.
    replayed: bool = True
    #: Whether it is a neural network: it needs torch, and a plan must state its epsilon.
    is_network: bool = False


def _own(
    package: str, about: str, describes: bool = False, replayed: bool = True, **data: Any
) -> Model:
    folder = f"fedspan.models.{package}"
    return Model(f"{folder}.estimator", f"{folder}.report", about, data, describes, replayed)


def _network(about: str) -> Model:
    return replace(_own("neural", about, replayed=False), is_network=True)


MODELS = {
    "PersonalizedRegressor": _own("personal", "a regression with a model for each site"),
    "PersonalizedClassifier": _own("personal", "a classifier with a model for each site"),
    "NeuralClassifier": _network("a neural network that predicts a class"),
    "NeuralRegressor": _network("a neural network that predicts a number"),
    "FederatedGLM": _own("glm", "one regression for all sites together"),
    "FederatedPCA": _own(
        "pca", "the principal components of all sites together", describes=True, complete=True
    ),
    "FederatedSummary": _own("summary", "a table of counts, means and quartiles", describes=True),
    "FederatedCox": _own("cox", "a Cox regression with a baseline hazard for each site"),
    "FederatedMixed": _own("mixed", "a regression with random effects for the sites"),
    "MatrixCompletion": _own("completion", "a model of users' ratings of items", replayed=False),
}


def estimator_class(name: str) -> Any:
    """The class of a listed model. One from another package is listed as `module:Class`."""
    return getattr(import_module(MODELS[name].module), name.rpartition(":")[2])


def is_network(name: str | None) -> bool:
    return name is not None and name in MODELS and MODELS[name].is_network


def result_type(name: str) -> Any:
    """The class of a model's result that says what readers may see, if it has one."""
    # A network's has none, and its report must not need torch.
    if name not in MODELS or is_network(name):
        return None
    return estimator_class(name)._fit_type


def name_of(kind: type) -> str | None:
    """The name under which this class, or the nearest that it inherits from, is listed."""
    names = (n for c in kind.__mro__ for n in (f"{c.__module__}:{c.__name__}", c.__name__))
    return next((name for name in names if name in MODELS), None)


def register(kind: type, page: str = "fedspan.report.generic") -> str:
    """List an estimator from another package, and return the name by which a plan asks for it.

    `page` names the module that draws its report; by default its arrays are shown as tables.
    """
    name = f"{kind.__module__}:{kind.__name__}"
    if kind.__module__.startswith("fedspan.") and kind.__name__ in MODELS:
        return kind.__name__
    about = (kind.__doc__ or name).strip().splitlines()[0].rstrip(".")
    about, network = about[:1].lower() + about[1:], is_network(name_of(kind))
    MODELS[name] = Model(kind.__module__, page, about, replayed=not network, is_network=network)
    return name
