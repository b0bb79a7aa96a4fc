"""Fitting the shared curves and interactions, and adding terms on the way."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedspan.core import seeding
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays
from fedspan.models.personal.nonlinear import candidates as choose
from fedspan.models.personal.nonlinear.steps import NonlinearSteps, step_length
from fedspan.models.personal.nonlinear.terms import Kind, Ramps, Terms, single_terms
from fedspan.models.personal.nonlinear.variances import Ridge, Variances, noise_variance
from fedspan.models.personal.predictor import Predictor
from fedspan.models.personal.shrunk.outcomes import Outcome

#: The prior variance at which each `Kind` of term starts, in units of the noise or of log-odds.
STARTS = np.array([0.1, 0.01, 0.05, 0.02, 0.01, 0.01, 0.01, 0.01, 0.003, 3.0])
#: The variance of the shared intercept, which leaves it all but free.
FREE = 1e4
#: The kinds of a head's terms.
INTERCEPT, SLOPE, CURVE = range(3)
MAX_HEAD_CURVES = 40
#: A category with more levels than this has the same effects at all sites.
MAX_HEAD_LEVELS = 200
MAX_PARENTS = 40
PRODUCTS = range(Kind.LINE_BY_LINE, Kind.FOUND)
#: The noise is modelled as growing by this share of its measured slope: at the full slope, rows
#: with large targets, which decide the RMSE, count for too little.
NOISE_SLOPE_SHARE = 0.6
SEARCH_ROUNDS = (3, 5, 7, 9, 11)
#: The heads' variances need this many rounds.
MIN_ROUNDS = 6
TUNING_STEPS, PROBES = 8, 16


@dataclass(frozen=True)
class Model:
    """The coordinator's state between rounds."""

    terms: Terms
    coefficients: Array
    prior: Variances
    head_terms: Array
    head_prior: Variances
    basis: Array
    #: (outputs, terms, PROBES): draws of the error in the coefficients.
    probes: Array
    #: By column: the weight of its curve and its found products, from 0 to 1.
    weights: Array
    #: By head term: its variance over the standard error of that.
    head_evidence: Array
    #: The number of training rows.
    rows: float = 0.0
    noise: float = 1.0
    noise_slope: float = 0.0
    #: The shared part's degrees of freedom.
    freedom: float = 0.0
    #: What the last step gained in log-probability.
    gain: float = 0.0
    searching: bool = True
    #: How many of the last terms a search has proposed, and the next round is to test.
    proposed: int = 0

    @classmethod
    def starting(cls, ramps: Ramps, outcome: Outcome) -> "Model":
        """Lines and, if there is room, coarse ramps. Heads have the lines."""
        lines = np.flatnonzero(ramps.kinds == Kind.LINE)
        lines = lines[np.bincount(ramps.columns[lines])[ramps.columns[lines]] <= MAX_HEAD_LEVELS]
        heads, outputs = lines > 0, outcome.outputs
        starts = np.where(heads, 0.1 / len(lines), 0.3)
        empty = cls(
            Terms(ramps, np.zeros((0, 3), int)),
            np.zeros((0, outputs)),
            Variances.from_array(np.zeros((6, 0))),
            lines,
            Variances.starting_at(starts, np.ones(len(lines)), ramps.columns[lines], SLOPE * heads),
            np.zeros((len(lines), 0)),
            np.zeros((outputs, 0, PROBES)),
            np.zeros(ramps.columns.max() + 1),
            np.zeros(len(lines)),
        )
        wide = np.count_nonzero(ramps.kinds == Kind.COARSE) > choose.MAX_RAMPS / np.sqrt(outputs)
        first = np.flatnonzero(np.isin(ramps.kinds, range(1 if wide else Kind.FINE)))
        return empty.with_ramps(first)

    @property
    def predictor(self) -> Predictor:
        scales = np.sqrt(self.head_prior.values)
        return Predictor(
            self.coefficients, scales, self.basis, self.terms, self.head_terms, self.noise_slope
        )

    @property
    def strongest(self) -> Array:
        """The columns, from the most important down."""
        return choose.descending(self.weights[1:]) + 1

    def with_ramps(self, ramps: Array) -> "Model":
        new = ramps[~np.isin(ramps, self.terms.factors[self.terms.factors[:, 1] == 0, 0])]
        return self.with_terms(single_terms(new), self.terms.ramps.kinds[new], np.ones(len(new)))

    def with_terms(self, factors: Array, kinds: Array, units: Array) -> "Model":
        """New terms start at 0. Those of one kind on the same columns are a group."""
        ramps, added = self.terms.ramps, (0, len(factors))
        size = len(self.weights)
        groups = Terms(ramps, factors).columns @ size ** np.arange(3) * len(Kind) + kinds
        return replace(
            self,
            terms=Terms(ramps, np.vstack([self.terms.factors, factors])),
            coefficients=np.pad(self.coefficients, [added, (0, 0)]),
            prior=self.prior.join(Variances.starting_at(STARTS[kinds], units, groups, kinds)),
            probes=np.pad(self.probes, [(0, 0), added, (0, 0)]),
        )

    def keeping(self, terms: Array) -> "Model":
        """Only these terms, which must leave those of the heads in their places."""
        return replace(
            self,
            terms=Terms(self.terms.ramps, self.terms.factors[terms]),
            coefficients=self.coefficients[terms],
            prior=self.prior.select(terms),
            probes=self.probes[:, terms],
        )

    def with_heads(self, terms: Array, prior: Variances, basis: Array | None = None) -> "Model":
        basis = np.zeros((len(terms), 0)) if basis is None else basis
        evidence = np.zeros(len(terms))
        return replace(
            self, head_terms=terms, head_prior=prior, basis=basis, head_evidence=evidence
        )

    def to_state(self) -> Arrays:
        packed = {"prior": self.prior.to_array(), "head_prior": self.head_prior.to_array()}
        packed |= {"terms": self.terms.factors, "ramps": self.terms.ramps.table}
        return {name: np.asarray(value) for name, value in (vars(self) | packed).items()}

    @classmethod
    def from_state(cls, state: Arrays) -> Self:
        own: dict[str, Any] = {
            k: v if v.ndim else v.item() for k, v in state.items() if k in cls.__annotations__
        }
        own |= {name: Variances.from_array(state[name]) for name in ("prior", "head_prior")}
        own["terms"] = Terms(Ramps(state["ramps"]), state["terms"])
        return cls(**own)


