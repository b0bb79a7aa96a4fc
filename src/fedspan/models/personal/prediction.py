"""Scores and intervals for new rows."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.core.errors import FedspanWarning, SettingError, listed
from fedspan.core.private import PrivateState
from fedspan.core.types import Array
from fedspan.models.personal.predictor import Predictor, pieces
from fedspan.models.personal.result import FittedPersonal, numeric_features
from fedspan.models.personal.uncertainty import error_quantile

#: A value is far outside a column's range if it lies past an end by this share of the width.
FAR = 0.5


@dataclass(frozen=True)
class Heads:
    """One private array, and each row's entry in it."""

    values: Array | None
    entries: Array
    #: The rows whose site has an entry.
    known: Array

    @classmethod
    def find(cls, private: PrivateState, name: str, codes: Array, sites: list[str]) -> Self:
        entries = np.array([*(private.index.get(site, -1) for site in sites), -1])[codes]
        if name not in private.values:
            return cls(None, entries, np.zeros(len(codes), bool))
        return cls(private.values[name], entries, (entries >= 0) & private.written[name][entries])

    def scores(self, predictor: Predictor, X: Array) -> Array:
        scores = np.empty((len(X), predictor.coefficients.shape[1]))
        for rows in pieces(X):
            scores[rows], Z = predictor.split(predictor.features(X[rows]))
            if self.values is not None:
                own = np.einsum("rd,rcd->rc", Z, self.values[self.entries[rows]])
                scores[rows] += own * self.known[rows, None]
        return scores


def interval_margins(
    fitted: FittedPersonal, X: Array, own: Heads, sites: int, level: float
) -> Array:
    """Half of each interval's width, in the target's units."""
    if fitted.errors is None:
        raise SettingError("this run was fitted before intervals were measured: fit it again")
    # A new site also has the error in the mean and the spread, which few sites tell poorly.
    margins = np.tile([(sites + 1) / max(sites - 1, 1), 1], (len(X), 1))
    if own.values is not None:
        margins[own.known] = own.values[own.entries[own.known]]
    share, scale = margins.T
    predictor, variances = fitted.predictor, np.empty(len(X))
    for rows in pieces(X):
        scores, Z = predictor.split(predictor.features(X[rows]))
        prior = (predictor.loadings(Z) ** 2).sum(axis=1)
        variances[rows] = predictor.noise_scales(scores)[:, 0] ** 2 + share[rows] * prior
    # The errors were measured on rows that the shared part had seen.
    size = error_quantile(fitted.errors, level) / max(1 - fitted.freedom, 0.02)
    return np.asarray(size * scale * fitted.unit * np.sqrt(variances))


def warn_if_far_outside(fitted: FittedPersonal, X: Array) -> None:
    if fitted.covered is None:
        return
    places, (low, high) = numeric_features(fitted.encoder), fitted.covered
    values, margin = X[:, places], FAR * (high - low)
    if (far := (values < low - margin) | (values > high + margin)).any():
        names = [fitted.encoder.features[place].name for place in places[far.any(axis=0)]]
        effect = "holds its curves level" if fitted.nonlinear else "extends its straight lines"
        warnings.warn(
            f"{far.any(axis=1).sum():,} of {len(X):,} rows lie far outside the training range of "
            f"{listed(names)}; the model {effect} there, and may be far off",
            FedspanWarning,
            stacklevel=5,
        )
