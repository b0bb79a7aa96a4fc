"""A GLM solved by FedSplit, whose rounds send vectors where Newton's send matrices.

The sites whiten their columns by the pooled information. After each stage of rounds, one exchange
of Newton's method checks the answer and gathers the sums for the errors. A model that is too wide
for matrices has its columns scaled and not whitened, and gets no errors.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex import AcceleratedFedSplit, ElasticNet, ExactProx
from fedspan.algorithms.convex.penalty import WhitenedPenalty
from fedspan.algorithms.convex.quadratic import cholesky
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.loop import Result, run
from fedspan.core.messages import Reply, site_step
from fedspan.core.rows import Design, Prepared
from fedspan.core.scope import Parts
from fedspan.core.types import Array, Arrays
from fedspan.models.glm.model import GLM
from fedspan.regression.directions import has_faded
from fedspan.regression.newton import SEPARATED, Newton, Solution, stopping_reason
from fedspan.regression.reader import RowReader
from fedspan.regression.rows import Rows
from fedspan.regression.start import Problem, from_first_sums
from fedspan.regression.sums import START_SENDS, counts, labelled, unlabelled

#: After this many rounds FedSplit whitens again, by the information where it then stands.
STAGE_ROUNDS = 50
#: The sites' prox need only be accurate relative to how far they still are from agreeing.
PROX_TOLERANCE = 1e-2
#: Unwhitened, a lasso has no curvature in most directions, and does best with a shorter step.
SPARSE_STEP = 0.3
#: What all sites together may spend on Anderson's history of very long vectors.
WIDE_HISTORY_BYTES = 512 << 20
#: What all sites together may spend on their copies of the whitening matrix.
MAX_KEPT_BYTES = 512 << 20
#: Waiting for one exchange is taken to cost as much as sending this many numbers.
EXCHANGE_COST = 100_000
#: Where a direction has kept less of its information, only Newton's method can tell if it is flat.
FLATTENED = 1e-3


def cheaper_solver(width: int) -> str:
    """The solver that costs less: Newton's 8 matrices, or FedSplit's 2 and 40 pairs of vectors."""
    matrix, vectors = EXCHANGE_COST + width**2, EXCHANGE_COST + 2 * width
    return "newton" if 8 * matrix <= 2 * matrix + 40 * vectors else "fedsplit"


def fedsplit_parts(model: GLM) -> Parts:
    """What FedSplit's requests may hold; see `Scope`."""
    parts = (AcceleratedFedSplit, ExactProx, ElasticNet, WhitenedPenalty, Whitened, VectorSums)
    fixed = {"site_effects": True} if model.site_effects else {}
    return {type(model.loss): fixed} | {part: {} for part in parts}


def solve_by_fedsplit(newton: Newton) -> Solution:
    """Solve `newton`'s problem to its tolerance."""
    problem, history = newton.problem, list[dict[str, float]]()
    theta, information = newton.start(problem.federation)["x"], problem.first["information"]
    while True:
        if (penalty := newton.penalty) is not None:
            # A lasso's information may be singular.
            information = information + np.diag(penalty.l2 + 1e-6 * information.diagonal().mean())
        root = cholesky(information).T
        whitener = np.linalg.inv(root)
        whitened = penalty and WhitenedPenalty(penalty, whitener)
        method = _method(problem, whitened)
        best = _stage(newton, method, whitener, root @ theta, history, STAGE_ROUNDS, 1 / 3)
        theta = whitened.unwhiten(best) if whitened else whitener @ best

        total = newton.evaluate(theta, final=True)
        state, information = newton.advance(newton.at(theta), total, True), total["information"]
        if not state["unfinished"] or len(history) >= newton.max_rounds:
            return replace(newton.solution(state, history), facts={"finished_by": "fedsplit"})
        may_diverge = penalty is None and problem.model.may_diverge
        if may_diverge and has_faded(information, problem.first["information"], FLATTENED):
            return newton.solve(theta, history)


def begin_wide(federation: Federation, reader: RowReader) -> Problem:
    """A problem whose first "information" is only the matrix's diagonal."""
    federation.prepare(reader)
    total = ask_all(federation, VectorSums(_glm(reader.model)).start, theta=reader.start).total
    return from_first_sums(federation, reader, "classical", total)


