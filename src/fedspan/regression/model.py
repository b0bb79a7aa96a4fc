"""What a regression model is: an outcome, some linear predictors, and a likelihood's derivatives.

The engine finds the maximum from the sites' sums of those derivatives, and gives the errors,
weights, imputation, fits by site, tests, validation and reports. Most models have a likelihood
that is a sum over rows, and are written as a `RowModel`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.rows import Prepared
from fedspan.core.types import Array, Arrays
from fedspan.data.schema import Column
from fedspan.regression.outcomes import Number, Outcome
from fedspan.regression.rows import Rows

#: The log-likelihood of a row at parameters that the model rules out, such as a risk above 1.
IMPOSSIBLE = -1e100


@dataclass(frozen=True)
class Wording:
    """What tables and reports call a model.

    Args:
        title: Such as "Ordinal regression".
        ratio: What exp(coefficient) is called, if it means anything.
        link: The name of its link function.
        remark: A sentence that helps to read the coefficients.

    Examples:
        >>> wording = Wording("Weibull regression", ratio="time ratio", link="log")
    """

    title: str
    ratio: str | None = None
    link: str | None = None
    remark: str = ""


@dataclass(frozen=True)
class Predictor:
    """One of a model's linear predictors: the formula's terms with their own coefficients.

    Args:
        name: Stands before its coefficients' names, in a model that has several predictors.
        start: The value to start from, when no term has an effect.
        constant: It is one parameter for all rows, such as a shape, and has no terms.
        threshold: It is a constant that the first predictor is subtracted from, and so takes the
            place of an intercept.

    Examples:
        >>> predictors = [Predictor(), Predictor("log shape", constant=True)]
    """

    name: str = ""
    start: float = 0.0
    constant: bool = False
    threshold: bool = False


def blocks(predictors: Sequence[Predictor], columns: int) -> list[slice]:
    """Where each predictor's parameters stand, for a design of this many columns."""
    ends = accumulate((1 if each.constant else columns for each in predictors), initial=0)
    return [slice(start, stop) for start, stop in pairwise(ends)]


class Terms(ABC):
    """A log-likelihood and its derivatives at one point, summed as the `Rows` sum."""

    @abstractmethod
    def log_likelihood(self) -> Array:
        """Up to a constant, and times the dispersion if the model has one."""

    @abstractmethod
    def score(self) -> Array:
        """The gradient of the log-likelihood."""

    @abstractmethod
    def information(self) -> Array:
        """Minus its Hessian."""

    @abstractmethod
    def scores(self) -> Array:
        """(rows, parameters): each row's part in the score, for robust errors."""

    @abstractmethod
    def mass(self) -> Array:
        """The information that one standardised column would have."""

    def expected(self) -> "Terms":
        """The terms whose information gives the standard errors, if that is not the observed."""
        return self

    def outcome_free(self) -> "Terms":
        """The terms whose information does not depend on any row's outcome; see `small_cells`."""
        return self.expected()

    def statistics(self) -> Arrays:
        """Further sums that describe the fit. A model with a dispersion gives "pearson"."""
        return {}

    def derivatives(self) -> Arrays:
        """The sums that a step of Newton's method needs."""
        return {
            "log_likelihood": self.log_likelihood(),
            "score": self.score(),
            "information": self.information(),
        }


class Separable(Terms):
    """Terms to which each row, or each cluster, adds by itself."""

    @abstractmethod
    def among(self, kept: Array) -> Terms:
        """Terms whose information is that of the rows in this mask, which splits no cluster."""


