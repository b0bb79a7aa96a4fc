"""One regression within the sampler: the analysis itself, or one column's on those before it.

    sites:        the score U and the information I of the completed rows, at the estimate θ̂
    coordinator:  θ̂ ← θ̂ + I⁻¹U,    draw φ = Pearson's χ² / χ²(n − p),    draw θ ~ N(θ̂, φI⁻¹)

If the rows have a "Z", each site has effects bⱼ ~ N(0, φ/λ) of its columns. A site solves for its
own, so that U and I are still sums, and λ follows by MacKay's (1992) rule.
"""

from dataclasses import dataclass, field

import numpy as np

from fedspan.algorithms.convex.quadratic import cholesky
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.regression.alone import fit_alone
from fedspan.regression.collinear import independent
from fedspan.regression.generalized import GeneralizedLinear
from fedspan.regression.imputation.table import Copies
from fedspan.regression.model import Model, Terms
from fedspan.regression.rows import Rows, with_rows
from fedspan.regression.rowwise import RowTerms
from fedspan.regression.small_cells import IMPUTED_BLUR, blurred
from fedspan.regression.sums import PRIOR_ROWS

_SUMS = (
    "score",
    "information",
    "gain",
    "pearson",
    "sizes",
    "rows",
    "weight",
    "replicates",
    "effects",
)
#: Each sum stands behind the number of its regression.
CONDITIONAL_SENDS = summed(*(f"*/{name}" for name in _SUMS))
#: The least dispersion, as a share of the outcome's variance.
LEAST_DISPERSION = 1e-12
#: A step needs this many more rows than it has parameters.
SPARE_ROWS = 5


@dataclass(frozen=True, eq=False)
class Conditional:
    """A regression at the sites. `parameters` are by chain, as `Posterior` gives them."""

    model: Model
    copies: Copies
    parameters: Arrays

    def own(self, name: str) -> Array:
        """A parameter, for each copy of a site."""
        return np.asarray(self.parameters[name][self.copies.chain])

    def sums(self, errors: str, from_own_fits: bool) -> Arrays:
        """By chain: the derivatives at its estimate, and the gain since the estimate before."""
        model, rows = self.model, Rows(self.copies, by_site=True)
        gain = -self._profiled(self.own("previous"))[0]
        objective, at_effects, effects, posterior = self._profiled(self.own("estimate"))
        terms = model.terms(at_effects, self.own("estimate"))
        shown = self._shown(terms, at_effects, self.own("estimate"))
        sums = {"score": terms.score(), "information": shown.information()}
        if model.has_dispersion or isinstance(model, GeneralizedLinear):
            penalty = np.vecdot(self.own("precision"), effects**2)
            sums["pearson"] = terms.statistics()["pearson"] + penalty
        if "Z" in rows:
            assert isinstance(shown, RowTerms)
            curvature = shown.curvatures[:, 0, 0]
            if shown is not terms:
                posterior = self._posterior(rows, curvature, self.own("precision"))
            overlap = rows.cross(rows.X, curvature[:, None] * rows["Z"])
            sums["information"] -= overlap @ posterior @ overlap.mT
            freedom = 1 - self.own("precision") * posterior.diagonal(axis1=1, axis2=2)
            sums["effects"] = np.stack([effects**2, freedom], axis=1)
        squares = np.hstack([rows.cross(own**2, rows.weight) for own in model.designs(rows)])
        sums["sizes"] = squares * (terms.mass() / rows.total(rows.weight).clip(1e-300))[:, None]
        counted = {"rows": 1.0 * (rows.weight > 0), "weight": rows.weight}
        counted["replicates"] = model.replicates(rows, errors)
        sums |= {name: rows.total(per_row) for name, per_row in counted.items()}
        sums["gain"] = gain + objective
        if from_own_fits and not (model.quadratic or "Z" in rows):
            # With Iⱼ and Uⱼ at its own fit bⱼ, the step leads to (ΣIⱼ)⁻¹ Σ(Iⱼbⱼ + Uⱼ).
            start = self.parameters["estimate"][0]
            own = fit_alone(model, rows, start, PRIOR_ROWS, 1e-4)
            sums["information"] = information = self._shown(
                own.terms, rows, own.theta
            ).information()
            sums["score"] = own.terms.score() + np.vecdot(information, (own.theta - start)[:, None])
        chains = len(self.parameters["estimate"])
        return {name: v.reshape(-1, chains, *v.shape[1:]).sum(axis=0) for name, v in sums.items()}

    def draw_effects(self, purpose: str) -> Array:
        """(sites, columns of Z): the random effects, drawn given the drawn coefficients."""
        effects, posterior = self._effects(self.own("drawn"), self.own("drawn_precision"))
        noise = self.copies.normal(purpose, self.copies.offsets[:-1], effects.shape[1])
        root = np.linalg.cholesky(posterior) * np.sqrt(self.own("variance"))[:, None, None]
        return np.asarray(effects + np.vecdot(root, noise[:, None]))

    def _shown(self, terms: Terms, rows: Rows, theta: Array) -> Terms:
        """The terms whose information is sent. Many chains' would give away a small cell."""
        if self.model.quadratic or self.copies.floors.level_count <= 1:
            return terms
        return blurred(self.model, terms.outcome_free(), rows, theta, IMPUTED_BLUR)

    def _profiled(self, theta: Array) -> tuple[Array, Rows, Array, Array]:
        """Each site's log-likelihood at its best effects, the rows there, and `_effects`."""
        rows, effects, posterior = Rows(self.copies, True), np.zeros(1), np.zeros(1)
        if "Z" in rows:
            effects, posterior = self._effects(theta, self.own("precision"))
            rows = self._at(effects)
        penalty = np.vecdot(self.own("precision"), effects**2) / 2
        return self.model.terms(rows, theta).log_likelihood() - penalty, rows, effects, posterior

    def _effects(self, theta: Array, precision: Array) -> tuple[Array, Array]:
        """Each site's most likely effects, and their posterior covariance over φ."""
        Z, effects = self.copies.rows["Z"], np.zeros_like(precision)
        for _ in range(50):
            rows = self._at(effects)
            slope, curvature = self._derivatives(rows, theta)
            posterior = self._posterior(rows, curvature, precision)
            step = np.vecdot(posterior, (rows.cross(Z, slope) - precision * effects)[:, None])
            if self.model.quadratic or not (np.abs(step) > 1e-10).any():
                break
            effects += step / np.maximum(1, np.abs(step).max(axis=1, keepdims=True))
        return effects + step, posterior

    def _posterior(self, rows: Rows, curvature: Array, precision: Array) -> Array:
        Z = rows["Z"]
        return np.linalg.inv(rows.gram(Z, curvature) + precision[:, None] * np.eye(Z.shape[1]))

    def _at(self, effects: Array) -> Rows:
        """The rows with these effects of their sites in the offset."""
        copies = self.copies
        offset = copies.rows["offset"] + copies.matmul(copies.rows["Z"], effects)
        return Rows(with_rows(copies, offset=offset), by_site=True)

    def _derivatives(self, rows: Rows, theta: Array) -> tuple[Array, Array]:
        predictors = rows.times(rows.X, theta) + rows.offset
        _, slopes, curvatures = self.model.derivatives(predictors[:, None], rows.y)
        return rows.weight * slopes[:, 0], rows.weight * curvatures[:, 0, 0]


