"""What the estimators in `models` share: their base class, inputs, stored results and registry."""

from fedspan.estimators.registry import MODELS

#: The module of each of fedspan's own estimators.
ESTIMATORS = {name: model.module for name, model in MODELS.items()}
