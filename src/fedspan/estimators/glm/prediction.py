"""A fitted GLM applied to new rows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedspan.algorithms.convex.families import Family
from fedspan.algorithms.glm.negbin import NegativeBinomial
from fedspan.core.errors import DataError, FedspanWarning, SettingError, listed
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.encoding import Encoder
from fedspan.data.formula import FormulaEncoder
from fedspan.data.formula.gaps import lacks_outcome
from fedspan.data.grouping import site_codes
from fedspan.data.reading import RowNamer, named_columns, row_number
from fedspan.estimators.glm.response import Response, total_offset, weights
from fedspan.estimators.glm.result import FittedGLM, centred_effects
from fedspan.estimators.glm.settings import FAMILIES, GLMSettings


@dataclass(frozen=True)
class Predictor:
    record: RunRecord
    fit: FittedGLM
    settings: GLMSettings
    encoder: Encoder | FormulaEncoder

    @property
    def family(self) -> Family:
        if self.fit.negbin_alpha is not None:
            return NegativeBinomial(alpha=self.fit.negbin_alpha)
        return FAMILIES[self.settings.family]()

    @property
    def classes(self) -> Array:
        """A binomial model's two outcomes, as numbers or booleans if that is what they spell."""
        labels = list(self.fit.classes or ("0", "1"))
        if set(labels) == {"False", "True"}:
            return np.array([label == "True" for label in labels])
        values, words = cells.numbers(pd.Series(labels, dtype=object))
        if words.any():
            return np.array(labels, dtype=object)
        return values.astype(int) if (values % 1 == 0).all() else values

    @property
    def class_order(self) -> Array:
        """The order of `classes_`: sorted, but no before yes if no event was chosen.

        scikit-learn's metrics assume that the classes are sorted.
        """
        chosen = self.settings.positive is not None or self.fit.ordered_classes
        return np.argsort(self.classes) if chosen else np.arange(2)

    def probabilities(self, predictor: Array) -> Array:
        first, second = self.classes[self.class_order].tolist()
        if first > second:
            warnings.warn(
                f"the columns are for {first!r} and {second!r}, but scikit-learn's metrics take "
                f"them in sorted order: to get that order, fit with positive={second!r}",
                FedspanWarning,
                stacklevel=3,
            )
        return self.family.mean(np.column_stack([-predictor, predictor])[:, self.class_order])

    def linear(
        self,
        frame: pd.DataFrame,
        sites: Any,
        extras: Mapping[str, pd.Series],
        describe_row: RowNamer,
        where: str,
    ) -> Array:
        """The linear predictor; NaN, as in R, for a row that lacks a value."""
        for role, column in extras.items():
            if len(column) != len(frame):
                raise DataError(f"{role} has {len(column)} rows, but X has {len(frame)}")
        if "exposure" in extras and self.family.link_name != "log":
            raise SettingError("an exposure needs a log link, which this model does not have")
        encoder, first = self.encoder, int(self.encoder.intercept)
        slopes = (self.fit.coefficients * encoder.scales)[first:]
        with warnings.catch_warnings():
            # What the encoder fills in is discarded below.
            warnings.filterwarnings("ignore", "there are missing cells", FedspanWarning)
            predictor = encoder.transform(frame, describe_row, where)[:, first:] @ slopes
            if formula := self.fit.formula_encoder:
                predictor += formula.offset(frame, describe_row, where)
        predictor += self._baselines(sites, len(frame)) + total_offset(extras, describe_row)
        if formula:
            predictor[formula.incomplete(frame, where)] = np.nan
        else:
            for _, column in named_columns(frame, encoder.schema.names, where).items():
                predictor[cells.is_missing(column)] = np.nan
        if gaps := np.count_nonzero(np.isnan(predictor)):
            message = f"{gaps:,} of {len(frame):,} rows lack a value, and get no prediction"
            warnings.warn(message, FedspanWarning, stacklevel=4)
        return np.asarray(predictor)

    def explained(self, predictor: Array, y: pd.Series, weight: pd.Series | None) -> float:
        """1 − deviance / the deviance of the weighted mean."""
        for name, column in (("y", y), ("sample_weight", weight)):
            if column is not None and len(column) != len(predictor):
                raise DataError(f"{name} has {len(column)} rows, but X has {len(predictor)}")
        w = np.ones(len(y)) if weight is None else weights(weight, row_number)
        fit, formula = self.fit, self.fit.formula_encoder
        lacking = lacks_outcome(formula.formula, y) if formula else cells.is_missing(y)
        used = np.flatnonzero(~np.isnan(predictor) & ~lacking & (w > 0))
        if not len(used):
            raise DataError("there is no complete row to score")
        response = Response.of(self.settings.family, fit.target, not fit.classes, fit.classes)
        outcomes = response.read(y.iloc[used], lambda r: row_number(used[r]), formula)
        w = w[used]
        with np.errstate(all="ignore"):
            null = self.family.link(np.full(len(used), np.average(outcomes, weights=w)))
            fitted, baseline = (
                w @ self.family.terms(np.nan_to_num(eta, posinf=1e300, neginf=-1e300), outcomes)[0]
                for eta in (predictor[used], null)
            )
        return float(1 - fitted / baseline) if baseline > 0 else float(fitted == 0)

    def _baselines(self, sites: Any, n_rows: int) -> Array:
        record, baseline = self.record, self.fit.baseline
        if not self.settings.site_effects:
            return baseline
        if sites is None and (sites := record.default_site()) is None:
            raise SettingError(
                "this model has site effects: say which site each row is from, with sites= "
                "(--site or --site-name on the command line)"
            )
        codes, names = site_codes(sites, n_rows, record.private.index)
        known = dict(
            zip(record.private.names, centred_effects(record, self.fit.shift), strict=True)
        )
        effects = np.array([*(known.get(name, np.nan) for name in names), np.nan])
        if unknown := [names[k] for k in np.flatnonzero(np.isnan(effects[:-1]))]:
            message = f"this model holds no effect for {listed(unknown)}: using the sites' average"
            warnings.warn(message, FedspanWarning, stacklevel=5)
        effects[:-1][np.isnan(effects[:-1])] = baseline
        return np.asarray(effects[codes])
