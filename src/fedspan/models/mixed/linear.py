"""The linear mixed model, by REML or maximum likelihood (Bates et al. 2015).

    y = Xx + Zbⱼ + ε,    bⱼ ~ N(0, σ²D),    Vⱼ = I + ZDZᵀ

    sites:        log |Vⱼ|,  C = [X y]ᵀVⱼ⁻¹[X y],  and their derivatives in D
    coordinator:  x = Cₓₓ⁻¹Cₓᵧ,  σ² = rss / ν,  2f = log |V| + ν (1 + log 2πσ²) + log |Cₓₓ|

ν is the rows less the coefficients. Maximum likelihood has ν = rows, and lacks the last term.
With G = ZᵀV⁻¹Z and B = ZᵀV⁻¹[X y], a change E in D moves log |V| by tr GE, and C by −BᵀEB.
A site reads its rows once: all of these follow from a few small matrices.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.models.mixed.method import (
    MixedMethod,
    check_identified,
    directions,
    fisher_sum,
    in_triangle,
    stacked,
    with_residual,
)
from fedspan.regression.collinear import independent

#: The first exchange tries these deviations for every effect, as shares of the residual's.
FIRST_SPREADS = (0.0, 0.1, 0.5, 3.0, 100.0)
#: Where an exchange costs more than computing, a finer start saves one or two.
FINE_SPREADS = (0.0, *np.geomspace(0.03, 6, 18), 15.0, 100.0)

_SUMS = ("log_det", "products", "slopes", "bends", "precision", "fisher")


class _Summary(NamedTuple):
    """With Z = QR at each site: R, Qᵀ[X y], and the products of what Z leaves of [X y]."""

    factor: Array
    between: Array
    within: Array


@dataclass(frozen=True)
class LinearMixed(MixedMethod):
    """Fits a linear mixed model, by REML or else by maximum likelihood."""

    reml: bool = True

    step_multiples = (1, 0.3, 0.6, 1.5, 2.5, 4)

    def start(self, federation: Federation) -> Arrays:
        size = self.size
        spreads = np.outer(
            FINE_SPREADS if federation.costly_exchanges else FIRST_SPREADS, np.ones(size)
        )
        total = ask_all(federation, self.survey, spread=spreads).total
        state = first_state(total)
        rows, kept = float(state["rows"]), state["kept"]
        if rows <= max(federation.size * size, kept.sum()):
            raise DataError(
                f"{rows:,.0f} rows are too few to tell {size} effect(s) at each of "
                f"{federation.size:,} sites, and {kept.sum()} coefficient(s), from the residual"
            )
        check_identified(total["fisher"][0])
        points = [{"basis": np.eye(size), "spread": spread} for spread in spreads]
        best = min(self._expanded(points, total, state), key=lambda p: float(p["objective"]))
        return state | with_residual(best)

    def expand(self, federation: Federation, points: list[Arrays], state: Arrays) -> list[Arrays]:
        total = ask_all(federation, self.differentiate, **stacked(points)).total
        return self._expanded(points, total, state)

    @site_step("LinearMixed.survey", sends=summed(*_SUMS, "rows", "weight", "log_weight"))
    def survey(self, cohort: Cohort, spread: Array) -> Reply:
        """The rows and weights, and the columns' products under a few covariances."""
        bases = np.array([np.eye(spread.shape[1])] * len(spread))
        return Reply(send=self._sums(cohort, bases, spread) | weight_sums(cohort))

    @site_step("LinearMixed.differentiate", sends=summed(*_SUMS))
    def differentiate(self, cohort: Cohort, x: Array, basis: Array, spread: Array) -> Reply:
        """The columns' products under a few covariances of the effects, and their derivatives."""
        summary, factor = self._summary(cohort), basis[0] * spread[0]
        A = summary.factor @ factor
        conditional = factor @ np.linalg.solve(np.eye(len(factor)) + A.mT @ A, factor.T)
        residuals = summary.factor.mT @ (summary.between @ np.append(-x[0], 1))[:, :, None]
        own = {"effects": (conditional @ residuals)[:, :, 0], "effect_covariance": conditional}
        return Reply(send=self._sums(cohort, basis, spread), keep=own)

    def _sums(self, cohort: Cohort, bases: Array, spreads: Array) -> Arrays:
        summary, sums = self._summary(cohort), []
        for basis, spread in zip(bases, spreads, strict=True):
            log_det, R, T = _whitened(summary, basis, spread)
            G, B = R.mT @ R, R.mT @ T
            # BᵀEGFB, which is half of C's second derivative along E and F.
            bends = _gram(np.einsum("jra,kab,jbi->jrki", R, directions(spread), B, optimize=True))
            products = summary.within + _gram(T[:, :, None])[0, 0]
            sums.append((log_det, products, _gram(B[:, None]), bends, G.sum(axis=0), fisher_sum(G)))
        return dict(zip(_SUMS, map(np.array, zip(*sums, strict=True)), strict=True))

    def _summary(self, cohort: Cohort) -> _Summary:
        def summarise() -> _Summary:
            rows, root = cohort.rows, np.sqrt(cohort.rows["weight"])[:, None]
            Z = root * rows["Z"]
            W = np.column_stack([rows["X"], rows["y"] - rows["offset"]])
            W *= root
            values, vectors = np.linalg.eigh(cohort.cross(Z, Z))
            lengths = np.sqrt(np.where(values > 1e-13 * values[:, -1:], values, 0))[:, None]
            Q = cohort.matmul(Z, vectors / np.where(lengths > 0, lengths, np.inf))
            between = cohort.cross(Q, W)
            W -= cohort.matmul(Q, between)
            return _Summary((vectors * lengths).mT, between, W.T @ W)

        return cohort.cached("linear mixed", summarise)

    def _expanded(self, points: list[Arrays], total: Arrays, state: Arrays) -> list[Arrays]:
        return [
            point | self._profile({name: total[name][n] for name in _SUMS}, point["spread"], state)
            for n, point in enumerate(points)
        ]

    def _profile(self, sums: Arrays, spread: Array, state: Arrays) -> Arrays:
        """The objective and its derivatives, at the x and σ² that are best for this covariance."""
        best = profiled(sums["products"], sums["log_det"], state, self.reml)
        P, r, rss, freedom, _ = best

        # To first order, 2f moves with C by tr(pull · dC).
        pull = self.reml * P + freedom / rss * np.outer(r, r)
        slope = (sums["precision"] - np.tensordot(sums["slopes"], pull)) / 2
        E = directions(spread)
        dC = -np.tensordot(E, sums["slopes"])
        dr, PdC = dC @ r, P @ dC
        second = np.tensordot(sums["bends"], pull)
        second -= np.einsum("kab,abcd,lcd->kl", E, sums["fisher"], E)
        second -= self.reml * np.einsum("kij,lji->kl", PdC, PdC) / 2
        relative = dr @ r / rss
        second -= freedom * (dr @ P @ dr.T / rss + np.outer(relative, relative) / 2)
        gradient, hessian = in_triangle(spread, slope, second)
        return best.fields() | {
            "gradient": gradient,
            "hessian": hessian,
            "slope": slope,
            "trace": sums["precision"] - self.reml * np.tensordot(sums["slopes"], P),
            "fisher": sums["fisher"],
            # How x, and its covariance, move with each entry of T.
            "x_slopes": (dr @ P)[:, :-1],
            "covariance_slopes": (
                ((dr @ r)[:, None, None] * P - rss * (PdC @ P))[:, :-1, :-1] / freedom
            ),
        }


