"""What every estimator shares: connecting, recording a fit, saving and loading."""

import copy
import inspect
import re
import secrets
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from fedspan.core.checkpoint import saved_settings
from fedspan.core.checks import as_whole, check_integer
from fedspan.core.engine import Engine
from fedspan.core.errors import FedspanWarning, SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.loop import Result
from fedspan.core.messages import as_arrays
from fedspan.core.runfolder import RunRecord, write_run
from fedspan.core.scope import Scope
from fedspan.core.sitedata import Source
from fedspan.core.storage import plain_json
from fedspan.core.types import Array, Arrays, Json
from fedspan.data.reading import RowNamer
from fedspan.data.sites import Sites
from fedspan.engines import connect
from fedspan.estimators.registry import name_of, register

#: Parameters that say where and how visibly a fit runs, and not what it computes.
RUNTIME_PARAMETERS = ("engine", "checkpoint", "progress")


@dataclass(frozen=True)
class Trained:
    """The coordinator's part of a fitted model. The rest is the sites' private state."""

    facts: dict[str, Json]
    shared: Arrays
    result: Result


class FederatedEstimator(BaseEstimator):
    """The base of every estimator. A subclass writes `_train` and `_expose`, and calls `_fit`.

    Fitting and loading both end in `_adopt`, so a loaded model is the fitted one.
    """

    engine: str | Engine
    random_state: Any
    checkpoint: str | PathLike[str] | None
    progress: bool

    #: The class of its result, if that says what the readers of a study may see.
    _fit_type: Any = None
    #: The private arrays that are part of the fitted model; None means all.
    _private_names: ClassVar[tuple[str, ...] | None] = ()
    #: Whether an unfinished fit starts again under another release. That suits a fit of a few
    #: exchanges, whose steps are then free to change.
    _restarts_on_upgrade: ClassVar[bool] = False
    #: Defaults that have changed. A fit that began under one of them resumes under it.
    _former_defaults: ClassVar[Mapping[str, Json]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        kind: type = type(self)
        super().__setattr__(name, as_whole(value) if name in _counts(kind) else value)

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the model, private parts included, as a run folder for `fedspan.load`."""
        check_is_fitted(self)
        write_run(Path(path), self._record, overwrite)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_record")

    def _source(self, files: Sites) -> Source:
        """The rows that a fit makes of these files, such as the complete ones only."""
        raise NotImplementedError

    def _train(self, federation: Federation) -> Trained:
        raise NotImplementedError

    def _scope(self) -> Scope:
        """All that a fit with these settings may ask of a site. It raises for a wrong setting."""
        raise NotImplementedError

    def _scope_for(self, files: Sites) -> Scope:
        """The scope of a fit to these files, for a model whose scope depends on their roles."""
        return self._scope()

    def _expose(self, record: RunRecord) -> None:
        """Set the fitted attributes from the record alone.

        On real sites the coordinator's record has no private state, and a site's only its own.
        """
        raise NotImplementedError

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        """The columns that `fedspan predict` adds to the table `where`, which may hold others."""
        raise SettingError(f"a {type(self).__name__} does not predict from a table")

    def _adapt_table(
        self, frame: pd.DataFrame, y: pd.Series, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, int]:
        """Fit private parts for `fedspan adapt`, and return the rows used by site."""
        raise SettingError(f"a {type(self).__name__} has nothing to adapt from a table")

    def _settings(self) -> dict[str, Json]:
        """The parameters as JSON; the inverse of `_from_settings`."""
        settings = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            settings["random_state"] = None
        return {n: _as_list(value) for n, value in settings.items() if n not in RUNTIME_PARAMETERS}

    @classmethod
    def _default_settings(cls) -> dict[str, Json]:
        """Each parameter that has a default, and says what a fit computes."""
        parameters = inspect.signature(cls).parameters.values()
        given = (p for p in parameters if p.default is not p.empty)
        return {p.name: p.default for p in given if p.name not in RUNTIME_PARAMETERS}

    @classmethod
    def _check_booleans(cls, settings: Mapping[str, Json]) -> None:
        """Refuse any other value for a true-or-false setting: the text "false" counts as true."""
        for name, parameter in inspect.signature(cls).parameters.items():
            if parameter.annotation is bool and settings.get(name, False) not in (True, False):
                raise SettingError(f"{name} must be true or false, not {settings[name]!r}")

    @classmethod
    def _own_facts(
        cls, facts: dict[str, Json], site: str, name: str, value: Json
    ) -> dict[str, Json]:
        """What a site adds to its own record's facts, from a value that it withheld."""
        return {name: {site: value}}

    @classmethod
    def _from_settings(cls, settings: dict[str, Json], **supplied: Any) -> Self:
        return cls(**settings | supplied)

    def _fit(self, source: Source, **facts: Json) -> Self:
        """Train on the source. `facts` are about the input, and are stored with the model's."""
        kind = name_of(type(self)) or register(type(self))
        fitting = self._as_begun()
        settings = plain_json(fitting._settings())
        self._check_booleans(settings)
        with connect(
            source,
            self.engine,
            seed=self._seed(),
            checkpoint=self.checkpoint,
            settings={"estimator": kind, **settings},
            defaults={**self._default_settings(), **self._former_defaults},
            same_release=self._restarts_on_upgrade,
            progress=self.progress,
        ) as federation:
            trained = fitting._train(federation)
            record = RunRecord(
                kind=kind,
                settings=settings,
                facts=plain_json(facts | trained.facts),
                training=plain_json(_training(federation, trained.result, source)),
                shared=as_arrays(trained.shared),
                private=federation.collect(self._private_names),
            )
            federation.engine.deliver(record, self._private_names)
        self._adopt(record)
        # A model that records them warns of them along with its other cautions.
        if federation.empty_sites and "empty_sites" not in record.facts:
            warnings.warn(empty_sites_warning(federation.empty_sites), FedspanWarning, stacklevel=3)
        if federation.unusable_sites:
            warnings.warn(_unusable_warning(federation), FedspanWarning, stacklevel=3)
        if federation.costly_exchanges and (lost := _lost_to_a_word(federation)):
            warnings.warn(lost, FedspanWarning, stacklevel=3)
        if not self.converged_:
            message = f"{kind} did not converge: {trained.result.reason}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def _as_begun(self) -> Self:
        """The estimator, or a copy with the former defaults that its checkpoint was made under."""
        if self.checkpoint is None or not self._former_defaults:
            return self
        if (saved := saved_settings(Path(self.checkpoint))) is None:
            return self
        now, defaults, begun = self._settings(), self._default_settings(), copy.copy(self)
        for name, former in self._former_defaults.items():
            if now[name] == defaults[name] and saved.get(name, former) == former:
                setattr(begun, name, former)
                message = f"the fit goes on with {name}={former!r}, as its checkpoint began"
                warnings.warn(message, FedspanWarning, stacklevel=4)
        return begun

    def _adopt(self, record: RunRecord) -> None:
        for stale in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, stale)
        self._record = record
        training = record.training
        self.history_: list[dict[str, float]] = training["history"]
        self.n_rounds_ = len(self.history_)
        self.converged_: bool = training["converged"]
        self.n_exchanges_: int = training["traffic"]["exchanges"]
        self.traffic_: dict[str, Json] = training["traffic"]
        self.dropped_rows_: dict[str, int] = training["dropped"]
        self._expose(record)

    def _seed(self) -> int:
        if self.random_state is None:
            return secrets.randbits(32)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            return int.from_bytes(self.random_state.bytes(4), "little")
        check_integer("random_state", self.random_state, minimum=0)
        return int(self.random_state)


