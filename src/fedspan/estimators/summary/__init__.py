"""A descriptive table of the pooled rows."""

from fedspan.estimators.summary.model import FederatedSummary

__all__ = ["FederatedSummary"]
