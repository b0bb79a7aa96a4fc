"""Running a solver until the pooled gradient and Hessian confirm its answer.

Each stage is one `run` of Newton's method or FedSplit, and then the exchange that gathers the
standard errors. Another follows only if that shows the answer to be off, or the loss to be flat.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex import AcceleratedFedSplit, ElasticNet, ExactProx, FederatedNewton
from fedspan.algorithms.convex.newton import newton_step
from fedspan.algorithms.convex.penalty import WhitenedPenalty
from fedspan.algorithms.convex.quadratic import cholesky
from fedspan.algorithms.glm.conditioning import Conditioned
from fedspan.algorithms.glm.negbin import NegativeBinomial, NegativeBinomialNewton
from fedspan.algorithms.glm.separation import (
    FLAT,
    Separation,
    find_separation,
    has_flattened,
    probe,
)
from fedspan.algorithms.glm.steps import GLMSteps
from fedspan.core.federation import Federation
from fedspan.core.loop import Algorithm, Result, run
from fedspan.core.types import Array, Arrays

#: After this many rounds FedSplit whitens again, by the Hessian where it then stands.
STAGE_ROUNDS = 50
#: The sites' prox need only be accurate relative to how far they still are from agreeing.
PROX_TOLERANCE = 1e-2
#: A Newton step shorter than this many standard errors needs no line search.
SAFE_STEP = 0.1
#: Unwhitened, a lasso has no curvature in most directions, and does best with a shorter step.
SPARSE_STEP = 0.3
#: What all sites together may spend on Anderson's history of very long vectors.
WIDE_HISTORY_BYTES = 512 << 20
#: What all sites together may spend on their copies of the whitening matrix.
MAX_KEPT_BYTES = 512 << 20
#: Waiting for one exchange is taken to cost as much as sending this many numbers.
EXCHANGE_COST = 100_000


def cheaper_solver(width: int) -> str:
    """The solver that costs less: Newton's 8 matrices, or FedSplit's 2 and 40 pairs of vectors."""
    matrix, vectors = EXCHANGE_COST + width**2, EXCHANGE_COST + 2 * width
    return "newton" if 8 * matrix <= 2 * matrix + 40 * vectors else "fedsplit"


@dataclass(frozen=True)
class Solution:
    #: With the dispersion that was found, if the family has one of its own.
    steps: GLMSteps
    x: Array
    #: What `inform` gave, at a point within the tolerance of x.
    sums: Arrays
    result: Result
    #: The solver's distance from the optimum when it stopped, in standard errors.
    error: float
    finished_by: str
    separation: Separation | None = None
    #: With imputations: each one's x and sums, of which those above are the means.
    imputed: Sequence[tuple[Array, Arrays]] = ()


@dataclass
class Solver:
    """Runs Newton's method or FedSplit on a GLM until it is within `tolerance` standard errors."""

    federation: Federation
    steps: GLMSteps
    start: Conditioned
    penalty: ElasticNet | None
    tolerance: float
    max_rounds: int
    #: Whether the outcome is only ever 0 or 1.
    binary: bool
    history: list[dict[str, float]] = field(default_factory=list)

    def solve(self, method: str) -> Solution:
        if not self.steps.dense:
            return self._solve_wide()
        x, hessian = self._first_point(), self.start.sums["gram"]
        while True:
            x = self._newton(x) if method == "newton" else self._split(x, hessian)
            sums = self._inform(x)
            hessian = sums["hessian"]
            target, decrement = newton_step(hessian, sums["gradient"], x, self.penalty)
            error = decrement / self.standard_error(sums["objective"])
            close = error <= self.tolerance
            separation = None
            if self.may_separate and has_flattened(self.start.sums, hessian, target - x):
                separation = find_separation(
                    self.federation, self.steps, self.start.sums, sums, x, target - x, error
                )
                # A loose tolerance must not hide a separation that is still unfolding.
                close = close and error <= FLAT / 100
                if not (close or separation):
                    method = "newton"
            if separation or close or len(self.history) >= self.max_rounds:
                corrected = close and not separation
                return self.solution(target if corrected else x, sums, error, method, separation)
            if method == "newton" and error < SAFE_STEP:
                x = target

    @property
    def newton(self) -> FederatedNewton:
        if isinstance(family := self.steps.family, NegativeBinomial):
            return NegativeBinomialNewton(
                loss=family, penalty=self.penalty, average=self.steps.average
            )
        return FederatedNewton(family, self.penalty)

    @property
    def may_separate(self) -> bool:
        return self.penalty is None and not self.steps.family.has_dispersion

    def _first_point(self) -> Array:
        """The weighted least-squares fit to the working outcome."""
        sums, design = self.start.sums, self.start.design
        gram, moments = sums["gram"], sums["moments"]
        x = newton_step(gram, -moments, np.zeros(len(gram)), self.penalty)[0]
        if self.binary and design.encoder.intercept and self.penalty is None:
            # Its slopes are too flat by 1 − R², as discriminant analysis shows. With a
            # rare outcome they already overshoot, so the correction fades.
            balance = 4 * self.steps.average * (1 - self.steps.average)
            level = moments[0] / gram[0, 0]
            explained, total = (s - level * moments[0] for s in (x @ moments, sums["squares"]))
            flat = np.eye(len(x))[0] * level
            return np.asarray(flat + (x - flat) / (1 - balance * min(explained / total, 0.5)))
        return x

    def _solve_wide(self) -> Solution:
        diagonal, moments = self.start.sums["gram"], self.start.sums["moments"]
        x = np.zeros(len(diagonal))
        if self.start.design.encoder.intercept:
            x[0] = moments[0] / diagonal[0]
        # A column that does not vary has only rounding on the diagonal.
        scales = 1 / np.sqrt(np.maximum(diagonal, 1e-12 * diagonal.max()))
        penalty = self.penalty and ElasticNet(self.penalty.l1 * scales, self.penalty.l2 * scales**2)
        self._whiten(scales)
        affordable = WIDE_HISTORY_BYTES // (2 * x.nbytes * self.federation.size)
        sparse = penalty is not None and np.any(penalty.l1)
        algorithm = replace(
            self._fedsplit(penalty),
            step=SPARSE_STEP if sparse else 1.0,
            memory=int(np.clip(affordable, 5, 40)),
        )
        result = self.run(algorithm, x / scales, self.tolerance, self.max_rounds)
        x = scales * result.state["best"]
        sums, separation = self._inform(x), None
        if self.may_separate and probe(self.federation, self.steps, x, 0 * x).complete:
            separation = Separation(x, None)
        return self.solution(x, sums, self.history[-1]["error"], "fedsplit", separation)

    def _newton(self, x: Array) -> Array:
        self.federation.prepare(self.start.design)
        result = self.run(self.newton, self.steps.point(x), self.tolerance, self.max_rounds)
        self.steps, x = self.steps.at(result.state["x" if result.converged else "last"])
        return x

    def _split(self, x: Array, hessian: Array) -> Array:
        if self.penalty is not None:
            # A lasso's Hessian may be singular.
            hessian = hessian + np.diag(self.penalty.l2 + 1e-6 * hessian.diagonal().mean())
        root = cholesky(hessian).T
        whitener = np.linalg.inv(root)
        penalty = self.penalty and WhitenedPenalty(self.penalty, whitener)
        self._whiten(whitener)
        result = self.run(self._fedsplit(penalty), root @ x, self.tolerance / 3, STAGE_ROUNDS)
        best = result.state["best"]
        return penalty.unwhiten(best) if penalty else whitener @ best

    def _whiten(self, whitener: Array) -> None:
        """Have the sites whiten their columns. They keep the matrix if all its copies fit."""
        federation, design = self.federation, self.start.design
        if whitener.nbytes * federation.size > MAX_KEPT_BYTES:
            federation.prepare(replace(design, whitener=whitener))
            return
        ask_all(federation, self.steps.keep_whitener, whitener=whitener)
        federation.prepare(replace(design, kept_shape=whitener.shape))

    def _fedsplit(self, penalty: ElasticNet | WhitenedPenalty | None) -> AcceleratedFedSplit:
        return AcceleratedFedSplit(
            self.steps.family, prox=ExactProx(PROX_TOLERANCE), penalty=penalty
        )

    def run(self, algorithm: Algorithm, x: Array, goal: float, rounds: int) -> Result:
        done = len(self.history)
        result = run(
            algorithm,
            self.federation,
            rounds=min(rounds, self.max_rounds - done),
            start={"x": x},
            tolerance=goal,
            criterion="error left",
            keep_private=True,
            monitor=lambda _, state: self._errors(state),
            label="FedSplit" if isinstance(algorithm, AcceleratedFedSplit) else "Newton",
        )
        self.history += [line | {"round": done + line["round"]} for line in result.history]
        return result

    def _errors(self, state: Arrays) -> dict[str, float]:
        """The distances from the optimum, in standard errors, of the point sent and the next.

        Of several imputations, the worst counts.
        """
        unit = self.standard_error(state["objective"].min())
        left = error = float(state["residual"].max()) / unit
        if "forecast" in state and error < SAFE_STEP:
            # The decrement of a Newton step is at most about the square of the one before.
            left = min(error**2, float(state["forecast"].max()) / unit)
        return {"error": error, "error left": left}

    def _inform(self, x: Array) -> Arrays:
        self.federation.prepare(self.start.design)
        return ask_all(self.federation, self.steps.inform, x=x).total

    def standard_error(self, objective: Array) -> float:
        """The length, in the Hessian's norm, of one standard error."""
        sums = self.start.sums
        if self.steps.family.has_dispersion:
            variance = max(0.0, 2 * objective / sums["rows"])
        else:
            variance = min(1.0, sums["weight"] / sums["rows"])
        # An exact fit has no standard errors, and is done when only rounding is left.
        size = sums["squares"] + (0 if self.steps.family.quadratic else sums["curvature"])
        rounding = 100 * np.finfo(float).eps * math.sqrt(size)
        return float(max(math.sqrt(variance), rounding / self.tolerance, 1e-300))

    def solution(
        self, x: Array, sums: Arrays, error: float, method: str, separation: Separation | None
    ) -> Solution:
        converged = error <= self.tolerance and separation is None
        rounds = len(self.history)
        if separation:
            reason = "the outcome is separated, so the likelihood has no maximum"
        else:
            verdict = "within" if converged else "still above"
            unit = " standard errors" * self.steps.dense
            reason = (
                f"after {rounds} round{'s' * (rounds != 1)} the scaled pooled gradient is "
                f"{error:.2g}{unit}, {verdict} the tolerance {self.tolerance:.2g}"
            )
            reason += "" if converged else "; raise max_rounds"
        result = Result({"x": x}, self.history, converged, reason)
        return Solution(self.steps, x, sums, result, error, method, separation)
