"""`FederatedPCA`."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from fedspan.algorithms.riemannian import KPCA, ProjectedGradient, Stiefel
from fedspan.algorithms.subspace import oriented
from fedspan.core.errors import DataError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Scope
from fedspan.core.sitedata import Source
from fedspan.core.types import Array
from fedspan.data.agreement import TABLE_PARTS, agree_schema
from fedspan.data.encoding import Encoder
from fedspan.data.reading import RowNamer, row_number
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.estimators.base import FederatedEstimator, Trained
from fedspan.models.pca import spectrum as solving
from fedspan.models.pca.columns import numeric_schema, read_numbers
from fedspan.models.pca.covariance import SummedCovariance
from fedspan.models.pca.krylov import BlockKrylov
from fedspan.models.pca.result import FittedPCA
from fedspan.models.pca.settings import PCASettings


class FederatedPCA(
    PCASettings, ClassNamePrefixFeaturesOutMixin, TransformerMixin, FederatedEstimator
):
    """The principal components that pooling the sites' rows would give.

    The fitted attributes are those of scikit-learn's `PCA`, and `scale_` and `solver_`.

    Examples:
        >>> X = np.array([[-3.0, 0], [3, 0], [0, -1], [0, 1]])
        >>> fedspan.FederatedPCA(1).fit(X, sites=["a", "a", "b", "b"]).explained_variance_ratio_
        array([0.9])
    """

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"sites": True}

    def fit(self, X: Any, y: Any = None, sites: Any = None) -> Self:
        """Find the components. `sites` names each row's site, and `y` is ignored."""
        self._check_settings()
        return self._fit(inputs.table_source(X, sites, {}), named=inputs.has_column_names(X))

    def transform(self, X: Any) -> Array:
        """The rows' scores on the components."""
        check_is_fitted(self)
        frame = inputs.frame_for_prediction(self, X, self._schema.names)
        scores = self._scores(read_numbers(frame, self._schema, row_number, "X"))
        return scores.astype(np.float32) if (frame.dtypes == np.float32).all() else scores

    def inverse_transform(self, X: Any) -> Array:
        """The rows, in their own units, that have these scores."""
        check_is_fitted(self)
        scores = check_array(X, dtype=float)
        if scores.shape[1] != self.n_components_:
            raise DataError(
                f"X has {scores.shape[1]} columns, and the model {self.n_components_} components"
            )
        return np.asarray((scores * self._spreads) @ self.components_ * self.scale_ + self.mean_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _source(self, files: Sites) -> Source:
        return inputs.table_source(files, None, {})

    def _scope(self) -> Scope:
        self._check_settings()
        parts: dict[type, Any] = {**TABLE_PARTS}
        if self.solver in ("auto", "covariance"):
            parts[SummedCovariance] = {}
        if self.solver != "covariance":
            parts[BlockKrylov] = {}
        if self.solver == "projected":
            parts |= {ProjectedGradient: self._projection, KPCA: {}, Stiefel: {}}
        # A share of the variance is sought by doubling the rank, with a fit for each.
        return Scope(parts, exchanges=12 * self.max_rounds + 12)

    def _train(self, federation: Federation) -> Trained:
        schema = numeric_schema(agree_schema(federation))
        encoder = Encoder(schema, intercept=False, scale=bool(self.scale))
        federation.prepare(encoder)
        rows, features = schema.rows, len(schema.columns)
        lengths = np.sqrt(rows) * _column_spreads(encoder)
        total = lengths @ lengths

        most = min(rows, features)
        rank = int(self.n_components) if isinstance(self.n_components, Integral) else most
        if rank > most:
            raise SettingError(
                f"n_components is {rank}, but {rows:,} rows of {features:,} columns have at "
                f"most {most:,} components"
            )
        is_share = self.n_components is not None and self.n_components < 1
        wanted = total * float(self.n_components or 0) if is_share else None
        solver = self.solver
        if solver == "auto":
            solver = solving.choose_solver(features, 1 if is_share else rank)
        spectrum = self._solve(federation, solver, features, rank, wanted)
        values = spectrum.values[:most]
        if wanted is not None:
            rank = min(len(values), 1 + int(np.searchsorted(values.cumsum(), wanted, "right")))
        if solver != "covariance":
            spectrum = solving.confirm(federation, spectrum, rank, lengths, self.tol)
            values = np.r_[spectrum.values[:rank], values[rank:]]

        components = np.ascontiguousarray(oriented(spectrum.vectors[:, :rank]).T)
        fit = FittedPCA(
            schema=schema,
            solver=solver,
            components=components,
            variances=values / (rows - 1),
            total_variance=total / (rows - 1),
        )
        return Trained(*fit.stored(), spectrum.result)

    def _solve(
        self, federation: Federation, solver: str, features: int, rank: int, wanted: float | None
    ) -> solving.Spectrum:
        if solver == "covariance":
            return solving.by_covariance(federation, self.tol)
        limits = self.max_rounds, self.tol
        if wanted is not None:
            return solving.by_growing_krylov(federation, features, wanted, *limits)
        if solver == "krylov":
            return solving.by_krylov(federation, features, rank, *limits)
        method = ProjectedGradient(KPCA(), Stiefel(features, rank), **self._projection)
        return solving.by_projection(federation, method, *limits, self.participation)

    def _expose(self, record: RunRecord) -> None:
        fit = FittedPCA.of(record)
        self._schema = schema = fit.schema
        encoder = Encoder(schema, intercept=False, scale=bool(record.settings["scale"]))
        inputs.expose_columns(self, schema.names, fit.named)
        self.solver_: str = fit.solver
        self.n_samples_ = schema.rows
        self.mean_, self.scale_ = encoder.centers, encoder.scales
        self.components_ = fit.components
        self.n_components_ = self._n_features_out = len(self.components_)
        self.explained_variance_ = variances = fit.variances[: self.n_components_]
        total = float(fit.total_variance)
        self.explained_variance_ratio_ = fit.shares[: self.n_components_]
        self.singular_values_ = np.sqrt(variances * (schema.rows - 1))
        others = min(schema.rows, len(schema.columns)) - self.n_components_
        # Where the others are known, their sum has digits that the difference lacks.
        known = fit.variances[self.n_components_ :]
        rest = known.sum() if len(known) == others else max(0.0, total - variances.sum())
        self.noise_variance_ = rest / others if others else 0.0
        self._rounding = solving.rounding_variances(self.components_, _column_spreads(encoder))

    @property
    def _spreads(self) -> Array | float:
        if not self.whiten:
            return 1.0
        # A component with no variance holds only rounding, which must not be blown up.
        return np.sqrt(np.maximum(self.explained_variance_, self._rounding))

    def _scores(self, block: Array) -> Array:
        return np.asarray((block - self.mean_) @ (self.components_ / self.scale_).T / self._spreads)

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        scores = self._scores(read_numbers(frame, self._schema, describe_row, where, fill=True))
        return {f"pc{number}": column for number, column in enumerate(scores.T, 1)}


def _column_spreads(encoder: Encoder) -> Array:
    """The standard deviation of each column as the solvers see it."""
    return np.asarray([column.scale for column in encoder.schema.columns] / encoder.scales)
