"""Principal components and matrix completion, from sums."""

from fedspan.algorithms.lowrank.covariance import SummedCovariance
from fedspan.algorithms.lowrank.krylov import BlockKrylov

__all__ = ["BlockKrylov", "SummedCovariance"]