def solve_wide(newton: Newton) -> Solution:
    """Solve a problem of `begin_wide`. The tolerance bounds only the scaled gradient."""
    problem, penalty, history = newton.problem, newton.penalty, list[dict[str, float]]()
    federation, first, theta = problem.federation, problem.first, problem.reader.start
    diagonal = first["information"]
    if problem.reader.encoder.intercept:
        theta[0] += first["score"][0] / diagonal[0]
    # A column that does not vary has only rounding on the diagonal.
    scales = 1 / np.sqrt(np.maximum(diagonal, 1e-12 * diagonal.max()))
    scaled = penalty and ElasticNet(penalty.l1 * scales, penalty.l2 * scales**2)
    method = replace(
        _method(problem, scaled),
        step=SPARSE_STEP if scaled and np.any(scaled.l1) else 1.0,
        memory=int(np.clip(WIDE_HISTORY_BYTES // (2 * theta.nbytes * federation.size), 5, 40)),
    )
    theta = scales * _stage(newton, method, scales, theta / scales, history, newton.max_rounds, 1)
    sums = unlabelled(ask_all(federation, VectorSums(_glm(problem.model)).end, theta=theta).total)
    error, facts = history[-1]["residual"], {"finished_by": "fedsplit"}
    is_within = error <= newton.tolerance
    result = Result(
        {}, history, is_within, stopping_reason(len(history), error, newton.tolerance, is_within)
    )
    # With less loss than one row on the wrong side would have, every row is predicted perfectly.
    one_row = math.log(2) * first["weight"] / first["rows"]
    if penalty is None and problem.model.outcome.classes and -sums["log_likelihood"] < one_row:
        result = Result({}, history, False, SEPARATED)
        return Solution(problem, theta, sums, result, facts=facts | {"completely_separated": True})
    return Solution(problem, theta, sums, result, facts=dict(facts))


def _method(problem: Problem, penalty: ElasticNet | WhitenedPenalty | None) -> AcceleratedFedSplit:
    loss = _glm(problem.model).loss
    return AcceleratedFedSplit(loss, prox=ExactProx(PROX_TOLERANCE), penalty=penalty)


def _stage(
    newton: Newton,
    method: AcceleratedFedSplit,
    whitener: Array,
    start: Array,
    history: list[dict[str, float]],
    rounds: int,
    share_of_tolerance: float,
) -> Array:
    """Run some rounds on whitened columns, add them to the history, and return the best point."""
    federation, reader, done = newton.problem.federation, newton.problem.reader, len(history)
    if whitener.nbytes * federation.size > MAX_KEPT_BYTES:
        federation.prepare(Whitened(reader, whitener.shape, whitener))
    else:
        ask_all(federation, VectorSums(_glm(reader.model)).keep_whitener, whitener=whitener)
        federation.prepare(Whitened(reader, whitener.shape))

    def in_standard_errors(_: Federation, state: Arrays) -> dict[str, float]:
        unit = newton.standard_error({"log_likelihood": -state["objective"]})
        return {"residual": float(state["residual"]) / unit}

    result = run(
        method,
        federation,
        rounds=min(rounds, newton.max_rounds - done),
        start={"x": start},
        tolerance=share_of_tolerance * newton.tolerance,
        keep_private=True,
        monitor=in_standard_errors,
        label="FedSplit",
    )
    history += [line | {"round": done + line["round"]} for line in result.history]
    federation.prepare(reader)
    return result.state["best"]


def _glm(model: object) -> GLM:
    assert isinstance(model, GLM)
    return model


@dataclass(frozen=True, eq=False)
class Whitened(Workload):
    """Prepares the reader's rows with X times a matrix or a diagonal.

    It is applied last, since folded into the reader's basis it would round that.
    """

    reader: RowReader
    shape: tuple[int, ...]
    #: None if each site has kept it.
    whitener: Array | None = None

    threaded = True

    @property
    def cohort_bytes(self) -> int:
        return self.reader.cohort_bytes

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        prepared, whitener = self.reader.prepare(cohort), self.whitener
        if whitener is None:
            blank = np.zeros(self.shape)
            whitener = next(iter(cohort.private("whitener", default=blank)), blank)
        X = prepared["X"].values
        names = [f"a combination of {X.shape[1]} columns"] * X.shape[1]
        return prepared | {"X": Design(X @ whitener if whitener.ndim == 2 else X * whitener, names)}


@dataclass(frozen=True)
class VectorSums(Workload):
    """The steps around FedSplit's rounds that send no matrix."""

    model: GLM

    threaded = True

    @site_step("glm.keep_whitener", sends={})
    def keep_whitener(self, cohort: Cohort, whitener: Array) -> Reply:
        """Nothing: the sites receive the matrix that whitens their columns."""
        return Reply(keep={"whitener": np.broadcast_to(whitener, (len(cohort), *whitener.shape))})

    @site_step("glm.wide_start", sends=START_SENDS)
    def start(self, cohort: Cohort, theta: Array) -> Reply:
        """For a very wide model: counts, the score, and each column's information."""
        terms, sums = self.model.first_terms(Rows(cohort), theta)
        sums |= {"score": terms.score(), "information": terms.near.diagonals().sum(axis=0)}
        return Reply(send=labelled(sums | counts(terms.rows), START_SENDS))

    @site_step("glm.wide_end", sends=START_SENDS)
    def end(self, cohort: Cohort, theta: Array) -> Reply:
        """For a very wide model: the deviance and Pearson's statistic at the estimate."""
        terms = self.model.terms(Rows(cohort), theta)
        sums = {"log_likelihood": terms.log_likelihood(), **terms.statistics()}
        return Reply(send=labelled(sums, START_SENDS))
