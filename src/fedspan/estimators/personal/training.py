"""The coordinator's part of a personalised fit: schema, comparison, then the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pandas.api.types import is_list_like

from fedspan.algorithms.personal.holdout import BASELINES, Holdout, Scoring, add_sites
from fedspan.algorithms.personal.shrunk.fedrep import ShrunkFedRep
from fedspan.algorithms.personal.shrunk.model import Shared
from fedspan.algorithms.personal.shrunk.outcomes import Outcome
from fedspan.algorithms.personal.shrunk.ranks import RankSelection
from fedspan.algorithms.personal.shrunk.steps import ShrunkSteps
from fedspan.core.checks import check_integer
from fedspan.core.errors import DataError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.core.scope import Scope
from fedspan.data.agreement import TABLE_PARTS
from fedspan.data.schema import Schema
from fedspan.estimators.base import Trained
from fedspan.estimators.personal.comparison import compare, site_scores
from fedspan.estimators.personal.fitted import FittedPersonal, encoder_for, outcome_for

AUTO_RANKS = (0, 1, 2, 3, 4, 5, 6, 8, 12, 16)
_LABELS = {"personal": "Personalised", "alone": "Each site alone", "pooled": "One global model"}


def scope(rank: Any, holdout: float | None, max_rounds: int) -> Scope:
    _given_ranks(rank)
    parts: dict[type, Any] = {**TABLE_PARTS, Outcome: {}, ShrunkSteps: {}}
    if holdout is not None:
        parts |= {Holdout: {"share": holdout}, Scoring: {}}
    # Three models, on the training rows and on all, each with pilot fits of its own.
    return Scope(parts, exchanges=6 * (2 * max_rounds + 100))


def _given_ranks(rank: Any) -> tuple[int, ...] | None:
    """The ranks to choose from, or None for "auto"."""
    if isinstance(rank, str) and rank == "auto":
        return None
    ranks = list(rank) if is_list_like(rank) else [rank]
    for each in ranks or [rank]:
        check_integer('rank, unless "auto",', each, minimum=0)
    return tuple(sorted({int(each) for each in ranks}))


@dataclass(frozen=True)
class _Fit:
    shared: Shared
    noise: float
    scores: dict[int, float]
    result: Result


@dataclass(frozen=True)
class Training:
    federation: Federation
    schema: Schema
    rank: Any
    max_rounds: int
    tolerance: float

    def run(self, holdout: float | None, baselines: bool) -> Trained:
        target = self.schema.target
        assert target is not None
        if target.kind == "category" and len(target.levels) < 2:
            raise DataError(f"the target {target.name!r} has only one class, at all sites together")
        encoder, comparison, by_site = encoder_for(self.schema), None, {}
        if holdout is not None:
            self.federation.prepare(Holdout(encoder, holdout))
            fits = self._fit_all(BASELINES, " (held out)")
            means = {model: fit.shared.mean for model, fit in fits.items()}
            answer = self.federation.ask(Scoring(outcome_for(self.schema)).score, **means)
            # Older checkpoints hold each site's sums, and not their total.
            sums = answer.total or add_sites(np.array(list(answer.facts.values())))
            comparison, by_site = (
                compare(sums, target, "holdout"),
                site_scores(answer.facts, target),
            )
        self.federation.prepare(encoder)
        fits = self._fit_all(BASELINES if baselines else (), "")
        fit = fits.pop("personal")
        arrays: Any = {f"{model}_mean": baseline.shared.mean for model, baseline in fits.items()}
        fitted = FittedPersonal(
            schema=self.schema,
            noise=fit.noise,
            rank_scores=sorted(fit.scores.items()),
            comparison=comparison,
            site_scores=by_site,
            adapted={},
            per_site=["site_scores"],
            **arrays | fit.shared.to_arrays(),
        )
        return Trained(*fitted.stored(), fit.result)

    def _fit_all(self, baselines: Sequence[Any], note: str) -> dict[str, _Fit]:
        self.federation.forget()
        return {
            model: self._fit(model, _LABELS[model] + note) for model in ("personal", *baselines)
        }

    def _fit(self, variant: Any, label: str) -> _Fit:
        ranks = self._ranks() if variant == "personal" else (0,)
        algorithm = ShrunkFedRep(outcome_for(self.schema), ranks, variant, self.tolerance)
        result = run(
            algorithm,
            self.federation,
            rounds=self.max_rounds,
            tolerance=self.tolerance,
            keep_private=True,
            label=label,
        )
        selection = RankSelection.from_state(result.state)
        return _Fit(*algorithm.finish(self.federation, selection), selection.scores(), result)

    def _ranks(self) -> tuple[int, ...]:
        features = len(encoder_for(self.schema).features)
        if (ranks := _given_ranks(self.rank)) is None:
            outputs = outcome_for(self.schema).outputs
            most = min(
                features - 1,
                # n sites differ from their mean in at most n − 1 directions for each output.
                (self.federation.size - 1) * outputs,
                # With nearly as many shared numbers as rows, the evidence rewards interpolation.
                0.5 * self.federation.n_rows / features - 1,
            )
            return tuple(rank for rank in AUTO_RANKS if rank <= max(most, 0))
        if max(ranks) > features:
            raise SettingError(
                f"rank {max(ranks)} exceeds the {features} features, counting the intercept"
            )
        return ranks
