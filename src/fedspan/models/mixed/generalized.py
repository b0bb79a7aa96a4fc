"""The binomial or Poisson mixed model, by maximum likelihood.

    g(E y) = Xx + Zbⱼ,    bⱼ ~ N(0, D)

    sites:        minus the logarithm of their integral over bⱼ, with its gradient and Hessian
    coordinator:  steps in x and D together

The errors come from the inverse of the whole Hessian, so they allow for D being estimated.

Where few people share two levels, the Hessian in x is blurred as `small_cells` describes.
"""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.models.mixed.integrals import Integral
from fedspan.models.mixed.method import (
    TOLERANCE,
    MixedMethod,
    check_identified,
    fisher_sum,
    newton_step,
    stacked,
    with_residual,
)
from fedspan.regression import small_cells
from fedspan.regression.collinear import independent
from fedspan.regression.families import FAMILIES, Family
from fedspan.regression.generalized import first_regression
from fedspan.regression.small_cells import BLUR_MARGIN, CELL_SENDS, LEAST_BLUR, MOST_BLUR
from fedspan.regression.tally import TALLY_SENDS, tally

#: The first round tries these deviations for every effect.
FIRST_SPREADS = (0.2, 1.0)

_SUMS = ("objective", "gradient", "hessian", "slope", "fisher")


