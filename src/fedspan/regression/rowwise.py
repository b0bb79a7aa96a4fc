"""Models whose log-likelihood is a sum over rows, each through a few linear predictors.

Such a model gives each row's log-likelihood ℓ and its derivatives in the predictors ηₖ = Xβₖ. The
chain rule does the rest:

    scoreₖ = Xᵀ (w ∂ℓ/∂ηₖ),    informationₖₘ = Xᵀ diag(−w ∂²ℓ/∂ηₖ∂ηₘ) X
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.types import Array
from fedspan.regression.model import IMPOSSIBLE, Model, Separable
from fedspan.regression.rows import Rows


@dataclass(frozen=True)
class RowModel(Model):
    """The base of a regression model of your own, as a frozen dataclass.

    A subclass has `needs`, `wording`, `derivatives` and `predict`, and `predictors` if it has
    several. `FederatedGLM` takes the class as its `family`.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Exponential(RowModel):
        ...     needs = Positive
        ...     wording = Wording("Exponential regression", ratio="mean ratio", link="log")
        ...     def derivatives(self, predictors, y):
        ...         scaled = y[:, None] * np.exp(-predictors)
        ...         return -(predictors + scaled)[:, 0], scaled - 1, scaled[:, :, None]
        ...     def predict(self, predictors):
        ...         return np.exp(predictors[:, 0])
        >>> model = fedspan.FederatedGLM(Exponential).fit([[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> model.coef_table()["ratio"].round(3).tolist()
        [2.0, 3.0]
    """

    def terms(self, rows: Rows, theta: Array) -> "RowTerms":
        predictors = self.linear_predictors(rows, theta)
        values, slopes, curvatures = self.derivatives(predictors, rows.y)
        n, k = predictors.shape
        if (values.shape, slopes.shape, curvatures.shape) != ((n,), (n, k), (n, k, k)):
            raise SettingError(
                f"{type(self).__name__}.derivatives must give arrays of the shapes (rows,), "
                f"(rows, {k}) and (rows, {k}, {k})"
            )
        values, slopes, curvatures = where_possible(values, slopes, curvatures)
        weight = rows.weight
        return RowTerms(
            rows,
            self.designs(rows),
            weight * values,
            weight[:, None] * slopes,
            weight[:, None, None] * curvatures,
        )


@dataclass(frozen=True, eq=False)
class RowTerms(Separable):
    """The rows' weighted log-likelihoods, slopes and curvatures, and each predictor's design."""

    rows: Rows
    designs: Sequence[Array]
    values: Array
    slopes: Array
    curvatures: Array

    def log_likelihood(self) -> Array:
        return self.rows.total(self.values)

    def score(self) -> Array:
        parts = map(self.rows.cross, self.designs, self.slopes.T)
        return np.concatenate(list(parts), axis=-1)

    def information(self) -> Array:
        parts, designs = {}, self.designs
        for k, m in combinations_with_replacement(range(len(designs)), 2):
            curvature = self.curvatures[:, k, m]
            if k == m:
                parts[k, k] = self.rows.gram(designs[k], curvature)
            else:
                parts[k, m] = self.rows.cross(designs[k], curvature[:, None] * designs[m])
                parts[m, k] = parts[k, m].mT
        return np.block([[parts[k, m] for m in range(len(designs))] for k in range(len(designs))])

    def scores(self) -> Array:
        pairs = zip(self.designs, self.slopes.T, strict=True)
        return np.hstack([design * slope[:, None] for design, slope in pairs])

    def among(self, kept: Array) -> "RowTerms":
        return replace(self, curvatures=self.curvatures * kept[:, None, None])

    def mass(self) -> Array:
        return self.rows.total(np.abs(self.curvatures[:, 0, 0]))


def where_possible(values: Array, slopes: Array, curvatures: Array) -> tuple[Array, Array, Array]:
    """The derivatives, with each row that has no finite ones marked as `IMPOSSIBLE`."""
    if np.isfinite(values.sum() + slopes.sum() + curvatures.sum()):
        return values, slopes, curvatures
    every = np.column_stack(
        [part.reshape(len(values), -1) for part in (values, slopes, curvatures)]
    )
    possible = np.isfinite(every).all(axis=1)
    slopes, curvatures = (np.where(possible, part.T, 0).T for part in (slopes, curvatures))
    return np.where(possible, values, IMPOSSIBLE), slopes, curvatures
