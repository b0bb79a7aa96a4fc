"""Weights from a logistic model of the treatment T, whose fitted probability is e.

    estimand   T = 1     T = 0
    ATE        1 / e     1 / (1 − e)
    ATT        1         e / (1 − e)
    overlap    1 − e     e

The outcome's score Σ sᵢ depends on that model's coefficients γ through the weights. So, with uᵢ and
I the score and information of γ, a row's part in the sandwich is (Lunceford and Davidian 2004)

    sᵢ + (Σⱼ sⱼ ∂log wⱼ/∂γ) I⁻¹ uᵢ
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import scipy

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.rows import Design, Imputed, Prepared, Variable, Weight
from fedspan.core.scope import Parts
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.columns import find_column, find_columns, match_column
from fedspan.data.formula import Formula, FormulaEncoder
from fedspan.data.formula.expansion import Term
from fedspan.data.levels import is_yes_no
from fedspan.data.reading import number_column
from fedspan.data.schema import Column, Schema
from fedspan.regression.conditioning import conditioned
from fedspan.regression.formulas import FORMULA_EXCHANGES, agree_formula, formula_parts
from fedspan.regression.generalized import GeneralizedLinear
from fedspan.regression.inference import inference, inverse_root
from fedspan.regression.newton import STUDY_SANDWICH_TOLERANCE, Newton
from fedspan.regression.outcomes import Event
from fedspan.regression.reader import RowReader, weights_and_clusters
from fedspan.regression.settings import WeightingSettings
from fedspan.regression.start import begin
from fedspan.regression.sums import LikelihoodSums

MAX_ROUNDS = 50
#: The most that the weights can need.
WEIGHTING_EXCHANGES = MAX_ROUNDS + FORMULA_EXCHANGES + 12


@dataclass(frozen=True)
class PropensityEncoder(FormulaEncoder):
    """The encoder of the treatment's model, whose formula a plan fixes beside the outcome's."""


@dataclass(frozen=True)
class Treatment:
    """A column of two arms, with the treated last. It may be the target of a descriptive table."""

    name: str
    arms: tuple[str, ...]

    def share(self, schema: Schema) -> float:
        """The share of the rows that are treated."""
        column = _column(schema, self.name)
        if column.kind == "number":
            return abs(column.mean - float(self.arms[0]))
        return column.counts[column.levels.index(self.arms[1])] / sum(column.counts)

    def read(self, schema: Schema, cohort: Cohort) -> Variable:
        column, frame = _column(schema, self.name), cohort.rows["X"]
        own = match_column(frame.columns, column.name)
        values = cohort.rows["y"] if own is None else frame[own]
        if column.kind == "category":
            treated = column.indices(values) == column.levels.index(self.arms[1])
        else:
            codes = number_column(values, cohort.describe_row, column.form)
            treated = np.abs(codes - float(self.arms[1])) < 0.5
        return Variable(1.0 * treated, column.name, as_read=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class TreatmentReader(RowReader):
    """The rows of the treatment's model."""

    treatment: Treatment

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        usual = weights_and_clusters(cohort) | self._marks(cohort)
        return usual | {
            "X": self._design(cohort.rows["X"], cohort.describe_row, cohort.describe_site()),
            "y": self.treatment.read(self.encoder.schema, cohort),
            "offset": Variable(np.zeros(cohort.n_rows), "the offset", as_read=True),
        }


@dataclass(frozen=True, eq=False)
class Weights:
    """A fitted model of the treatment, by which a site weighs its own rows."""

    encoder: FormulaEncoder
    treatment: Treatment
    #: γ for the encoder's columns, and R, where R Rᵀ is the inverse of its information.
    coefficients: Array
    root: Array
    estimand: str
    trim: float | None
    #: Rᵀ (Σ uᵢuᵢᵀ) R, from that model's own sums, in which small cells make it `approximate`.
    meat: Array | None = None
    approximate: bool = False

    def add(
        self, reader: object, cohort: Cohort, prepared: dict[str, Prepared]
    ) -> dict[str, Prepared]:
        """The rows with their new "weight", and with what the sandwich needs."""
        design, treated = self.read(cohort)
        odds, given = design.values @ self.coefficients, prepared["weight"].values
        weight, slope = self.untrimmed(odds, treated.values)
        capped, whitened = self.trimmed(weight), design.values @ self.root
        residuals = given * (treated.values - scipy.special.expit(odds))
        return prepared | {
            "weight": Weight(given * capped),
            "propensity X": design,
            "treated": treated,
            "weight slopes": Imputed(whitened * (slope * (capped == weight))[:, None]),
            "weight scores": Imputed(whitened * residuals[:, None]),
        }

    def read(self, cohort: Cohort) -> tuple[Design, Variable]:
        encoder = self.encoder
        X = encoder.transform(cohort.rows["X"], cohort.describe_row, cohort.describe_site())
        design = Design(X, encoder.feature_names, as_read=encoder.screened_features)
        return design, self.treatment.read(encoder.schema, cohort)

    def untrimmed(self, log_odds: Array, treated: Array) -> tuple[Array, Array]:
        """Each row's weight, and the derivative of its logarithm in the log odds."""
        side = 1 - 2 * treated
        # The probability of the arm that the row is not in.
        other = scipy.special.expit(side * log_odds)
        if self.estimand == "ATE":
            return 1 + np.exp(side * log_odds), side * other
        if self.estimand == "ATT":
            return np.exp((1 - treated) * log_odds), 1 - treated
        return other, side * (1 - other)

    def trimmed(self, weight: Array) -> Array:
        return weight if self.trim is None else np.minimum(weight, self.trim)


