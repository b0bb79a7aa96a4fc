"""What a site does for the nonlinear model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.models.personal.holdout import training_rows
from fedspan.models.personal.marginal import Marginal
from fedspan.models.personal.nonlinear.dither import search_noise
from fedspan.models.personal.nonlinear.support import supported_features
from fedspan.models.personal.nonlinear.terms import Ramps, Terms, single_terms
from fedspan.models.personal.predictor import Predictor
from fedspan.models.personal.shrunk.outcomes import Outcome

#: A Newton step moves a class score by about this much at most, so it needs no line search.
LONGEST_STEP = 4.0
#: Newton steps on a classifier's heads: in a round, and for the fitted model.
ROUND_STEPS, FINAL_STEPS = 3, 15
_SPREADS = ("misfit", "head_squares", "head_curvature", "head_information", "head_probes")


def step_length(outcome: Outcome) -> float:
    """The share of a Newton step to take. Several classes' whole steps would overshoot."""
    return 0.7 if outcome.outputs > 1 else 1.0


@dataclass(frozen=True)
class Working:
    """One output's weighted least-squares problem, which for classes holds near the heads' mode."""

    marginal: Marginal
    #: √W, and √W times what the shared scores leave of the working response; both as columns.
    root: Array
    response: Array


@dataclass(frozen=True)
class NonlinearSteps(Workload):
    """The sites' steps of the nonlinear model.

    Each message holds a `Predictor`. Rows are as for `ShrunkSteps`.
    """

    outcome: Outcome
    #: The private array that `keep_heads` writes.
    name: str = "personal"

    #: The terms are many times as wide as X.
    cohort_bytes: ClassVar[int] = 1 << 19

    @site_step(
        "NonlinearSteps.gram",
        sends=summed("rows", "noise", "gram", "gradient", "weighted", *_SPREADS),
    )
    def gram(self, cohort: Cohort, probes: Array, **model: Array) -> Reply:
        """Cross products of the terms and the residuals, with the site's head integrated out."""
        predictor = Predictor.from_arrays(model)
        features = _features(cohort, predictor)
        scores, Z = predictor.split(features)
        problems = self._solve(cohort, predictor, scores, Z, ROUND_STEPS)[1]
        upper = np.triu(np.ones((features.shape[1],) * 2, bool))
        sums: dict[str, Any] = {"gram": [], "gradient": [], "weighted": []}
        for problem in problems:
            terms = problem.marginal.whiten(features, problem.root)
            residuals = problem.marginal.whiten(problem.response, np.ones_like(problem.root))[:, 0]
            sums["gram"].append((terms.T @ terms)[upper])
            sums["gradient"].append(residuals @ terms)
            sums["weighted"].append(residuals**2 @ np.square(terms, out=terms))
        sums["rows"] = training_rows(cohort).sum()
        if not self.outcome.classes:
            sums["noise"] = _noise_moments(problems[0], scores)
        return Reply(send=sums | _spreads(problems, Z, features, probes))

    @site_step("NonlinearSteps.search", sends=summed("slopes", "variances", *_SPREADS))
    def search(
        self, cohort: Cohort, probes: Array, candidates: Array, parents: Array, **model: Array
    ) -> Reply:
        """The residuals' sums against candidate products; under a floor, with noise or as zeros.

        Neighbouring candidates differ in a few rows, which only all sites' noise can hide.
        """
        predictor = Predictor.from_arrays(model)
        features = _features(cohort, predictor)
        scores, Z = predictor.split(features)
        problems = self._solve(cohort, predictor, scores, Z, ROUND_STEPS)[1]
        right = Ramps(candidates).values(cohort.rows["X"]).T
        left = features[:, parents]
        slopes, variances = np.zeros(
            (2, len(problems), len(candidates) + len(parents), len(candidates))
        )
        has_floor = cohort.floors.level_count > 1
        for output, problem in enumerate(problems if cohort.secure or not has_floor else []):
            residuals = problem.root * problem.marginal.solve(problem.response)
            spread = problem.root if self.outcome.classes else residuals
            weighted = residuals * right
            slopes[output] = np.vstack([right.T @ weighted, left.T @ weighted])
            squares = np.square(right, out=weighted)
            squares *= spread
            variances[output] = np.vstack([squares.T @ squares, (spread * left**2).T @ squares])
            if has_floor:
                sides = _sides(predictor, candidates, parents)
                noise = search_noise(cohort, *sides, spread, output)
                slopes[output] += noise[0]
                variances[output] += noise[1]
        sums = {"slopes": slopes, "variances": variances}
        return Reply(send=sums | _spreads(problems, Z, features, probes))

    @site_step("NonlinearSteps.keep_heads", sends={})
    def keep_heads(self, cohort: Cohort, **model: Array) -> Reply:
        """Nothing. Each site fits its head, and keeps it."""
        return Reply(keep={self.name: self._heads(cohort, Predictor.from_arrays(model))})

    @site_step("NonlinearSteps.summarise", sends=summed("cross", "effects"))
    def summarise(self, cohort: Cohort, effects: Array, **model: Array) -> Reply:
        """Cross products of the columns with the model's parts, and the size of each effect."""
        predictor, X = Predictor.from_arrays(model), cohort.rows["X"]
        features = _features(cohort, predictor)
        moments = np.zeros((2, effects.max() + 1, self.outcome.outputs))
        for effect, (first, second) in enumerate(moments.swapaxes(0, 1)):
            values = features[:, effects == effect] @ predictor.coefficients[effects == effect]
            first[:], second[:] = values.sum(axis=0), (values**2).sum(axis=0)
        cross = X.T @ np.hstack([X, *predictor.split(features)])
        heads = self._heads(cohort, predictor)
        return Reply(send={"cross": cross, "effects": moments}, keep={self.name: heads})

    def _heads(self, cohort: Cohort, predictor: Predictor) -> Array:
        # A head stays at its site, so it is fitted to the terms as predictions will have them.
        scores, Z = predictor.split(predictor.features(cohort.rows["X"]))
        return predictor.heads(self._solve(cohort, predictor, scores, Z, FINAL_STEPS)[0])

    def _solve(
        self, cohort: Cohort, predictor: Predictor, shared: Array, Z: Array, steps: int
    ) -> tuple[Array, list[Working]]:
        """The heads' coordinates, (sites, outputs, width), and the last problems solved."""
        loadings = predictor.loadings(Z)
        coordinates = np.zeros((len(cohort), self.outcome.outputs, loadings.shape[1]))
        for _ in range(steps if self.outcome.classes else 1):
            own = cohort.matmul(loadings, coordinates.mT)
            problems = list(self._linearise(cohort, predictor, loadings, shared, own))
            for output, problem in enumerate(problems):
                marginal = problem.marginal
                newton = cohort.cross(marginal.A, marginal.solve(problem.response)[:, 0])
                coordinates[:, output] += step_length(self.outcome) * (
                    newton - coordinates[:, output]
                )
        return coordinates, problems

    def _linearise(
        self, cohort: Cohort, predictor: Predictor, loadings: Array, shared: Array, own: Array
    ) -> Iterator[Working]:
        expected = self.outcome.expected(shared + own)
        errors = self.outcome.targets(cohort.rows["y"]) - expected
        if self.outcome.classes:
            weights = np.maximum(expected * (1 - expected), np.abs(errors) / LONGEST_STEP) + 1e-9
            errors = errors / weights
        else:
            weights = predictor.noise_scales(shared) ** -2
        roots = np.sqrt(training_rows(cohort)[:, None] * weights)
        responses = roots * (own + errors)
        for root, response in zip(roots.T[:, :, None], responses.T[:, :, None], strict=True):
            yield Working(Marginal(cohort, root * loadings), root, response)


