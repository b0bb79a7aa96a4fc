"""Keeping a person who is alone in a cell of two columns out of the second derivatives.

If one woman smokes, the information's entry for female × smoker is her own curvature, which gives
her linear predictor. At several points θ, that solves for her other columns. The entry also gives
her outcome if the curvature depends on it, and so does that of a sandwich's meat.

So the first exchange counts the people in each such cell, and where one is under the floor,
even if only without the site that has the most:

    the information is the expected one, in which no outcome has a part
    secret noise blurs each row's curvature, by more than the remaining steps will change it
    in the meat, those people's squared scores give way to what the model expects of them

The noise covers every row. If only those people's curvatures were changed, the score's change over
a step, less what the information predicts of it, would be a multiple of their own columns.

A cluster's rows are multiplied with each other too. So the one patient who took both of two drugs,
at different visits, is also alone in a cell.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedspan.core import seeding
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.release import Sum
from fedspan.core.types import Array
from fedspan.data.formula import FormulaEncoder
from fedspan.regression.model import Model, Separable, Terms
from fedspan.regression.rows import Rows, cluster_totals, with_rows
from fedspan.regression.rowwise import RowTerms

#: The most by which noise changes a curvature, as a share of it: far from the maximum, and at it.
#: The latter moves an error that rests on five rows by about 4e-5.
MOST_BLUR, LEAST_BLUR = 0.5, 3e-4
#: Imputations' estimates stay apart, so their information is always blurred this much.
IMPUTED_BLUR = 0.3
#: The blur is this many times what the remaining steps should change a row's predictor by.
BLUR_MARGIN = 5.0
CELL_SENDS = {
    "cells": Sum(
        "the people who have two levels at once, and whether they reach the floor; without masks, "
        "only where they are few"
    )
}
#: Stands for a count that may not be 0, and adds nothing towards the floor.
_SOME = 2.0**-20


def marks(encoder: FormulaEncoder, frame: pd.DataFrame, unknown: Array | bool) -> Array:
    """(rows, marks): where each column is not 0, and where each term is at its reference."""
    raw = replace(encoder, moments=()).transform(frame)
    for place, name in enumerate(encoder.feature_names):
        if (column := encoder.schema.by_name.get(name)) and column.two_codes:
            raw[:, place] -= float(column.two_codes[0])
    unknown = np.broadcast_to(unknown, raw.shape)
    raw[unknown] = 0
    marked = raw != 0
    off_reference = marked | unknown
    # Only for indicators is the reference a combination of the columns and the constant.
    is_indicator = (~marked | (raw == raw.max(axis=0, initial=0))).all(axis=0)
    references = [
        is_indicator[places].all() & ~off_reference[:, places].any(axis=1)
        for places in encoder.terms.values()
    ]
    return np.column_stack([marked[:, int(encoder.intercept) :], *references])


def marks_of(encoder: FormulaEncoder, terms: list[str]) -> list[int]:
    """The positions of these terms' marks."""
    columns = [place - encoder.intercept for term in terms for place in encoder.terms[term]]
    first = len(encoder.features) - encoder.intercept
    return columns + [first + list(encoder.terms).index(term) for term in terms]


def count_marks(encoder: FormulaEncoder) -> int:
    return len(encoder.features) - encoder.intercept + len(encoder.terms)


def people_by_cell(cohort: Cohort) -> Array:
    """(layers, marks, marks): the people with a weighted row that has both marks.

    With clusters, a second layer has the people who have both in any of their rows.
    """

    def count() -> Array:
        own = 1.0 * cohort.rows["marks"] * (cohort.rows["weight"] > 0)[:, None]
        people = np.unique(cohort.people, return_inverse=True)[1]
        if people.max(initial=-1) + 1 == len(people):
            return np.array([own.T @ own] * _layers(cohort), int)
        in_cells = (cluster_totals(people, own * mark[:, None]) > 0 for mark in own.T)
        in_a_row = np.reshape([cells.sum(axis=0) for cells in in_cells], (own.shape[1],) * 2)
        ever = 1.0 * (cluster_totals(people, own) > 0)
        return np.array([in_a_row, ever.T @ ever][: _layers(cohort)], int)

    return cohort.cached("people by cell", count)