@dataclass(eq=False)
class Posterior:
    """What the coordinator knows of one regression in one chain.

    Args:
        spread: The variance of the outcome, if the model has a dispersion to draw.
        effects: The number of each site's random effects.
        ridge: The precision of a prior around 0, which keeps separating coefficients finite.
    """

    estimate: Array
    quadratic: bool
    spread: float | None
    effects: int
    ridge: float = 0.0
    #: How far the last step moved each parameter, in standard errors. None if it went back.
    moved: Array | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.previous = self.drawn = self.estimate
        #: φ: for a row of weight 1, and for one of the `Model.replicates` that a row stands for.
        self.variance = self.dispersion = self._fitted = self.spread or 1.0
        #: λ: for the next sums, and that of the last ones, which the drawn θ goes with.
        self.precision = self.drawn_precision = np.ones(max(1, self.effects))

    def parameters(self) -> Arrays:
        names = "estimate", "previous", "drawn", "variance", "dispersion", "precision"
        return {name: np.asarray(vars(self)[name]) for name in (*names, "drawn_precision")}

    def update(self, sums: Arrays, generator: np.random.Generator | None) -> None:
        """Take one step of Newton's method and, given a generator, draw the parameters."""
        theta, self.moved = self.estimate, None
        if (freedom := float(sums["rows"]) - len(theta)) < SPARE_ROWS:
            return
        unit = float(sums["weight"] / sums["replicates"])
        prior_gain = self.ridge * (self.previous @ self.previous - theta @ theta) / 2
        # A step that overshot is shortened. New imputations alone lose far less than this.
        if not self.quadratic and sums["gain"] + prior_gain < -2 * (len(theta) + 5) * self.variance:
            self.drawn = self.estimate = self.previous + (theta - self.previous) / 3
            return
        score = sums["score"] - self.ridge * theta
        root = _inverse_root(sums["information"] + self.ridge * np.eye(len(theta)), sums["sizes"])
        step, fitted, least = root @ (score @ root), unit, 0.0
        if self.spread:
            squares = sums["pearson"] - (score @ step if self.quadratic else 0)
            least = LEAST_DISPERSION * self.spread * unit
            fitted = max(float(squares / freedom), least)
        if self.effects:
            squares, effect_freedom = sums["effects"]
            self.drawn_precision = self.precision
            self.precision = (fitted * effect_freedom / (squares + 1e-100)).clip(1e-8, 1e4 * unit)

        errors = np.append(np.sqrt(fitted * np.vecdot(root, root)), np.sqrt(2 / freedom))
        self.moved = np.append(step, np.log(fitted / self._fitted)) / errors.clip(1e-300)
        # An exact fit moves only by rounding, which must not decide how many cycles there are.
        self.moved *= fitted > least
        self.previous, self.estimate = theta, theta + step
        self.drawn, self.variance, self._fitted = self.estimate, fitted, fitted
        if generator:
            self.variance *= freedom / generator.chisquare(freedom) if self.spread else 1
            self.drawn = self.estimate + root @ generator.normal(0, self.variance**0.5, len(theta))
        self.dispersion = self.variance / unit


def _inverse_root(information: Array, sizes: Array) -> Array:
    """R, where RRᵀ is the inverse of the information. A collinear column gets zeros."""
    lengths = np.sqrt(np.where(sizes > 0, sizes, 1))
    scaled, root = information / np.outer(lengths, lengths), np.zeros_like(information)
    kept = np.ix_(*[independent(scaled, 1.0)] * 2)
    root[kept] = np.linalg.inv(cholesky(scaled[kept])).T
    return np.asarray(root / lengths[:, None])


def part(arrays: Arrays, number: int) -> Arrays:
    """One regression's arrays, without its number before their names."""
    return {key.partition("/")[2]: v for key, v in arrays.items() if key.startswith(f"{number}/")}
