"""Generalised estimating equations with an exchangeable correlation (Liang and Zeger 1986).

With a row's Pearson residual e, and a the root of its information, a patient of n rows adds

    U = Σ a x (e − c Σe) / (1 − ρ),    c = ρ / (1 + (n − 1) ρ)

to the score. The working correlation ρ is the mean of e e′ over the pairs of one patient's rows,
over the mean of e², as in geepack. β and ρ are solved for together.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.rows import Prepared
from fedspan.core.types import Array, Arrays
from fedspan.models.glm.model import GLM
from fedspan.regression.model import Separable
from fedspan.regression.newton import HOPELESS, Newton, Solution, Step
from fedspan.regression.patients import Patients
from fedspan.regression.rows import Rows, cluster_totals
from fedspan.regression.start import Problem

#: At a correlation of 1, a patient's mean would count for nothing beside their differences.
MAX_CORRELATION = 0.9999
#: Of the differences that give the residuals' slopes, which only speed the rounds.
DIFFERENCE = 1e-6


@dataclass(frozen=True)
class GEE(GLM):
    """Its rows also have a "cluster" and a "size"; see `Patients`."""

    correlation: float = 0.0
    patients: Patients | None = None

    agreed = (*GLM.agreed, "correlation", "patients")
    small_sample = False
    outcome_in_information = False

    def with_site_baselines(self) -> None:
        return None

    def prepare(self, cohort: Cohort, prepared: dict[str, Prepared]) -> dict[str, Prepared]:
        assert self.patients
        return self.patients.prepare(cohort, prepared)

    def terms(self, rows: Rows, theta: Array) -> Any:
        """A site's own fit, which is only a start, takes its rows as independent."""
        return super().terms(rows, theta) if rows.by_site else Equations(self, rows, theta)

    def first_sums(self, rows: Rows, theta: Array) -> Arrays:
        return super().first_sums(rows, theta) | {"moments": Equations(self, rows, theta).moments()}

    def informed(self, first: Arrays) -> Self:
        """ρ starts at the outcomes' own correlation."""
        products, pairs, squares = first["moments"]
        if not pairs:
            raise DataError("too few patients have more than one row to estimate a correlation")
        start = products / pairs / max(squares / first["weight"], 1e-300)
        return replace(super().informed(first), correlation=float(np.clip(start, 0, 0.9)))


class Equations(Separable):
    """The estimating equations at β and the model's ρ. The information is the expected one."""

    def __init__(self, model: GEE, rows: Rows, theta: Array) -> None:
        self._model, self._rows, self._rho = model, rows, model.correlation
        self._predictor = rows.X @ theta + rows.offset
        self._losses, self._root, self._residual = self._standardised(self._predictor)
        self._patient = rows.cohort.cached("patients", rows.clusters)
        self._n = self._totals(1.0 * (rows.weight > 0)).clip(1)
        self._size = self._totals(rows["size"] * (rows.weight > 0)).clip(1) / self._n
        self._sum = self._totals(self._residual)
        #: Below 0, a patient of so many rows cannot have this correlation.
        self._room = 1 + (self._size - 1) * self._rho
        self._c = self._rho * self._size / self._n / self._room.clip(1e-3)

    def log_likelihood(self) -> Array:
        """That of independent rows. The equations themselves have none."""
        return np.asarray(-self._losses.sum())

    def score(self) -> Array:
        return np.asarray(self._slopes() @ self._rows.X)

    def scores(self) -> Array:
        return np.asarray(self._slopes()[:, None] * self._rows.X)

    def information(self) -> Array:
        rows = self._rows
        totals = cluster_totals(self._patient, self._root[:, None] * rows.X)
        shared = rows.gram(totals, self._c)
        return np.asarray((rows.gram(rows.X, self._root**2) - shared) / (1 - self._rho))

    def among(self, kept: Array) -> Self:
        part = copy(self)
        part._root = self._root * kept
        return part

    def mass(self) -> Array:
        return np.asarray(self._root @ self._root)

    def moments(self) -> Array:
        """The sum of the pairs' products, the pairs' weight, and the sum of squares."""
        weight, weighted = self._rows.weight, np.sqrt(self._rows.weight) * self._residual
        pairs = weighted @ self._of_others(weighted), weight @ self._of_others(weight)
        return np.array([*pairs, self._residual @ self._residual])

    def derivatives(self) -> Arrays:
        """With the `moments`, their slopes in β, and the score's slope in ρ."""
        X, patient, residual = self._rows.X, self._patient, self._residual
        moved = (self._standardised(self._predictor + DIFFERENCE)[2] - residual) / DIFFERENCE
        root = np.sqrt(self._rows.weight)
        others = root * self._of_others(root * residual)
        pull = self._size / self._n / self._room.clip(1e-3) ** 2 * self._sum
        return super().derivatives() | {
            "moments": self.moments(),
            "moment slopes": 2 * (moved * [others, residual]) @ X,
            "correlation slope": -(self._root * pull[patient]) @ X / (1 - self._rho),
            "impossible": np.asarray(int((self._room < 1e-3).any())),
        }

    def statistics(self) -> Arrays:
        return {"pearson": np.asarray(self._residual @ self._residual)}

    def _slopes(self) -> Array:
        shared = (self._c * self._sum)[self._patient]
        return np.asarray(self._root * (self._residual - shared) / (1 - self._rho))

    def _standardised(self, predictor: Array) -> tuple[Array, Array, Array]:
        """Each row's loss, a and e."""
        loss, weight = self._model.loss, self._rows.weight
        losses, slope, curvature = (weight * term for term in loss.terms(predictor, self._rows.y))
        root = np.sqrt(loss.information(predictor, curvature, weight))
        return losses, root, -slope / np.maximum(root, 1e-50)

    def _of_others(self, per_row: Array) -> Array:
        """For each row, the sum over its patient's other rows."""
        paired = (self._size > 1)[self._patient]
        return np.asarray((self._totals(per_row)[self._patient] - per_row) * paired)

    def _totals(self, per_row: Array) -> Array:
        return np.bincount(self._patient, per_row)


