"""What a GLM's predictions need beside its linear predictor: site effects, classes, and D²."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, FedspanWarning, SettingError, listed
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.formula.gaps import lacks_outcome
from fedspan.data.grouping import site_codes
from fedspan.data.reading import row_number, weights
from fedspan.models.glm.fit import GLMFit
from fedspan.models.glm.model import GLM
from fedspan.regression.links import LINKS
from fedspan.regression.outcomes import Classes
from fedspan.regression.reader import RowReader

_PADDED = re.compile(r"0\d")


def with_site_effects(fit: GLMFit, record: RunRecord, predictors: Array, sites: Any) -> Array:
    """The predictors at each row's own site, where they were at the sites' average."""
    if not fit.site_effects:
        return predictors
    if sites is None and (sites := record.default_site()) is None:
        raise SettingError(
            "this model has site effects: say which site each row is from, with sites= "
            "(--site or --site-name on the command line)"
        )
    codes, names = site_codes(sites, len(predictors), record.private.index)
    known = dict(zip(record.private.names, fit.centred_effects(record.private), strict=True))
    shifts = np.array([known.get(name, np.nan) for name in names]) - fit.at_centre
    if unknown := [names[place] for place in np.flatnonzero(np.isnan(shifts))]:
        message = f"this model holds no effect for {listed(unknown)}: using the sites' average"
        warnings.warn(message, FedspanWarning, stacklevel=4)
    # A row with no site has the code −1, and gets no prediction.
    shifts = np.append(np.where(np.isnan(shifts), 0, shifts), np.nan)
    return np.asarray(predictors + shifts[codes, None])


def class_labels(fit: GLMFit) -> Array:
    """The outcome's classes, as numbers or booleans if that is what they spell."""
    labels = list(fit.classes or ("0", "1"))
    if set(labels) == {"False", "True"}:
        return np.array([label == "True" for label in labels])
    values, words = cells.numbers(pd.Series(labels, dtype=object))
    # Codes such as 01 stay text, and so stay apart from 1.
    if words.any() or len(set(values)) < len(labels) or any(map(_PADDED.match, labels)):
        return np.array(labels, dtype=object)
    return values.astype(int) if (values % 1 == 0).all() else values


def likeliest(fit: GLMFit, probabilities: Array) -> Array:
    """Each row's most probable class, or None for a row that has no probabilities."""
    labels = class_labels(fit)[np.nan_to_num(probabilities).argmax(axis=1)]
    lacking = np.isnan(probabilities).any(axis=1)
    if lacking.any():
        labels = labels.astype(object)
        labels[lacking] = None
    return np.asarray(labels)


def both_probabilities(model: GLM, predictor: Array) -> Array:
    """A binomial model's probabilities of 0 and of 1, each with all its digits."""
    with np.errstate(all="ignore"):
        risk, rest = model.loss.mean(predictor), np.exp(LINKS[model.link_name].log_rest(predictor))
    # The log and identity links can give a new row a risk above 1, as they do in R.
    return np.column_stack([np.where(risk > 1, 1 - risk, rest), risk])


def explained(
    reader: RowReader, predictors: Array, y: pd.Series, weight: pd.Series | None
) -> float:
    """1 − deviance / the deviance of a model with no terms."""
    for name, column in (("y", y), ("sample_weight", weight)):
        if column is not None and len(column) != len(predictors):
            raise DataError(f"{name} has {len(column)} rows, but X has {len(predictors)}")
    w = np.ones(len(y)) if weight is None else weights(weight, row_number)
    lacking = lacks_outcome(reader.encoder.formula, y) | np.isnan(predictors).any(axis=1)
    if not len(used := np.flatnonzero(~lacking & (w > 0))):
        raise DataError("there is no complete row to score")
    outcomes = reader.read_outcome(y.iloc[used], lambda row: row_number(used[row]))
    model, w = reader.model, w[used]
    with np.errstate(all="ignore"):
        if isinstance(model, GLM):
            null = model.loss.link(np.full(len(used), np.average(outcomes, weights=w)))
            finite = (
                np.nan_to_num(e, posinf=1e300, neginf=-1e300) for e in (predictors[used, 0], null)
            )
            fitted, baseline = (w @ model.loss.terms(eta, outcomes)[0] for eta in finite)
        elif isinstance(model.outcome, Classes):
            own = model.predict(predictors[used])[np.arange(len(used)), outcomes]
            shares = np.bincount(outcomes, w)[outcomes] / w.sum()
            fitted, baseline = -w @ np.log(own), -w @ np.log(shares)
        else:
            raise SettingError("a model of your own has no deviance to score: use a metric")
    return float(1 - fitted / baseline) if baseline > 0 else float(fitted == 0)
