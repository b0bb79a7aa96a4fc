"""What a fitted network does: predict, score, adapt, and hand out a site's module."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted
from torch import nn

from fedspan.core.checks import check_integer
from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.core.runfolder import RunRecord
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.reading import RowNamer
from fedspan.data.tables import write_table
from fedspan.estimators.base import FederatedEstimator
from fedspan.estimators.inputs import as_frame, check_order, derived_again, derived_in
from fedspan.models.neural.result import FittedNetwork, SiteScores
from fedspan.models.neural.rows import (
    is_by_site,
    new_rows,
)
from fedspan.models.neural.settings import (
    NotSupplied,
    as_code,
)
from fedspan.neural.devices import is_present
from fedspan.neural.ends import Ends
from fedspan.neural.items import Layout
from fedspan.neural.methods.base import Names
from fedspan.neural.network import Part
from fedspan.neural.saving import with_state
from fedspan.neural.scaling import folded, for_raw_rows
from fedspan.neural.site_models import SiteModels
from fedspan.neural.trainer import Trainer, as_function
from fedspan.neural.tuning import Tuning
from fedspan.neural.weights import weight_of

#: The unknown site that rows belong to if none is given.
_POPULATION = "(no sites= given)"


class NeuralModel(FederatedEstimator):
    """The half of a neural estimator that works from a run's record."""

    _private_names = None
    _classifies: ClassVar[bool]

    def adapt(
        self, X: Any, y: Any = None, sites: Any = None, epochs: int = 10, head: Names | None = None
    ) -> Self:
        """Train these sites' private parts in place, or `head` if given. Nothing shared moves."""
        check_order(X, y=y, sites=sites)
        self._adapt(self._rows(X, y, sites, labelled=True, adapting=True), epochs, head)
        return self

    def module_for(self, site: Any = None, normalize: bool = True) -> nn.Module:
        """A site's model as a new module in evaluation mode, for raw rows as `predict` takes.

        With `normalize=False` it is the module as it was trained, on standardised rows.
        """
        (name,) = cells.identifiers([self._sites_or_default(site)], self._record.private.index)
        self._warn_of_missing([name])
        module, trainer, result = self._models.module_for(name), self._models.trainer, self._result
        if not normalize or (trainer.normalize is None and trainer.target_scale is None):
            return module
        tuning, plain = Tuning(**result.tuning), None
        if len(result.row_shape) == 1 and trainer.normalize == tuning.normalize:
            plain = folded(module, tuning, Ends(**result.ends), *result.row_shape)
        return (
            for_raw_rows(module, trainer.normalize, trainer.target_scale)
            if plain is None
            else plain
        )

    def site_scores(self, X: Any, y: Any = None, sites: Any = None) -> pd.DataFrame:
        """Each site's rows, loss and scores on these rows."""
        self._require("loss")
        data = self._rows(X, y, sites, labelled=True)
        return _score_table(self._models.scores(data, self._result.metric))

    def save_history(self, path: str | PathLike[str]) -> None:
        """Write `history_` as a table with a row for each round: CSV, or as the suffix says."""
        check_is_fitted(self)
        write_table(pd.DataFrame(self.history_), Path(path))

    def _trainer(self, seed: int) -> Trainer:
        raise NotImplementedError

    def _layout(self) -> Layout:
        self._require("collate")
        collate = None if self.collate is None else as_function("collate", as_code(self.collate))
        return Layout(self.input_keys, self.target_key, collate)

    @classmethod
    def _own_facts(
        cls, facts: dict[str, Json], site: str, name: str, value: Json
    ) -> dict[str, Json]:
        return {name: {site: value} if value else {}}  # a site may have no test rows

    def _expose(self, record: RunRecord) -> None:
        self._result = result = FittedNetwork.of(record)
        self.metric_, self.score_ = result.headline.name, result.score
        self.optimizer_, self.lr_ = (result.setting(record, n) for n in ("optimizer", "lr"))
        self.epsilon_ = result.privacy["epsilon"] if result.privacy else np.inf
        if result.choice is not None:
            self.choice_ = result.choice
        self.site_scores_ = _score_table(result.scores)
        self.sites_ = np.array(list(record.site_rows), dtype=object)
        if result.row_shape:
            self.n_features_in_ = result.row_shape[0]
        if result.columns is not None:
            self.feature_names_in_ = np.array(result.columns, dtype=object)
        if self._classifies:
            self.classes_ = np.array(result.classes)
        self._model = None
        if not isinstance(self.module, NotSupplied):
            trainer = self._trainer(record.training["seed"])
            trainer = replace(trainer, keeps_features=False, **result.tuning)
            weights = {name: v for name, v in record.shared.items() if weight_of(name) == name}
            trainer = with_state(trainer, weights, result.rebuilt)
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
        check_is_fitted(self)
        if not is_by_site(X):
            sites = self._sites_or_default(sites, required=adapting)
        if derived_in(self._record) and not is_by_site(X):
            X = derived_again(self._record, as_frame(X))
        known = self._record.private.index
        data = new_rows((X, y, sites), self._result, self._layout(), labelled, describe_row, known)
        if not adapting:
            self._warn_of_missing(data.names)
        return data

    def _sites_or_default(self, sites: Any, required: bool = False) -> Any:
        check_is_fitted(self)
        if sites is not None or (sites := self._record.default_site()) is not None:
            return sites
        if self._result.personal and self.method is None and not required:
            return _POPULATION  # the user asked for no personal models, so this is no error
        if required or self._result.personal:
            raise DataError(
                "each site has its own model: say which site the rows are from (sites=)"
            )
        return None

    def _warn_of_missing(self, sites: Any) -> None:
        if not self._result.personal:
            return
        if list(sites) == [_POPULATION]:
            message = "no sites= given, so these rows get the population model, and no site's own"
            warnings.warn(message, FedspanWarning, stacklevel=5)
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
