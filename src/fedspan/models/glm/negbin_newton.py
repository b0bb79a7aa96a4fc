"""Newton's method for a negative binomial's coefficients and dispersion together."""

from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays
from fedspan.models.glm.model import GLM
from fedspan.regression.newton import Newton, Solution, Step
from fedspan.regression.start import Problem

#: The most that one step changes the logarithm of a typical row's variance.
MAX_LOG_STEP = 4.0


@dataclass(frozen=True, eq=False)
class NegativeBinomialNewton(Newton):
    """Maximises ℓ over β and α together, with α at least 0. The state's last unknown is α.

    −ℓ is not convex in α. But a row's variance is proportional to v = α + 1/μ, so the step fits
    the curve a·log v + b/v, as for a normal variance, to −ℓ with β at its best. β then follows.
    What β loses by not being at its best is itself proportional to 1/v, and the terms in `alone`
    allow for that: without them β overshoots whenever α falls far.
    """

    def at(self, theta: Array) -> Arrays:
        """The state at β and the model's own α, or at both."""
        has_alpha = len(theta) > len(self.problem.first["score"])
        return super().at(theta if has_alpha else np.append(theta, self._model.alpha))

    def start(self, federation: Federation) -> Arrays:
        state = super().start(federation)
        return state | {"last": self.at(state["last"])["x"]}

    def evaluate(self, theta: Array, final: bool) -> Arrays:
        return self._at_alpha(theta).evaluate(theta[:-1], final)

    def objective(self, total: Arrays, theta: Array) -> Array:
        return super().objective({"log_likelihood": total["likelihood"]}, theta[:-1])

    def step(self, total: Arrays, theta: Array, previous: Array) -> Step:
        own, alpha = super().step(total, theta[:-1], previous[:-1]), theta[-1]
        alone, cross, score = own.change, total["alpha cross"], total["score"]
        ridge = np.diag(self.penalty.l2 + 0 * score) if self.penalty else 0
        drift = solve_definite(total["information"] + ridge, cross)
        v = alpha + 1 / self.problem.model.outcome.average
        slope = (drift @ score - total["alpha score"]) * v - score @ alone / 2
        curvature = (np.subtract(*total["alpha information"]) - drift @ cross) * v**2 + slope
        fits = min(curvature, curvature + slope) > 0
        log_step = -np.log1p(slope / curvature) if fits else -np.sign(slope)
        change = max(-alpha, v * np.expm1(np.clip(log_step, -MAX_LOG_STEP, MAX_LOG_STEP)))
        length = np.hypot(own.length, np.sqrt(abs(slope * change / v)) / self.standard_error(total))
        changes = np.append(alone - (drift - alone / v) * change, change)
        return Step(changes, float(length), own.unsettled)

    def solution(self, state: Arrays, history: list[dict[str, float]]) -> Solution:
        found = super().solution(state, history)
        return replace(found, problem=self._at_alpha(found.theta), theta=found.theta[:-1])

    @property
    def _model(self) -> GLM:
        assert isinstance(self.problem.model, GLM)
        return self.problem.model

    def _at_alpha(self, theta: Array) -> Problem:
        return replace(self.problem, model=replace(self._model, alpha=float(theta[-1])))
