"""Multinomial logistic regression, as R's `nnet::multinom` fits it.

Each class j but the first has a predictor ηⱼ = xᵀβⱼ, the log odds of that class against the first:

    pⱼ = exp ηⱼ / (1 + Σₖ exp ηₖ),    ∂ℓ/∂ηⱼ = [y = j] − pⱼ,    −∂²ℓ/∂ηⱼ∂ηₖ = pⱼ([j = k] − pₖ)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from typing import ClassVar

import numpy as np
import scipy

from fedspan.core.types import Array
from fedspan.models.glm.classes import ClassModel
from fedspan.regression.model import Predictor, Wording
from fedspan.regression.outcomes import Classes


@dataclass(frozen=True)
class Multinomial(ClassModel):
    """The log odds of each class against the first."""

    link: str = "logit"

    needs = Classes
    links: ClassVar = {"logit": "odds ratio"}
    # One offset cannot say how it would move each of several classes.
    roles = ("weight", "cluster")

    @property
    def wording(self) -> Wording:
        remark = (
            "A coefficient 'class:term' compares the odds of that class against the class "
            f"{self.outcome.classes[0]!r}."
        )
        return Wording("Multinomial regression", self.links[self.link], self.link, remark)

    @property
    def predictors(self) -> Sequence[Predictor]:
        classes, counts = self.outcome.classes, self.outcome.counts
        return [
            Predictor(name, start=log(count / counts[0]))
            for name, count in zip(classes[1:], counts[1:], strict=True)
        ]

    def derivatives(self, predictors: Array, y: Array) -> tuple[Array, Array, Array]:
        logs = _log_probabilities(predictors)
        shares, rest = np.exp(logs[:, 1:]), -np.expm1(logs[:, 1:])
        is_own = y[:, None] == np.arange(1, logs.shape[1])
        curvatures = -shares[:, :, None] * shares[:, None, :]
        np.einsum("ijj->ij", curvatures)[:] = shares * rest
        return logs[np.arange(len(y)), y], np.where(is_own, rest, -shares), curvatures

    def predict(self, predictors: Array) -> Array:
        return np.asarray(np.exp(_log_probabilities(predictors)))


def _log_probabilities(predictors: Array) -> Array:
    with_first = np.column_stack([np.zeros(len(predictors)), predictors])
    return (
        np.asarray(scipy.special.log_softmax(with_first, axis=1)) if len(predictors) else with_first
    )
