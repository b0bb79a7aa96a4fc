"""Mixed models with the site as the group."""

from fedspan.estimators.mixed.estimator import FederatedMixed

__all__ = ["FederatedMixed"]
