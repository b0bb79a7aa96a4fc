"""Finding a basis in which the columns are well conditioned, and the columns that add nothing.

One Gram matrix squares the condition number. Where that costs digits, the sites apply its
shifted Cholesky factor and send the Gram matrix again (Fukaya et al. 2020), which resolves
anything that a QR factorisation of the pooled rows would.
"""

from dataclasses import replace

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.regression.collinear import independent, partners
from fedspan.regression.leverage import in_new_columns
from fedspan.regression.model import blocks
from fedspan.regression.start import Problem, begin, in_new_basis

#: A Gram matrix with this condition number still gives standard errors to ten digits.
MAX_GRAM_CONDITION = 1e6
#: The relative error of a cell that was computed in double precision, or written with 15 digits.
CELL_ROUNDING = 1e-14
MAX_PASSES = 8


def conditioned(problem: Problem) -> Problem:
    """The problem without its collinear columns, and in a well-conditioned basis of the others."""
    gram, mass = _gram(problem), float(problem.first["mass"])
    exact = problem.model.exact_information
    kept = np.ones(len(gram), bool) if exact else independent(gram, mass)
    while True:
        chosen = problem if kept.all() else _rebased(problem, np.eye(len(kept))[:, kept])
        if not (exact and kept.any()):
            break
        chosen, redundant = _refine(chosen)
        if not redundant.any():
            break
        kept[np.flatnonzero(kept)[redundant]] = False
    problem.federation.prepare(chosen.reader)
    number = _condition_number(chosen, gram, kept) if kept.any() else 1.0
    return replace(chosen, collinear=partners(gram, kept, mass), condition_number=number)


def _refine(problem: Problem) -> tuple[Problem, Array]:
    """Whiten until the Gram matrix is well conditioned, or some columns turn out redundant."""
    for _ in range(MAX_PASSES):
        gram, noise = _gram(problem), _rounding(problem)
        redundant = np.sqrt(gram.diagonal().clip(0)) <= np.abs(noise).sum(axis=0)
        if redundant.any():
            return problem, redundant
        settled = _gram_condition(gram) <= MAX_GRAM_CONDITION
        if settled and not problem.reader.precise:
            return problem, redundant
        change, redundant = _orthonormalise(gram, noise)
        if redundant.any():
            return problem, redundant
        # Rounding moves this basis by far more than the digits that it is there to save.
        change = problem.federation.settled({"basis": change})["basis"]
        problem = _rebased(problem, change, precise=True)
        if settled:
            return problem, redundant
        problem = begin(problem.federation, problem.reader, problem.errors)
    raise DataError("the columns are too nearly collinear to tell apart: leave some out")


def _gram(problem: Problem) -> Array:
    """The first information about one predictor's coefficients: a weighted Gram matrix of X."""
    predictors = problem.model.predictors
    pairs = zip(predictors, blocks(predictors, problem.reader.width), strict=True)
    block = next(block for predictor, block in pairs if not predictor.constant)
    return np.asarray(problem.first["information"][block, block])


def _rebased(problem: Problem, change: Array, precise: bool = False) -> Problem:
    """The problem whose X is this one's times a matrix. It costs no exchange."""
    from scipy.linalg import block_diag

    whole = block_diag(*(1.0 if each.constant else change for each in problem.model.predictors))
    reader = replace(problem.reader.rebased(change), precise=precise)
    first = in_new_basis(problem.first, whole)
    if "products" in first:
        first["products"] = in_new_columns(first["products"], change)
    return replace(problem, reader=reader, first=first)


def _rounding(problem: Problem) -> Array:
    """(features, columns): how much of each prepared column may be one feature's rounding."""
    encoder, basis = problem.reader.encoder, problem.reader.basis
    sizes = [1.0] * encoder.intercept + [np.hypot(*moments) for moments in encoder.moments]
    noise = CELL_ROUNDING * np.sqrt(problem.first["mass"]) * np.array(sizes) / encoder.scales
    return np.diag(noise) if basis is None else noise[:, None] * basis


def _orthonormalise(gram: Array, noise: Array) -> tuple[Array, Array]:
    """The inverse of a shifted Cholesky factor, skipping columns that only rounding sets apart."""
    width = len(gram)
    shift = 1e-14 * max(10, width)
    change, redundant = np.zeros((width, width)), np.zeros(width, bool)
    for j in range(width):
        overlaps = gram[j, :j] @ change[:j, :j]
        column = np.append(-change[:j, :j] @ overlaps, 1)
        length = np.sqrt(max(gram[j, j] - overlaps @ overlaps, 0) + shift * gram[j, j])
        redundant[j] = length <= np.abs(noise[:, : j + 1] @ column).sum()
        if not redundant[j]:
            change[: j + 1, j] = column / length
    return change, redundant


def _gram_condition(gram: Array) -> float:
    lengths = np.sqrt(gram.diagonal())
    eigenvalues = np.linalg.eigvalsh(gram / np.outer(lengths, lengths))
    return float(eigenvalues[-1] / eigenvalues[0]) if eigenvalues[0] > 0 else np.inf


def _condition_number(chosen: Problem, first_gram: Array, kept: Array) -> float:
    """The condition number of the kept columns, each scaled to length 1."""
    if not chosen.reader.precise:
        return float(np.sqrt(_gram_condition(_gram(chosen))))
    assert chosen.reader.basis is not None
    lengths = np.sqrt(first_gram.diagonal()[kept])
    return float(np.linalg.cond(lengths[:, None] * chosen.reader.basis[kept]))
