"""A treatment's effect within subgroups, and the test that it differs between them.

Each subgroup has its own model: the formula, the subgroup, and its interaction with the treatment.
The sites prepare all the models' columns at once, so that their gates see them together. The
models are then fitted beside the main one, in the same exchanges.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fedspan.core.branches import View, side_by_side
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.messages import Preparer
from fedspan.core.types import Array, Arrays, Json
from fedspan.regression.effects.arms import Arms
from fedspan.regression.effects.contrasts import combined
from fedspan.regression.effects.standardised import as_reported, comparisons
from fedspan.regression.fit import Fit
from fedspan.regression.formulas import measured
from fedspan.regression.newton import Solution
from fedspan.regression.reader import RowReader
from fedspan.regression.tables import coefficient_table


@dataclass(frozen=True, eq=False)
class Submodel(View):
    """One model's X, as the prepared columns `names` times a matrix."""

    names: tuple[str, ...]
    matrix: Array | None = None

    def following(self, preparer: Preparer | None) -> Self:
        if not isinstance(preparer, RowReader):
            raise SettingError("this model cannot be fitted within subgroups")
        own = preparer.encoder.feature_names
        if missing := [name for name in own if name not in self.names]:
            raise SettingError(
                f"the subgroups change the coding of {missing[0]!r}: give the formula the main "
                "effects of its interactions"
            )
        matrix = np.equal.outer(self.names, own).astype(float)
        return replace(self, matrix=matrix if preparer.basis is None else matrix @ preparer.basis)

    def rows(self, cohort: Cohort) -> Arrays:
        return {"X": np.hstack([cohort.rows["X"], cohort.rows["subgroup X"]]) @ self.matrix}


def fit_subgroups(
    federation: Federation,
    reader: RowReader,
    arms: Arms,
    solve: Callable[[Federation, RowReader, bool], Solution],
    conclude: Callable[[Solution], Fit],
) -> tuple[Solution, list[Json]]:
    """The main model's solution, and the entries of `Fit.subgroups`, less their counts.

    `solve` is also told whether its model is the main one.
    """
    reader = replace(reader, encoder=measured(federation, reader.encoder))
    encoders = [reader.encoder, *(arms.encoder(reader.encoder, [s]) for s in arms.subgroups)]
    names = (*reader.encoder.feature_names, *arms.added_columns(reader.encoder))
    readers = iter([replace(reader, encoder=encoder) for encoder in encoders])

    def fit(branch: Federation) -> tuple[Solution, Fit | None]:
        is_main = (own := next(readers)).encoder is reader.encoder
        solution = solve(branch, own, is_main)
        return solution, None if is_main else conclude(solution)

    federation.prepare(reader)
    views = [Submodel(names)] * len(encoders)
    (solution, _), *others = side_by_side(federation, views, fit, average=True, among=1)
    federation.prepare(solution.problem.reader)
    found = [
        _within(arms, number, own, solved.result.converged or bool(own.unbounded))
        for number, (solved, own) in enumerate(others)
        if own is not None
    ]
    return replace(solution, problem=replace(solution.problem, federation=federation)), found


def _within(compared: Arms, number: int, fit: Fit, converged: bool) -> Json:
    """What a subgroup's own model says. None stands for a figure that it does not determine."""
    encoder, treatment, subgroup = fit.encoder, compared.factors[0], compared.factors[1 + number]
    arms, levels = encoder.groups(treatment), compared.levels(encoder, compared.subgroups[number])
    effect = {"arms": list(arms), "columns": list(arms.values())}
    labels = encoder.label(treatment), encoder.label(subgroup)
    term = next(t for t in (":".join(labels), ":".join(labels[::-1])) if t in fit.layout.terms)
    places, table = fit.layout.terms[term], fit.table()
    p_values = table["p_value"].iloc[places]
    # With a cell that is empty, the coefficients would stand for other cells than they name.
    is_known = converged and table["coef"].iloc[places].notna().all()
    if len(places) > 1 and p_values.notna().all():
        p_values = fit.joint_tests()["p_value"].reindex([term])
    effects = []
    for within in levels.values():
        weights = comparisons(fit, effect, within)
        own = combined(fit, np.array(list(weights.values())), pd.Index(weights))
        own = own[["coef", "std_err"]].where(own["std_err"].notna() & is_known, axis=0)
        effects.append({label: [_plain(x) for x in row] for label, row in own.iterrows()})
    return {
        "name": labels[1],
        "levels": list(levels),
        "effects": effects,
        "freedom": None if fit.freedom is None else float(fit.freedom[places].min()),
        "p_value": _plain(p_values.max(skipna=False)) if is_known else None,
    }


def _plain(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def coefficients_within(fit: Fit, level: float = 0.95) -> pd.DataFrame:
    """A coefficient table by subgroup, level and comparison, with the test of interaction."""
    if not fit.subgroups:
        raise SettingError("this model has no subgroups: fit it with effect and subgroups")
    parts = []
    for own in fit.subgroups:
        found = {
            (own["name"], name, arm): pair
            for name, effects in zip(own["levels"], own["effects"], strict=True)
            for arm, pair in effects.items()
        }
        index = pd.MultiIndex.from_tuples(list(found), names=["subgroup", "level", "arm"])
        estimates, errors = np.array(list(found.values()), float).T
        table = coefficient_table(index, estimates, errors, level, own["freedom"], bool(fit.ratio))
        parts.append(table.assign(p_interaction=np.array(own["p_value"], float)))
    return pd.concat(parts)


def subgroup_table(fit: Fit, level: float = 0.95) -> pd.DataFrame:
    found = coefficients_within(fit, level)
    table = as_reported(found).assign(p_interaction=found["p_interaction"])
    for what in ("people", "events") if "events" in fit.effect else ("people",):
        counts = {
            (own["name"], name): cells
            for own in fit.subgroups
            for name, cells in zip(own["levels"], own[what], strict=True)
        }
        by_row = np.array([counts[key[:2]] for key in table.index], float)
        for arm, column in zip(fit.effect["arms"], by_row.T, strict=True):
            table[f"{what}: {arm}"] = column
    return table
