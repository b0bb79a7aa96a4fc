"""The scikit-learn surface: prepare, choose settings, run an algorithm, expose the result."""

from fedspan.estimators.registry import MODELS

#: The module of each of fedspan's own estimators.
ESTIMATORS = {name: model.module for name, model in MODELS.items()}
