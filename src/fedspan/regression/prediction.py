"""A fitted regression applied to new rows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, FedspanWarning
from fedspan.core.types import Array
from fedspan.data.columns import find_column
from fedspan.data.reading import RowNamer, row_number
from fedspan.estimators import inputs
from fedspan.regression.fit import Fit
from fedspan.regression.reader import total_offset


@dataclass(frozen=True)
class NewRows:
    """A table to predict from, and how messages name its rows and itself."""

    frame: pd.DataFrame
    describe_row: RowNamer = row_number
    where: str = "X"

    def offsets(self, fit: Fit, given: Mapping[str, Any]) -> dict[str, pd.Series]:
        """The offset and exposure: as given, or else from the columns that the fit used."""
        own = by_row(given, len(self.frame))
        for role in fit.roles.keys() & {"offset", "exposure"} - own.keys():
            own[role] = self.frame[find_column(self.frame.columns, fit.roles[role], self.where)]
        return own

    def encode(self, fit: Fit) -> tuple[Array, Array]:
        """The encoder's matrix, and the formula's offset: NaN for a row that lacks a value."""
        encoder, frame = fit.encoder, self.frame
        gaps = encoder.incomplete(frame, self.where)
        if not gaps.any():
            return self._encode(fit, frame, self.describe_row)
        message = f"{gaps.sum():,} of {len(frame):,} rows lack a value, and get no prediction"
        warnings.warn(message, FedspanWarning, stacklevel=5)
        rows = np.flatnonzero(~gaps)
        X, offset = np.zeros((len(frame), len(encoder.features))), np.full(len(frame), np.nan)
        X[rows], offset[rows] = self._encode(
            fit, frame.iloc[rows], lambda row: self.describe_row(int(rows[row]))
        )
        return X, offset

    def predictors(self, fit: Fit, offsets: Mapping[str, pd.Series]) -> tuple[Array, Array]:
        """(rows, predictors), with NaN for a row that lacks a value; and the encoder's matrix."""
        for role, column in offsets.items():
            if len(column) != len(self.frame):
                raise DataError(f"{role} has {len(column)} rows, but X has {len(self.frame)}")
        X, offset = self.encode(fit)
        offset = offset + total_offset(offsets, self.describe_row)
        return fit.layout.predict(X, fit.coefficients, fit.at_centre, offset), X

    def _encode(self, fit: Fit, frame: pd.DataFrame, describe_row: RowNamer) -> tuple[Array, Array]:
        with warnings.catch_warnings():
            # The gaps that remain decide no term.
            warnings.filterwarnings("ignore", "there are missing cells", FedspanWarning)
            own = frame, describe_row, self.where
            return fit.encoder.transform(*own), fit.encoder.offset(*own)


def by_row(given: Mapping[str, Any], n_rows: int) -> dict[str, Any]:
    """The given values that are not None. One number as an offset or exposure is every row's."""
    own = {role: values for role, values in given.items() if values is not None}
    for role in own.keys() & {"offset", "exposure"}:
        values = np.full(n_rows, own[role]) if np.isscalar(own[role]) else own[role]
        own[role] = inputs.as_series(values, role)
    return own