@dataclass(frozen=True, eq=False)
class GEENewton(Newton):
    """Fisher scoring in β, with Newton's step in ρ, which is the state's last unknown."""

    def at(self, theta: Array) -> Arrays:
        has_rho = len(theta) > len(self.problem.first["score"])
        return super().at(theta if has_rho else np.append(theta, self._model.correlation))

    def start(self, federation: Federation) -> Arrays:
        state = super().start(federation)
        return state | {"last": self.at(state["last"])["x"]}

    def evaluate(self, theta: Array, final: bool) -> Arrays:
        return self._at(float(theta[-1])).evaluate(theta[:-1], final)

    def objective(self, total: Arrays, theta: Array) -> Array:
        """There is nothing to climb, so only a step to impossible parameters is shortened."""
        return np.asarray(total["log_likelihood"] * (total["log_likelihood"] < HOPELESS))

    def step(self, total: Arrays, theta: Array, previous: Array) -> Step:
        own, rho = super().step(total, theta[:-1], previous[:-1]), theta[-1]
        (products, pairs, squares), weight = total["moments"], self.problem.first["weight"]
        if squares <= 1e-20 * self.problem.first["size"]:
            return own._replace(change=np.append(own.change, 0))
        target = products / pairs / (squares / weight)
        slope = np.array([weight / pairs, -target]) @ total["moment slopes"] / squares
        drift = np.zeros_like(own.change)
        if not (self.penalty or self._directions(total)):
            drift = solve_definite(total["information"], total["correlation slope"])
        # Far from the solution, the slopes mislead.
        foreseen = np.clip(slope @ own.change, -0.1, 0.1)
        change = (target - rho + foreseen) / np.clip(1 - slope @ drift, 0.3, 3)
        change = float(np.clip(change, -1 - rho, min(0.8 * (1 - rho), MAX_CORRELATION - rho)))
        length = np.hypot(own.length, change * np.sqrt(self._patients.count) / (1 - rho))
        return Step(np.append(own.change + drift * change, change), float(length), own.unsettled)

    def solution(self, state: Arrays, history: list[dict[str, float]]) -> Solution:
        found = super().solution(state, history)
        rho = float(found.theta[-1])
        if found.sums["impossible"] or rho > MAX_CORRELATION - 1e-6:
            raise DataError(
                f"the patients' rows have the correlation {rho:.2g}, which is too extreme for a "
                "GEE: leave out correlation, and the errors are still clustered by patient"
            )
        facts = {"correlation": rho, **self._patients.facts()}
        return replace(found, problem=self._at(rho), theta=found.theta[:-1], facts=facts)

    @property
    def _is_scoring(self) -> bool:
        """Each step leaves a share of the distance, so any blur must fade no faster than that."""
        return self.problem.is_blurred

    def _at(self, rho: float) -> Problem:
        return replace(self.problem, model=replace(self._model, correlation=rho))

    @property
    def _patients(self) -> Patients:
        assert self._model.patients
        return self._model.patients

    @property
    def _model(self) -> GEE:
        assert isinstance(self.problem.model, GEE)
        return self.problem.model
