"""The outcome that all the rows would have under each arm (g-computation), and its comparisons.

    μₐ = Σ wᵢ m(xᵢ with the arm set to a; θ) / Σ wᵢ,    Cov(μ) = (∂μ/∂θ) Cov(θ) (∂μ/∂θ)ᵀ

As with R's emmeans, the errors take the rows' covariates as given.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import scipy

from fedspan.core.errors import SettingError
from fedspan.core.types import Array, Arrays
from fedspan.regression.effects.arms import Arms, standardises
from fedspan.regression.effects.contrasts import combined, in_each_predictor
from fedspan.regression.fit import Fit
from fedspan.regression.model import Model, blocks
from fedspan.regression.newton import Solution
from fedspan.regression.outcomes import Count
from fedspan.regression.rows import Rows
from fedspan.regression.rowwise import RowTerms
from fedspan.regression.tables import coefficient_table

Stored = TypeVar("Stored", bound=Fit)

NUMBER_NEEDED = "number needed to treat"
COLUMNS = ["estimate", "ci_low", "ci_high", "p_value"]


def arm_sums(model: Model, rows: Rows, theta: Array, cells: Sequence[int]) -> Arrays:
    """A site's people and events in the cells that `Arms` has prepared, and its predictions."""
    counted, sums = {"people": rows.weight > 0}, {}
    if model.outcome.event is not None:
        counted["events"] = counted["people"] & (rows.y > 0)
    for number, size in enumerate(cells):
        for name, chosen in counted.items():
            sums[f"{name} {number}"] = np.bincount(rows[f"cells {number}"][chosen], minlength=size)
    return sums | (_predicted(model, rows, theta) if "changes" in rows else {})


def _predicted(model: Model, rows: Rows, theta: Array) -> Arrays:
    observed = model.at_own_sites(rows, model.linear_predictors(rows, theta))
    parts = list(zip(model.predictors, blocks(model.predictors, rows.X.shape[1]), strict=True))
    means, gradients, by_intercept, weight, X = [], [], [], rows.weight, rows.X
    if model.site_parameters:
        # A site's own intercept follows θ, which centres its X, and has an error of its own.
        terms = model.terms(rows, theta).expected()
        assert isinstance(terms, RowTerms)
        X, information = terms.designs[0], rows.cohort.totals(terms.curvatures[:, 0, 0])
    for change in rows["changes"].swapaxes(0, 1):
        predictors, gradient = observed.copy(), []
        for k, (predictor, block) in enumerate(parts):
            predictors[:, k] += 0 if predictor.constant else change @ theta[block]
        for k, (predictor, _) in enumerate(parts):
            design = np.ones((len(weight), 1)) if predictor.constant else X + change
            slopes = weight[:, None] * _slopes(model, predictors, k)
            gradient.append(slopes.T @ design)
        by_intercept.append(rows.cohort.totals(slopes[:, 0]))
        means.append(weight @ _expected(model, predictors))
        gradients.append(np.hstack(gradient))
    sums = {
        "means": np.array(means),
        "gradients": np.array(gradients),
        "total weight": weight.sum(),
    }
    if model.site_parameters:
        moves = np.array(by_intercept) / np.sqrt(np.where(information > 0, information, np.inf))
        sums["intercepts' variance"] = moves @ moves.T
    return sums | ({"exposure": weight @ np.exp(rows.offset)} if _has_rates(model) else {})


def _expected(model: Model, predictors: Array) -> Array:
    """(rows, outputs): one mean, or each class's probability."""
    expected = model.predict(predictors)
    return expected[:, None] if expected.ndim == 1 else expected


def _slopes(model: Model, predictors: Array, k: int) -> Array:
    """The derivatives in one predictor. Differences serve any model, to about ten digits."""
    step = 1e-6 * (1 + np.abs(predictors[:, [k]]))
    move = step * np.eye(predictors.shape[1])[k]
    ahead, behind = _expected(model, predictors + move), _expected(model, predictors - move)
    return np.asarray((ahead - behind) / (2 * step))