@dataclass(frozen=True)
class Refit:
    """Newton's method on γ, with the heads integrated out and γ's prior tuned at each step.

    A round's cross products hold all that the rows say of γ, so the tuning needs no exchange.
    """

    outcome: Outcome
    first: Model

    def start(self, federation: Federation) -> Arrays:
        return self.first.to_state()

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        model = self._step(federation, Model.from_state(state))[0]
        # A regression's first step is exact.
        return self._state(model, model.gain if self.outcome.classes else 0.0)

    def _state(self, model: Model, gain: float) -> Arrays:
        return model.to_state() | {"residual": np.array(gain / max(1.0, model.rows / 2_000))}

    def _step(self, federation: Federation, model: Model) -> tuple[Model, Arrays, Array]:
        """The next model, the round's sums, and each term's degrees of freedom."""
        step = NonlinearSteps(self.outcome).gram
        sums = federation.sum(step, probes=model.probes, **model.predictor.to_arrays())
        model = replace(model, rows=float(sums["rows"]))
        old, gradient = model.coefficients, sums["gradient"].T
        grams = np.zeros((old.shape[1], len(old), len(old)))
        grams[:, *np.triu_indices(len(old))] = sums["gram"]
        grams += np.triu(grams, 1).mT

        def gram_times(vectors: Array) -> Array:
            return np.asarray((grams @ vectors.T[:, :, None])[:, :, 0].T)

        excess = np.ones(len(old))
        if not self.outcome.classes:
            # Where the noise is larger than usual, a term needs more evidence.
            usual = sums["misfit"] / model.rows * grams[0].diagonal()
            excess = np.maximum(1, sums["weighted"][0] / (usual + 1e-30))
        if model.proposed:
            known = len(old) - model.proposed
            variances = np.append(FREE, model.prior.values[1:known])
            passed = choose.forward_selection(
                grams, gradient + gram_times(old), variances, model.noise * excess[known:]
            )
            kept = np.append(np.arange(known), known + passed)
            model = replace(model.keeping(kept), proposed=0, searching=len(passed) > 0)
            grams = grams[:, kept][:, :, kept]
            gradient, old, excess = gradient[kept], old[kept], excess[kept]
        # A kind that an earlier round switched off gets another chance.
        prior = model.prior.at_least(STARTS[model.prior.kinds] / 100)
        noise, moments = 1.0, gradient + gram_times(old)
        for remaining in reversed(range(TUNING_STEPS)):
            ridge = Ridge.solve(grams, moments, np.append(FREE, prior.values[1:]))
            change, freedom = ridge.coefficients - old, ridge.freedom
            if not self.outcome.classes:
                misfit = sums["misfit"] + (change * (gram_times(change) - 2 * gradient)).sum()
                noise = noise_variance(float(misfit), model.rows, freedom.sum())
            if remaining:
                squares = (ridge.coefficients**2).sum(axis=1) / (noise * excess)
                prior = prior.updated(
                    np.append(0, squares[1:]), np.append(0, freedom[1:]), prior.kinds > Kind.LINE
                )
        coefficients = old + step_length(self.outcome) * change
        draws = seeding.generator(federation.seed, "probes").normal(size=(len(old), PROBES))
        following = replace(
            model,
            coefficients=coefficients,
            prior=prior,
            probes=ridge.roots @ draws,
            weights=_column_weights(model, grams, coefficients),
            noise=noise,
            freedom=freedom.sum(),
            gain=(change * gram_times(change)).sum() / (2 * noise),
        )
        return following, sums, freedom