@cache
def _counts(kind: type) -> set[str]:
    """An estimator's settings that take whole numbers and no others."""
    parameters = inspect.signature(kind).parameters
    types = {name: re.findall(r"\w+", str(each.annotation)) for name, each in parameters.items()}
    return {"random_state", *(n for n, own in types.items() if "int" in own and "float" not in own)}


def empty_sites_warning(sites: Sequence[str]) -> str:
    return f"these sites have no complete row, and take no part in the fit: {listed(sites, 20)}"


def _unusable_warning(federation: Federation) -> str:
    count = federation.unusable_sites
    sites = "one site has" if count == 1 else f"{count:,} sites have"
    return f"{sites} no complete row, and so the fit rests on the other {federation.size:,}"


def _lost_to_a_word(federation: Federation) -> str | None:
    """A real site sees only its own labels, and so cannot tell that it has another word for one."""
    where = (federation.source.where or "") if isinstance(federation.source, Sites) else ""
    for column, words in federation.filter_tally.get("codings", {}).items():
        for word, codings in words.items():
            lost = codings.get("words", 0) - federation.size - federation.unusable_sites
            if lost > 0 and word in where:
                return (
                    f"the filter leaves no row at {lost:,} of the sites: if it should, ask whether "
                    f"they have another word for {word!r} in column {column!r}"
                )
    return None


def _as_list(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    return list(value) if isinstance(value, range | pd.Index | pd.Series) else value


def _training(federation: Federation, result: Result, source: Source) -> dict[str, Json]:
    columns: dict[str, Json] | None = None
    if isinstance(source, Sites):
        columns = {"site": source.site, "target": source.target, "roles": dict(source.roles)}
        given = {"codebook": source.codebook, "mapping": source.mapping, "where": source.where}
        columns |= {name: value for name, value in given.items() if value is not None}
        if source.derive and source.derived.texts:
            columns["derive"] = source.derived.texts
        if source.named_by_folder:
            columns["named_by_folder"] = True
    return {
        "seed": federation.seed,
        "columns": columns,
        "rows": federation.rows,
        "n_rows": federation.n_rows,
        "n_sites": federation.size,
        "dropped": federation.dropped,
        "dropped_by_site": federation.dropped_by_site,
        "reasons": federation.reasons,
        "findings": federation.findings,
        "secure": federation.secure,
        "converged": result.converged,
        "reason": result.reason,
        "traffic": asdict(federation.traffic),
        "history": result.history,
        # A study's reports keep to the highest of its sites' floors.
        **({"floor": federation.floors.level_count} if federation.costly_exchanges else {}),
    }
