"""Recovering one person from what a site sends: it works with the floors off, and not with them."""

from contextlib import suppress
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from fedspan import FedspanError, Study
from fedspan.core.host import SiteHost
from tests.support.folder_study import FolderStudy
from tests.support.overhearing import overhearing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = Path(__file__).parents[1] / "fixtures" / "disclosure"
OFF = {"min_rows": 1, "min_level_count": 1}
GLM = {"model": "FederatedGLM", "data": {"target": "y"}}
WEIGHTED = {"model": "FederatedGLM", "data": {"target": "y", "roles": {"weight": "w"}}}
PERSONAL = {"model": "PersonalizedRegressor", "data": {"target": "y"}, "settings": {"rank": 0}}


def linear(plan):
    """The recoveries read the linear model's sums."""
    return plan | {"settings": plan["settings"] | {"nonlinear": False}}


def received(file, plan, **floors):
    with overhearing() as heard, suppress(FedspanError):
        Study(plan).run(CASES / file, **floors)
    return heard


def grams(heard, step, name="gram"):
    return [(h, h.reply.arrays[f"total/{name}"]) for h in heard if h.step == step]


def in_years(standardised, file):
    """The coordinator knows the pooled mean and deviation from the agreement on columns."""
    age = pd.read_csv(CASES / file)["age"]
    return age.mean() + age.std(ddof=0) * standardised


def age_behind_the_flag(heard):
    # The columns are the intercept, age, bmi, arm, and the flag.
    return [in_years(gram[-1, 1], "one-gap.csv") for _, gram in grams(heard, "ShrunkSteps.survey")]


def age_of_the_weighted_row(heard):
    found = grams(heard, "regression.start", "information")
    return [in_years(gram[0, 1] / gram[0, 0], "zero-weights.csv") for _, gram in found]


def age_of_the_odd_row(heard, file):
    # A standardised column that is odd in one of n rows is n / √(n − 1) higher there.
    found = grams(heard, "regression.start", "information")
    return [in_years(gram[-1, 1] * 59**0.5 / 60, file) for _, gram in found]


def age_of_the_held_out_row(heard):
    """The ages of those with the rare level, summed over all rows less over the training rows."""

    def summed(gram):
        return gram[-1, 1] + 5 / 60 * gram[0, 1]

    surveys = grams(heard, "ShrunkSteps.survey")
    training = [gram for h, gram in surveys if h.request.arrays["intercept_spread"] == 0]
    return [in_years(summed(surveys[-1][1]) - summed(gram), "five-rare.csv") for gram in training]


def held_out_plan(seed):
    settings = {"rank": 0, "holdout": 0.25, "random_state": seed, "max_rounds": 2}
    return PERSONAL | {"settings": settings}


RECOVERIES = {
    "one-gap.csv": (linear(PERSONAL), age_behind_the_flag, "bmi != bmi"),
    "zero-weights.csv": (WEIGHTED, age_of_the_weighted_row, "w > 0"),
    "one-yes.csv": (GLM, lambda heard: age_of_the_odd_row(heard, "one-yes.csv"), "hiv == 'yes'"),
    "one-code.csv": (GLM, lambda heard: age_of_the_odd_row(heard, "one-code.csv"), "code != 0"),
    "five-rare.csv": (linear(held_out_plan(6)), age_of_the_held_out_row, "arm == 'rare'"),
}


@pytest.mark.parametrize("file", RECOVERIES)
def test_a_person_is_recovered_only_with_the_floors_off(file):
    plan, recover, who = RECOVERIES[file]
    ages = pd.read_csv(CASES / file).query(who)["age"].to_numpy()

    def recovered(**floors):
        return np.isclose(np.c_[recover(received(file, plan, **floors))], ages, 0, 1e-6).any()

    assert recovered(**OFF)
    assert not recovered()


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("zero-weights.csv", "rows of non-zero weight"),
        ("one-yes.csv", "a level of column 'hiv'"),
        ("one-code.csv", "column 'code' has one value in all but"),
    ],
)
def test_a_real_site_refuses_before_any_sum_leaves(file, named, cli, tmp_path):
    study = FolderStudy(cli, tmp_path, {"one": pd.read_csv(CASES / file)}, **RECOVERIES[file][0])
    reviewed = study.review("one")
    assert reviewed.code == 1 and named in reviewed.out
    outcomes = study.finish()
    assert [outcome.code for outcome in outcomes.values()] == [1, 1]
    assert named in outcomes["coordinator"].err
    for line in study.sent("one"):
        assert not line["arrays"] and line["json"].keys() <= {"error", "kind", "stored"}


