"""A fitted personalised model in the terms that users read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedspan.algorithms.personal.shrunk.model import Shared
from fedspan.algorithms.personal.shrunk.outcomes import Outcome
from fedspan.core.private import PrivateState
from fedspan.core.types import Array, Json
from fedspan.data.encoding import Encoder
from fedspan.data.schema import Column, Schema
from fedspan.estimators.results import Fitted


def encoder_for(schema: Schema) -> Encoder:
    return Encoder(schema, standardize_target=True)


def outcome_for(schema: Schema) -> Outcome:
    assert schema.target is not None
    return Outcome(len(schema.target.levels))


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedPersonal(Fitted):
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
        """A spread of 1, in the target's units or in log-odds."""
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
        largest = vectors[np.abs(vectors).argmax(axis=0), np.arange(len(lengths))]
        return (vectors * np.sign(largest)).T, lengths * self.unit

    @property
    def spreads(self) -> Array:
        """The standard deviation between sites of each standardised feature's coefficient."""
        variances = (self.shared.factors**2).sum(axis=1) + self.shared.residual_spread**2
        return np.asarray(np.sqrt(variances) * self.unit)

    def by_site(self, private: PrivateState) -> pd.DataFrame:
        features, outputs = self.shared.mean.shape
        offsets = private.values.get("personal", np.empty((0, outputs, features)))
        raw = self._in_own_units((self.shared.mean.T + offsets).reshape(-1, features))
        index = pd.Index(private.names[: len(offsets)], name="site")
        if outputs > 1:
            index = pd.MultiIndex.from_product([index, self.target.levels], names=["site", "class"])
        return pd.DataFrame(raw, index, self.encoder.feature_names)

    def _in_own_units(self, standardised: Array) -> Array:
        raw = standardised * (self.target.scale or 1.0) / self.encoder.scales
        raw[:, 0] += self.target.mean - raw @ self.encoder.centers
        return np.asarray(raw)
