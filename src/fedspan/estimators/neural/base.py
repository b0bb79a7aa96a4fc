"""What the neural classifier and regressor share."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import nn

from fedspan.core.checks import check_integer, check_number
from fedspan.core.engine import Engine
from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.core.federation import Federation
from fedspan.core.portable import to_json
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Parts, Scope
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.reading import RowNamer
from fedspan.engines import is_portable_only
from fedspan.estimators.base import FederatedEstimator, Trained
from fedspan.estimators.neural.result import FittedNetwork, SiteScores
from fedspan.estimators.neural.rows import new_rows, training_source
from fedspan.estimators.neural.settings import (
    CODE,
    NotSupplied,
    as_code,
    as_method,
    as_normalization,
    changed,
    from_settings,
    to_settings,
)
from fedspan.estimators.neural.training import Rounds, train
from fedspan.neural.algorithm import Training
from fedspan.neural.devices import is_present
from fedspan.neural.methods.base import Method, Names
from fedspan.neural.network import NOTHING, Part
from fedspan.neural.site_models import SiteModels, with_state
from fedspan.neural.survey import Preparation, Survey
from fedspan.neural.trainer import Trainer

_TRAINER_PARAMETERS = (
    *("optimizer", "lr", "momentum", "weight_decay", "batch_size"),
    *("shuffle", "statistics", "path"),
)


class NeuralEstimator(FederatedEstimator):
    _private_names = None
    _classifies: ClassVar[bool]
    _default_loss: ClassVar[str]

    __metadata_request__fit: ClassVar = {"sites": True}
    __metadata_request__predict: ClassVar = {"sites": True}
    __metadata_request__score: ClassVar = {"sites": True}

    def __init__(
        self,
        module: Any,
        method: Any = None,
        *,
        rounds: int = 100,
        participation: float = 1.0,
        batch_size: int = 32,
        optimizer: str = "sgd",
        lr: float = 0.01,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        loss: Any = None,
        shuffle: bool = True,
        augment: Any = None,
        normalize: Any = None,
        statistics: str = "average",
        holdout: float = 0.0,
        evaluate_every: int | None = 10,
        last_rounds: int | None = None,
        device: Any = "cpu",
        path: str = "auto",
        engine: str | Engine = "local",
        random_state: Any = 0,
        checkpoint: str | PathLike[str] | None = None,
        progress: bool = False,
    ) -> None:
        self.module, self.method = module, method
        self.rounds, self.participation = rounds, participation
        self.batch_size, self.optimizer, self.lr = batch_size, optimizer, lr
        self.momentum, self.weight_decay, self.loss = momentum, weight_decay, loss
        self.shuffle, self.augment, self.normalize = shuffle, augment, normalize
        self.statistics, self.holdout = statistics, holdout
        self.evaluate_every, self.last_rounds = evaluate_every, last_rounds
        self.device, self.path, self.engine = device, path, engine
        self.random_state, self.checkpoint, self.progress = random_state, checkpoint, progress

    def fit(self, X: Any, y: Any = None, sites: Any = None, test: Any = None) -> Self:
        """Train on an array, tensor, data frame or torch Dataset, or on one `Sites`.

        `test` is (X, y, sites) of rows to score the sites on as training goes.
        """
        with torch.inference_mode(False):
            self._check_settings()
            if test is not None and self.holdout:
                raise SettingError("give test rows or holdout, not both")
            return self._fit(training_source(X, y, sites, test, self._classifies))

    def adapt(
        self, X: Any, y: Any = None, sites: Any = None, epochs: int = 10, head: Names | None = None
    ) -> Self:
        """Train these sites' private parts in place, or `head` if given. Nothing shared moves."""
        self._adapt(self._rows(X, y, sites, labelled=True, adapting=True), epochs, head)
        return self

    def module_for(self, site: Any = None, normalize: bool | None = None) -> nn.Module:
        """A site's model as a new module in evaluation mode.

        If the estimator normalises its inputs, `normalize=True` gives a module that does so too,
        and `False` the plain one. The default is the plain one, with a warning.
        """
        name = cells.label(self._sites_or_default(site))
        self._warn_of_missing([name])
        if normalize is None and self.normalize is not None:
            message = (
                "this module expects normalised inputs: module_for(site, normalize=True) predicts "
                "as the estimator does, and normalize=False turns this warning off"
            )
            warnings.warn(message, FedspanWarning, stacklevel=2)
        return self._models.module_for(name, bool(normalize))

    def site_scores(self, X: Any, y: Any = None, sites: Any = None) -> pd.DataFrame:
        """Each site's rows, loss, and accuracy or RMSE, on these rows."""
        self._require("loss")
        data = self._rows(X, y, sites, labelled=True)
        return _score_table(self._models.scores(data, self.metric_))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        parameters: dict[str, Any] = super().get_params(deep)
        if deep and isinstance(self.method, Method):
            parameters |= {f"method__{name}": v for name, v in asdict(self.method).items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        nested = [name for name in parameters if name.startswith("method__")]
        changes = {name.removeprefix("method__"): parameters.pop(name) for name in nested}
        super().set_params(**parameters)
        if changes:
            self.method = changed(as_method(self.method), changes)
        return self

    @classmethod
    def _own_facts(
        cls, facts: dict[str, Json], site: str, name: str, value: Json
    ) -> dict[str, Json]:
        return {name: {site: value} if value else {}}  # a site may have no test rows

    def _settings(self) -> dict[str, Json]:
        return to_settings(super()._settings())

    @classmethod
    def _from_settings(cls, settings: dict[str, Json], **supplied: Any) -> Self:
        return cls(**from_settings(settings, supplied))

    def _check_settings(self) -> None:
        """Raise for any wrong setting, before data is read or an engine starts."""
        self._require(*CODE)
        self._rounds()
        method, trainer = as_method(self.method), self._trainer(seed=0)
        for part in (method.shared, method.adapted):
            trainer.network.names(part)
        _ = trainer.objective, trainer.augmentation
        if method.shared != NOTHING and not trainer.network.trained(method.shared):
            message = (
                f"all that {type(method).__name__} would share is frozen, so each site trains "
                "alone, as under Local: unfreeze some of the body, or use FedAvg to share the head"
            )
            warnings.warn(message, FedspanWarning, stacklevel=3)
        if is_portable_only(self.engine):
            to_json([trainer, method])

    def _trainer(self, seed: int) -> Trainer:
        return Trainer(
            as_code(self.module),
            self._default_loss if self.loss is None else as_code(self.loss),
            augment=as_code(self.augment),
            normalize=as_normalization(self.normalize),
            device=str(self.device),
            seed=seed,
            **{name: getattr(self, name) for name in _TRAINER_PARAMETERS},
        )

    def _rounds(self) -> Rounds:
        check_integer("rounds", self.rounds)
        check_number("participation", self.participation, above=0, maximum=1)
        check_number("holdout", self.holdout, minimum=0, below=1)
        if isinstance(self.loss, str) and self.loss != self._default_loss and ":" not in self.loss:
            raise SettingError(
                f"loss must be {self._default_loss} or a function, not {self.loss!r}"
            )
        for name in ("evaluate_every", "last_rounds"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))
        last = self.last_rounds or min(10, -(-self.rounds // 10))
        return Rounds(self.rounds, self.participation, self.holdout, self.evaluate_every, last)

    def _scope(self) -> Scope:
        self._check_settings()
        method, trainer = as_method(self.method), self._trainer(self._seed())
        parts: Parts = {
            Survey: {"trainer": trainer, "classify": self._classifies},
            Preparation: {"holdout": self.holdout},
            Training: {"method": method, "trainer": trainer},
        }
        return Scope(parts, exchanges=2 * self.rounds + 10)

    def _train(self, federation: Federation) -> Trained:
        method, trainer = as_method(self.method), self._trainer(federation.seed)
        return train(federation, method, trainer, self._rounds(), self._classifies)

    def _expose(self, record: RunRecord) -> None:
        self._result = result = FittedNetwork.of(record)
        self.metric_, self.score_ = result.metric, result.score
        self.site_scores_ = _score_table(result.scores)
        self.sites_ = np.array(list(record.site_rows), dtype=object)
        self.n_features_in_ = result.row_shape[0]
        if result.columns is not None:
            self.feature_names_in_ = np.array(result.columns, dtype=object)
        if self._classifies:
            self.classes_ = np.array(result.classes)
        self._model = None
        if not isinstance(self.module, NotSupplied):
            trainer = with_state(self._trainer(record.training["seed"]), record.shared)
            if self.engine != "local" and not is_present(trainer.device):
                trainer = replace(trainer, device="cpu")  # only the sites had a GPU
            self._model = SiteModels(trainer, record.private, record.site_rows, result.shared)

    @property
    def _models(self) -> SiteModels:
        check_is_fitted(self)
        self._require("module")
        assert self._model is not None
        return self._model

    def _require(self, *code: str) -> None:
        for name in code:
            if isinstance(getattr(self, name), NotSupplied):
                raise SettingError(
                    f"a run folder holds no code: supply its {name} with "
                    f"fedspan.load(run, {name}=...)" + (", or --module" if name == "module" else "")
                )

    def _outputs(self, X: Any, sites: Any, describe_row: RowNamer | None = None) -> Array:
        return self._models.outputs(self._rows(X, None, sites, describe_row=describe_row))

    def _rows(
        self,
        X: Any,
        y: Any,
        sites: Any,
        labelled: bool = False,
        adapting: bool = False,
        describe_row: RowNamer | None = None,
    ) -> SiteData:
        sites = self._sites_or_default(sites, required=adapting)
        data = new_rows(X, y, sites, self._result, labelled, describe_row)
        if not adapting:
            self._warn_of_missing(data.names)
        return data

    def _sites_or_default(self, sites: Any, required: bool = False) -> Any:
        check_is_fitted(self)
        if sites is not None or (sites := self._record.default_site()) is not None:
            return sites
        if required or self._result.personal:
            raise DataError(
                "each site has its own model: say which site the rows are from (sites=)"
            )
        return None

    def _warn_of_missing(self, sites: Any) -> None:
        if not self._result.personal:
            return
        lacking = [site for site in sites if not self._models.has_private(site)]
        unknown = [site for site in lacking if site not in self._models.members]
        untrained = [site for site in lacking if site in self._models.members]
        for names, what in (
            (unknown, "are unknown, and get the population model"),
            (untrained, "were never sampled or keep their weights elsewhere, and get initial ones"),
        ):
            if names:
                message = f"{len(names):,} site(s), such as {names[0]!r}, {what}: call adapt first"
                warnings.warn(message, FedspanWarning, stacklevel=5)

    def _adapt(self, data: SiteData, epochs: int, head: Names | None) -> None:
        check_integer("epochs", epochs)
        self._require("loss", "augment")
        stored = self._result.adapted
        part = Part(tuple(stored["modules"]), stored["inverted"]) if head is None else Part.of(head)
        self._models.private = self._models.adapted(data, part, epochs)
        self._record = replace(self._record, private=self._models.private)

    def _adapt_table(
        self, frame: pd.DataFrame, y: pd.Series, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, int]:
        data = self._rows(frame, y, sites, labelled=True, adapting=True, describe_row=describe_row)
        self._adapt(data, epochs=10, head=None)
        return dict(zip(data.names, data.sizes.tolist(), strict=True))


def _score_table(scores: SiteScores) -> pd.DataFrame:
    return pd.DataFrame.from_dict(scores, orient="index").rename_axis("site")
