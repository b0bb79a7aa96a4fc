"""One person is alone in a corner of two columns. Do the nonlinear model's sums give their row?"""

import numpy as np
import pandas as pd
import pytest

from fedspan.core.host import SiteHost
from fedspan.core.messages import Request
from fedspan.core.release import Floors
from fedspan.core.sitedata import SiteData
from fedspan.data.schema import Column, Schema
from fedspan.models.personal.nonlinear.dither import continued, thinned
from fedspan.models.personal.nonlinear.steps import NonlinearSteps
from fedspan.models.personal.nonlinear.terms import PROBABILITIES, Kind, Ramps, Terms
from fedspan.models.personal.predictor import Predictor
from fedspan.models.personal.result import encoder_for, outcome_for
from tests.support.totals import rehearsed

ROWS, HER_OUTCOME = 600, 1.5
SCHEMA = Schema(
    ROWS,
    tuple(Column(name, "number", scale=1.0) for name in "abc"),
    Column("y", "number", scale=1.0),
)
#: The constant, a line in c, and a ramp each in a and b that is 0 up to 1.
RAMPS = np.array(
    [
        (0, 0, Kind.LINE, -1e100, 1e100, 1, 0, 0, 1),
        (3, 3, Kind.LINE, -9, 9, 1, 0, 0, 1),
        (1, 1, Kind.FOUND, 1, 2, 1, 1, 0, 0),
        (2, 2, Kind.FOUND, 1, 2, 1, 1, 0, 0),
    ]
)


def total(step, floor, seed, **message):
    """The secure total of three sites, at a model of no effects that has the ramps' product."""
    a, b, c, y = np.random.default_rng(seed).normal(size=(4, ROWS))
    b[a > 1] = np.minimum(b[a > 1], 1)
    a[0], b[0], c[0], y[0] = 2, 2, -0.8, HER_OUTCOME
    terms = Terms(Ramps(RAMPS), np.array([[0, 0, 0], [1, 0, 0], [3, 2, 0]]))
    model = Predictor(np.zeros((3, 1)), np.zeros(1), np.zeros((1, 0)), terms, np.zeros(1, int))
    message |= model.to_arrays() | {"probes": np.zeros((1, 3, 2))}
    steps, encoder = NonlinearSteps(outcome_for(SCHEMA)), encoder_for(SCHEMA)
    replies = []
    for rows in np.split(np.arange(ROWS), 3):
        own = {
            "X": pd.DataFrame({"a": a, "b": b, "c": c}).iloc[rows],
            "y": pd.Series(y[rows], name="y"),
        }
        host = SiteHost(
            SiteData.group(own, np.zeros(len(rows), int), ["site"]),
            Floors(floor, floor),
            secure=True,
        )
        replies.append(
            host.answer(Request(steps, step, message, encoder, None, 0, 0, 0, 0, 0)).total
        )
    return {name: sum(reply[name] for reply in replies) for name in replies[0]}


def test_a_products_sums_do_not_give_her_outcome_or_other_columns():
    def misses(floor, seed):
        sums = total("gram", floor, seed)
        return sums["gradient"][0, 2] - HER_OUTCOME, sums["gram"][0, 4] + 0.8

    np.testing.assert_allclose(misses(1, 0), 0, atol=1e-9)
    # As far off as if five other people had been in the corner with her.
    spread = np.std([misses(5, seed) for seed in range(20)], axis=0)
    np.testing.assert_allclose(spread, 5**0.5, rtol=0.4)


def test_the_search_does_not_give_her_outcome():
    def miss(floor, seed):
        sums = total("search", floor, seed, candidates=RAMPS[2:], parents=np.zeros(0, int))
        return sums["slopes"][0, 0, 1] - HER_OUTCOME

    assert miss(1, 0) == pytest.approx(0, abs=1e-9)
    assert np.std([miss(5, seed) for seed in range(20)]) == pytest.approx(5**0.5, rel=0.4)


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).normal(size=150),
        np.r_[np.zeros(240), 0.5, np.ones(240)],
        np.r_[-3, np.repeat([0, 1, 2, 3], 60), 9, 10],
    ],
)
def test_two_ramps_of_a_column_differ_in_no_few_rows(values):
    def fewest(knots):
        edges = np.r_[-np.inf, np.unique(knots), np.inf]
        between = ((edges[:-2, None] < values) & (values < edges[2:, None])).sum(axis=1)
        return between[between > 0].min()

    knots = np.quantile(values, PROBABILITIES)
    assert fewest(knots) < 5 <= fewest(thinned(knots, 10 / len(values)))


def test_a_curve_goes_on_among_the_few_beyond_its_last_knot_and_singles_out_none():
    days = np.r_[1, np.repeat([3, 7, 14, 28, 56, 90], 60), 120]
    knots = {1: thinned(np.quantile(days, PROBABILITIES, method="nearest"), 10 / len(days))}
    ramps = continued(Ramps.place(np.arange(2), knots, {}), knots)
    values = ramps.values(np.c_[np.ones(len(days)), days])[ramps.kinds >= Kind.COARSE]
    design = np.c_[np.ones(len(days)), values.T]
    fitted = design @ np.linalg.pinv(design, rtol=1e-9)
    np.testing.assert_allclose(fitted @ days, days)
    assert fitted.diagonal().max() < 1 / 5


def test_the_knots_of_a_tied_value_do_not_fence_in_her_value_beside_it(tmp_path):
    rng = np.random.default_rng(0)
    age = np.r_[27.6, rng.choice([3, 7, 28, 28, 28, 90, 365], 359)]
    table = pd.DataFrame({"site": np.resize(list("xyz"), 360), "age": age, "y": np.log(age)})
    settings = {"data": {"target": "y"}, "max_rounds": 2}
    totals = rehearsed(table, tmp_path, "PersonalizedRegressor", **settings)[1]
    last = [total for total in totals if total.step == "NonlinearSteps.gram"][-1]
    ramps = Predictor.from_arrays(last.message).terms.ramps
    values = ramps.values(last.preparer.transform(table))[ramps.kinds >= Kind.COARSE]
    # The ramps have no noise, so no combination of them may be 1 for her and 0 for all others.
    design = np.c_[np.ones(360), values.T]
    assert (design @ np.linalg.pinv(design, rtol=1e-9))[0, 0] < 1 / 5


def test_a_secure_classifier_finds_a_product_beside_a_tiny_and_an_empty_site(tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 320))
    table = pd.DataFrame({"site": np.repeat(list("uvwxy"), [100, 100, 100, 3, 17]), "a": a, "b": b})
    table["y"] = np.where(table["site"] == "y", None, np.where(a * b > 0, "yes", "no"))
    settings = {"nonlinear": True, "max_rounds": 3, "baselines": False}
    results = rehearsed(table, tmp_path, "PersonalizedClassifier", data={"target": "y"}, **settings)
    known = table[:300]
    found = results[0]["fit"].predict(known[["a", "b"]], known["site"])
    assert (found == known["y"]).mean() > 0.85
