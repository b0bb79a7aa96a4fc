"""A fitted personalised model in the terms that users read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fedspan.algorithms.personal.shrunk.model import Shared
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data.encoding import Encoder
from fedspan.data.schema import Column, Schema
from fedspan.estimators.personal.training import encoder_for


@dataclass(frozen=True)
class Coefficients:
    encoder: Encoder
    target: Column
    shared: Shared
    noise: float

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        schema = Schema.from_json(record.facts["schema"])
        assert schema.target is not None
        shared = Shared.from_arrays(record.shared)
        return cls(encoder_for(schema), schema.target, shared, record.facts["noise"])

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
