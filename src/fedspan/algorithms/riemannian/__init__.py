"""Minimise the sum of the sites' costs over a manifold."""

from fedspan.algorithms.riemannian.gradient_check import check_gradient
from fedspan.algorithms.riemannian.kpca import KPCA
from fedspan.algorithms.riemannian.manifolds import (
    CustomManifold,
    Manifold,
    Oblique,
    Sphere,
    Stiefel,
)
from fedspan.algorithms.riemannian.objective import CustomObjective, Objective
from fedspan.algorithms.riemannian.projected import ProjectedGradient
from fedspan.algorithms.riemannian.rfedavg import RFedAvg
from fedspan.algorithms.riemannian.rfedprox import RFedProx
from fedspan.algorithms.riemannian.rfedsvrg import RFedSVRG

__all__ = [
    "KPCA",
    "CustomManifold",
    "CustomObjective",
    "Manifold",
    "Objective",
    "Oblique",
    "ProjectedGradient",
    "RFedAvg",
    "RFedProx",
    "RFedSVRG",
    "Sphere",
    "Stiefel",
    "check_gradient",
]
