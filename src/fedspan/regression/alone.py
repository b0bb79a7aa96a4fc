"""A model fitted at each site alone: to compare the sites, and to start the pooled fit from."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.convex.method import OBJECTIVE_ROUNDING
from fedspan.core.types import Array
from fedspan.regression.model import Model, Terms, blocks
from fedspan.regression.rows import Rows

#: A direction with less than this share of a site's information at the start is one that its rows
#: do not determine: its columns are collinear there, or predict its outcomes perfectly.
UNDETERMINED = 1e-10
#: The most that one step changes a scaled coefficient, where a flat likelihood suggests far more.
LONGEST_STEP = 5.0
MAX_STEPS = 100


@dataclass(frozen=True, eq=False)
class OwnFits:
    """Each site's parameters, as (sites, parameters), and its terms there."""

    theta: Array
    terms: Terms
    #: For each site, the least information of a direction that it determines.
    least: Array


def fit_alone(
    model: Model, rows: Rows, start: Array, prior_rows: float = 0.0, tolerance: float = 1e-18
) -> OwnFits:
    """Newton's method at every site at once. A site moves only where its own rows determine it.

    Args:
        rows: Rows that sum by site.
        prior_rows: Pull each site toward the start, as this many of its own rows would. The start
            is then a model of no effects, and each site first moves it by its mean offset.
        tolerance: Stop when a step would gain less than this share of the log-likelihood.
    """
    theta = np.tile(start, (len(rows.cohort), 1))
    if prior_rows:
        start = theta = theta + _against_offset(model, rows)
    terms = model.terms(rows, theta)
    information, scales = terms.information(), _scales(model, rows, prior_rows > 0)
    squares = scales[:, :, None] * scales[:, None, :]
    largest = np.linalg.eigvalsh(information / squares).max(axis=1, initial=0)
    least = UNDETERMINED * np.maximum(largest, terms.mass())[:, None]
    prior = information * (prior_rows / rows.cohort.sizes)[:, None, None]
    can_move = model.can_fit_alone(rows)

    def objective(terms: Terms, theta: Array) -> Array:
        pull = _times(prior, theta - start)
        return np.asarray(terms.log_likelihood() - np.vecdot(theta - start, pull) / 2)

    for _ in range(MAX_STEPS):
        score, before = terms.score() - _times(prior, theta - start), objective(terms, theta)
        step = _times(invert((information + prior) / squares, least)[0], score / scales)
        moving = can_move & (np.vecdot(step, score / scales) > tolerance * np.abs(before))
        if not moving.any():
            break
        if model.may_diverge:
            step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True) / LONGEST_STEP)
        step = np.where(moving[:, None], step / scales, 0)
        for _ in range(MAX_STEPS):
            terms = model.terms(rows, theta + step)
            worse = objective(terms, theta + step) < before - OBJECTIVE_ROUNDING * (1 + abs(before))
            if not worse.any():
                break
            step[worse] /= 2
        theta, information = theta + step, terms.information()
        if model.quadratic:
            break
    return OwnFits(theta, terms, least)


def invert(information: Array, least: Array) -> tuple[Array, Array]:
    """Each site's pseudo-inverse, and as columns the axes that it leaves undetermined."""
    values, axes = np.linalg.eigh(information)
    determined = np.abs(values) > least
    inverse = (axes * np.where(determined, 1 / np.abs(values), 0)[:, None]) @ axes.mT
    return inverse, axes * ~determined[:, None]


def _against_offset(model: Model, rows: Rows) -> Array:
    """(sites, parameters): the change of intercept or thresholds that cancels the mean offset."""
    parts = blocks(model.predictors, rows.X.shape[1])
    change = np.zeros((len(rows.cohort), parts[-1].stop))
    for predictor, part, design in zip(model.predictors, parts, model.designs(rows), strict=True):
        if predictor.threshold or not (predictor.constant or model.own_baseline):
            # Least squares on the first column, which is the intercept's if there is one.
            first = design[:, :1] * (1 if predictor.threshold else -1)
            weighted = rows.weight[:, None] * first
            squares = np.maximum(rows.total(weighted * first), 1e-300)
            change[:, part][:, :1] = rows.total(weighted * rows.offset[:, None]) / squares
    return change


def _times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(np.vecdot(matrices, vectors[:, None]))


def _scales(model: Model, rows: Rows, is_start: bool) -> Array:
    """(sites, parameters): each column's size. At the start they may not be standardised yet."""
    sizes = np.hstack([rows.total(design**2) for design in model.designs(rows)])
    if not is_start:
        return np.ones_like(sizes)
    return np.where(sizes > 0, np.sqrt(sizes / rows.cohort.sizes[:, None]), 1)
