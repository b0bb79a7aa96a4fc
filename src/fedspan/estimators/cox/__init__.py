"""Cox regression with a baseline hazard for each site."""

from fedspan.estimators.cox.estimator import FederatedCox

__all__ = ["FederatedCox"]