@pytest.mark.parametrize(
    ("file", "said"),
    [("one-gap.csv", "are not flagged"), ("five-rare.csv", "used for training instead")],
)
def test_a_harmless_way_round_is_taken_and_said(file, said, tmp_path):
    with pytest.warns(UserWarning, match=said):
        Study(RECOVERIES[file][0]).run(CASES / file, tmp_path)
    assert said in (tmp_path / "report.html").read_text()


def generated(rng):
    """A table with some kinds of rare value, each in 1 to 7 rows."""
    rows = int(rng.integers(40, 90))

    def rare():
        return rng.permutation(rows) < rng.integers(1, 8)

    half = rng.random(rows) < 0.5
    kinds = {
        "code": np.where(rare(), 714, 1),
        "answer": np.where(rare(), "yes", "no"),
        "level": np.where(rare(), "rare", np.where(rng.random(rows) < 0.5, "a", "b")),
        "gap": np.where(rare(), np.nan, rng.normal(size=rows)),
        "constant_with_gaps": np.where(rare(), np.nan, 3.0),
        "twin": (half ^ rare()).astype(int),
    }
    chosen = {name: kinds[name] for name in rng.choice(list(kinds), 2, replace=False)}
    plain = {"x": rng.normal(size=rows), "half": half.astype(int), "y": rng.normal(size=rows)}
    return pd.DataFrame(plain | chosen)


def fewest_singled_out(X):
    """Over each column, and each sum or difference of two: its rows off the commonest value."""
    X = X[:, np.ptp(X, axis=0) > 1e-9]
    X = X / np.ptp(X, axis=0)
    pairs = [a + sign * b for a, b in combinations(X.T, 2) for sign in (1, -1)]
    odd = [len(v) - np.unique(v.round(8), return_counts=True)[1].max() for v in [*X.T, *pairs]]
    return min(filter(None, odd), default=len(X))


def test_no_sum_over_a_generated_table_rests_on_fewer_rows_than_the_floor(tmp_path):
    rng, answer, outcomes = np.random.default_rng(0), SiteHost.answer, []
    for number in range(36):
        generated(rng).to_csv(tmp_path / "site.csv", index=False)
        plan, designs = [GLM, PERSONAL, held_out_plan(number)][number % 3], {}

        def spy(host, request, designs=designs):
            if host.prepared:
                designs[id(host.prepared)] = host.prepared
            return answer(host, request)

        with patch.object(SiteHost, "answer", spy), overhearing() as heard, suppress(FedspanError):
            Study(plan).run(tmp_path / "site.csv")
        outcomes.append("error" in heard[-1].reply.details)
        if outcomes[-1]:
            assert len(heard) == 1, heard[-1].reply.details
        for prepared in [] if outcomes[-1] else designs.values():
            training = prepared.get("training", np.ones(len(prepared["X"]))) > 0
            for rows in (training, ~training, training | True):
                assert not rows.any() or fewest_singled_out(prepared["X"][rows]) >= 5, number
    assert 8 <= sum(outcomes) <= 28


def test_an_outcome_that_follows_a_column_in_all_rows_but_one_is_refused(tmp_path):
    rng = np.random.default_rng(0)
    treated = np.arange(60) % 2
    table = pd.DataFrame({"age": rng.normal(60, 9, 60), "treated": treated, "y": treated})
    table.loc[0, "y"] = 1
    table.to_csv(tmp_path / "site.csv", index=False)
    with overhearing() as heard, pytest.raises(FedspanError, match="'treated', 'the outcome' tog"):
        Study(GLM).run(tmp_path / "site.csv")
    assert len(heard) == 1
