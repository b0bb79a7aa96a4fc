"""Methods that minimise F(x) = Σⱼ fⱼ(x), a sum of the sites' smooth convex losses.

Each starts at zero, or at `run(..., start={"x": x})`. After a round, `state["x"]` is the next
iterate, while `objective` and `residual` describe the one that the round sent to the sites.
"""

from fedspan.algorithms.convex.accelerated import AcceleratedFedSplit
from fedspan.algorithms.convex.fedgd import FedGD
from fedspan.algorithms.convex.fedprox import FedProx
from fedspan.algorithms.convex.fedsplit import FedSplit, curvature_bounds, paper_step
from fedspan.algorithms.convex.gradient_check import check_gradient
from fedspan.algorithms.convex.losses import ConvexLoss, LeastSquares, LinearLoss, Logistic
from fedspan.algorithms.convex.newton import FederatedNewton
from fedspan.algorithms.convex.penalty import ElasticNet
from fedspan.algorithms.convex.proximal import ExactProx, GradientProx

__all__ = [
    "AcceleratedFedSplit",
    "ConvexLoss",
    "ElasticNet",
    "ExactProx",
    "FedGD",
    "FedProx",
    "FedSplit",
    "FederatedNewton",
    "GradientProx",
    "LeastSquares",
    "LinearLoss",
    "Logistic",
    "check_gradient",
    "curvature_bounds",
    "paper_step",
]
