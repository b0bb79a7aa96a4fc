"""Random intercepts for the site and for each of its patients: (1 | site/patient).

    η = Xx + s₀uⱼ + s₁uᵢ,    with every u standard normal

A point's "spread" is (s₀, s₁). The likelihood is even in each, and so smooth where one is 0. With
Wᵢ a patient's weight, Bᵢ = 1 + s₁²Wᵢ, and for a site Tⱼ = Σ Wᵢ/Bᵢ and Sⱼ = 1 + s₀²Tⱼ, the
curvature H in the u has log |H| = Σ log Bᵢ + Σ log Sⱼ.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.models.mixed.generalized import GeneralizedMixed
from fedspan.models.mixed.linear import first_state, profiled, weight_sums
from fedspan.models.mixed.method import NEAR, MixedMethod, newton_step, with_residual
from fedspan.models.mixed.nested_integrals import NestedIntegral, Nesting
from fedspan.models.mixed.patients import stretch
from fedspan.regression.rows import cluster_totals

#: The first exchange of a linear model tries these deviations, as shares of the residual's.
FIRST_SPREADS = np.geomspace(0.02, 20, 7)
#: The derivatives in the spread are central differences over these points, with this relative step.
STENCIL = np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1], [1, 1], [-1, -1]])
DIFFERENCE = 2e-3


@dataclass(frozen=True)
class Nested(MixedMethod):
    """Newton's method in the moving part of x, and the spread."""

    def candidates(self, state: Arrays) -> list[Arrays]:
        reach, step = float(state["reach"]), newton_step(state)[0]
        if state["residual"] < NEAR and reach == 1:
            return [_moved(state, step)]
        steps = step, step / 2, 2 * step, newton_step(state, 2)[0]
        return [_moved(state, reach * each) for each in steps]

    def spread_curvatures(self, state: Arrays) -> Array:
        return np.asarray(state["hessian"].diagonal()[-2:])


def _moved(state: Arrays, step: Array) -> Arrays:
    x = state["x"] + (step @ state["x_slopes"] if "x_slopes" in state else 0)
    x[np.flatnonzero(state["kept"])[: len(step) - 2]] += step[:-2]
    return _point(x, np.abs(state["spread"] + step[-2:]))


def _point(x: Array, spread: Array) -> Arrays:
    return {"x": x, "basis": np.eye(2), "spread": spread}


class _Summary(NamedTuple):
    """By patient, their weight, `stretch` and mean of [X y]; and the products within patients."""

    weight: Array
    stretch: Array
    means: Array
    within: Array