@dataclass(frozen=True)
class Model(ABC):
    """The base of every regression model. Its fields are its settings, which a plan fixes."""

    #: How the outcome is coded, once the sites have agreed on that.
    outcome: Outcome = field(default=Outcome(""), kw_only=True)

    #: The fields that come from the data, and not from the plan.
    agreed: ClassVar[tuple[str, ...]] = ("outcome",)
    #: What its formula may hold beside terms; see `Formula`.
    specials: ClassVar[tuple[str, ...]] = ("cluster",)
    #: Whether clustered errors have a small-sample factor and t tests, as R gives a GLM's.
    small_sample: ClassVar[bool] = True
    #: Whether the information is a sum of squares, in which nothing cancels. Only then can nearly
    #: collinear columns be told from collinear ones.
    exact_information: ClassVar[bool] = True

    @property
    def needs(self) -> type[Outcome]:
        """The kind of outcome."""
        return Number

    @property
    def roles(self) -> tuple[str, ...]:
        """The parts that columns may play beside the outcome and the terms."""
        return "weight", "offset", "cluster"

    @property
    @abstractmethod
    def wording(self) -> Wording: ...

    @property
    def predictors(self) -> Sequence[Predictor]:
        return [Predictor()]

    @property
    def own_baseline(self) -> bool:
        """Whether something takes the place of an intercept, such as a hazard for each site."""
        return any(predictor.threshold for predictor in self.predictors)

    @property
    def site_parameters(self) -> int:
        """How many parameters each site solves for by itself, which cost degrees of freedom."""
        return 0

    @property
    def has_dispersion(self) -> bool:
        """Whether the errors are scaled by Pearson's statistic, and tested by t."""
        return False

    @property
    def quadratic(self) -> bool:
        """Whether the log-likelihood is quadratic, so that one step reaches its maximum."""
        return False

    @property
    def outcome_in_information(self) -> bool:
        """Whether the observed information differs from that of `Terms.outcome_free`."""
        return False

    @property
    def may_diverge(self) -> bool:
        """Whether a coefficient can be infinite, as when a level has no events."""
        return True

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that the plan fixes."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in self.agreed}

    @abstractmethod
    def terms(self, rows: Rows, theta: Array) -> Terms:
        """The log-likelihood and its derivatives at the parameters θ."""

    @abstractmethod
    def derivatives(self, predictors: Array, y: Array) -> tuple[Array, Array, Array]:
        """Each row's log-likelihood, its slopes, and its curvatures (minus the second derivatives).

        With `predictors` as (rows, k), they have the shapes (rows,), (rows, k) and (rows, k, k).
        The log-likelihood may be NaN where the parameters are impossible.
        """

    @abstractmethod
    def predict(self, predictors: Array) -> Array:
        """From (rows, predictors): each row's expected outcome, or its classes' probabilities."""

    def with_site_baselines(self) -> Self | None:
        """The model in which each site has a baseline of its own, if there is one."""
        return None

    def for_outcome(self, outcome: Outcome, target: Column) -> Self:
        """The model once the sites have agreed on its outcome, which `target` describes."""
        return replace(self, outcome=outcome)

    def prepare(self, cohort: Cohort, prepared: dict[str, Prepared]) -> dict[str, Prepared]:
        """Add to the rows, which have "X", "y", "weight", "offset" and any "cluster"."""
        return prepared

    def first_sums(self, rows: Rows, theta: Array) -> Arrays:
        """The derivatives and the "mass" at the start θ, and any sums that are needed only once."""
        terms = self.terms(rows, theta)
        return terms.derivatives() | {"mass": terms.mass()}

    def informed(self, first: Arrays) -> Self:
        """The model as it goes on after the first sums. It raises if they leave nothing to fit."""
        return self

    def first_step(self, step: Array, first: Arrays) -> Array:
        """Improve the step from the start to the maximum of the first quadratic."""
        return step

    def linear_predictors(self, rows: Rows, theta: Array) -> Array:
        """(rows, predictors), with the offset."""
        values = np.empty((len(self.predictors), len(rows.y)))
        parts = blocks(self.predictors, rows.X.shape[1])
        for own, predictor, part, design in zip(
            values, self.predictors, parts, self.designs(rows), strict=True
        ):
            own[:] = rows.times(design, theta[..., part])
            if not predictor.constant:
                own += rows.offset
        return values.T

    def at_own_sites(self, rows: Rows, predictors: Array) -> Array:
        """The linear predictors, with any effects that the rows' sites have of their own."""
        return predictors

    def designs(self, rows: Rows) -> list[Array]:
        """For each predictor, the matrix that its parameters multiply."""
        ones = np.ones((len(rows.y), 1))
        return [ones if predictor.constant else rows.X for predictor in self.predictors]

    def can_fit_alone(self, rows: Rows) -> Array:
        """A mask of the sites whose own rows may be fitted by themselves."""
        return np.ones(len(rows.cohort), bool)

    # What imputation needs beside `derivatives`.

    @property
    def random_slopes(self) -> tuple[int, ...] | None:
        """If each site has a random intercept, the columns that also have a random slope."""
        return None

    def draw_baseline(self, rows: Rows, theta: Array, dispersion: Array, uniform: Array) -> Array:
        """What each row's site adds to its offset by parameters of its own, drawn given θ.

        θ and the dispersion are by site, and `uniform` has a draw for each row.
        """
        return np.zeros(len(rows.y))

    def replicates(self, rows: Rows, errors: str) -> Array:
        """How many outcomes each row has seen at its own values of the columns.

        A weight that stands for other people, as a survey's does, says no more about this one.
        """
        return 1.0 * (rows.weight > 0)

    def is_dispersed(self, errors: str) -> bool:
        """Whether the likelihood is to be divided by a dispersion, under this kind of errors."""
        return self.has_dispersion

    def rescaled(self, pearson_ratio: float, errors: str) -> Self:
        """The model with any parameter of its variance moved to where this ratio would be 1."""
        return self
