"""A model for each site, on a shared representation."""

from fedspan.estimators.personal.classifier import PersonalizedClassifier
from fedspan.estimators.personal.regressor import PersonalizedRegressor

__all__ = ["PersonalizedClassifier", "PersonalizedRegressor"]
