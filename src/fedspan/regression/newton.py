"""Newton's method on the sites' sums.

    sites:        ℓⱼ(θ), its score Uⱼ(θ) and its information Iⱼ(θ)
    coordinator:  θ ← θ + (Σⱼ Iⱼ)⁻¹ Σⱼ Uⱼ

A step that lowers the likelihood is shortened, which costs a round. The last round also gathers
the sums for the errors, and its step is taken without another exchange. A round is known to be the
last from how fast the steps shrink. Where exchanges are costly, every round gathers those sums.

Where a cell is small, the sites blur the information less and less as the steps shrink.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fedspan.algorithms.convex import ElasticNet
from fedspan.algorithms.convex.method import OBJECTIVE_ROUNDING
from fedspan.algorithms.convex.newton import newton_step
from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.core.types import Array, Arrays
from fedspan.regression.directions import Directions, has_faded
from fedspan.regression.small_cells import BLUR_MARGIN, LEAST_BLUR, MOST_BLUR
from fedspan.regression.start import Problem
from fedspan.regression.thresholds import gap_matrix, keep_in_order

#: In a study, the longest last step in standard errors. The estimate is then nearer than its
#: square, and the errors are right to about 1e-5. A sandwich changes faster than the information.
STUDY_TOLERANCE, STUDY_SANDWICH_TOLERANCE = 2e-4, 3e-5
#: With the expected information in place of the observed, a step leaves a share of the distance.
SCORING_TOLERANCE = 5e-6
#: A log-likelihood below this comes from parameters that the model rules out.
HOPELESS = -1e60
#: After this many steps to such parameters, the maximum is taken to lie on their edge.
MAX_OVERSTEPS = 30
SEPARATED = "the outcome is separated, so the likelihood has no maximum"
AT_EDGE = (
    "the likelihood is highest at the edge of what the link allows, such as a risk of 1 or a mean "
    "of 0, where there are no valid estimates. With robust errors, the family poisson gives ratios "
    "and the family gaussian gives differences, and neither has such an edge"
)
_SUM = "sum/"


class Step(NamedTuple):
    change: Array
    #: In standard errors.
    length: float
    #: Whether even a short step would not show that the maximum is near; see `Directions`.
    unsettled: bool = False
    #: Whether it is Newton's own step: no direction has lost its information.
    plain: bool = False


@dataclass(frozen=True, eq=False)
class Solution:
    """Where a solver stopped."""

    problem: Problem
    theta: Array
    #: The sums of the last exchange, at a point within the tolerance of θ.
    sums: Arrays
    result: Result
    #: If the likelihood has no maximum, the directions in which it has none.
    directions: Directions | None = None
    #: What a solver of the model's own reports, as fields of the model's `Fit`.
    facts: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Newton:
    """Maximises a problem's likelihood, less any penalty, to `tolerance` standard errors."""

    problem: Problem
    tolerance: float
    max_rounds: int
    penalty: ElasticNet | None = None

    def solve(
        self, start: Array | None = None, earlier: Sequence[dict[str, float]] = ()
    ) -> Solution:
        """Run the rounds from `start`, or else from the first sums' estimate."""
        result = run(
            self,
            self.problem.federation,
            rounds=self.max_rounds,
            start=None if start is None else self.at(start),
            tolerance=0,
            criterion="unfinished",
            keep_private=True,
            earlier=earlier,
        )
        return self.solution(result.state, result.history)

    def start(self, federation: Federation) -> Arrays:
        """The state at the maximum of the first quadratic, or at the sites' own fits combined."""
        first, theta = self.problem.first, self.problem.reader.start

        def to_maximum(own: str) -> Array:
            sums = first[f"{own}information"], -first[f"{own}score"]
            return newton_step(*sums, theta, self.penalty)[0] - theta

        step = to_maximum("")
        # A quadratic about a guess at the rows' means, which has no log-likelihood, can be trusted
        # for its whole step, however far an offset has moved the rows.
        trusted = np.zeros_like(step) if "log_likelihood" in first else step
        if "own score" in first:
            step = to_maximum("own ")
        elif self.penalty is None:
            step = self.problem.model.first_step(step, first)
        step = trusted + self._limited(step - trusted, theta + trusted)
        step = self._in_order(step, theta, first["information"])
        state = self.at(theta + step) | {"last": theta, "blur": np.array([MOST_BLUR])}
        if "log_likelihood" in first:
            state |= {"objective": first["log_likelihood"], "rise": first["score"] @ step}
        return state | {"forecast": np.asarray(float(not self.problem.model.quadratic))}

    def at(self, theta: Array) -> Arrays:
        """The state before a first round at θ."""
        # A linear model's likelihood is in the outcome's units, which may be huge.
        lowest = min(HOPELESS, -100 * float(self.problem.first.get("size", 0)))
        known = {"objective": lowest, "rise": 0.0, "residual": 0.0, "forecast": 1.0}
        state = {name: np.asarray(value) for name, value in known.items()}
        return state | {"x": theta, "last": theta, "oversteps": np.asarray(0), "blur": np.zeros(1)}

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        final = federation.costly_exchanges or bool(state["forecast"] <= self.tolerance)
        blurring = replace(self, problem=replace(self.problem, blur=float(state["blur"][0])))
        return self.advance(state, blurring.evaluate(state["x"], final), final)

    def evaluate(self, theta: Array, final: bool) -> Arrays:
        return self.problem.evaluate(theta, final)

    def advance(self, state: Arrays, total: Arrays, final: bool) -> Arrays:
        """The next state, given the sums at state["x"]."""
        x, before = state["x"], state["objective"]
        objective = self.objective(total, x)
        if objective < before - OBJECTIVE_ROUNDING * abs(before):
            return _shortened(state, objective)
        step = self.step(total, x, previous=x - state["last"])
        if step.plain and not self.penalty:
            step = step._replace(change=step.change + self._correction(step.change, state, total))
        # The length of a step is at most about the square of the one before.
        shrinkage = step.length / max(step.length, float(state["residual"]), 1e-300)
        forecast = min(step.length**2, step.length * shrinkage**2) if step.length < 0.1 else 1.0
        is_done = final and step.length <= self._last_step(state, total) and not step.unsettled
        following = self.at(x + step.change) | {
            "last": x,
            "oversteps": state["oversteps"],
            "objective": objective,
            "rise": total["score"] @ step.change[: len(total["score"])],
            "residual": np.asarray(step.length),
            "forecast": np.asarray(1.0 if step.unsettled else forecast),
            "unfinished": np.asarray(float(not is_done)),
            "blur": self._next_blur(state["blur"], step.length * self.standard_error(total)),
        }
        # With a first axis, the sums stay out of the history.
        return following | {_SUM + name: total[name][None] for name in total if final}

    def objective(self, total: Arrays, theta: Array) -> Array:
        return total["log_likelihood"] - (self.penalty.value(theta) if self.penalty else 0)

    def step(self, total: Arrays, theta: Array, previous: Array) -> Step:
        information, unit = total["information"], self.standard_error(total)
        if directions := self._directions(total):
            change, length = directions.step(previous), directions.length
        else:
            target, decrement = newton_step(information, -total["score"], theta, self.penalty)
            change, length = target - theta, decrement / unit
        if (ordered := self._in_order(change, theta, information)) is not change:
            length = math.sqrt(abs(ordered @ information @ ordered)) / unit
        unsettled = bool(directions and directions.unsettled(previous))
        return Step(self._limited(ordered, theta), length, unsettled, directions is None)

    def standard_error(self, total: Arrays) -> float:
        """The length of one standard error, in the norm of the information."""
        first = self.problem.first
        variance = min(1.0, float(first["weight"] / first["rows"]))
        if self.problem.model.has_dispersion:
            variance = max(0.0, float(-2 * total["log_likelihood"] / first["rows"]))
        # An exact fit has no standard errors, and is done when only rounding is left.
        rounding = 100 * np.finfo(float).eps * np.sqrt(first.get("size", first["mass"]))
        return max(math.sqrt(variance), float(rounding) / self.tolerance, 1e-300)

    def solution(self, state: Arrays, history: list[dict[str, float]]) -> Solution:
        """The solution that a state of `advance` stands for."""
        if state["oversteps"] >= MAX_OVERSTEPS:
            # The steps have stalled against the edge, so even the other coefficients are far off.
            raise DataError(AT_EDGE)
        theta, error = state["last"], float(state["residual"])
        sums = {k.removeprefix(_SUM): v[0] for k, v in state.items() if k.startswith(_SUM)}
        sums = sums or self.evaluate(theta, final=True)
        is_done = state.get("unfinished") == 0
        if is_done:
            theta = state["x"]
            if self.penalty is None:
                sums["log_likelihood"] = sums["log_likelihood"] + state["rise"] / 2
        directions = self._directions(sums)
        directions = directions if directions and directions.flat.any() else None
        reason = stopping_reason(len(history), error, self.tolerance, bool(is_done))
        reason = SEPARATED if directions else reason
        result = Result({}, history, bool(is_done) and directions is None, reason)
        return Solution(self.problem, theta, sums, result, directions)

    def _correction(self, step: Array, state: Arrays, total: Arrays) -> Array | float:
        """Chebyshev's correction of Newton's step, which often saves a study an exchange.

        The information's change over the step before gives the third derivatives along that step.
        """
        here, before = total["information"], state.get(_SUM + "information")
        previous = state["x"] - state["last"]
        if before is None or not previous.any():
            return 0.0
        along = step @ here @ previous / (previous @ here @ previous)
        third = (here - before[0]) @ (2 * along * step - along**2 * previous)
        correction = -solve_definite(here, third) / 2
        return correction if correction @ here @ correction < 0.1 * step @ here @ step else 0.0

    @property
    def _is_scoring(self) -> bool:
        """Whether the steps are Fisher's, since a small cell rules out the observed information."""
        return self.problem.model.outcome_in_information and bool(self.problem.small_cells.any())

    def _next_blur(self, blur: Array, length: float) -> Array:
        """The blur after a step of this length in the norm of the information."""
        first = self.problem.first
        moved = length / math.sqrt(first["mass"])
        # What is left is the step's own square, and what errors in the information have added.
        error = (blur + self._is_scoring) * math.sqrt(len(first["score"]) / first["rows"]) / 2
        return np.asarray(np.minimum(MOST_BLUR, BLUR_MARGIN * moved * (moved + error)))

    def _last_step(self, state: Arrays, total: Arrays) -> float:
        """The longest step that ends the rounds, or −1 while the errors would be too blurred."""
        least = self.problem.reader.least_blur
        if self.problem.is_blurred and state["blur"][0] > least:
            return -1.0
        if self.problem.is_blurred and least > LEAST_BLUR:
            return least / 10  # far less than imputations differ by
        if self._is_scoring:
            return min(self.tolerance, SCORING_TOLERANCE)
        return self.tolerance * self._leeway(state, total)

    def _leeway(self, state: Arrays, total: Arrays) -> float:
        """How many times the tolerance a study's last step may be.

        The tolerance allows for a coefficient that rests on one event, whose information changes
        much within a standard error. The step before shows how fast it changes here.
        """
        problem, before = self.problem, state.get(_SUM + "information")
        if not problem.federation.costly_exchanges or problem.errors != "classical":
            return 1.0
        if before is None or self.penalty or not 0 < state["residual"] < 0.5:
            return 1.0
        change = 0.4 * float(state["residual"])
        here = total["information"]
        for leeway in (8, 4, 2):
            share = 1 - change / leeway
            if not (has_faded(here, before[0], share) or has_faded(before[0], here, share)):
                return leeway
        return 1.0

    def _directions(self, total: Arrays) -> Directions | None:
        """The directions, if some have lost enough of their information to need them."""
        first, information = self.problem.first, total["information"]
        if self.penalty or not self.problem.model.may_diverge:
            return None
        if not has_faded(information, first["information"]):
            return None
        return Directions.of(total, first, self.standard_error(total))

    def _in_order(self, step: Array, theta: Array, information: Array) -> Array:
        """The step, changed if it would let two thresholds cross."""
        predictors = self.problem.model.predictors
        if not any(predictor.threshold for predictor in predictors):
            return step
        # The faint part of the first information covers directions that these rows leave flat.
        metric = information + 1e-10 * self.problem.first["information"]
        return keep_in_order(step, theta, metric, gap_matrix(predictors, self.problem.reader.width))

    def _limited(self, step: Array, theta: Array) -> Array:
        """Where the likelihood is nearly straight, Newton's step is far too long."""
        if self.penalty or not self.problem.model.may_diverge:
            return step
        metric = self.problem.first["information"] / self.problem.first["mass"]
        length, reached = (math.sqrt(abs(vector @ metric @ vector)) for vector in (step, theta))
        return step / max(1.0, length / max(5.0, 3 * reached))


def stopping_reason(rounds: int, error: float, tolerance: float, is_within: bool) -> str:
    after = f"after {rounds} {'round' if rounds == 1 else 'rounds'}"
    distance = f"the scaled pooled gradient is {error:.2g} standard errors"
    if is_within:
        return f"{after} {distance}, within the tolerance {max(tolerance, error):.2g}"
    return f"{after} {distance}, still above the tolerance {tolerance:.2g}; raise max_rounds"


def _shortened(state: Arrays, objective: Array) -> Arrays:
    """Back along the step, to the top of the parabola that fits its two ends."""
    share = 0.5
    if objective > HOPELESS and state["rise"] > 0:
        fall = state["objective"] - objective
        share = float(np.clip(state["rise"] / (state["rise"] + fall) / 2, 0.1, 0.5))
    oversteps = state["oversteps"] + (objective <= HOPELESS)
    return state | {
        "x": state["last"] + share * (state["x"] - state["last"]),
        "rise": share * state["rise"],
        "oversteps": oversteps,
        "unfinished": np.asarray(float(oversteps < MAX_OVERSTEPS)),
    }
