"""The coordinator's part of a personalised fit: schema, comparison, then the model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedspan.algorithms import validation
from fedspan.algorithms.summaries.blurring import blur_request
from fedspan.algorithms.summaries.quantiles import Quantiles
from fedspan.core.errors import DataError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.folds import WithoutSites, site_groups, without_each
from fedspan.core.loop import Result, run
from fedspan.core.scope import Scope
from fedspan.core.types import Arrays, Json
from fedspan.data.agreement import TABLE_PARTS
from fedspan.data.encoding import Encoder
from fedspan.data.schema import Column, Schema
from fedspan.estimators.base import Trained
from fedspan.models.personal.comparison import scored_facts
from fedspan.models.personal.holdout import Holdout
from fedspan.models.personal.nonlinear.directions import ResidualSteps
from fedspan.models.personal.nonlinear.dither import continued, thinned
from fedspan.models.personal.nonlinear.fitting import NonlinearFit, is_too_wide
from fedspan.models.personal.nonlinear.steps import NonlinearSteps
from fedspan.models.personal.nonlinear.terms import PROBABILITIES, Ramps
from fedspan.models.personal.predictor import Predictor
from fedspan.models.personal.result import (
    FittedPersonal,
    column_labels,
    encoder_for,
    numeric_features,
    outcome_for,
)
from fedspan.models.personal.scoring import BASELINES, LeftOutScoring, Scoring
from fedspan.models.personal.settings import PersonalSettings, given_ranks
from fedspan.models.personal.shrunk.fedrep import ShrunkFedRep
from fedspan.models.personal.shrunk.model import Shared
from fedspan.models.personal.shrunk.outcomes import Outcome
from fedspan.models.personal.shrunk.ranks import RankSelection
from fedspan.models.personal.shrunk.steps import ShrunkSteps
from fedspan.models.personal.uncertainty import Uncertainty, covered_range, error_counts

AUTO_RANKS = (0, 1, 2, 3, 4, 5, 6, 8, 12, 16)
_LABELS = {"personal": "Personalised", "alone": "Each site alone", "pooled": "One global model"}


def scope(settings: PersonalSettings) -> Scope:
    """All that a fit with these settings may ask of a site."""
    parts: dict[type, Any] = {**TABLE_PARTS, Outcome: {}, ShrunkSteps: {}, Uncertainty: {}}
    if settings.nonlinear:
        parts |= {**Quantiles().parts, NonlinearSteps: {}, ResidualSteps: {}}
    if settings.holdout is not None:
        parts |= {Holdout: {"share": settings.holdout}, Scoring: {}}
    if settings.validate is not None:
        parts |= {WithoutSites: {}, LeftOutScoring: {}}
    # Three models on the training rows and on all, and the refits, each with pilot fits.
    return Scope(parts, exchanges=7 * (2 * settings.max_rounds + 100))


@dataclass(frozen=True)
class _Fits:
    """The personalised model, and any baselines."""

    predictors: dict[str, Predictor]
    noise: float
    #: The shared part's degrees of freedom.
    freedom: float
    rank_scores: dict[int, float]
    result: Result
    #: Of a linear model.
    shared: Shared | None = None


@dataclass(frozen=True)
class Training:
    federation: Federation
    schema: Schema
    settings: PersonalSettings

    def run(self) -> Trained:
        federation, target, encoder = self.federation, self.schema.target, self._encoder
        assert target is not None
        if target.kind == "category" and len(target.levels) < 2:
            raise DataError(f"the target {target.name!r} has only one class, at all sites together")
        federation.prepare(encoder)
        groups = site_groups(federation) if self.settings.validate else None
        ramps = self._ramps()
        scored = self._leave_out(groups, ramps, target) if groups else {}
        scored |= self._compare(ramps, target)
        federation.prepare(encoder)
        fits = self._fit(ramps, self.settings.baselines, "")
        baselines = dict(fits.predictors)
        predictor = baselines.pop("personal")
        arrays: Any = {f"{model}_mean": each.coefficients for model, each in baselines.items()}
        arrays |= self._summarise(predictor) if fits.shared is None else fits.shared.to_arrays()
        measure = Uncertainty(None if target.levels else fits.noise**0.5).measure
        message = predictor.to_arrays() | blur_request(federation)
        sums = federation.sum(measure, columns=numeric_features(encoder), **message)
        fitted = FittedPersonal(
            schema=self.schema,
            noise=fits.noise,
            freedom=fits.freedom / federation.n_rows,
            rank_scores=sorted(fits.rank_scores.items()),
            adapted={},
            per_site=["site_scores", "site_validation", "site_leave_out"],
            covered=covered_range(sums),
            errors=error_counts(sums),
            **arrays | scored,
        )
        return Trained(*fitted.stored(), fits.result)

    @cached_property
    def _encoder(self) -> Encoder:
        return encoder_for(self.schema)

    @property
    def _outcome(self) -> Outcome:
        return outcome_for(self.schema)

    def _ramps(self) -> Ramps | None:
        """The pieces of the curves, or None for a linear model, as that of a wide table is."""
        encoder, numeric = self._encoder, numeric_features(self._encoder)
        wide = is_too_wide(len(self.schema.columns), len(encoder.features), self._outcome)
        if not self.settings.nonlinear or wide or len(encoder.features) == 1:
            return None
        quantiles = Quantiles().find(
            self.federation, numeric, PROBABILITIES, means=0, scales=1, shared=True, tied=True
        )
        floor = self.federation.floors.level_count
        if is_thinned := self.federation.secure and floor > 1:
            # Twice the floor, since the quantiles are blurred and some rows may be held out.
            least = 2 * floor / self.federation.n_rows
            quantiles = np.array([thinned(knots, least) for knots in quantiles])
        columns = column_labels(encoder)[1]
        ends = (np.array([[0], [1]]) - encoder.centers) / encoder.scales
        others = np.setdiff1d(np.flatnonzero(ends.prod(axis=0) < 0), numeric)
        pairs = {j: ends[:, j] for j in others.tolist()}
        knots = dict(zip(numeric.tolist(), quantiles, strict=True))
        ramps = Ramps.place(columns, knots, pairs)
        return continued(ramps, knots) if is_thinned else ramps

    def _compare(self, ramps: Ramps | None, target: Column) -> dict[str, Json]:
        """The comparison on held-out rows, overall and by site."""
        if self.settings.holdout is None:
            return {"comparison": None, "site_scores": {}}
        self.federation.prepare(Holdout(self._encoder, self.settings.holdout))
        predictors = self._fit(ramps, True, " (held out)").predictors
        models: Arrays = {}
        if ramps is not None:
            keep = NonlinearSteps(self._outcome).keep_heads
            self.federation.sum(keep, **predictors["personal"].to_arrays())
        for model, predictor in predictors.items():
            models |= predictor.to_arrays(f"{model}/")
        models |= blur_request(self.federation)
        answer = self.federation.ask(Scoring(self._outcome).score, **models)
        return scored_facts(answer.total, answer.facts, target, "holdout")

    def _leave_out(
        self, groups: list[list[str]], ramps: Ramps | None, target: Column
    ) -> dict[str, Json]:
        """How each group of sites fares under a model that is fitted without it."""

        def fit(others: Federation) -> Predictor:
            return replace(self, federation=others)._fit(ramps, False, "").predictors["personal"]

        models: Arrays = {}
        for fold, predictor in enumerate(without_each(self.federation, groups, fit)):
            models |= predictor.to_arrays(f"{fold}/")
        models |= blur_request(self.federation)
        step = LeftOutScoring(self._outcome, groups).score
        answer = self.federation.ask(step, unit=target.scale or 1.0, **models)
        overall = validation.summarise(answer.total) | {"folds": len(groups)}
        return {"leave_site_out": overall, "site_leave_out": answer.facts}

    def _fit(self, ramps: Ramps | None, baselines: bool, note: str) -> _Fits:
        self.federation.forget()
        if ramps is None:
            fits = self._fit_linear("personal", note)
            for baseline in BASELINES if baselines else ():
                fits.predictors.update(self._fit_linear(baseline, note).predictors)
            return fits
        fit = NonlinearFit(self.federation, self._outcome, self.settings.tol, note)
        grown = fit.grow(ramps)
        rounds = min(self.settings.max_rounds, max(20, self.settings.max_rounds - 20))
        model, scores, result = fit.personal(grown, self._ranks(len(grown.head_terms)), rounds)
        predictors = {"personal": model.predictor}
        if baselines:
            predictors |= {"alone": fit.alone(model), "pooled": fit.pooled(model)}
        # Choosing the terms and their priors uses up about half as many again.
        freedom = min(1.5 * model.freedom + model.basis.size, (model.freedom + model.rows) / 2)
        return _Fits(predictors, model.noise, freedom, scores, result)

    def _fit_linear(self, variant: Any, note: str) -> _Fits:
        ranks = self._ranks(len(self._encoder.features)) if variant == "personal" else (0,)
        algorithm = ShrunkFedRep(self._outcome, ranks, variant, self.settings.tol)
        result = run(
            algorithm,
            self.federation,
            rounds=self.settings.max_rounds,
            tolerance=self.settings.tol,
            keep_private=True,
            label=_LABELS[variant] + note,
        )
        selection = RankSelection.from_state(result.state)
        shared, noise = algorithm.finish(self.federation, selection)
        freedom = selection.evidence.freedom(shared)
        predictors = {variant: Predictor.linear(shared)}
        return _Fits(predictors, noise, freedom, selection.scores(), result, shared)

    def _summarise(self, predictor: Predictor) -> Arrays:
        """Have the sites keep their heads. Returns the model, with its best linear summary."""
        assert predictor.terms is not None
        columns, effects = np.unique(predictor.terms.columns, axis=0, return_inverse=True)
        step = NonlinearSteps(self._outcome).summarise
        sums = self.federation.sum(step, effects=effects, **predictor.to_arrays())
        first, second = sums["effects"] / self.federation.n_rows
        gram, cross = np.split(sums["cross"], [len(sums["cross"])], axis=1)
        solved = np.linalg.pinv(gram, rtol=1e-10, hermitian=True) @ cross
        mean, summary = np.split(solved, [self._outcome.outputs], axis=1)
        shared = Shared(mean, summary @ predictor.basis, predictor.scales[0], 0.0, 0.0)
        # The constant's variance is only rounding, which a square root would magnify.
        variances = second - first**2
        sizes = np.sqrt(np.where(variances > 1e-12 * second, variances, 0).sum(axis=1))
        own = {"summary": summary, "effects": np.column_stack([columns, sizes])}
        return shared.to_arrays() | predictor.to_arrays("model_") | own

    def _ranks(self, width: int) -> tuple[int, ...]:
        """The ranks to try, for heads of this width."""
        features = len(self._encoder.features)
        if (ranks := given_ranks("rank", self.settings.rank)) is None:
            most = min(
                features - 1,
                # n sites differ from their mean in at most n − 1 directions for each output.
                (self.federation.size - 1) * self._outcome.outputs,
                # With nearly as many shared numbers as rows, the evidence rewards interpolation.
                0.5 * self.federation.n_rows / width - 1,
            )
            return tuple(rank for rank in AUTO_RANKS if rank <= max(most, 0))
        if max(ranks) > features:
            raise SettingError(
                f"rank {max(ranks)} exceeds the {features} features, counting the intercept"
            )
        return ranks
