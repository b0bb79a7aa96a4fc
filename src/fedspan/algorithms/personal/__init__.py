"""Linear FedRep and its baselines, on sites whose rows hold "X" and "y"."""

from fedspan.algorithms.personal.fedavg import FedAvg
from fedspan.algorithms.personal.fedrep import FedRep
from fedspan.algorithms.personal.gd_gd import GDGD
from fedspan.algorithms.personal.local import Local
from fedspan.algorithms.subspace import principal_angle_distance

__all__ = ["GDGD", "FedAvg", "FedRep", "Local", "principal_angle_distance"]
