"""Principal components of the sites' pooled rows."""

from fedspan.estimators.pca.model import FederatedPCA

__all__ = ["FederatedPCA"]
