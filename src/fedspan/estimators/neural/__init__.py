"""Any torch module, trained over many sites."""

import fedspan.neural  # noqa: F401  (first, for its advice if torch is missing)
from fedspan.estimators.neural.tasks import NeuralClassifier, NeuralRegressor

__all__ = ["NeuralClassifier", "NeuralRegressor"]
