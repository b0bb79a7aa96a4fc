"""The settings and the fit that the neural classifier and regressor share."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch.utils.data import Dataset

from fedspan.core.checks import check_choice, check_integer, check_number
from fedspan.core.engine import Engine
from fedspan.core.errors import FedspanWarning, SettingError
from fedspan.core.federation import Federation
from fedspan.core.portable import to_json
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Budget, Scope
from fedspan.core.sitedata import Source
from fedspan.core.types import Json
from fedspan.data.sites import Sites
from fedspan.engines import is_portable_only
from fedspan.estimators.base import Trained
from fedspan.estimators.inputs import check_order, table_source
from fedspan.models.neural.rounds import Rounds
from fedspan.models.neural.rows import (
    SiteDatasets,
    check_no_categories,
    check_no_keys,
    training_rows,
    warn_if_augmented,
)
from fedspan.models.neural.scope import scope
from fedspan.models.neural.serving import NeuralModel
from fedspan.models.neural.settings import (
    CODE,
    FORMER_DEFAULTS,
    as_code,
    as_method,
    as_metrics,
    as_normalization,
    changed,
    from_settings,
    is_auto,
    to_settings,
)
from fedspan.models.neural.training import train
from fedspan.neural.auto import Auto, LastLayer
from fedspan.neural.methods.base import Method
from fedspan.neural.network import NOTHING, Part
from fedspan.neural.privacy import UNITS, check_suits
from fedspan.neural.schedules import rate_factors
from fedspan.neural.search import USUAL, Search
from fedspan.neural.trainer import Trainer, as_function


@dataclass(eq=False, repr=False)
class NeuralSettings:
    """The parameters of both estimators. `NeuralClassifier` describes them."""

    module: Any
    method: Any = None
    _: KW_ONLY
    rounds: int = 100
    participation: float = 1.0
    batch_size: int = 32
    optimizer: str | None = None
    lr: float | None = None
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float | None = None
    schedule: Any = None
    warmup: int = 0
    loss: Any = None
    metrics: Mapping[str, Any] | None = None
    headline: str | None = None
    callback: Any = None
    dataset: Any = None
    collate: Any = None
    input_keys: Any = None
    target_key: int | str | None = None
    output_key: int | str | None = None
    shuffle: bool = True
    augment: Any = None
    normalize: Any = "auto"
    statistics: str = "average"
    epsilon: float | None = None
    delta: float = 1e-5
    privacy_unit: str = "row"
    holdout: float = 0.0
    evaluate_every: int | None = 10
    last_rounds: int | None = None
    device: Any = "cpu"
    path: str = "auto"
    engine: str | Engine = "local"
    random_state: Any = 0
    checkpoint: str | PathLike[str] | None = None
    progress: bool = False


class NeuralEstimator(NeuralSettings, NeuralModel):
    """The half of a neural estimator that fits."""

    _default_loss: ClassVar[str]
    _former_defaults = FORMER_DEFAULTS
    #: The fit that the one under way goes on from.
    _earlier: RunRecord | None = None

    __metadata_request__fit: ClassVar = {"sites": True}
    __metadata_request__predict: ClassVar = {"sites": True}
    __metadata_request__score: ClassVar = {"sites": True}

    def fit(
        self, X: Any, y: Any = None, sites: Any = None, test: Any = None, unaugmented: Any = None
    ) -> Self:
        """Train on an array, tensor, data frame, Dataset or `{site: Dataset}`, or on one `Sites`.

        `test` is (X, y, sites), or `{site: Dataset}`, of rows to score the sites on as training
        goes. `unaugmented` is X without its random transform, from which `holdout` then reads.
        """
        check_order(X, y=y, sites=sites)
        with torch.inference_mode(False):
            self._check_settings()
            if test is not None and self.holdout:
                raise SettingError("give test rows or holdout, not both")
            if isinstance(X, Source) and not isinstance(X, Dataset):
                if any(given is not None for given in (y, sites, test, unaugmented)):
                    raise SettingError("a Sites names its own columns: pass it to fit alone")
                return self._fit(self._source(X))
            if self.dataset is not None:
                raise SettingError("dataset reads each site's path: fit on fedspan.Sites(paths)")
            rows = training_rows((X, y, sites), test, unaugmented, self._layout(), self._classifies)
            if self.holdout:
                warn_if_augmented(rows.columns["X"])
            return self._fit(rows)

    def continue_fit(
        self, X: Any, y: Any = None, sites: Any = None, *, rounds: int, **rows: Any
    ) -> Self:
        """Train a fitted or loaded model for more `rounds`. The other arguments are `fit`'s.

        The sites start from their private weights, and `rounds` and `history_` grow.
        """
        check_integer("rounds", rounds)
        self._require(*CODE)
        check_is_fitted(self)
        if self._budget() or self._result.privacy:
            raise SettingError("a private fit has spent its epsilon: fit again, with more rounds")
        record, before = self._record, self._result.method
        allowed = ["Auto", "FedAvg"] if self.method is None else [type(self._method()).__name__]
        if before not in allowed:
            raise SettingError(f"it was trained by {before}: give that as method=")
        more = copy.copy(self).set_params(
            rounds=self.n_rounds_ + rounds, random_state=record.training["seed"]
        )
        if self.checkpoint is not None:
            more.checkpoint = Path(self.checkpoint, f"after-round-{self.n_rounds_}")
        more._earlier = record
        after = more.fit(X, y, sites, **rows)._record
        self.rounds = more.rounds
        self._adopt(replace(after, private=PrivateState.join([record.private, after.private])))
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        parameters: dict[str, Any] = super().get_params(deep)
        if deep and isinstance(self.method, Method | Auto):
            parameters |= {f"method__{name}": v for name, v in asdict(self.method).items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        nested = [name for name in parameters if name.startswith("method__")]
        changes = {name.removeprefix("method__"): parameters.pop(name) for name in nested}
        super().set_params(**parameters)
        if changes:
            self.method = changed(as_method(self.method), changes)
        return self

    def _fit(self, source: Source, **facts: Json) -> Self:
        super()._fit(source, **facts)
        for caution in self._result.cautions:
            warnings.warn(caution, FedspanWarning, stacklevel=3)
        return self

    def _method(self) -> Method | Auto | None:
        return None if self.method is None else as_method(self.method)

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
        if budget := self._budget():
            if isinstance(method, Auto):
                raise SettingError("Auto's choices would not be private: give FedAvg or FedRep")
            check_suits(budget, method, trainer.network)
        if isinstance(method, Auto):
            LastLayer.of(trainer.network, Part.of(method.head))
            if not isinstance(trainer.loss, str):
                raise SettingError("Auto works with the default loss only")
        else:
            _check_parts(method, trainer)
        _ = trainer.objective, trainer.augmentation, trainer.metric_functions
        if is_portable_only(self.engine):
            to_json([trainer, method])

    def _trainer(self, seed: int) -> Trainer:
        return Trainer(
            module=as_code(self.module),
            loss=self._default_loss if self.loss is None else as_code(self.loss),
            optimizer="sgd" if self.optimizer is None else self.optimizer,
            lr=Trainer.lr if self.lr is None else self.lr,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            batch_size=self.batch_size,
            shuffle=self.shuffle,
            augment=as_code(self.augment),
            normalize=as_normalization(self.normalize),
            statistics=self.statistics,
            device=str(self.device),
            path=self.path,
            seed=seed,
            clip_norm=None if self._budget() else self.clip_norm,
            output_key=self.output_key,
            metrics=as_metrics(self.metrics),
        )

    def _budget(self) -> Budget | None:
        check_choice("privacy_unit", self.privacy_unit, UNITS)
        check_number("delta", self.delta, above=0, below=1)
        if self.epsilon is None or self.epsilon == math.inf:
            if (self.privacy_unit, self.delta) != ("row", NeuralSettings.delta):
                raise SettingError("delta and privacy_unit have no effect without a finite epsilon")
            return None
        check_number("epsilon, unless inf,", self.epsilon, above=0)
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, above=0)
        return Budget(self.epsilon, self.delta, self.privacy_unit, self.rounds, self.participation)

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
        if self.headline is not None:
            own = ["loss", *as_metrics(self.metrics)]
            check_choice("headline", self.headline, [*own, *(f"-{name}" for name in own)])
        last = self.last_rounds or min(10, -(-self.rounds // 10))
        usual = "cosine" if self.lr is None else "constant"
        schedule = usual if self.schedule is None else self.schedule
        rates = rate_factors(schedule, self.warmup, self.rounds)
        is_free = self.optimizer is None and not self.momentum
        optimizers = USUAL if is_free else [(self.optimizer or "sgd", self.momentum)]
        search = Search(optimizers, self.rounds, sum(rates), self.participation)
        return Rounds(
            rounds=self.rounds,
            participation=1 if self._budget() else self.participation,  # or it is secret
            holdout=self.holdout,
            evaluate_every=self.evaluate_every,
            last_rounds=last,
            rates=tuple(rates) if set(rates) != {1} else (),
            callback=self.callback and as_function("callback", as_code(self.callback)),
            search=search if self.lr is None else None,
            headline=self.headline,
            budget=self._budget(),
            clip_norm=self.clip_norm,
            standardizes=is_auto(self.normalize),
        )

    def _source(self, sites: Any) -> Source:
        """What reads the sites' rows from the paths of a `Sites`."""
        if self.dataset is not None:
            return SiteDatasets(
                sites, as_code(self.dataset), self._layout(), self._classifies, self.holdout
            )
        if self.collate is not None:
            raise SettingError("collate needs items: give dataset, which reads them from a path")
        if isinstance(sites, Sites):
            check_no_keys(self._layout())
            check_no_categories(sites)
            return table_source(sites, None, {})
        source: Source = sites
        return source

    def _scope(self) -> Scope:
        self._check_settings()
        trainer = self._trainer(self._seed())
        return scope(self._method(), trainer, self._rounds(), self._classifies)

    def _train(self, federation: Federation) -> Trained:
        method, trainer = self._method(), self._trainer(federation.seed)
        if self._earlier is not None and isinstance(trainer.module, torch.nn.Module):
            trainer = replace(trainer, module=self._models.trainer.module)
        return train(federation, method, trainer, self._rounds(), self._classifies, self._earlier)


def _check_parts(method: Method, trainer: Trainer) -> None:
    trainer.network.names(method.adapted)
    if not trainer.network.trained(method.shared) and method.shared != NOTHING:
        message = (
            f"all that {type(method).__name__} would share is frozen, so each site trains "
            "alone, as under Local: unfreeze some of the body, or use Auto or FedAvg"
        )
        warnings.warn(message, FedspanWarning, stacklevel=4)
