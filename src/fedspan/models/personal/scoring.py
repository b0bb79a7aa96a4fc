"""Scoring models on rows that they have not seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.algorithms import validation
from fedspan.algorithms.summaries.blurring import Blur
from fedspan.core.cohort import Cohort
from fedspan.core.folds import Groups, fold_of_rows
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.ragged import Ragged
from fedspan.core.release import PerSite, summed
from fedspan.core.types import Array, Arrays
from fedspan.models.personal.predictor import Predictor
from fedspan.models.personal.shrunk.outcomes import Outcome

BASELINES = ("alone", "pooled")
MODELS = ("personal", *BASELINES)
#: Either may be the best single model: one fitted without heads, or the personalised model's
#: shared part. Heads must beat both, or their gain may only be that of a weaker penalty.
GLOBAL_MODELS = ("pooled", "population")


@dataclass(frozen=True)
class Scoring(Workload):
    """Scores each of `MODELS` on the rows that are not "training"."""

    outcome: Outcome

    cohort_bytes: ClassVar[int] = 2 << 20

    @site_step(
        "Scoring.score",
        sends=summed("totals", "sites") | validation.SENDS | {"site_scores": PerSite()},
    )
    def score(self, cohort: Cohort, blur: Array | None = None, **models: Array) -> Reply:
        """The number of held-out rows, the models' summed errors on them, and blurred risks."""
        X, scores = cohort.rows["X"], {}
        for model in MODELS:
            predictor = Predictor.from_arrays(models, f"{model}/")
            shared, Z = predictor.split(predictor.features(X))
            heads = cohort.private(model, default=np.zeros((shared.shape[1], Z.shape[1])))
            scores[model] = shared + cohort.matmul(Z, heads.mT)
            scores.setdefault("population", shared)
        held_out = 1 - cohort.rows["training"]
        noise = Blur.of(cohort, blur)
        return self.measure(cohort, cohort.names, scores, cohort.rows["y"], held_out, noise)

    def measure(
        self,
        sites: Ragged,
        names: Sequence[str],
        scores: Arrays,
        y: Array,
        tested: Array,
        blur: Blur | None = None,
    ) -> Reply:
        terms = np.stack([self._row_terms(scores, model, y) for model in GLOBAL_MODELS], axis=1)
        totals = sites.totals(tested[:, None, None] * terms)
        sums, measures = add_sites(totals), [None] * len(sites)
        if self.outcome.classes:
            expected, targets = self.outcome.expected(scores["personal"]), self.outcome.targets(y)
            risks, measures = validation.Predictions(
                sites, expected, targets, tested, True
            ).measure(blur)
            sums |= risks
        own = zip(names, totals.tolist(), measures, strict=True)
        return Reply(send=sums, facts={n: {"totals": t, "validation": m} for n, t, m in own})

    def _row_terms(self, scores: Arrays, global_model: str, y: Array) -> Array:
        """By row: 1, each model's loss, the squared gain over each baseline, each model's hit."""
        outcome, targets = self.outcome, self.outcome.targets(y)
        compared = [scores[model] for model in ("personal", "alone", global_model)]
        losses = [
            outcome.losses(each, targets) * (1 if outcome.classes else 2) for each in compared
        ]
        gains = [(loss - losses[0]) ** 2 for loss in losses[1:]]
        hits = [outcome.most_likely(each) == y for each in compared if outcome.classes]
        return np.column_stack([np.ones(len(y)), *losses, *gains, *hits])


def add_sites(totals: Array) -> Arrays:
    """Add (sites, global models, terms) over sites, and count those tested and that gained."""
    flags = np.concatenate([totals[..., :1] > 0, totals[..., 2:4] > totals[..., 1:2]], axis=2)
    return {"totals": totals.sum(axis=0), "sites": flags.sum(axis=0)}


@dataclass(frozen=True)
class LeftOutScoring(Workload):
    """Scores each site by the shared part of the model that was fitted without its group."""

    outcome: Outcome
    groups: Groups

    cohort_bytes: ClassVar[int] = 2 << 20

    @site_step("LeftOutScoring.score", sends=validation.SENDS | {"site_leave_out": PerSite()})
    def score(
        self, cohort: Cohort, unit: Array, blur: Array | None = None, **models: Array
    ) -> Reply:
        """The summed errors, and blurred risks, of a model that has not seen this site."""
        X, targets = cohort.rows["X"], self.outcome.targets(cohort.rows["y"])
        folds, scores = fold_of_rows(cohort, self.groups), np.empty_like(targets)
        for fold in np.unique(folds):
            predictor = Predictor.from_arrays(models, f"{fold}/")
            scores[folds == fold] = predictor.features(X[folds == fold]) @ predictor.coefficients
        scaled = unit * self.outcome.expected(scores), unit * targets
        predictions = validation.Predictions(
            cohort, *scaled, np.ones(len(X)), bool(self.outcome.classes)
        )
        sums, measures = predictions.measure(Blur.of(cohort, blur))
        return Reply(send=sums, facts=dict(zip(cohort.names, measures, strict=True)))
