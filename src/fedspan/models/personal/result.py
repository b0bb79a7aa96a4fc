"""A fitted personalised model in the terms that users read."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedspan.algorithms.subspace import oriented
from fedspan.core.private import PrivateState
from fedspan.core.types import Array, Json
from fedspan.data.encoding import Encoder
from fedspan.data.schema import Column, Schema
from fedspan.estimators.validation import Validated
from fedspan.models.personal.predictor import Predictor
from fedspan.models.personal.shrunk.model import Shared
from fedspan.models.personal.shrunk.outcomes import Outcome


def encoder_for(schema: Schema) -> Encoder:
    return Encoder(schema, standardize_target=True)


def outcome_for(schema: Schema) -> Outcome:
    assert schema.target is not None
    return Outcome(len(schema.target.levels))


def numeric_features(encoder: Encoder) -> Array:
    """The places in X of the numbers that take more than two values."""
    names = {c.name for c in encoder.schema.columns if c.scale and c.form != "binary"}
    flags = set(encoder.optional_columns)
    places = (j for j, f in enumerate(encoder.features) if f.column in names and j not in flags)
    return np.fromiter(places, np.int64)


def column_labels(encoder: Encoder) -> tuple[list[str], Array]:
    """Return the columns' labels, and for each feature the number of its column.

    The intercept counts as a column, and so does each flag for missing values.
    """
    flags = set(encoder.optional_columns)
    keys = [(j in flags, feature.column) for j, feature in enumerate(encoder.features)]
    starts = np.array([j == 0 or key != keys[j - 1] for j, key in enumerate(keys)])
    features = [(j, encoder.features[j]) for j in np.flatnonzero(starts)]
    return [f.name if j in flags else f.column or f.name for j, f in features], starts.cumsum() - 1


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedPersonal(Validated):
    schema: Schema
    #: The fields of `Shared`, and the noise variance of the standardised target.
    mean: Array
    basis: Array
    intercept_spread: Array
    residual_spread: Array
    log_ridge: Array
    noise: float
    rank_scores: list[tuple[int, float]]
    comparison: Json
    site_scores: dict[str, dict[str, float]]
    #: The rows that `adapt` used, by site.
    adapted: dict[str, int]
    per_site: list[str]
    #: The baselines' β, if they were fitted on all rows.
    pooled_mean: Array | None = None
    alone_mean: Array | None = None
    #: Whether X had column names, and the value behind each class's label.
    named: bool = False
    classes: Json = None
    #: From `Uncertainty`, which older runs lack: the numbers' ranges, and the counts of errors.
    covered: Array | None = None
    errors: Array | None = None
    #: The shared part's degrees of freedom, as a share of the rows.
    freedom: float = 0.0
    #: A nonlinear model's `Predictor`. Then `mean` and `basis` are its best linear summary.
    model_coefficients: Array | None = None
    model_scales: Array | None = None
    model_basis: Array | None = None
    model_ramps: Array | None = None
    model_factors: Array | None = None
    model_noise_slope: Array | None = None
    model_head_terms: Array | None = None
    #: The linear summary of each term of its heads.
    summary: Array | None = None
    #: For each curve and interaction: its three columns, and its standard deviation over the rows.
    effects: Array | None = None

    @property
    def nonlinear(self) -> bool:
        return self.summary is not None

    @cached_property
    def predictor(self) -> Predictor:
        if self.nonlinear:
            return Predictor.from_arrays(vars(self), "model_")
        return Predictor.linear(self.shared)

    def baseline(self, model: str) -> Predictor | None:
        """For scoring, the model "pooled" or "alone" if it was fitted."""
        if (mean := self.pooled_mean if model == "pooled" else self.alone_mean) is None:
            return None
        return replace(self.predictor, coefficients=mean, head_terms=None)

    @cached_property
    def encoder(self) -> Encoder:
        return encoder_for(self.schema)

    @property
    def outcome(self) -> Outcome:
        return outcome_for(self.schema)

    @property
    def target(self) -> Column:
        assert self.schema.target is not None
        return self.schema.target

    @cached_property
    def shared(self) -> Shared:
        return Shared.from_arrays(vars(self))

    @property
    def unit(self) -> float:
        """What a spread of 1 amounts to, in the target's units or in log-odds."""
        return float(np.sqrt(self.noise) * (self.target.scale or 1.0))

    @property
    def population(self) -> tuple[Array, Array]:
        """The intercept and slopes of a site with no head, shaped as scikit-learn's are."""
        raw = self._in_own_units(self.shared.mean.T)
        return (raw[:, 0], raw[:, 1:]) if self.target.levels else (raw[0, 0], raw[0, 1:])

    @cached_property
    def directions(self) -> tuple[Array, Array]:
        """B as orthonormal rows over the standardised features, and the spread along each."""
        vectors, lengths, _ = np.linalg.svd(self.shared.basis, full_matrices=False)
        return oriented(vectors).T, lengths * self.unit

    @property
    def spreads(self) -> Array:
        """The standard deviation between sites of each standardised feature's coefficient."""
        if self.summary is None:
            variances = (self.shared.factors**2).sum(axis=1) + self.shared.residual_spread**2
        else:
            variances = (self.predictor.loadings(self.summary) ** 2).sum(axis=1)
        return np.asarray(np.sqrt(variances) * self.unit)

    def by_site(self, private: PrivateState) -> pd.DataFrame:
        features, outputs = self.shared.mean.shape
        offsets = private.values.get("personal", np.empty((0, outputs, features)))
        if self.summary is not None and len(offsets):
            offsets = offsets @ self.summary.T
        raw = self._in_own_units((self.shared.mean.T + offsets).reshape(-1, features))
        index = pd.Index(private.names[: len(offsets)], name="site")
        if outputs > 1:
            index = pd.MultiIndex.from_product([index, self.target.levels], names=["site", "class"])
        return pd.DataFrame(raw, index, self.encoder.feature_names)

    def _in_own_units(self, standardised: Array) -> Array:
        raw = standardised * (self.target.scale or 1.0) / self.encoder.scales
        raw[:, 0] += self.target.mean - raw @ self.encoder.centers
        return np.asarray(raw)