def _layers(cohort: Cohort) -> int:
    return 1 + ("cluster" in cohort.rows)


def _are_few(cohort: Cohort) -> Array:
    people = people_by_cell(cohort)
    return np.asarray((people > 0) & (people < cohort.floors.level_count))


def own_small_cells(cohort: Cohort) -> Array:
    """A mask of the cells in which this site has some people, but fewer than its floor."""
    if "marks" not in cohort.rows:
        return np.zeros((0, 0), bool)
    return np.asarray(_are_few(cohort).any(axis=0))


def cell_counts(cohort: Cohort, size: int) -> Array:
    """(3, layers, cells): what `are_small` needs of the upper triangles of `people_by_cell`.

    That is the people; those of them who are few here; and whether they reach the floor here.
    Without masks, only the small cells are counted.
    """
    people, floor = np.zeros((_layers(cohort), size, size)), cohort.floors.level_count
    if "marks" in cohort.rows:
        people = people_by_cell(cohort) * (cohort.secure | _are_few(cohort))
    few = people * (people < floor)
    if 0 < len(np.unique(cohort.people)) < floor:
        few = np.full(few.shape, _SOME)  # Its own counts would be a few people's levels.
    return np.array([people, few, people >= floor], float)[..., *np.triu_indices(size)]


def are_small(federation: Federation, counts: Array) -> Array:
    """For each cell in a total of `cell_counts`, whether it may have too few people.

    A site can subtract its own term, so the people at the other sites must be enough, or none.
    """
    (people, few, large), floor = counts, federation.floors.level_count
    is_enough = np.select(
        [large > 1, large == 1], [True, (few >= floor) | (few == 0)], people >= 2 * floor - 1
    )
    return np.asarray(((people > 0) & ~(is_enough & federation.secure)).any(axis=0))


def _noise(cohort: Cohort, theta: Array, blur: float) -> np.random.Generator:
    # Fresh for each point, since the same noise at two points would cancel.
    return seeding.generator(cohort.secret, f"blur {blur!r} {theta.tobytes().hex()}")


def with_blurred_predictors(cohort: Cohort, theta: Array, blur: float) -> Cohort:
    """The same rows, with secret noise in each one's offset."""
    offset = cohort.rows["offset"]
    noise = _noise(cohort, theta, blur).uniform(-blur, blur, len(offset))
    return with_rows(cohort, offset=offset + noise)


def blurred(model: Model, terms: Terms, rows: Rows, theta: Array, blur: float = MOST_BLUR) -> Terms:
    """Terms whose information is that of `terms`, with secret noise."""
    if not isinstance(terms, RowTerms):
        cohort = with_blurred_predictors(rows.cohort, theta, blur)
        return model.terms(replace(rows, cohort=cohort), theta)
    noise = _noise(rows.cohort, theta, blur)
    # With C a row's curvatures and S the noise, √C (I + S) √C has the rank and the mean of C.
    values, axes = np.linalg.eigh(terms.curvatures)
    root = (axes * np.sqrt(np.abs(values))[:, None]) @ axes.mT
    shares = noise.uniform(-blur, blur, root.shape) / np.sqrt(root.shape[-1])
    return replace(terms, curvatures=terms.curvatures + root @ (shares + shares.mT) / 2 @ root)


def modelled_meat(
    rows: Rows, terms: Separable, units: Array, cells: Array, dispersion: float
) -> Array:
    """The meat, in which a unit with a row in one of these cells has its information instead.

    Args:
        units: The number of each row's cluster, or of the row.
        dispersion: Scales that information at a site of too few people to estimate its own.
    """
    cohort, own, few = rows.cohort, rows["marks"], cells & _are_few(rows.cohort)
    ever = cluster_totals(units, 1.0 * own)[units] > 0
    exposed = np.unique(units[((own @ few[0]) & own | (ever @ few[-1]) & ever).any(axis=1)])
    scores = cluster_totals(units, terms.scores())
    if len(np.unique(cohort.people[rows.weight > 0])) >= cohort.floors.level_count:
        dispersion = (scores**2).sum() / max(np.trace(terms.information()), 1e-300)
    theirs = terms.among(np.isin(units, exposed))
    scores[exposed] = 0
    return np.asarray(scores.T @ scores + dispersion * theirs.information())
