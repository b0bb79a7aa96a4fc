"""The coordinator's side of a Cox model, from the settings to the curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pandas.api.types import is_list_like

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.heterogeneity import heterogeneity
from fedspan.algorithms.survival import cox
from fedspan.algorithms.survival.by_site import CoxBySite
from fedspan.algorithms.survival.directions import Directions
from fedspan.algorithms.survival.follow_up import FollowUp
from fedspan.core.checks import check_choice
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.core.scope import Scope
from fedspan.core.types import Array, Arrays
from fedspan.data.formula import FormulaEncoder
from fedspan.data.reading import MIN_MAGNITUDE, refuse_small
from fedspan.estimators.base import Trained
from fedspan.estimators.by_site import find_coefficients
from fedspan.estimators.cox.curve_tables import INTERVALS, MAX_TIMES, STEPS, stacked, usual_times
from fedspan.estimators.cox.curves import (
    CurveDesign,
    GroupSurvey,
    competing_levels,
    fit_curves,
    mean_and_deviation,
)
from fedspan.estimators.cox.design import (
    SurvivalDesign,
    SurvivalImputer,
    event_level,
)
from fedspan.estimators.cox.result import ALL_TERMS, FittedCox
from fedspan.estimators.declared import Declared
from fedspan.estimators.regression.imputations import fit_imputations
from fedspan.estimators.regression.result import collinear_columns
from fedspan.estimators.regression.settings import RegressionSettings

#: The groups, the smooth curves, the grid, and any robust errors.
CURVE_EXCHANGES = 4


@dataclass(frozen=True)
class CoxSettings(RegressionSettings):
    cov_type: str
    curves: bool | str
    times: Sequence[float] | None
    censored: Any
    time_transform: str

    specials = ("Surv", "strata", "cluster")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("cov_type", self.cov_type, ("classical", "robust", "cluster"))
        check_choice("time_transform", self.time_transform, cox.TIME_TRANSFORMS)
        if not isinstance(self.curves, bool | np.bool_ | str):
            raise SettingError(f"curves must be True, False or a column, not {self.curves!r}")
        if self.reported_times is not None and not self.curves:
            raise SettingError("times say where to report the survival curves: ask for curves too")
        if self.censored is not None and not self.curves:
            raise SettingError(
                "censored bears only on the cumulative incidence: ask for curves too"
            )

    @property
    def group_column(self) -> str | None:
        return self.curves if isinstance(self.curves, str) else None

    @property
    def censored_labels(self) -> list[Any] | None:
        if self.censored is None:
            return None
        return list(self.censored) if is_list_like(self.censored) else [self.censored]

    @property
    def reported_times(self) -> Array | None:
        if self.times is None:
            return None
        try:
            times = np.unique(np.asarray(self.times, float))
        except (TypeError, ValueError):
            raise SettingError(f"times must be numbers, not {self.times!r}") from None
        if not (((times >= 0) & (times < np.inf)).all() and 0 < sum(times > 0) <= MAX_TIMES):
            raise SettingError(f"times must be up to {MAX_TIMES} numbers above 0")
        return np.asarray(times[times > 0])

    @property
    def method(self) -> cox.StratifiedCox:
        return cox.StratifiedCox(self.cov_type, self.time_transform)

    def scope(self) -> Scope:
        parts: dict[type, Any] = {
            **self.parts,
            **self.imputing_parts(SurvivalImputer),
            SurvivalDesign: {},
            cox.StratifiedCox: dict(vars(self.method)),
        }
        if self.by_site:
            parts[CoxBySite] = {"robust": self.cov_type != "classical"}
        if not self.curves:
            return Scope(parts, self.exchanges)
        parts |= {CurveDesign: {}, GroupSurvey: {"column": self.group_column}}
        parts[FollowUp] = {"by_site": self.cov_type == "cluster"}
        return Scope(parts, self.exchanges + CURVE_EXCHANGES)


def train(federation: Federation, settings: CoxSettings, declared: Declared) -> Trained:
    if settings.cov_type == "cluster" and "cluster" not in declared.roles and federation.size < 2:
        raise SettingError("standard errors clustered by site need at least two sites")
    encoder = settings.agree(federation, "category", declared, intercept=False, center=True)
    assert encoder.target is not None
    event, guessed = event_level(encoder.target, settings.positive, declared.classes)
    competing = competing_levels(encoder.target, event, settings.censored_labels)
    compared = find_coefficients(settings.by_site or (), encoder.feature_names, encoder.terms)
    design = SurvivalDesign(encoder, event)
    if settings.imputes(encoder):
        chains = settings.impute, settings.impute_cycles
        imputer = SurvivalImputer(encoder.schema, tuple(declared.roles), *chains, design)
        fitted, result = fit_imputations(
            federation, design, imputer, lambda _: _fit(federation, settings, design, declared, [])
        )
    else:
        federation.prepare(design)
        fitted, result = _fit(federation, settings, design, declared, compared)
    if settings.curves:
        rows, robust = CurveDesign(design, tuple(competing or ())), fitted.clusters is not None
        curves = _curves(federation, settings, rows, robust, result.state)
        fitted = replace(fitted, competing=competing, **curves)
    return Trained(*replace(fitted, event_guessed=guessed).stored(), result)


def _fit(
    federation: Federation,
    settings: CoxSettings,
    design: SurvivalDesign,
    declared: Declared,
    compared: list[int],
) -> tuple[FittedCox, Result]:
    """Fit the Cox model to the rows as the sites have prepared them."""
    encoder, method, rounds = design.encoder, settings.method, settings.max_rounds
    result = run(method, federation, rounds=rounds, tolerance=cox.TOLERANCE, keep_private=True)
    state = result.state
    if 0 < abs(state["null_follow_up"][0]) / federation.n_rows < MIN_MAGNITUDE:
        refuse_small("time")
    kept, origin = state["kept"], state["null_event_time"] / state["null_events"]
    point = state["x"] if result.converged else state["last"]
    total = ask_all(federation, method.assess, x=point, origin=origin).total
    directions = Directions.of(total, state, federation.n_rows)
    inverse, unbounded = directions.inverse, directions.unbounded
    x = point + inverse @ total["score"] if result.converged else point
    covariance = inverse @ total["scores"] @ inverse if "scores" in total else inverse
    right, wrong, tied = total["pairs"]

    extras: dict[str, Any] = {}
    if compared:
        extras |= _by_site(federation, settings, encoder, np.where(unbounded, 0, x), compared)
    typical = float(state["null_event_weight"])
    fitted = FittedCox(
        schema=encoder.schema,
        encoder=encoder,
        coefficients=x / encoder.scales,
        estimated=kept,
        covariance=covariance / np.outer(encoder.scales, encoder.scales),
        collinear=collinear_columns(encoder, state["null_information"], kept, typical),
        unbounded=[encoder.feature_names[j] for j in np.flatnonzero(unbounded)],
        n_obs=federation.n_rows,
        df_resid=federation.n_rows - int(kept.sum()),
        log_likelihood=float(total["log_likelihood"]),
        aic=float(2 * kept.sum() - 2 * total["log_likelihood"]),
        empty_sites=federation.empty_sites,
        ratio="hazard ratio",
        event=design.event,
        n_events=int(state["null_events"]),
        null_log_likelihood=float(state["null_log_likelihood"]),
        null_scores=_null_scores(encoder, state),
        cov_type="cluster" if "cluster" in declared.roles else settings.cov_type,
        clusters=int(total["clusters"]) if "clusters" in total else None,
        concordance=(right + tied / 2) / pairs if (pairs := right + wrong + tied) > 0 else None,
        time_transform=settings.time_transform,
        trends=_trends(encoder, total, inverse, kept, unbounded),
        **extras,
    )
    return fitted, result


def _null_scores(encoder: FormulaEncoder, state: Arrays) -> dict[str, float]:
    """Each column's score statistic at no effect, which no other column changes."""
    scores, variances = state["null_score"], state["null_information"].diagonal()
    names, kept = encoder.feature_names, np.flatnonzero(state["kept"])
    return {names[j]: float(scores[j] / np.sqrt(variances[j])) for j in kept}