@dataclass(frozen=True)
class GeneralizedMixed(MixedMethod):
    """Fits a binomial or Poisson mixed model. `average` is the pooled mean of y.

    One random effect gets adaptive quadrature unless `laplace`; several get Laplace's method.
    """

    family: str = "binomial"
    average: float = 0.5
    laplace: bool = False
    #: The number of the rows' marks if their cells are to be counted, and the last Hessian's blur.
    marks: int = 0
    least_blur: float = LEAST_BLUR
    #: Whether a patient's part in the Hessian follows from their levels and their events alone.
    shows_events: bool = False

    @property
    def loss(self) -> Family:
        return FAMILIES[self.family]()

    def start(self, federation: Federation) -> Arrays:
        total = ask_all(federation, self.survey).total
        if abs(total["sides"]) == total["rows"]:
            raise DataError("the outcome is the same in all rows that carry weight")
        check_identified(total["fisher"])
        gram, size = total["gram"], self.size
        kept, x = independent(gram, float(total["weight"])), np.zeros(len(gram))
        x[kept] = np.linalg.solve(gram[np.ix_(kept, kept)], total["moments"][kept])
        lasting = total.keys() & {"rows", "weight", "gram", "saturated", "tally"}
        state = {name: total[name] for name in sorted(lasting)}
        state["kept"] = kept
        if self.marks and small_cells.are_small(federation, total["cells"]).any():
            if self.shows_events:
                raise DataError(
                    "two levels may share fewer patients than the floor, and the standard errors "
                    "of a model with only categories would give those patients' events: merge "
                    "rare levels, or fit a GLM with correlation='exchangeable' and cluster()"
                )
            state["blur"] = np.array([MOST_BLUR])
        points = [
            {"x": x, "basis": np.eye(size), "spread": np.full(size, s)} for s in FIRST_SPREADS
        ]
        best = min(self.expand(federation, points, state), key=lambda p: float(p["objective"]))
        return state | with_residual(best)

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        if "blur" in state:
            # One round's candidates lie as far apart as its step is long.
            moved = state["residual"] / np.sqrt(state["weight"])
            state = state | {"blur": np.clip([BLUR_MARGIN * moved], self.least_blur, MOST_BLUR)}
        return super().round(federation, state)

    def finish(self, federation: Federation, state: Arrays) -> Arrays:
        if "blur" not in state:
            return super().finish(federation, state)
        last = super().finish(federation, state | {"blur": np.array([self.least_blur])})
        if state["residual"] <= TOLERANCE:
            # The step before had a blurred Hessian, and this one needs no exchange.
            last["x"] = last["x"].copy()
            last["x"][last["kept"]] += newton_step(last)[0][: last["kept"].sum()]
        return last

    def expand(self, federation: Federation, points: list[Arrays], state: Arrays) -> list[Arrays]:
        blur = {"blur": state["blur"][0]} if "blur" in state else {}
        total = ask_all(federation, self.differentiate, **stacked(points), **blur).total
        moving = np.ones(total["gradient"].shape[1], bool)
        moving[: len(state["kept"])] = state["kept"]
        total["gradient"] = total["gradient"][:, moving]
        total["hessian"] = total["hessian"][:, moving][:, :, moving]
        return [point | {name: total[name][n] for name in total} for n, point in enumerate(points)]

    @site_step(
        "GeneralizedMixed.survey",
        sends=summed("gram", "moments", "fisher", "rows", "weight", "sides", "saturated")
        | TALLY_SENDS
        | CELL_SENDS,
    )
    def survey(self, cohort: Cohort) -> Reply:
        """The columns' weighted products with each other and the outcome, for a first guess."""
        rows, loss = cohort.rows, self.loss
        X, y, used = rows["X"], rows["y"], rows["weight"] > 0
        working, curvature = first_regression(loss, cohort, self.average)[2:]
        Z, curvature = rows["Z"], rows["weight"] * curvature
        sums = {
            "gram": (X.T * curvature) @ X,
            "moments": (curvature * working) @ X,
            "fisher": fisher_sum(cohort.cross(Z, curvature[:, None] * Z)),
            "rows": used.sum(),
            "weight": curvature.sum(),
            "sides": loss.separation_sides(y) @ used,
            # What the log-likelihood has beyond minus the loss.
            "saturated": loss.saturated(y[used], rows["weight"][used], 1.0).sum(),
        }
        if self.marks:
            sums["cells"] = small_cells.cell_counts(cohort, self.marks)
        return Reply(send=sums | tally(cohort))

    @site_step("GeneralizedMixed.differentiate", sends=summed(*_SUMS))
    def differentiate(
        self, cohort: Cohort, x: Array, basis: Array, spread: Array, blur: Array | None = None
    ) -> Reply:
        """The marginal likelihood, its gradient and its Hessian at a few shared points."""
        expanded, fixed = [], slice(x.shape[1])
        for point in zip(x, basis, spread, strict=True):
            sums, own = self._at(cohort, *point)
            if blur is not None:
                theta = np.concatenate(point, axis=None)
                rows = small_cells.with_blurred_predictors(cohort, theta, float(blur))
                # The rest has no cell of two columns, and noise could spoil its sign.
                noisy = self._at(rows, *point)[0]
                sums["hessian"][fixed, fixed] = noisy["hessian"][fixed, fixed]
                sums |= {"fisher": noisy["fisher"]} if "fisher" in sums else {}
            expanded.append((sums, own))
        first, kept = expanded[0]
        return Reply({name: np.array([sums[name] for sums, _ in expanded]) for name in first}, kept)

    def _at(self, cohort: Cohort, x: Array, basis: Array, spread: Array) -> tuple[Arrays, Arrays]:
        """The sums at one point, and what each site would keep of its effects there."""
        integral = Integral(cohort, self.loss, cohort.rows["Z"] @ basis, x, np.diag(spread))
        exact = integral.laplace() if self.laplace or self.size > 1 else integral.quadrature()
        sums = *exact, integral.laplace_slopes[1], fisher_sum(integral.precision)
        mode, factor = integral.mode, basis * spread
        covariance = factor @ np.linalg.inv(mode.hessian) @ factor.T
        own = {"effects": mode.u @ factor.T, "effect_covariance": covariance}
        return dict(zip(_SUMS, map(np.asarray, sums), strict=True)), own


def covariance_root(state: Arrays) -> Array:
    """R, where R Rᵀ is x's block in the inverse of the Hessian in x and T together."""
    kept, lengths = state["kept"], np.sqrt(np.abs(state["hessian"].diagonal()) + 1e-300)
    values, vectors = np.linalg.eigh(state["hessian"] / np.outer(lengths, lengths))
    curved = values > 1e-15 * values[-1]
    root = np.zeros((len(kept), curved.sum()))
    root[kept] = (vectors[:, curved] / np.sqrt(values[curved]) / lengths[:, None])[: kept.sum()]
    return root