def _features(cohort: Cohort, predictor: Predictor) -> Array:
    assert predictor.terms is not None
    return supported_features(cohort, predictor.terms, training_rows(cohort))


def _sides(predictor: Predictor, candidates: Array, parents: Array) -> tuple[Terms, Terms]:
    """The left and the right factors of a search's products."""
    assert predictor.terms is not None
    known = predictor.terms.ramps
    ramps = Ramps(np.vstack([known.table, candidates]))
    right = single_terms(len(known) + np.arange(len(candidates)))
    return Terms(ramps, np.vstack([right, predictor.terms.factors[parents]])), Terms(ramps, right)


def _spreads(problems: list[Working], Z: Array, features: Array, probes: Array) -> Arrays:
    """What tunes each variance of the heads, from s = ZᵀV⁻¹r and a = diag(ZᵀV⁻¹Z) by site.

    `probes` are draws of the error in γ. Their s says how much of a the shared part has used up.
    """
    totals = np.zeros((len(_SPREADS), Z.shape[1]))
    for problem, draws in zip(problems, probes, strict=True):
        sites, weighted = problem.marginal.sites, problem.root * Z
        solved = problem.marginal.solve(np.hstack([problem.response, weighted]))
        curvature = sites.totals(weighted * solved[:, 1:])
        responses = np.hstack([problem.response, problem.root * (features @ draws)])
        squares = (sites.cross(solved[:, 1:], responses) ** 2).sum(axis=0)
        totals[0, 0] += problem.response[:, 0] @ solved[:, 0]
        totals[1:] += squares[:, 0], curvature.sum(0), (curvature**2).sum(0), squares[:, 1:].mean(1)
    return dict(zip(_SPREADS, totals, strict=True)) | {"misfit": totals[0, 0]}


def _noise_moments(problem: Working, scores: Array) -> Array:
    """Weighted cross products of 1, the shared score, and the size of the residual."""
    marginal = problem.marginal
    sizes = np.abs(marginal.solve(problem.response)[:, 0]) / np.sqrt(marginal.diagonal() + 1e-15)
    columns = np.column_stack([problem.root, problem.root * scores, sizes])
    return np.asarray(columns.T @ columns)
