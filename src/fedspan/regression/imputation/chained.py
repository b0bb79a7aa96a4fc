"""Multiple imputation by chained equations (van Buuren and Groothuis-Oudshoorn 2011), from sums.

In each of m chains, and for each incomplete variable in turn:

    site:         send the gradient and Hessian of its regression on all others, over the rows
                  that have it, as the chain has now completed them
    coordinator:  take a Newton step to β̂;  draw σ² and β ~ N(β̂, σ²H⁻¹)
    site:         draw its own intercept given β, and then the variable's missing values

The step is exact for a number. For a category it follows the optimum from cycle to cycle. One
exchange carries all chains: the draws for one variable, and the sums for the next. The last
carries the sums that show exact relations between the columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.quadratic import cholesky, solve_definite
from fedspan.core import seeding
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.private import ragged
from fedspan.core.ragged import Ragged
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.regression.imputation.regression import Regression, Variable, normal
from fedspan.regression.imputation.relations import COMPLETE_SUMS, complete_sums

#: The prior on a standardised slope, of deviation 2.5, which keeps collinear or separating columns
#: finite.
RIDGE = 2.5**-2
#: This much curvature for each row keeps a step solvable where σ is 0. It moves no optimum.
DAMPING = 1e-12
#: The most that one Newton step moves a log odds.
MAX_LOGIT_STEP = 3.0
#: The bounds on λ, the variance within sites over that between them.
PRECISIONS = 1e-6, 1e4


@dataclass(frozen=True)
class ChainedEquations:
    """Imputes the "gaps", by variable, of the prepared "table", whose first column is ones.

    Rows that are not "counted" get imputations, but inform none.
    """

    variables: tuple[Variable, ...]
    #: The columns of the table.
    width: int
    chains: int
    cycles: int

    @property
    def rounds(self) -> int:
        return self.cycles * len(self.variables) + 1

    def start(self, federation: Federation) -> Arrays:
        state: Arrays = {}
        for j, variable in enumerate(self.variables):
            beta = np.zeros((self.chains, self.width - variable.width, variable.width))
            beta[:, 0] = variable.marginal
            state |= {f"beta {j}": beta, f"precision {j}": np.ones(self.chains)}
        return state

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        j = (federation.round - 1) % len(self.variables)
        beta, precision = state[f"beta {j}"], state[f"precision {j}"]
        drawn = {name: array for name, array in state.items() if name.startswith("drawn")}
        total = ask_all(federation, self.impute, beta=beta, precision=precision, **drawn).total
        if federation.round == self.rounds:
            return state | total
        generator = seeding.generator(federation.seed, "imputation", federation.round)
        variable, used = self.variables[j], self._predictors(federation.round)
        chains = (
            _update(variable, beta[m], used, {n: s[m] for n, s in total.items()}, generator)
            for m in range(self.chains)
        )
        names = f"beta {j}", f"precision {j}", "drawn_beta", "drawn_sigma"
        updated = dict(zip(names, map(np.array, zip(*chains, strict=True)), strict=True))
        return state | updated | {"drawn_precision": precision}

    def _predictors(self, round: int) -> Array:
        """Which of the other columns this round's regression uses.

        The first of several cycles leaves out the variables whose gaps still hold random starts.
        Two close columns that are missing together would hold each other to those for ever.
        """
        used = np.ones(self.width, bool)
        if self.cycles > 1:
            for waiting in self.variables[round:]:
                used[waiting.columns] = False
        return np.delete(used, self.variables[(round - 1) % len(self.variables)].columns)

    @site_step(
        "ChainedEquations.impute",
        sends=summed(
            "gradient", "hessian", "squares", "rows", "intercept squares", "intercept freedom"
        )
        | COMPLETE_SUMS,
    )
    def impute(self, cohort: Cohort, beta: Array, precision: Array, **drawn: Array) -> Reply:
        """Cross-products of all columns, imputed values included, over the rows that have one.

        In the last round they are over the rows that have all.
        """
        gaps, counted = cohort.rows["gaps"], cohort.rows["counted"]
        last, turn = ((cohort.round - back) % len(self.variables) for back in (2, 1))
        values = self._kept(cohort) if drawn else self._first_draws(cohort)
        owners, sums = np.nonzero(gaps)[1], []
        for m, table in enumerate(self._fill(cohort.rows["table"], gaps, values)):
            if drawn:
                variable, missing, sigma = (
                    self.variables[last],
                    gaps[:, last],
                    drawn["drawn_sigma"][m],
                )
                parameters = drawn["drawn_beta"][m], drawn["drawn_precision"][m]
                fit = Regression(cohort, variable, table, counted & ~missing, *parameters)
                noise = [cohort.uniform(f"site {m} {k}") for k in range(variable.width)]
                predictors = fit.predictors(sigma * normal(np.array(noise).T[cohort.offsets[:-1]]))
                new = variable.draw(predictors[missing], sigma, cohort.uniform(f"row {m}")[missing])
                values[owners == last, m], table[missing, variable.columns] = (
                    new,
                    variable.encode(new),
                )
            if cohort.round < self.rounds:
                observed = counted & ~gaps[:, turn]
                fit = Regression(
                    cohort, self.variables[turn], table, observed, beta[m], precision[m]
                )
                sums.append(fit.sums())
        keep = {"imputed": ragged(Ragged(cohort.totals(gaps.sum(axis=1))).split(values))}
        if cohort.round == self.rounds:
            return Reply(keep=keep, send=complete_sums(cohort))
        return Reply(keep=keep, send={n: np.stack([own[n] for own in sums]) for n in sums[0]})

    def completed(self, cohort: Cohort, table: Array, gaps: Array) -> Iterator[Array]:
        """A copy of the table for each chain, with the values that the sites last drew."""
        return self._fill(table, gaps, self._kept(cohort))

    def _fill(self, table: Array, gaps: Array, values: Array) -> Iterator[Array]:
        owners = np.nonzero(gaps)[1]
        for chain in values.T:
            filled = table.copy()
            for j, variable in enumerate(self.variables):
                filled[gaps[:, j], variable.columns] = variable.encode(chain[owners == j])
            yield filled

    def _kept(self, cohort: Cohort) -> Array:
        """The values that the sites last drew, as (gaps, chains) with the gaps row after row."""
        by_site = cohort.private("imputed", default=np.array(None))
        return np.concatenate([np.empty((0, self.chains)), *by_site])

    def _first_draws(self, cohort: Cohort) -> Array:
        rows, owners = np.nonzero(cohort.rows["gaps"])
        values = np.empty((len(rows), self.chains))
        for m, j in np.ndindex(self.chains, len(self.variables)):
            variable, uniform = (
                self.variables[j],
                cohort.uniform(f"start {m} {j}")[rows[owners == j]],
            )
            predictors = np.tile(variable.marginal, (len(uniform), 1))
            values[owners == j, m] = variable.draw(predictors, 1.0, uniform)
        return values


def _update(
    variable: Variable, beta: Array, used: Array, sums: Arrays, generator: np.random.Generator
) -> tuple[Array, float, Array, float]:
    """One chain's β̂ and next λ (MacKay 1992), and its draws of β and σ."""
    from scipy.linalg import solve_triangular

    free = np.tile(used, variable.width)
    flat, gradient = beta[used].T.ravel(), sums["gradient"][free]
    hessian = sums["hessian"][np.ix_(free, free)] + DAMPING * sums["rows"] * np.eye(len(flat))
    variance = sigma = 1.0
    if not variable.shares:
        # σ comes from the residuals alone: the prior must add no noise to a close fit.
        squares = max(float(sums["squares"] - gradient @ solve_definite(hessian, gradient)), 0)
        freedom = max(int(sums["rows"]) - len(flat), 1)
        variance, sigma = squares / freedom, np.sqrt(squares / generator.chisquare(freedom))
    ridge = np.tile(variance * RIDGE * (np.flatnonzero(used) > 0), variable.width)
    hessian += np.diag(ridge)
    step = -solve_definite(hessian, gradient + ridge * flat)
    if variable.shares:
        step /= max(1, np.abs(step).max() / MAX_LOGIT_STEP)
    noise = solve_triangular(cholesky(hessian).T, generator.standard_normal(len(flat)))
    precision = (
        variance * float(sums["intercept freedom"]) / max(float(sums["intercept squares"]), 1e-100)
    )
    best, drawn = np.zeros((2, *beta.shape))
    best[used] = (flat + step).reshape(variable.width, -1).T
    drawn[used] = best[used] + sigma * noise.reshape(variable.width, -1).T
    return best, float(np.clip(precision, *PRECISIONS)), drawn, sigma