@dataclass(frozen=True)
class Growth(Refit):
    """As `Refit`, and it also adds terms and tunes a variance for each term of the heads.

    The first round ranks the columns. The strongest get finer ramps and their products, all under
    priors that can switch them off. Later rounds take turns: one searches all products of ramps
    for any that the residuals call for, and the next fits them.
    """

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        model, number = Model.from_state(state), federation.round
        if model.searching and number in SEARCH_ROUNDS:
            room = self._room(federation, model)
            model = self._completed(self._search(federation, model, room), room)
            # With ample rows the likely products matter so little that the refit can fit them.
            done = not model.searching and number >= MIN_ROUNDS and model.rows > choose.AMPLE_ROWS
            return self._state(model, max(model.gain, (not done) * model.rows))
        before = model
        model, sums, freedom = self._step(federation, model)
        room = self._room(federation, model)
        if number == 1:
            model = self._widened(model, room)
        else:
            model = self._refined(self._tuned_heads(model, sums), freedom, room)
            if not self.outcome.classes:
                model = replace(model, noise_slope=_noise_slope(sums["noise"], model.rows))
        if number > max(SEARCH_ROUNDS):
            model = replace(model, searching=False)
        model = self._completed(model, room)
        growing = model.searching or len(model.terms) > len(before.terms) - before.proposed
        return self._state(model, max(model.gain, (growing or number < MIN_ROUNDS) * model.rows))

    def _completed(self, model: Model, room: float) -> Model:
        """Once the search is over, add the likely products."""
        if model.searching or np.isin(model.prior.kinds, PRODUCTS).any():
            return model
        most = min(room, choose.AMPLE_ROWS / model.rows) * choose.MAX_PRODUCTS
        return model.with_terms(*choose.likely_products(model.terms.ramps, model.weights, most))

    def _room(self, federation: Federation, model: Model) -> float:
        """The share of the most terms to use: less for few rows, many classes or huge sites."""
        by_memory = 1e5 * federation.size / federation.n_rows
        return float(min(1, model.rows / 1_000, by_memory) / np.sqrt(self.outcome.outputs))

    def _widened(self, model: Model, room: float) -> Model:
        ramps, columns = model.terms.ramps, model.strongest
        for kind in (Kind.LONG_LINE, Kind.COARSE, Kind.FINE):
            model = model.with_ramps(choose.ramps_of(ramps, kind, columns, room * choose.MAX_RAMPS))

        curves = choose.ramps_of(ramps, Kind.COARSE, columns, room * MAX_HEAD_CURVES)
        factors = model.terms.factors
        terms = np.flatnonzero(np.isin(factors[:, 0], curves) & (factors[:, 1] == 0))
        groups, kinds = -ramps.columns[factors[terms, 0]], np.full(len(terms), CURVE)
        starts = np.full(len(terms), 0.3 / len(model.head_terms))
        added = Variances.starting_at(starts, np.ones(len(terms)), groups, kinds)
        return model.with_heads(np.append(model.head_terms, terms), model.head_prior.join(added))

    def _refined(self, model: Model, freedom: Array, room: float) -> Model:
        """Add the finest ramps to columns that have used up much of their fine ones."""
        kinds, size = model.prior.kinds, len(model.weights)
        fine, columns = kinds == Kind.FINE, model.terms.columns[:, 0]
        used = np.bincount(columns[fine], freedom[fine], size) / self.outcome.outputs
        used[columns[kinds == Kind.FINEST]] = 0
        wanted = choose.descending(used)[: np.count_nonzero(used > 6)]
        most = room * choose.MAX_FINEST - np.count_nonzero(kinds == Kind.FINEST)
        return model.with_ramps(choose.ramps_of(model.terms.ramps, Kind.FINEST, wanted, most))

    def _search(self, federation: Federation, model: Model, room: float) -> Model:
        terms = model.terms
        most = choose.MAX_CANDIDATES * max(room, 0.5 / self.outcome.outputs)
        candidates = choose.search_candidates(terms.ramps, model.strongest, most)
        is_pair = np.count_nonzero(terms.factors, axis=1) == 2
        clarity = (model.coefficients**2).sum(axis=1) / (
            (model.probes**2).sum(axis=(0, 2)) + 1e-300
        )
        parents = choose.descending(is_pair * clarity)[: min(MAX_PARENTS, is_pair.sum())]
        sums = federation.sum(
            NonlinearSteps(self.outcome).search,
            probes=model.probes,
            candidates=terms.ramps.table[candidates],
            parents=parents,
            **model.predictor.to_arrays(),
        )
        statistics = (sums["slopes"] ** 2 / (sums["variances"] + 1e-12)).max(axis=0)
        statistics[statistics < choose.WORTHWHILE * model.rows] = 0
        found = choose.significant_products(
            terms, candidates, parents, statistics, room * choose.MAX_PROPOSED
        )
        model = replace(
            self._tuned_heads(model, sums), searching=len(found) > 0, proposed=len(found)
        )
        units = np.ones(len(found))
        return model.with_terms(found, np.full(len(found), Kind.FOUND), units)

    def _tuned_heads(self, model: Model, sums: Arrays) -> Model:
        """One step towards the restricted maximum likelihood of the heads' variances."""
        noise = (
            1.0
            if self.outcome.classes
            else noise_variance(float(sums["misfit"]), model.rows, model.freedom)
        )
        prior, curvature = model.head_prior, sums["head_curvature"]
        observed = sums["head_squares"] / noise
        expected = np.maximum(curvature - sums["head_probes"], 0.2 * curvature)
        information = sums["head_information"] + 1e-300
        evidence = (prior.values * information + observed - expected) / np.sqrt(2 * information)
        prior = prior.updated(prior.values**2 * observed, prior.values * expected)
        return replace(model, head_prior=prior, head_evidence=evidence)