def with_effect(arms: Arms, solution: Solution, fit: Stored) -> Stored:
    """The fit with its arms' people, events and standardised outcomes, from the closing sums."""
    encoder, total = fit.encoder, solution.sums
    model, reader = solution.problem.model, solution.problem.reader
    groups = encoder.groups(arms.factors[0])
    counts = [
        {
            name: total[f"{name} {number}"].reshape(-1, len(groups)).tolist()
            for name in ("people", "events")
            if f"{name} {number}" in total
        }
        for number in range(len(arms.factors))
    ]
    effect = {
        "treatment": encoder.label(arms.factors[0]),
        "arms": list(groups),
        "columns": list(groups.values()) if arms.is_main_effect(encoder) else None,
        **{name: overall for name, (overall,) in counts[0].items()},
    }
    found = [own | more for own, more in zip(fit.subgroups, counts[1:], strict=True)]
    # The errors of the sites' own intercepts are known only by the model's likelihood.
    if not standardises(model) or (model.site_parameters and fit.cov_type != "classical"):
        if not effect["columns"]:
            raise SettingError(
                f"{effect['treatment']!r} is in an interaction, so it has no one effect, and with "
                "site_effects only classical errors let it be standardised"
            )
        return replace(fit, effect=effect, subgroups=found)

    per_time = _has_rates(model) and bool("exposure" in fit.roles or encoder.formula.offsets)
    is_risk = model.outcome.kind == "category"
    effect["measure"] = "risk" if is_risk else "rate" if per_time else "mean"
    whole = total["exposure" if per_time else "total weight"]
    means = total["means"] / whole + reader.shift
    change = reader.in_own_units(np.eye(len(solution.theta)))
    gradients = total["gradients"].reshape(means.size, -1) / whole
    covariance = delta_covariance(fit, gradients, change)
    if model.site_parameters:
        covariance += vars(fit)["dispersion"] * total["intercepts' variance"] / whole**2
    return replace(
        fit,
        effect=effect,
        subgroups=found,
        standardised=np.where(_is_determined(arms, fit), means, np.nan),
        standardised_covariance=covariance,
    )


def _has_rates(model: Model) -> bool:
    return model.needs is Count and model.wording.link == "log"


def _is_determined(arms: Arms, fit: Fit) -> bool:
    """Whether no collinear column involves the treatment, whose effect would be arbitrary."""
    name = fit.encoder.label(arms.factors[0])
    terms = {feature.name: feature.column or "" for feature in fit.encoder.features}
    involved = (terms[each] for own, others in fit.collinear.items() for each in (own, *others))
    return not any(name in term.split(":") for term in involved)


def delta_covariance(fit: Fit, gradients: Array, change: Array) -> Array:
    """The delta method, given the derivatives in θ, where the coefficients are change @ θ."""
    if fit.covariance is None:
        return np.full((len(gradients),) * 2, np.nan)
    lengths = np.linalg.norm(change, axis=1)
    lengths[lengths == 0] = 1
    own = gradients @ np.linalg.pinv(change / lengths[:, None])
    # An infinite coefficient of rows whose risk is 0 under every arm moves no mean.
    moves = np.abs(own) > 1e-6 * np.abs(own).max(axis=1, keepdims=True)
    is_infinite = np.isin(fit.layout.names, fit.unbounded)
    own = np.where(is_infinite, np.where(moves, np.nan, 0), own / lengths)
    own[(np.abs(gradients).max(axis=1) < 1e-7) & is_infinite.any()] = np.nan
    return np.asarray(own @ np.nan_to_num(fit.covariance) @ own.T)


def comparisons(fit: Fit, effect: Any, within: Mapping[str, float] = {}) -> dict[str, Array]:
    """By label, the weights on the coefficients that compare each arm with the first.

    `within` has a subgroup's values in the columns that interact with the treatment.
    """
    (control, *others), found = zip(effect["arms"], effect["columns"], strict=True), {}
    for arm, columns in others:
        own = {n: columns.get(n, 0) - control[1].get(n, 0) for n in columns | control[1]}
        weights = dict(own)
        for name, value in own.items():
            for other, level in within.items():
                weights[f"{name}:{other}"] = weights[f"{other}:{name}"] = value * level
        for predictor, row in in_each_predictor(fit, weights).items():
            found[f"{predictor}: " * bool(predictor) + f"{arm} vs {control[0]}"] = row
    return found


