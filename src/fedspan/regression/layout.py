"""A model's parameters: their names, and their values in the columns' own units.

Sites fit columns that are centred and scaled. A coefficient in a column's own units is the fitted
one over the scale, and the centres move into the intercept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedspan.core.types import Array
from fedspan.data.formula import FormulaEncoder
from fedspan.regression.model import Predictor, blocks


@dataclass(frozen=True, eq=False)
class Layout:
    """The parameters of these predictors, each of which is a constant or has every column."""

    predictors: Sequence[Predictor]
    encoder: FormulaEncoder

    @cached_property
    def blocks(self) -> list[slice]:
        return blocks(self.predictors, len(self.encoder.features))

    @property
    def with_terms(self) -> list[tuple[Predictor, slice]]:
        """The predictors that are not constants, each with the place of its parameters."""
        pairs = zip(self.predictors, self.blocks, strict=True)
        return [(predictor, block) for predictor, block in pairs if not predictor.constant]

    @cached_property
    def names(self) -> list[str]:
        names = []
        for predictor in self.predictors:
            if predictor.constant:
                names.append(predictor.name)
            else:
                prefix = f"{predictor.name}:" if predictor.name else ""
                names += [prefix + column for column in self.encoder.feature_names]
        return names

    @cached_property
    def terms(self) -> dict[str, list[int]]:
        """By term, the positions of its coefficients in all the predictors."""
        starts = [block.start for _, block in self.with_terms]
        return {
            term: [start + place for start in starts for place in places]
            for term, places in self.encoder.terms.items()
        }

    @cached_property
    def slopes(self) -> Array:
        """A mask of the parameters that are effects of terms, and not intercepts or constants."""
        return self.spread([feature.column is not None for feature in self.encoder.features], False)

    def spread(self, per_column: Sequence[object] | Array, constant: object) -> Array:
        """One value for each parameter: its column's, or `constant`."""
        parts = [[constant] if each.constant else per_column for each in self.predictors]
        return np.concatenate([np.asarray(part, type(constant)) for part in parts])

    def uncentred(self, centred: Array, centers: Array) -> Array:
        """Parameters, along the first axis, for columns that are larger by `centers`."""
        moved = centred.copy()
        for _, block in self.with_terms:
            if self.encoder.intercept:
                moved[block.start] -= centers @ centred[block]
        for predictor, block in zip(self.predictors, self.blocks, strict=True):
            if predictor.threshold:
                moved[block] += centers @ centred[self.with_terms[0][1]]
        return moved

    def at_centre(self, centred: Array) -> Array:
        """Each predictor's value for a row at the columns' centres."""
        pairs = zip(self.predictors, self.blocks, strict=True)
        has_level = self.encoder.intercept
        return np.array([centred[b.start] if p.constant or has_level else 0.0 for p, b in pairs])

    def predict(self, X: Array, coefficients: Array, at_centre: Array, offset: Array) -> Array:
        """(rows, predictors) for rows that the encoder has made. No digit is lost to a centre."""
        first, values = int(self.encoder.intercept), np.tile(at_centre, (len(X), 1))
        for own, predictor, block in zip(values.T, self.predictors, self.blocks, strict=True):
            if not predictor.constant:
                own += X[:, first:] @ (coefficients[block] * self.encoder.scales)[first:] + offset
        return values
