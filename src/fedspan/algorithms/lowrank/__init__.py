"""Principal components and matrix completion, from sums: the estimators' own solvers."""

from fedspan.algorithms.lowrank.masked import MaskedLeastSquares

__all__ = ["MaskedLeastSquares"]
