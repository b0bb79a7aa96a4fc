"""Holding rows out at each site, and scoring models on them."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.personal.shrunk.outcomes import Outcome
from fedspan.core.cohort import Cohort
from fedspan.core.holdout import hold_out
from fedspan.core.messages import Preparer, Reply, site_step
from fedspan.core.release import PerSite, summed
from fedspan.core.types import Array, Arrays

BASELINES = ("alone", "pooled")
MODELS = ("personal", *BASELINES)


@dataclass(frozen=True)
class Holdout:
    """Prepares rows as `inner` does, and marks a random `share` of each site's as not "training".

    A site always keeps one training row.
    """

    inner: Preparer
    share: float

    @property
    def feature_names(self) -> list[str] | None:
        return getattr(self.inner, "feature_names", None)

    @property
    def optional_columns(self) -> list[int]:
        return getattr(self.inner, "optional_columns", [])

    def prepare(self, cohort: Cohort) -> Arrays:
        # Rounded at random, so that small sites are tested in the same proportion.
        rounding = cohort.uniform("holdout size")[cohort.offsets[:-1]]
        counts = np.floor(self.share * cohort.sizes + rounding)
        held = hold_out(cohort, cohort.permutation("holdout"), counts)
        return self.inner.prepare(cohort) | {"training": 1.0 - held}


@dataclass(frozen=True)
class Scoring:
    """Scores each of `MODELS` on the rows that are not "training"."""

    outcome: Outcome

    @site_step("Scoring.score", sends=summed("totals", "sites") | {"site_scores": PerSite()})
    def score(self, cohort: Cohort, **means: Array) -> Reply:
        """The number of held-out rows, and the three models' summed errors on them."""
        X, y = cohort.rows["X"], cohort.rows["y"]
        scores = {}
        for model, mean in means.items():
            offsets = cohort.private(model, default=np.zeros_like(mean.T))
            scores[model] = cohort.matmul(X, mean + offsets.mT)
        held_out = 1 - cohort.rows["training"]
        totals = cohort.totals(held_out[:, None] * self.row_terms(scores, y))
        by_site = dict(zip(cohort.names, totals.tolist(), strict=True))
        return Reply(send=add_sites(totals), facts=by_site)

    def row_terms(self, scores: Arrays, y: Array) -> Array:
        """By row: 1, each model's loss, the squared gain over each baseline, each model's hit."""
        outcome, targets = self.outcome, self.outcome.targets(y)
        losses = [outcome.losses(scores[model], targets) for model in MODELS]
        if not outcome.classes:
            losses = [2 * loss for loss in losses]
        gains = [(loss - losses[0]) ** 2 for loss in losses[1:]]
        hits = [outcome.most_likely(scores[model]) == y for model in MODELS if outcome.classes]
        return np.column_stack([np.ones(len(y)), *losses, *gains, *hits])


def add_sites(totals: Array) -> Arrays:
    """From each site's sums of `row_terms`: their total, and how many sites were tested and
    gained over each baseline."""
    gained = totals[:, 2:4] > totals[:, [1]]
    return {
        "totals": totals.sum(axis=0),
        "sites": np.append((totals[:, 0] > 0).sum(), gained.sum(axis=0)),
    }