@dataclass(frozen=True)
class NestedLinear(Nested):
    """As `LinearMixed`, from log |V| and C = [X y]ᵀV⁻¹[X y]."""

    reml: bool = True
    #: The numbers of patients and of rows, and their weight, which give the deviations' scales.
    patients: int = 1
    rows: int = 1
    weight: float = 1.0

    def start(self, federation: Federation) -> Arrays:
        from scipy.interpolate import RectBivariateSpline

        total = ask_all(federation, self.survey).total
        state = first_state(total)
        sums = zip(total["products"][1:], total["log_det"][1:], strict=True)
        values = np.array([profiled(*own, state, self.reml).objective for own in sums])
        logs, size = np.log(FIRST_SPREADS), len(FIRST_SPREADS)
        fine = np.linspace(logs[0], logs[-1], 200)
        surface = RectBivariateSpline(logs, logs, values.reshape(size, size), kx=5, ky=5)(
            fine, fine
        )
        best = np.exp(fine[list(np.unravel_index(surface.argmin(), surface.shape))])
        point = _point(np.zeros(len(state["kept"])), best * self._unit())
        return state | with_residual(self.expand(federation, [point], state)[0])

    def expand(self, federation: Federation, points: list[Arrays], state: Arrays) -> list[Arrays]:
        steps = [self._differences(point["spread"], federation.size) for point in points]
        spreads = np.vstack([p["spread"] + h * STENCIL for p, h in zip(points, steps, strict=True)])
        total = ask_all(federation, self.products, x=points[0]["x"], spread=spreads).total
        sums = zip(total["products"], total["log_det"], strict=True)
        fits, found = (profiled(*own, state, self.reml) for own in sums), []
        for point, h in zip(points, steps, strict=True):
            near = [next(fits) for _ in STENCIL]
            f = np.array([fit.objective for fit in near])
            own = f[1:3] + f[3:5] - 2 * f[0]
            cross = (f[5] + f[6] - 2 * f[0] - own.sum()) / 2
            slopes = {
                "gradient": _slopes(f, h),
                "hessian": np.array([[own[0], cross], [cross, own[1]]]) / np.outer(h, h),
                "x_slopes": _slopes(np.array([fit.fields()["x"] for fit in near]), h),
                "covariance_slopes": _slopes(
                    np.array([fit.fields()["covariance"] for fit in near]), h
                ),
            }
            found.append(point | near[0].fields() | slopes)
        return found

    @site_step(
        "NestedLinear.survey", sends=summed("log_det", "products", "rows", "weight", "log_weight")
    )
    def survey(self, cohort: Cohort) -> Reply:
        """The rows and weights, and the columns' products under a grid of variances."""
        grid = np.array([(0, 0), *product(FIRST_SPREADS, repeat=2)])
        return Reply(send=self._sums(cohort, grid * self._unit()) | weight_sums(cohort))

    @site_step("NestedLinear.products", sends=summed("log_det", "products"))
    def products(self, cohort: Cohort, x: Array, spread: Array) -> Reply:
        """The columns' products under a few variances between sites and between patients."""
        T, means = self._by_site(cohort, spread[0, 1])[1:3]
        variance = spread[0, 0] ** 2 / (1 + spread[0, 0] ** 2 * T)
        effects = variance * T * (means @ np.append(-x, 1))
        own = {"effects": effects[:, None], "effect_covariance": variance[:, None, None]}
        return Reply(send=self._sums(cohort, spread), keep=own)

    def _sums(self, cohort: Cohort, spreads: Array) -> Arrays:
        by_site = {s1: self._by_site(cohort, s1) for s1 in set(spreads[:, 1].tolist())}
        log_dets, products = [], []
        for s0, s1 in spreads.tolist():
            log_det, T, means, within = by_site[s1]
            log_dets.append(log_det + np.log1p(s0**2 * T).sum())
            products.append(within + (means.T * T / (1 + s0**2 * T)) @ means)
        return {"log_det": np.array(log_dets), "products": np.array(products)}

    def _by_site(self, cohort: Cohort, s1: float) -> tuple[float, Array, Array, Array]:
        """Σ log B; each site's T and its mean of [X y]; and the products about those means."""
        nesting = Nesting.of(cohort)
        own = cohort.cached("nested", lambda: _summarise(cohort, nesting.patient))
        excess = s1**2 * own.stretch * own.weight
        weight = own.weight / (1 + excess)
        T = nesting.by_site(weight)
        means = cluster_totals(nesting.site, weight[:, None] * own.means) / T.clip(1e-300)[:, None]
        apart = own.means - means[nesting.site]
        return np.log1p(excess).sum(), T, means, own.within + (apart.T * weight) @ apart

    def _unit(self) -> float:
        """The residual's deviation in a row of the mean weight."""
        return float(np.sqrt(self.rows / self.weight))

    def _differences(self, spread: Array, sites: int) -> Array:
        """Steps in proportion to the deviations of a site's mean, and of a patient's."""
        of_patient = spread[1] ** 2 + self.patients / self.weight
        of_site = spread[0] ** 2 + of_patient * sites / self.patients
        return np.asarray(DIFFERENCE * np.sqrt([of_site, of_patient]))


def _summarise(cohort: Cohort, patient: Array) -> _Summary:
    rows, weight = cohort.rows, cohort.rows["weight"]
    W, totals = np.c_[rows["X"], rows["y"] - rows["offset"]], np.bincount(patient, weight)
    means = cluster_totals(patient, weight[:, None] * W) / totals.clip(1e-300)[:, None]
    W -= means[patient]
    return _Summary(totals, stretch(cohort, patient), means, (W.T * weight) @ W)


def _slopes(values: Array, steps: Array) -> Array:
    """(2, ...): the slopes of values that are given at the points of the stencil."""
    return np.asarray(((values[1:3] - values[3:5]).T / (2 * steps)).T)


@dataclass(frozen=True)
class NestedGeneralized(Nested, GeneralizedMixed):
    """As `GeneralizedMixed`, by Laplace's approximation."""

    @site_step("NestedGeneralized.differentiate", sends=summed("objective", "gradient", "hessian"))
    def differentiate(
        self, cohort: Cohort, x: Array, basis: Array, spread: Array, blur: Array | None = None
    ) -> Reply:
        """The marginal likelihood, its gradient and its Hessian at a few shared points."""
        return super().differentiate(cohort, x, basis, spread, blur)

    def _at(self, cohort: Cohort, x: Array, basis: Array, spread: Array) -> tuple[Arrays, Arrays]:
        integral = NestedIntegral(cohort, self.loss, np.append(x, spread))
        sums, (effects, variances) = map(np.asarray, integral.laplace()), integral.site_effects()
        own = {"effects": effects[:, None], "effect_covariance": variances[:, None, None]}
        return dict(zip(("objective", "gradient", "hessian"), sums, strict=True)), own