def as_reported(table: pd.DataFrame) -> pd.DataFrame:
    """A coefficient table in `COLUMNS`, as ratios if it has any."""
    names = ["ratio", "ratio_low", "ratio_high"] if "ratio" in table else ["coef", *COLUMNS[1:3]]
    return table[[*names, "p_value"]].set_axis(COLUMNS, axis=1)


def effect_table(fit: Fit, level: float = 0.95) -> pd.DataFrame:
    if not (effect := fit.effect):
        raise SettingError("this model names no treatment: fit it with effect=COLUMN")
    rows: dict[tuple[str, str], Array] = {}
    if fit.standardised is not None:
        rows |= dict(_standardised_rows(fit, level))
    if effect["columns"] and (fit.ratio or not rows):
        weights = comparisons(fit, effect)
        table = combined(fit, np.array(list(weights.values())), pd.Index(weights), level)
        for label, row in as_reported(table).iterrows():
            rows.setdefault((fit.ratio or "coefficient", label), row.to_numpy())
    index = pd.MultiIndex.from_tuples(list(rows), names=["measure", "arm"])
    return pd.DataFrame(list(rows.values()), index, COLUMNS)


def _standardised_rows(fit: Fit, level: float) -> Iterator[tuple[tuple[str, str], Array]]:
    """A risk's interval is taken on the logit scale, and a rate's or a ratio's on the log scale."""
    assert fit.standardised is not None and fit.standardised_covariance is not None
    arms, measure = fit.effect["arms"], fit.effect["measure"]
    outputs, times = fit.standardised.shape[1], fit.effect.get("times")
    own = fit.layout.terms.get(fit.effect["treatment"], slice(None))
    freedom = None if fit.freedom is None else fit.freedom[own].min()

    def wald(estimate: float, gradient: Array, covariance: Array) -> Array:
        error = np.sqrt([max(gradient @ covariance @ gradient, 0) or np.nan])
        table = coefficient_table(pd.Index([0]), np.array([estimate]), error, level, freedom)
        return np.array(as_reported(table).iloc[0])

    for output, means in enumerate(fit.standardised.T):
        covariance = fit.standardised_covariance[output::outputs, output::outputs]
        of = f" of {fit.classes[output]}" if outputs > 1 and not times else ""
        by = f" by {times[output]:g}" if times else ""
        for a, mean in enumerate(means):
            scale, slope, back = _scale(measure, mean)
            bounds = back(wald(scale, np.array([slope]), covariance[np.ix_([a], [a])])[1:3])
            yield (measure + of + by, arms[a]), np.array([mean, *bounds, np.nan])
        for a in range(1, len(arms)):
            label, pair = f"{arms[a]} vs {arms[0]}", covariance[np.ix_([a, 0], [a, 0])]
            difference = wald(means[a] - means[0], np.array([1, -1]), pair)
            yield (f"{measure} difference{of}{by}", label), difference
            if not (means[[a, 0]] <= 0).any():
                ratio = wald(np.log(means[a] / means[0]), [1, -1] / means[[a, 0]], pair)
                yield (f"{measure} ratio{of}{by}", label), np.append(np.exp(ratio[:3]), ratio[3])
            if measure == "risk" and not of:
                yield (NUMBER_NEEDED + by, label), _number_needed(difference)


def _scale(measure: str, mean: Array) -> tuple[float, float, Any]:
    """A mean on the scale of its interval, that scale's slope, and the way back."""
    if measure == "risk" and 0 < mean < 1:
        return scipy.special.logit(mean), float(1 / (mean * (1 - mean))), scipy.special.expit
    if measure == "rate" and mean > 0:
        return float(np.log(mean)), float(1 / mean), np.exp
    return float(mean), 1.0, np.positive


def _number_needed(difference: Array) -> Array:
    """1 / |risk difference|. If that may be 0, the interval has no upper end (Altman 1998)."""
    size, *bounds = np.copysign(1, difference[0]) * difference[:3]
    with np.errstate(divide="ignore"):
        return np.append(
            1 / np.array([size, max(bounds), np.maximum(min(bounds), 0)]), difference[3]
        )