@dataclass(frozen=True, kw_only=True)
class _Crossed(Formula):
    """Each of a formula's terms times each of another's, for a site to screen."""

    times: Formula

    @property
    def terms(self) -> list[Term]:
        pairs = product(super().terms, self.times.terms)
        return [tuple(dict.fromkeys(own + other)) for own, other in pairs]


@dataclass(frozen=True)
class Propensity:
    """What the settings ask for."""

    settings: WeightingSettings

    @cached_property
    def formula(self) -> Formula:
        """The terms alone."""
        self.treatment_and_level()
        return Formula("~" + str(self.settings.propensity).partition("~")[2])

    def treatment_and_level(self) -> tuple[str, str | None]:
        """The treatment's column, and the treated level if the formula names it."""
        whole = Formula(str(self.settings.propensity))
        left = whole.outcome[0].expression if whole.outcome else ("",)
        if left[0] == "==" and (left[1][0], left[2][0]) == ("column", "number"):
            left = "is", left[1][1], cells.label(left[2][1])
        if left[0] not in ("column", "is") or whole.dotted or whole.offsets or not whole.terms:
            raise SettingError(
                "propensity must name the treatment and list its terms, as in 'treated ~ age + "
                "sex' or \"arm == 'drug' ~ age + sex\", with no '.' and no offset"
            )
        return left[1], left[2] if left[0] == "is" else None

    @property
    def terms(self) -> str:
        """The treatment and the terms, as they can be added to another formula."""
        return f"`{self.treatment_and_level()[0]}` + ({self.formula.text[1:]})"

    def crossed(self, outcome: Formula | None = None) -> Formula:
        """The terms as they split the sums: in each arm, and with each term of the outcome's."""
        treatment = f"`{self.treatment_and_level()[0]}`"
        if outcome is None:
            return _Crossed(treatment, times=self.formula)
        return _Crossed(f"{outcome.text} + {treatment}", outcome.specials, times=self.formula)

    def parts(self) -> Parts:
        """What its requests may hold; see `Scope`."""
        parts = dict(formula_parts(self.formula))
        parts[PropensityEncoder] = parts.pop(FormulaEncoder)
        return parts | {
            GeneralizedLinear: GeneralizedLinear("binomial").settings,
            Event: {},
            LikelihoodSums: {},
            Treatment: {"name": self.treatment_and_level()[0]},
            TreatmentReader: {},
            Weights: {"estimand": self.settings.estimand, "trim": self.settings.trim},
        }

    def fit(
        self, federation: Federation, schema: Schema, reference: dict[str, str], errors: str
    ) -> Weights:
        """Fit the treatment's model. `reference` has the levels that are not the treated one."""
        treatment = self._treatment(schema, reference)
        names = find_columns(schema.names, self.formula.columns, "the data")
        names.append(_column(schema, treatment.name).name)
        columns = tuple(column for column in schema.columns if column.name in names)
        schema = Schema(schema.rows, columns, schema.target)
        reference = {name: level for name, level in reference.items() if name in names}
        encoder = agree_formula(
            federation,
            self.formula,
            schema,
            intercept=True,
            center=True,
            reference=reference,
            kind=PropensityEncoder,
        )
        event = Event(treatment.name, treatment.share(schema), classes=treatment.arms)
        model = GeneralizedLinear("binomial", outcome=event)
        reader = TreatmentReader(model, encoder, treatment=treatment)
        problem = conditioned(begin(federation, reader, errors))
        tolerance = STUDY_SANDWICH_TOLERANCE if federation.costly_exchanges else 1e-7
        solution = Newton(problem, tolerance, MAX_ROUNDS).solve()
        if solution.directions:
            names = [name for name in inference(solution)["unbounded"] if name != "intercept"]
            raise DataError(
                f"{listed(names)} decide {treatment.name!r} for some people, who so have no one "
                "to be compared with: leave them out with where, or merge rare levels"
            )
        if not solution.result.converged:
            raise DataError(f"the propensity model did not converge: {solution.result.reason}")
        fitted, settings = solution.problem.reader, self.settings
        basis = np.eye(fitted.width) if fitted.basis is None else fitted.basis
        root, sums = inverse_root(solution), solution.sums
        found = basis @ solution.theta, basis @ root, settings.estimand, settings.trim
        meat = root.T @ sums["meat"] @ root if "meat" in sums else None
        return Weights(fitted.encoder, treatment, *found, meat, bool(sums.get("approximate")))

    def _treatment(self, schema: Schema, reference: dict[str, str]) -> Treatment:
        name, level = self.treatment_and_level()
        column = _column(schema, name)
        if len(arms := column.levels or column.two_codes) != 2:
            raise SettingError(
                f"propensity needs a treatment of two arms, such as 0 and 1, unlike {name!r}: keep "
                "two of its levels with where"
            )
        column = replace(column, levels=arms)
        control = reference.get(match_column(reference, name) or "")
        if level is not None and column.find([level])[0] < 0:
            raise SettingError(f"column {name!r} has no level {level!r}; it has {listed(arms)}")
        is_said = level or control or is_yes_no(arms) or column.ordered
        if self.settings.estimand == "ATT" and not is_said:
            raise SettingError(
                f"ATT is the effect among the treated, but nothing says which of {listed(arms)} "
                f"those are: begin propensity with {name} == {arms[1]!r}, or the other"
            )
        first = column.reference_index(control) if level is None else 1 - column.find([level])[0]
        return Treatment(name, (arms[first], arms[1 - first]))


def _column(schema: Schema, name: str) -> Column:
    if schema.target is not None and match_column([schema.target.name], name):
        return schema.target
    return schema.by_name[find_column(schema.names, name, "the data")]
