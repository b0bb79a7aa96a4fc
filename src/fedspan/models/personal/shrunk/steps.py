"""What a site does in shrunk FedRep."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.models.personal.holdout import training_rows
from fedspan.models.personal.shrunk.heads import (
    Heads,
    Posterior,
    Rows,
    class_heads,
    regression_heads,
)
from fedspan.models.personal.shrunk.model import Shared
from fedspan.models.personal.shrunk.outcomes import Outcome
from fedspan.models.personal.shrunk.spectrum import Spectrum

#: Above this many features, only the diagonal of the Gram matrix is sent.
MAX_DENSE_FEATURES = 2_048


@dataclass(frozen=True)
class ShrunkSteps(Workload):
    """Rows hold "X", whose first column is 1, "y", and optionally "training" as 0 or 1.

    For classes, the loss's curvature is fixed as ω_c·XᵀWX for output c: from the site's class
    shares at first, and then from the predictions of the last of `pilots` fits. A fixed curvature
    makes the sites' sums the exact gradient of the objective.
    """

    outcome: Outcome
    #: The private array that `keep_heads` writes, and the prefix of the others.
    name: str
    pilots: int

    def site_bytes(self, width: int) -> int:
        return 8 * 4 * width * self.outcome.outputs

    @site_step("ShrunkSteps.survey", sends=summed("rows", "targets", "gram", "shares"))
    def survey(self, cohort: Cohort, intercept_spread: Array) -> Reply:
        """The features' cross products, the number of rows and the sum of the targets."""
        rows = self._rows(cohort)
        sums = {"rows": training_rows(cohort).sum(), "targets": rows.weights @ rows.targets}
        return Reply(send=sums | self._gram(rows, self._level_scores(rows), intercept_spread))

    @site_step(
        "ShrunkSteps.close_pilot", sends=summed("gram", "shares", "flattening", "scatter", "misfit")
    )
    def close_pilot(self, cohort: Cohort, pilot: Array, probes: Array) -> Reply:
        """Cross products of the features, and of the directions in which sites differ."""
        rows, shared = self._rows(cohort), self._shared(cohort, pilot)
        heads = self._heads(cohort, shared, "rank 0")[0]
        coefficients = shared.mean.T + heads.offsets
        pulls = heads.pulls.reshape(-1, len(shared.mean))
        scores = rows.scores(coefficients)
        gram = self._gram(rows, scores, shared.intercept_spread)
        if self.outcome.classes:
            gram["flattening"] = self._flattening(rows, scores)
        return Reply(
            send=gram | {"scatter": pulls.T @ (pulls @ probes), "misfit": heads.misfit},
            keep={self._pilot(self.pilots + 1): coefficients} if self.outcome.classes else {},
        )

    @site_step(
        "ShrunkSteps.fit_heads", sends=summed("*/totals", "*/pulls", "*/pull_heads", "*/spread")
    )
    def fit_heads(self, cohort: Cohort, **candidates: Array) -> Reply:
        """For each candidate rank: the loss, and its gradient by the shared part."""
        send: dict[str, Any] = {}
        keep: Arrays = {}
        for candidate, vector in sorted(candidates.items()):
            shared = self._shared(cohort, vector)
            heads, posterior = self._heads(cohort, shared, candidate)
            spread, trace = posterior.determinant_slopes()
            pulls = heads.pulls.reshape(-1, len(shared.mean))
            sums = {
                "totals": [heads.misfit, posterior.log_determinant, (pulls**2).sum(), trace],
                "pulls": heads.pulls.sum(axis=0).T,
                "pull_heads": pulls.T @ (pulls @ shared.factors),
                "spread": spread,
            }
            send |= {f"{candidate}/{name}": value for name, value in sums.items()}
            if self.outcome.classes:
                keep[f"{self.name}/{candidate}"] = shared.mean.T + heads.offsets
        return Reply(send=send, keep=keep)

    @site_step("ShrunkSteps.settle", sends=summed("misfit", "offsets"))
    def keep_heads(self, cohort: Cohort, chosen: Array) -> Reply:
        """The final loss, and the sum of the sites' offsets. Each site keeps its own."""
        shared = self._shared(cohort, chosen)
        heads = self._heads(cohort, shared, f"rank {shared.basis.shape[1]}")[0]
        sums: dict[str, Any] = {"misfit": heads.misfit, "offsets": heads.offsets.sum(axis=0).T}
        return Reply(send=sums, keep={self.name: heads.offsets})

    def _heads(self, cohort: Cohort, shared: Shared, candidate: str) -> tuple[Heads, Posterior]:
        if not self.outcome.classes:
            spectrum = cohort.cached("spectrum", lambda: self._regression_spectrum(cohort))
            posterior = Posterior(spectrum, np.ones((len(cohort), 1)), shared)
            return regression_heads(posterior), posterior
        rows = self._rows(cohort)
        key = ("spectrum", self.name, self.pilots)
        spectrum, shares = cohort.cached(key, lambda: self._class_spectrum(cohort, rows))
        posterior = Posterior(spectrum, shares, shared)
        guess = cohort.private(f"{self.name}/{candidate}", default=shared.mean.T)
        return class_heads(posterior, self.outcome, rows, guess), posterior

    def _regression_spectrum(self, cohort: Cohort) -> Spectrum:
        rows = self._rows(cohort)
        return Spectrum.of(cohort, rows.X, rows.targets[:, 0], rows.weights)

    def _class_spectrum(self, cohort: Cohort, rows: Rows) -> tuple[Spectrum, Array]:
        if self.pilots:
            unfitted = np.zeros((self.outcome.outputs, rows.X.shape[1]))
            scores = rows.scores(cohort.private(self._pilot(self.pilots), default=unfitted))
        else:
            scores = self._level_scores(rows)
        weights, shares = self._curvature(rows, scores)
        return Spectrum.of(cohort, rows.X, np.zeros(len(weights)), weights), shares

    def _level_scores(self, rows: Rows) -> Array:
        """The scores of a model that has only an intercept for each site."""
        sites, weights = rows.sites, rows.weights[:, None]
        totals, counts = sites.totals(weights * rows.targets), sites.totals(weights)
        return sites.spread(self.outcome.constant_scores(totals, counts))

    def _curvature(self, rows: Rows, scores: Array) -> tuple[Array, Array]:
        """W by row and ω by site and output, which sums to 1 at each site."""
        if not self.outcome.classes:
            return rows.weights, np.ones((len(rows.sites), 1))
        expected = self.outcome.expected(scores)
        variances = rows.weights[:, None] * (expected * (1 - expected) + 1e-4)
        totals = rows.sites.totals(variances) + 1e-300
        return variances.sum(axis=1), totals / totals.sum(axis=1, keepdims=True)

    def _gram(self, rows: Rows, scores: Array, intercept_spread: Array | float) -> Arrays:
        """XᵀWX, less what the sites' own intercepts take up, and the outputs' shares of it."""
        weights, shares = self._curvature(rows, scores)
        weighted = rows.X * weights[:, None]
        sums = rows.sites.totals(weighted)
        mass, variance = shares * sums[:, :1], intercept_spread**2
        taken = (shares**2 * variance / (1 + mass * variance)).sum(axis=1, keepdims=True) * sums
        if rows.X.shape[1] <= MAX_DENSE_FEATURES:
            gram = weighted.T @ rows.X - taken.T @ sums
        else:
            gram = np.einsum("ij,ij->j", weighted, rows.X) - np.einsum("ij,ij->j", taken, sums)
        return {"gram": gram, "shares": mass.sum(axis=0)}

    def _flattening(self, rows: Rows, scores: Array) -> Array:
        """The curvature lost, and the loss's two derivatives, as all scores are scaled up."""
        expected = self.outcome.expected(scores)
        lost = self._curvature(rows, scores)[0] - self._curvature(rows, 1.01 * scores)[0]
        slopes = ((rows.targets - expected) * scores).sum(axis=1)
        bends = self.outcome.bend(expected, scores)
        return np.array([lost.sum() / 0.01, rows.weights @ slopes, rows.weights @ bends])

    def _pilot(self, number: int) -> str:
        """Two names take turns, since one is read while the other is written."""
        return f"{self.name}/pilot {number % 2}"

    def _rows(self, cohort: Cohort) -> Rows:
        targets = self.outcome.targets(cohort.rows["y"])
        return Rows(cohort, cohort.rows["X"], targets, training_rows(cohort))

    def _width(self, cohort: Cohort) -> int:
        return int(cohort.rows["X"].shape[1])

    def _shared(self, cohort: Cohort, vector: Array) -> Shared:
        return Shared.unflatten(vector, self._width(cohort), self.outcome.outputs)
