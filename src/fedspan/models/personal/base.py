"""What the personalised regressor and classifier share."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.core.federation import Federation
from fedspan.core.messages import as_arrays
from fedspan.core.private import PrivateState
from fedspan.core.ragged import Ragged
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Scope
from fedspan.core.sitedata import SiteData, Source
from fedspan.core.storage import plain_json
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.agreement import agree_schema
from fedspan.data.grouping import site_codes
from fedspan.data.reading import RowNamer, named_columns, row_number
from fedspan.data.schema import Column, Kind
from fedspan.data.sites import Sites
from fedspan.engines import connect
from fedspan.estimators import inputs
from fedspan.estimators.base import FederatedEstimator, Trained
from fedspan.models.personal.comparison import scored_facts, site_facts
from fedspan.models.personal.nonlinear.steps import NonlinearSteps
from fedspan.models.personal.prediction import Heads, warn_if_far_outside
from fedspan.models.personal.result import FittedPersonal
from fedspan.models.personal.scoring import Scoring
from fedspan.models.personal.settings import PersonalSettings
from fedspan.models.personal.shrunk.fedrep import adapt_heads
from fedspan.models.personal.training import Training, scope
from fedspan.models.personal.uncertainty import Uncertainty

_SCORER_HINT = (
    ". scikit-learn's named scorers pass only X: for them, keep the sites in a column of X, and "
    "name it with site_column="
)


class PersonalizedModel(PersonalSettings, FederatedEstimator):
    """A model for each site: a shared part, plus a shrunk head on a shared representation.

    `random_state` seeds the held-out rows, and the start on very wide tables.
    """

    _fit_type = FittedPersonal
    _private_names = ("personal", "alone", "margins")
    _former_defaults: ClassVar = {"nonlinear": False}
    _target_kind: ClassVar[Kind]

    __metadata_request__fit: ClassVar = {"sites": True}
    __metadata_request__predict: ClassVar = {"sites": True}
    __metadata_request__score: ClassVar = {"sites": True}

    def fit(self, X: Any, y: Any = None, sites: Any = None) -> Self:
        """Fit on X, y and each row's site, or on one `Sites`. `sites=None` means one site."""
        self._check_settings()
        if y is None and not isinstance(X, Sites):
            raise DataError("fit requires y to be passed, but the target y is None")
        y = None if y is None else inputs.as_series(y, "y")
        if self.site_column is not None:
            if sites is not None or isinstance(X, Sites) or not inputs.has_column_names(X):
                raise SettingError("site_column needs a frame with named columns, and no sites=")
            frame = inputs.as_frame(X)
            sites = named_columns(frame, [self.site_column], "X").iloc[:, 0]
            X = frame.drop(columns=sites.name)
        source = inputs.table_source(X, sites, {"y": y})
        return self._fit(source, named=inputs.has_column_names(X), **self._target_facts(y))

    def adapt(self, X: Any, y: Any, sites: Any = None) -> Self:
        """Fit these sites' heads from these rows alone, in place. The shared part does not move."""
        inputs.check_order(X, y=y, sites=sites)
        inputs.check_not_column_name(sites, X)
        self._adapt_table(self._frame(X), inputs.as_series(y, "y"), sites, row_number, "X")
        return self

    def compare(self, X: Any, y: Any, sites: Any = None) -> dict[str, Json]:
        """Score this model and its baselines on test rows, and store that as `comparison_`."""
        inputs.check_order(X, y=y, sites=sites)
        return self._compare_table(self._frame(X), inputs.as_series(y, "y"), sites, row_number, "X")

    def site_coefficients(self) -> pd.DataFrame:
        """Each site's intercept and slopes in the columns' own units; by class if over two."""
        check_is_fitted(self)
        return self._fitted.by_site(self._record.private)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _target_facts(self, y: pd.Series | None) -> dict[str, Json]:
        return {}

    def _source(self, files: Sites) -> Source:
        if self.site_column is not None:
            raise SettingError("site_column is for a frame: a plan names `site` under [data]")
        return inputs.table_source(files, None, {})

    def _scope(self) -> Scope:
        self._check_settings()
        return scope(self)

    def _train(self, federation: Federation) -> Trained:
        named = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        schema = agree_schema(federation, self._target_kind, () if named is None else named)
        return Training(federation, schema, self).run()

    def _expose(self, record: RunRecord) -> None:
        self._fitted = fitted = FittedPersonal.of(record)
        self.schema_ = fitted.schema
        inputs.expose_columns(self, self.schema_.names, fitted.named)
        self.sites_ = sorted({*record.site_rows, *fitted.adapted})
        self.terms_ = fitted.encoder.feature_names[1:]
        self.intercept_, self.coef_ = fitted.population
        self.components_ = fitted.directions[0]
        self.rank_ = len(self.components_)
        self.comparison_, self.site_scores_ = fitted.comparison, fitted.site_scores
        self.validation_, self.leave_site_out_ = fitted.validation_summary().values()

    @classmethod
    def _own_facts(
        cls, facts: dict[str, Json], site: str, name: str, value: Json
    ) -> dict[str, Json]:
        target = Column.from_json(facts["schema"]["target"])
        return site_facts({site: value}, facts["comparison"], target)

    def _frame(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        return inputs.frame_for_prediction(self, X, self.schema_.names)

    def _site_codes(self, sites: Any, frame: pd.DataFrame, where: str) -> tuple[Array, list[str]]:
        if sites is None and (column := self._record.settings.get("site_column")) is not None:
            sites = named_columns(frame, [column], where).iloc[:, 0]
        if sites is None and (sites := self._record.default_site(self.sites_)) is None:
            hint = _SCORER_HINT if where == "X" else ""
            raise DataError(
                f"this model differs over {len(self.sites_):,} sites, so it needs the site of each "
                f"row: pass sites=, or give --site or --site-name{hint}"
            )
        return site_codes(sites, len(frame), self._record.private.index)

    def _scores(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer = row_number, where: str = "X"
    ) -> Array:
        return self._personal_scores(*self._encoded(frame, sites, describe_row, where))

    def _encoded(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> tuple[Array, Array, list[str]]:
        codes, names = self._site_codes(sites, frame, where)
        X = self._fitted.encoder.transform(frame, describe_row, where)
        warn_if_far_outside(self._fitted, X)
        return X, codes, names

    def _personal_scores(self, X: Array, codes: Array, names: list[str]) -> Array:
        heads = Heads.find(self._record.private, "personal", codes, names)
        if not (known := heads.known).all():
            unknown = [repr(names[c]) if c >= 0 else "(empty)" for c in np.unique(codes[~known])]
            warnings.warn(
                f"rows from sites with no head ({', '.join(unknown[:5])}"
                f"{', ...' if len(unknown) > 5 else ''}) get the population model, here "
                f"{(~known).sum():,} of {len(known):,}; adapt fits a head from a few rows",
                FedspanWarning,
                stacklevel=4,
            )
        return heads.scores(self._fitted.predictor, X)

    def _labelled_rows(
        self, frame: pd.DataFrame, y: pd.Series, sites: Any, describe_row: RowNamer, where: str
    ) -> tuple[Array, Array, Array, list[str]]:
        """The encoded X and y of the rows that have a target and a site, and their sites."""
        if len(y) != len(frame):
            raise DataError(f"y has {len(y)} rows, but {where} has {len(frame)}")
        codes, names = self._site_codes(sites, frame, where)
        used = np.flatnonzero((codes >= 0) & ~cells.is_missing(y))
        if not len(used):
            raise DataError(f"{where} has no row with both a target and a site")

        def describe(row: int) -> str:
            return describe_row(int(used[row]))

        X = self._fitted.encoder.transform(frame.iloc[used], describe, where)
        return X, self._fitted.encoder.transform_target(y.iloc[used], describe), codes[used], names

    def _adapt_table(
        self, frame: pd.DataFrame, y: pd.Series, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, int]:
        if sites is None and self._record.settings.get("site_column") is None:
            raise DataError(
                "adapt needs the rows' site: pass sites=, or give --site or --site-name"
            )
        X, targets, codes, names = self._labelled_rows(frame, y, sites, describe_row, where)
        record, fitted = self._record, self._fitted
        with connect(SiteData.group({"X": X, "y": targets}, codes, names)) as federation:
            model = fitted.predictor.to_arrays()
            if fitted.nonlinear:
                federation.sum(NonlinearSteps(fitted.outcome).keep_heads, **model)
            else:
                adapt_heads(federation, fitted.outcome, fitted.shared)
            if fitted.errors is not None:
                federation.sum(Uncertainty(fitted.noise**0.5).measure, columns=codes[:0], **model)
            private = PrivateState.join(
                [record.private, federation.collect(["personal", "margins"])]
            )
        rows = {site: count for site, count in federation.rows.items() if count}
        facts = record.facts | {"adapted": self._fitted.adapted | rows}
        self._adopt(replace(record, facts=facts, private=private))
        return rows

    def _compare_table(
        self, frame: pd.DataFrame, y: pd.Series, sites: Any, describe_row: RowNamer, where: str
    ) -> dict[str, Json]:
        record, fitted = self._record, self._fitted
        alone, pooled = fitted.baseline("alone"), fitted.baseline("pooled")
        if alone is None or pooled is None:
            raise SettingError("compare needs a model that was fitted with baselines=True")
        X, targets, codes, names = self._labelled_rows(frame, y, sites, describe_row, where)
        scores = {"personal": self._personal_scores(X, codes, names)}
        scores["pooled"] = pooled.shared_scores(X)
        own = Heads.find(record.private, "alone", codes, names)
        # A site with no training rows has no model of its own, and takes the global one.
        scores["alone"] = np.where(own.known[:, None], own.scores(alone, X), scores["pooled"])
        scores["population"] = fitted.predictor.shared_scores(X)
        order, (present, sizes) = np.argsort(codes), np.unique(codes, return_counts=True)
        scores = {model: values[order] for model, values in scores.items()}
        reply = Scoring(fitted.outcome).measure(
            Ragged(sizes),
            [names[code] for code in present],
            scores,
            targets[order],
            np.ones(len(X)),
        )
        facts = scored_facts(as_arrays(reply.send), reply.facts, fitted.target, "test")
        facts["comparison"]["dropped_rows"] = len(frame) - len(X)
        self._adopt(replace(record, facts=record.facts | plain_json(facts)))
        return dict(self.comparison_)
