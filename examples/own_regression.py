"""A regression model from outside fedspan: Weibull regression of a time that is never censored."""

from dataclasses import dataclass

import numpy as np

from fedspan.regression import Positive, Predictor, RowModel, Wording


@dataclass(frozen=True)
class Weibull(RowModel):
    """With the scale exp(η), the shape k and z = k (log y − η), ℓ = log k + z − exp z − log y."""

    needs = Positive
    wording = Wording("Weibull regression", ratio="time ratio", link="log")

    @property
    def predictors(self):
        return [
            Predictor(start=np.log(self.outcome.average)),
            Predictor("log shape", constant=True),
        ]

    def derivatives(self, predictors, y):
        eta, log_k = predictors.T
        k = np.exp(log_k)
        z = k * (np.log(y) - eta)
        e = np.exp(z)
        slopes = [k * (e - 1), 1 + z - z * e]
        mixed = k * (1 - e - z * e)
        curvatures = [[k**2 * e, mixed], [mixed, z * (e + z * e - 1)]]
        return log_k + z - e - np.log(y), np.transpose(slopes), np.transpose(curvatures)

    def predict(self, predictors):
        """The median."""
        return np.exp(predictors[:, 0]) * np.log(2) ** np.exp(-predictors[:, 1])
