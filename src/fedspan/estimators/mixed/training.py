"""The coordinator's side of a mixed model, from the settings to the variance components."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.families import FAMILIES
from fedspan.algorithms.glm.alone import FitAlone
from fedspan.algorithms.glm.steps import GLMSteps
from fedspan.algorithms.heterogeneity import heterogeneity
from fedspan.algorithms.mixed.generalized import GeneralizedMixed, whole_covariance
from fedspan.algorithms.mixed.linear import LinearMixed, joint_freedom, satterthwaite
from fedspan.algorithms.mixed.method import (
    TOLERANCE,
    MeanEffects,
    MixedMethod,
    covariance_of,
    newton_step,
)
from fedspan.algorithms.units import changed_covariance, to_own_units
from fedspan.core.checks import check_choice
from fedspan.core.errors import DataError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.core.scope import Scope
from fedspan.core.types import Array, Arrays
from fedspan.data.formula import Formula, FormulaEncoder
from fedspan.data.levels import is_yes_no
from fedspan.estimators.base import Trained
from fedspan.estimators.by_site import find_coefficients
from fedspan.estimators.declared import Declared
from fedspan.estimators.glm.imputing import Imputer
from fedspan.estimators.glm.response import Response
from fedspan.estimators.mixed.design import MixedDesign
from fedspan.estimators.mixed.result import FittedMixed
from fedspan.estimators.regression.imputations import fit_imputations
from fedspan.estimators.regression.result import STILL_MOVING, collinear_columns
from fedspan.estimators.regression.settings import RegressionSettings, name_list

MAX_EFFECTS = 6
#: On the coefficients times the entries of the effects' covariance. A site sends its square.
MAX_CURVATURE_WIDTH = 1_000


@dataclass(frozen=True)
class MixedSettings(RegressionSettings):
    family: str
    random: str | Sequence[str] | None
    reml: bool
    laplace: bool

    specials = ("|",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("family", self.family, ("gaussian", "binomial", "poisson"))
        for name in ("reml", "laplace"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise SettingError(f"{name} must be True or False, not {value!r}")
        if self.positive is not None and self.family != "binomial":
            raise SettingError(
                f"positive chooses a binomial model's event, and this is {self.family}"
            )
        if self.laplace and self.family == "gaussian":
            raise SettingError(
                "laplace is for the families binomial and poisson: a gaussian likelihood is exact"
            )
        barred = Formula(self.model.random or "1")
        if not barred.intercept:
            raise SettingError("the sites always have a random intercept: write (1 + x | site)")
        if barred.dotted or barred.offsets:
            raise SettingError(
                "a random part cannot hold '.' or an offset: name its terms, as in (1 + x | site)"
            )
        name_list("random", self.random)

    @property
    def slopes(self) -> tuple[str, ...]:
        """The terms with a random slope, from `random` and from the formula."""
        barred = Formula(self.model.random or "1").terms
        labels = [":".join(factor.label for factor in term) for term in barred]
        return tuple(labels + name_list("random", self.random))

    def scope(self) -> Scope:
        parts: dict[type, Any] = {
            **self.parts,
            MixedDesign: {"random": self.slopes},
            Response: {"family": self.family},
        }
        if self.family == "gaussian":
            parts[LinearMixed] = {"reml": self.reml}
        else:
            parts[GeneralizedMixed] = {"family": self.family, "laplace": self.laplace}
        if self.impute:
            parts |= {**self.imputing_parts(Imputer), MeanEffects: {}}
        if self.by_site:
            parts |= {FitAlone: {}, GLMSteps: {}, FAMILIES[self.family]: {"site_effects": False}}
        # `FitAlone` holds a `GLMSteps`, but runs none of its steps.
        return Scope(parts, self.exchanges, unused=Scope({GLMSteps: {}}, 0).steps)


def train(federation: Federation, settings: MixedSettings, declared: Declared) -> Trained:
    if federation.size < 2:
        raise SettingError(
            "a mixed model needs at least two sites: name their column with --site (sites= in "
            "Python), or give one file for each"
        )
    encoder = _agree(federation, settings, declared)
    assert encoder.target is not None
    response = Response.for_fit(settings.family, encoder.target, declared, settings.positive)
    compared = find_coefficients(settings.by_site or (), encoder.feature_names, encoder.terms)
    if (compared and not encoder.intercept) or 0 in compared:
        raise SettingError("by_site compares slopes, in a model with an intercept")
    design = MixedDesign(encoder, response, settings.slopes)
    size = _checked_size(design)

    def fit_imputation(number: int) -> tuple[FittedMixed, Result]:
        found = _fit(federation, settings, design, declared, [])
        ask_all(federation, MeanEffects(size).update, fits=number + 1)
        return found

    if settings.imputes(encoder):
        chains = settings.impute, settings.impute_cycles
        imputer = Imputer(encoder.schema, tuple(declared.roles), *chains, response, encoder)
        fitted, result = fit_imputations(federation, design, imputer, fit_imputation)
    else:
        federation.prepare(design)
        fitted, result = _fit(federation, settings, design, declared, compared)
    return Trained(*fitted.stored(), result)


def _fit(
    federation: Federation,
    settings: MixedSettings,
    design: MixedDesign,
    declared: Declared,
    compared: list[int],
) -> tuple[FittedMixed, Result]:
    """Fit the mixed model to the rows as the sites have prepared them."""
    encoder, response, size = design.encoder, design.response, len(design.slopes) + 1
    method: MixedMethod = LinearMixed(size, settings.reml)
    if settings.family != "gaussian":
        method = GeneralizedMixed(size, settings.family, response.average, settings.laplace)
    rounds = settings.max_rounds
    result = run(method, federation, rounds=rounds, tolerance=TOLERANCE, keep_private=True)
    state = method.finish(federation, result.state)

    kept, slopes = state["kept"], design.slopes
    change = to_own_units(encoder.centers, encoder.scales)
    centers, scales = np.append(0, encoder.centers[slopes]), np.append(1, encoder.scales[slopes])
    effects = to_own_units(centers, scales)
    coefficients = change @ state["x"]
    coefficients[:1] += design.shift
    linear = settings.family == "gaussian"
    own = (_linear if linear else _generalized)(settings, encoder, state, change)
    parameters = int(kept.sum()) + size * (size + 1) // 2 + linear
    if compared:
        own |= _by_site(federation, design, state["x"], change, compared)
    likelihood, chosen = own["log_likelihood"], settings.positive is not None or declared.classes
    fitted = FittedMixed(
        schema=encoder.schema,
        encoder=encoder,
        coefficients=coefficients,
        estimated=kept,
        collinear=collinear_columns(encoder, state["gram"], kept, float(state["weight"])),
        n_obs=int(state["rows"]),
        df_resid=int(state["rows"]) - parameters,
        aic=None if likelihood is None else 2 * (parameters - likelihood),
        empty_sites=federation.empty_sites,
        ratio=FAMILIES[settings.family].ratio_name,
        event=response.classes[1] if response.classes else None,
        event_guessed=bool(response.classes) and not (chosen or is_yes_no(response.classes)),
        family=settings.family,
        n_sites=federation.size,
        classes=response.classes,
        slopes=slopes,
        effect_covariance=state.get("variance", 1) * effects @ covariance_of(state) @ effects.T,
        effect_rank=int(np.count_nonzero(state["spread"])),
        **own,
    )
    return fitted, result


def _agree(federation: Federation, settings: MixedSettings, declared: Declared) -> FormulaEncoder:
    """Agree on the terms. With weights, a binomial outcome may be shares, and so a number."""
    if settings.family == "binomial":
        try:
            return settings.agree(federation, "category", declared)
        except DataError:
            if "weight" not in declared.roles:
                raise
    return settings.agree(federation, "number", declared)


def _by_site(
    federation: Federation, design: MixedDesign, x: Array, change: Array, places: list[int]
) -> dict[str, Any]:
    """Fit each site alone, without random effects, and compare the chosen coefficients."""
    compared, response = tuple(design.feature_names[j] for j in places), design.response
    steps = GLMSteps(FAMILIES[response.family](), response.average, "classical", dense=True)
    answer = ask_all(federation, FitAlone(steps, compared).estimate, x=x, contrasts=change[places])
    found = heterogeneity(answer.total, compared, change[places] @ x)
    return {"by_site": answer.facts, "heterogeneity": found, "per_site": ["by_site"]}


def _checked_size(design: MixedDesign) -> int:
    size, width = len(design.slopes) + 1, len(design.feature_names)
    if not width:
        raise DataError("there is no column to fit a coefficient for")
    if size > MAX_EFFECTS or size * (size + 1) // 2 * width > MAX_CURVATURE_WIDTH:
        raise SettingError(
            f"{size} random effects beside {width:,} coefficients are too many: the limit is "
            f"{MAX_EFFECTS}, and {MAX_CURVATURE_WIDTH:,} for their variances and covariances times "
            "the coefficients"
        )
    return size


def _linear(
    settings: MixedSettings, encoder: FormulaEncoder, state: Arrays, change: Array
) -> dict[str, Any]:
    kept, likelihood = state["kept"], -float(state["objective"])
    tested = {term: [j for j in places if kept[j]] for term, places in encoder.terms.items()}
    own: dict[str, Any] = {
        "method": "REML" if settings.reml else "ML",
        "covariance": changed_covariance(change, state["covariance"]),
        "unbounded": [],
        "residual_variance": float(state["variance"]),
        "freedom": satterthwaite(state, change),
        "term_freedom": {term: joint_freedom(state, change[j]) for term, j in tested.items() if j},
        "log_likelihood": None if settings.reml else likelihood,
    }
    if settings.reml:
        # Unlike a likelihood, this depends on the columns' units.
        own["restricted_log_likelihood"] = likelihood - float(np.log(encoder.scales[kept]).sum())
    return own


def _generalized(
    settings: MixedSettings, encoder: FormulaEncoder, state: Arrays, change: Array
) -> dict[str, Any]:
    kept, step = state["kept"], np.zeros(len(change))
    if state["residual"] <= TOLERANCE:
        step[kept] = newton_step(state)[0][: kept.sum()]
    moving = np.abs(change @ step * encoder.scales) > STILL_MOVING
    return {
        "method": "Laplace" if settings.laplace or len(state["spread"]) > 1 else "quadrature",
        "covariance": change @ whole_covariance(state) @ change.T,
        "unbounded": [encoder.feature_names[j] for j in np.flatnonzero(moving)],
        "residual_variance": None,
        "log_likelihood": float(state["saturated"] - state["objective"]),
    }