def _trends(
    encoder: FormulaEncoder, total: Arrays, inverse: Array, kept: Array, unbounded: Array
) -> list[tuple[str, float | None, int]]:
    trends = []
    for term, places in [*encoder.terms.items(), (ALL_TERMS, list(range(len(kept))))]:
        if len(columns := np.array(places, int)[kept[places]]):
            infinite = unbounded[columns].any()
            value = np.nan if infinite else cox.trend_statistic(total, inverse, columns)
            trends.append((term, None if np.isnan(value) else value, len(columns)))
    return trends


def _by_site(
    federation: Federation,
    settings: CoxSettings,
    encoder: FormulaEncoder,
    x: Array,
    places: list[int],
) -> dict[str, Any]:
    compared, scales = tuple(encoder.feature_names[j] for j in places), encoder.scales[places]
    alone = CoxBySite(compared, settings.cov_type != "classical")
    answer = ask_all(federation, alone.fit_alone, x=x, places=places, scales=scales)
    found = heterogeneity(answer.total, compared, x[places] / scales)
    return {"by_site": answer.facts, "heterogeneity": found, "per_site": ["by_site"]}


def _curves(
    federation: Federation, settings: CoxSettings, design: CurveDesign, robust: bool, state: Arrays
) -> dict[str, Any]:
    moments = mean_and_deviation(state["null_follow_up"], federation.n_rows)
    follow_up = FollowUp(bool(design.competing), by_site=settings.cov_type == "cluster")
    survey = GroupSurvey(settings.group_column, follow_up)
    curves, robust = fit_curves(federation, design, survey, robust)
    times = settings.reported_times
    return {
        "groups": list(curves),
        "grid": usual_times(*moments) if times is None else times,
        "times_given": times is not None,
        "curve_steps": stacked([curve.steps for curve in curves.values()], STEPS),
        "curve_intervals": stacked([curve.intervals for curve in curves.values()], INTERVALS),
        "curve_floor": federation.floors.level_count,
        "robust_curves": robust,
    }
