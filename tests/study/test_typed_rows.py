"""The gate judges prepared arrays by their types, under whatever keys they are given."""

from dataclasses import dataclass

import numpy as np
import pytest

from fedspan import Reply, SiteData, site_step
from fedspan.core.errors import Refusal
from fedspan.core.messages import Request
from fedspan.core.release import NO_FLOORS, Floors
from fedspan.core.rows import Design, Grouping, Levels, Prepared, Training, Variable, Weight
from fedspan.disclosure.floors import sizes_in
from fedspan.disclosure.gate import Gate, Policy

ROWS = 60
NOISE = np.random.default_rng(0).normal(size=ROWS)
HALF = np.arange(ROWS) % 2
FIRST = (np.arange(ROWS) == 0).astype(float)


@dataclass(frozen=True)
class Given:
    arrays: dict

    def prepare(self, cohort):
        return self.arrays

    @site_step
    def add(self, cohort):
        return Reply(send={key: cohort.rows[key].sum(axis=0) for key in self.arrays})

    @site_step
    def tally(self, cohort):
        return Reply(tally={"levels": {"ward": {"rare": 1}}})


def design(**columns):
    return Design(np.column_stack(list(columns.values())), list(columns))


def ask(arrays, floors=Floors(), secure=False, step="add"):  # noqa: B008
    gate = Gate(SiteData.from_sites({"a": {"id": np.arange(ROWS)}}), Policy(floors, secure))
    given = Given(arrays)
    return gate.answer(Request(given, step, {}, given, None, 0, 0, 0, 0, 1), {})


@pytest.mark.parametrize("key", ["X", "W"])
def test_a_design_is_checked_under_any_key(key):
    assert ask({key: design(age=NOISE, half=HALF)}).answer.total[key][1] == 30
    with pytest.raises(Refusal, match="'rare' has one value in all but fewer than 5"):
        ask({key: design(age=NOISE, rare=FIRST)})


@pytest.mark.parametrize(
    "second",
    [design(other=HALF + FIRST), Variable(HALF + FIRST, "other"), Levels(HALF + FIRST, "other")],
)
def test_combinations_are_sought_across_arrays(second):
    ask({"second": second})
    with pytest.raises(Refusal, match="'half', 'other' together single out"):
        ask({"first": design(age=NOISE, half=HALF), "second": second})


def test_a_design_is_still_searched_when_all_arrays_together_are_too_wide():
    wide = np.random.default_rng(1).normal(size=(ROWS, 19))
    arrays = {"wide": Design(wide, list("abcdefghijklmnopqrs"))}
    with pytest.raises(Refusal, match="'half', 'other' together"):
        ask(arrays | {"narrow": design(half=HALF, other=HALF + FIRST)})


def test_a_rare_class_is_refused():
    with pytest.raises(Refusal, match="a level of column 'stage'"):
        ask({"z": Levels(np.where(FIRST, 2, HALF), "stage")})


def test_rows_without_weight_hide_no_other():
    X = design(age=NOISE, early=np.arange(ROWS) < 10)
    ask({"X": X, "w": Weight(np.ones(ROWS))})
    with pytest.raises(Refusal, match="'early' has one value"):
        ask({"X": X, "w": Weight(np.ones(ROWS)), "v": Weight(1.0 * (np.arange(ROWS) >= 9))})
    with pytest.raises(Refusal, match="rows of non-zero weight"):
        ask({"w": Weight(FIRST)})


def test_columns_of_one_name_in_two_designs_are_pooled_apart():
    passed = ask({"X": design(x=FIRST), "W": design(x=1.0 * (np.arange(ROWS) < 4))}, secure=True)
    assert passed.waiting
    assert {1, 4} <= set(sizes_in(passed.counts))


def test_a_holdout_is_repaired_under_any_key():
    assert ask({"W": design(age=NOISE), "fit": Training(1 - FIRST)}).answer.total["fit"] == ROWS


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(
    "array", [NOISE[:, None], Prepared(NOISE), Design(np.ones((ROWS, 2, 2)), ["a", "b"])]
)
def test_an_array_that_cannot_be_classified_is_refused(array, secure):
    with pytest.raises(Refusal, match="it refuses 'X', since it cannot tell"):
        ask({"X": array, "cluster": Grouping(HALF)}, secure=secure)


def test_a_bare_array_passes_where_there_are_no_floors():
    assert ask({"X": HALF}, NO_FLOORS).answer.total["X"] == 30


def test_a_tally_is_floored_by_its_declaration_and_not_by_its_name():
    assert ask({}, step="tally").answer.tally == {"levels": {"ward": {"rare": 1}}}
