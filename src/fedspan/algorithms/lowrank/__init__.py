"""Principal components and matrix completion, from sums."""

from fedspan.algorithms.lowrank.als import AlternatingLeastSquares
from fedspan.algorithms.lowrank.covariance import SummedCovariance
from fedspan.algorithms.lowrank.factors import FactorModel
from fedspan.algorithms.lowrank.krylov import BlockKrylov
from fedspan.algorithms.lowrank.masked import MaskedLeastSquares
from fedspan.algorithms.lowrank.projected import ProjectedCompletion

__all__ = [
    "AlternatingLeastSquares",
    "BlockKrylov",
    "FactorModel",
    "MaskedLeastSquares",
    "ProjectedCompletion",
    "SummedCovariance",
]