def weight_sums(cohort: Cohort) -> Arrays:
    weight = cohort.rows["weight"][cohort.rows["weight"] > 0]
    sums = {"rows": len(weight), "weight": weight.sum(), "log_weight": np.log(weight).sum()}
    return {name: np.asarray(value) for name, value in sums.items()}


def first_state(total: Arrays) -> Arrays:
    """What stays the same in all rounds. The first of the "products" are without any effects."""
    if total["rows"] == 0:
        raise DataError("every weight is zero, so there is nothing to fit")
    if total["weight"] < 1e-120 * total["rows"]:
        raise DataError("the weights are too small to compute with: multiply them all alike")
    gram = total["products"][0][:-1, :-1]
    state = {name: total[name] for name in ("rows", "weight", "log_weight")}
    return state | {"kept": independent(gram, float(total["weight"])), "gram": gram}


class Profile(NamedTuple):
    """The best x and σ² for one covariance: P = Cₓₓ⁻¹ and r = (−x, 1), with rss, ν and f."""

    P: Array
    r: Array
    rss: Array
    freedom: Array
    objective: Array

    def fields(self) -> Arrays:
        """Its part of an expanded point."""
        variance = np.asarray(self.rss / self.freedom)
        own = {"x": -self.r[:-1], "objective": self.objective, "freedom": np.asarray(self.freedom)}
        return own | {"variance": variance, "covariance": variance * self.P[:-1, :-1]}


