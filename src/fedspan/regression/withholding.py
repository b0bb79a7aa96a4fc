"""Which coefficients of a study's regression readers may not see, since they rest on too few."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fedspan.core.errors import listed
from fedspan.core.types import Array
from fedspan.data.formula.crossing import Crossing
from fedspan.report.readers.gate import Described, Gate
from fedspan.report.readers.people import Other, Values

if TYPE_CHECKING:
    from fedspan.regression.fit import Fit

Stored = TypeVar("Stored", bound="Fit")
#: The gate hides this many cells of a table before one on which a coefficient rests.
COEFFICIENT_WORTH = 10
#: The figures that say how well a model fits, where it has them.
_OF_THE_FIT = ("log_likelihood", "restricted_log_likelihood", "aic", "deviance", "dispersion")


def without_hidden_coefficients(fit: Stored, gate: Gate) -> Stored:
    """The fit with NaN for those coefficients, and without the figures that would give them."""
    crossing, layout = Crossing(fit.encoder), fit.layout
    if fit.cell_counts is None:
        withheld = _too_uncertain(fit, crossing, gate)
        is_any_hidden = bool(withheld.any())
    else:
        withheld, is_any_hidden = _on_hidden_cells(fit, crossing, fit.cell_counts.astype(int), gate)
    if not fit.ratio and gate.hides_mean({}, fit.n_obs, fit.target.name):
        withheld, is_any_hidden = np.ones(len(withheld), bool), True
    by_site = {site: _firm(fit, own, gate) for site, own in fit.by_site.items()}
    if not gate.withhold(is_any_hidden):
        return replace(fit, by_site=by_site)
    # An intercept, its error and the likelihood together count the people of single cells.
    withheld = (withheld | ~layout.slopes) & fit.estimated
    names = [name for name, is_withheld in zip(layout.names, withheld, strict=True) if is_withheld]

    if crossing.is_saturated:
        # Its AUC and its bins of risk are the cells' counts too.
        fit = replace(fit, validation=None, leave_site_out=None)

    def blanked(matrix: Array | None) -> Array | None:
        return None if matrix is None else np.where(withheld | withheld[:, None], np.nan, matrix)

    of_the_fit: dict[str, Any] = {
        name: np.nan for name in _OF_THE_FIT if vars(fit).get(name) not in (None, 1)
    }
    return replace(
        fit,
        withheld=names,
        coefficients=np.where(withheld, np.nan, fit.coefficients),
        covariance=blanked(fit.covariance),
        between=blanked(fit.between),
        baseline=np.full(len(layout.predictors), np.nan),
        unbounded=[name for name in fit.unbounded if name not in names],
        completely_separated=fit.completely_separated and not names,
        **of_the_fit,
        by_site={s: {n: x for n, x in own.items() if n not in names} for s, own in by_site.items()},
        heterogeneity={n: found for n, found in fit.heterogeneity.items() if n not in names},
    )


def withheld_sentence(names: Sequence[str]) -> str:
    if not names:
        return ""
    return (
        f"Withheld: {listed(names, 20)}, and the figures of the model's fit. They rest on too few "
        "people, or on a figure that is hidden to protect them. Any other coefficient is exact."
    )


def _on_hidden_cells(
    fit: "Fit", crossing: Crossing, counts: Array, gate: Gate
) -> tuple[Array, bool]:
    """A mask of the coefficients that compare a hidden cell, and whether any cell is hidden."""
    cells, name = crossing.cells, fit.target.name
    sizes = counts.sum(axis=1).tolist()
    gives_sizes = crossing.is_saturated and not _is_of_times(fit)
    hidden_sizes = [gives_sizes and gate.hides(*own) for own in zip(cells, sizes, strict=True)]
    if counts.shape[1] == 1:
        hidden = np.array(
            [[gate.hides_mean(c, n, name)] for c, n in zip(cells, sizes, strict=True)]
        )
    else:
        hidden = np.array(
            [_hidden_kinds(fit, crossing, *own, gate) for own in zip(cells, counts, strict=True)]
        )
    hidden, withheld = hidden.reshape(counts.shape), np.zeros(len(fit.coefficients), bool)
    for number, (_, block) in enumerate(fit.layout.with_terms, 1):
        # Each class of a multinomial model is compared with the first.
        own = hidden[:, [0, number]] if counts.shape[1] > 2 else hidden
        withheld[block] = [own[list(compared)].any() for compared in crossing.compared]
    return withheld, bool(hidden.any()) or any(hidden_sizes)


def _hidden_kinds(
    fit: "Fit", crossing: Crossing, cell: Described, counts: Array, gate: Gate
) -> list[bool]:
    """Whether each kind of outcome in one cell is hidden."""
    name, size = fit.target.name, int(counts.sum())
    classes: list[Values] = [*(fit.classes or fit.target.two_codes)]
    if not classes or _is_of_times(fit):
        # A rate rests on those who had an event, and not on how few had none.
        event = Other(("0",)) if fit.event is None else fit.event
        return [False, gate.hides({**cell, name: event}, counts[1], name, size)]
    pairs = [({**cell, name: level}, n) for level, n in zip(classes, counts.tolist(), strict=True)]
    if crossing.is_saturated and not (fit.imputations or "weight" in fit.roles):
        # The coefficients and their errors are then the table itself, in other words.
        return [gate.count(*pair, name, size, COEFFICIENT_WORTH) != pair[1] for pair in pairs]
    return [gate.hides(*pair, name, size) for pair in pairs]


def _too_uncertain(fit: "Fit", crossing: Crossing, gate: Gate) -> Array:
    """For a run with no counts of cells: the coefficients whose errors allow a small one."""
    has_cells = fit.layout.spread([bool(cells) for cells in crossing.compared], False)
    if fit.covariance is None:
        return np.zeros(len(has_cells), bool)
    may_be_few = _may_rest_on_few(fit, fit.covariance.diagonal(), gate.floor)
    return np.asarray(has_cells & fit.estimated & may_be_few)


def _may_rest_on_few(fit: "Fit", variances: Array, floor: int) -> Array:
    """A comparison with a cell of n people has a variance of over 1/n, times any dispersion."""
    dispersion = 1.0 if fit.ratio else vars(fit).get("dispersion") or np.inf
    return np.asarray(~(variances * (floor - 1) < dispersion))


def _firm(fit: "Fit", estimates: dict[str, list[float]], gate: Gate) -> dict[str, list[float]]:
    """A site's own estimates. Its odds ratio and error give its own table, which may be small."""
    if not fit.classes or _is_of_times(fit) or not Crossing(fit.encoder).is_saturated:
        return estimates
    errors = np.array([error for _, error in estimates.values()], float)
    few = _may_rest_on_few(fit, errors**2, gate.floor)
    gate.withhold(bool(few.any()))
    return {
        name: own for (name, own), is_few in zip(estimates.items(), few, strict=True) if not is_few
    }


def _is_of_times(fit: "Fit") -> bool:
    return "time" in fit.roles