def _column_weights(model: Model, grams: Array, coefficients: Array) -> Array:
    """The size of each column's effects against the largest, flattened so that none is 0."""
    own = np.flatnonzero(~np.isin(model.prior.kinds, PRODUCTS))[1:]
    columns = model.terms.columns[own]
    same = (columns[:, None] == columns).all(axis=2)
    squares = np.zeros(len(model.weights))
    for gram, values in zip(grams, coefficients[own].T, strict=True):
        parts = values * ((gram[np.ix_(own, own)] * same) @ values)
        squares += np.bincount(columns.ravel(), parts.repeat(3), len(squares))
    squares[0] = 0
    return np.asarray((np.maximum(squares, 0) / (squares.max() + 1e-300) + 0.002) ** 0.3)


def _noise_slope(moments: Array, rows: float) -> float:
    """From a regression of the residuals' sizes on the score: its slope over its intercept."""
    inverse = np.linalg.inv(moments[:2, :2] + 1e-9 * rows * np.eye(2))
    level, slope = fit = inverse @ moments[:2, 2]
    variance = (moments[2, 2] - fit @ moments[:2, 2]) / rows * inverse[1, 1]
    # A slope within three standard errors counts for nothing.
    if slope**2 <= max(9 * variance, 0):
        return 0.0
    shrinkage = 1 - 9 * max(variance, 0) / slope**2
    return float(np.clip(NOISE_SLOPE_SHARE * shrinkage * slope / max(level, 1e-12), -2, 2))
