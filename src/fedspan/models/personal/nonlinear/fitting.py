"""The stages of a nonlinear fit, and its two baselines on the same terms.

A row scores φ(x)·γ + z(x)·uᵢ. The shared terms φ are ramps between pooled quantiles, and their
products. A site's head uᵢ acts on the lines and coarse ramps z. First γ grows, with the heads
integrated out and a learned prior variance for each term. Then shrunk FedRep finds directions in
what γ leaves. Last, γ is solved again under the heads' final covariance.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.models.personal.nonlinear.directions import ResidualFedRep
from fedspan.models.personal.nonlinear.growth import CURVE, Growth, Model, Refit
from fedspan.models.personal.nonlinear.steps import NonlinearSteps
from fedspan.models.personal.nonlinear.terms import Kind, Ramps
from fedspan.models.personal.nonlinear.variances import Variances
from fedspan.models.personal.predictor import Predictor
from fedspan.models.personal.shrunk.outcomes import Outcome
from fedspan.models.personal.shrunk.ranks import RankSelection

#: A table with more columns or features than this gets the linear model; see `is_too_wide`.
MAX_COLUMNS, MAX_FEATURES = 512, 2048
#: The most rounds for growing the terms, and for a refit of γ.
GROWTH_ROUNDS, REFIT_ROUNDS = 16, 4
#: The refits that follow make small gains in the heads' covariance worthless.
LOOSER = 50
#: A column's curve differs between sites if its variance is this many standard errors.
CLEAR = 2.0
#: The heads' own variances, which rank 0 has for free, take up much of what one direction explains.
FIRST_SURCHARGE = 0.15


def is_too_wide(columns: int, features: int, outcome: Outcome) -> bool:
    """Whether the terms' cross products, one matrix for each output, would be too large."""
    return columns > MAX_COLUMNS or features**2 * outcome.outputs > MAX_FEATURES**2


@dataclass(frozen=True)
class NonlinearFit:
    federation: Federation
    outcome: Outcome
    tolerance: float
    #: Added to the label of each progress bar.
    note: str = ""

    def grow(self, ramps: Ramps) -> Model:
        growth = Growth(self.outcome, Model.starting(ramps, self.outcome))
        model = self._run(growth, GROWTH_ROUNDS, "Curves")
        groups = np.unique(model.head_prior.groups, return_inverse=True)[1]
        evidence = np.bincount(groups, model.head_evidence) / np.sqrt(np.bincount(groups))
        kept = (model.head_prior.kinds < CURVE) | (evidence[groups] > CLEAR)
        return model.with_heads(model.head_terms[kept], model.head_prior.select(kept))

    def personal(
        self, model: Model, ranks: tuple[int, ...], rounds: int
    ) -> tuple[Model, dict[int, float], Result]:
        """Choose the heads' shared directions, and refit γ. Also each rank's score."""
        tolerance = LOOSER * self.tolerance
        fedrep = ResidualFedRep(self.outcome, ranks, tolerance=tolerance, predictor=model.predictor)
        label = "Personalised" + self.note
        result = run(
            fedrep,
            self.federation,
            rounds=rounds,
            tolerance=tolerance,
            keep_private=True,
            label=label,
        )
        selection = replace(RankSelection.from_state(result.state), first_surcharge=FIRST_SURCHARGE)
        model = self._refit(model, fedrep.tuned(selection.best), REFIT_ROUNDS, "Curves")
        return model, selection.scores(), result

    def pooled(self, model: Model) -> Predictor:
        """The same terms with no heads, and their priors tuned again."""
        predictor = replace(
            model.predictor, scales=np.zeros(1), basis=np.zeros((1, 0)), head_terms=np.zeros(1, int)
        )
        return self._refit(model, predictor, 2 * REFIT_ROUNDS, "One global model").predictor

    def alone(self, model: Model) -> Predictor:
        """Ridge on the same terms at each site, which keeps its coefficients as "alone".

        Each kind of term has one penalty, from the size of the sites' coefficients of that kind.
        """
        predictor = model.predictor
        squares = (model.coefficients**2).mean(axis=1) / model.noise + (model.probes**2).mean(
            (0, 2)
        )
        squares[model.head_terms] += predictor.scales**2 + (predictor.basis**2).sum(axis=1)
        kinds = np.append(len(Kind), model.prior.kinds[1:])
        variances = np.bincount(kinds, squares)[kinds] / np.bincount(kinds)[kinds]
        variances[0] = self.outcome.free_spread**2
        terms, basis = np.arange(len(variances)), np.zeros((len(variances), 0))
        alone = Predictor(0 * model.coefficients, np.sqrt(variances), basis, model.terms, terms)
        self.federation.sum(NonlinearSteps(self.outcome, "alone").keep_heads, **alone.to_arrays())
        return alone

    def _refit(self, model: Model, heads: Predictor, rounds: int, label: str) -> Model:
        assert heads.head_terms is not None
        ones, terms = np.ones(len(heads.scales)), heads.head_terms
        prior = Variances.starting_at(heads.scales**2, ones, terms, terms)
        first = model.with_heads(terms, prior, heads.basis)
        return self._run(Refit(self.outcome, first), rounds, label)

    def _run(self, algorithm: Refit, rounds: int, label: str) -> Model:
        result = run(
            algorithm,
            self.federation,
            rounds=rounds,
            tolerance=LOOSER * self.tolerance,
            keep_private=True,
            label=label + self.note,
        )
        return Model.from_state(result.state)