def profiled(C: Array, log_det: Array, state: Arrays, reml: bool) -> Profile:
    kept = np.append(state["kept"], False)
    P, block = np.zeros_like(C), np.ix_(kept, kept)
    if kept.any():
        P[block] = solve_definite(C[block], np.eye(kept.sum()))
    r = np.append(-(P @ C[-1])[:-1], 1)
    freedom, rss = state["rows"] - reml * kept.sum(), r @ C @ r
    if rss <= 1e-13 * C[-1, -1]:
        raise DataError("the terms fit the outcome exactly, so there is no variance to divide")
    objective = log_det - state["log_weight"] + reml * np.linalg.slogdet(C[block])[1]
    objective += freedom * (1 + np.log(2 * np.pi * rss / freedom))
    return Profile(P, r, rss, freedom, objective / 2)


def satterthwaite(state: Arrays, contrasts: Array) -> Array:
    """The degrees of freedom of each row of `contrasts` times x, as lmerTest has them."""
    with np.errstate(all="ignore"):
        variances = np.einsum("ia,ab,ib->i", contrasts, state["covariance"], contrasts)
        slopes = np.einsum("ia,kab,ib->ik", contrasts, state["covariance_slopes"], contrasts)
        slopes /= variances[:, None]
    relative_variance = np.einsum("ik,kl,il->i", slopes, np.linalg.pinv(state["hessian"]), slopes)
    return np.asarray(2 / (2 / state["freedom"] + np.nan_to_num(relative_variance).clip(0)))


def joint_freedom(state: Arrays, contrasts: Array) -> float:
    """The denominator's degrees of freedom in the F test of several (Fai and Cornelius 1996)."""
    axes = np.linalg.eigh(contrasts @ state["covariance"] @ contrasts.T)[1]
    each = satterthwaite(state, axes.T @ contrasts)
    if len(each) == 1 or (each <= 2).any():
        return float(each.min())
    mean = np.sum(each / (each - 2))
    return float(2 * mean / (mean - len(each)))


def _whitened(summary: _Summary, basis: Array, spread: Array) -> tuple[float, Array, Array]:
    """Σ log |V|, and RU and Qᵀ[X y] times V^(−1/2). Nothing is subtracted, so nothing cancels."""
    R = summary.factor @ basis
    vectors, values, _ = np.linalg.svd(R * spread)
    root = vectors.mT / np.sqrt(1 + values**2)[:, :, None]
    return float(np.log1p(values**2).sum()), root @ R, root @ summary.between


def _gram(stack: Array) -> Array:
    """(sites, rows, k, columns) → (k, k, columns, columns): products over the sites and rows."""
    flat = stack.reshape(-1, stack.shape[2] * stack.shape[3])
    return np.asarray((flat.T @ flat).reshape(stack.shape[2:] * 2).transpose(0, 2, 1, 3))
