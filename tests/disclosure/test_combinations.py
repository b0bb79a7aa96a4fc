"""Totals that differ in one person only after some algebra, at sites of any size."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

from fedspan import Study
from fedspan.data.accounting import SINGLED_OUT
from tests.disclosure.test_whole_plan import OFF, model, sums_of, table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def patients(*sizes):
    """The first row is at the first site."""
    rng, n = np.random.default_rng(0), sum(sizes)
    return pd.DataFrame(
        {
            "site": np.repeat([f"s{j}" for j in range(len(sizes))], sizes),
            "stage": np.resize(["I", "II", "III", "IV"], n),
            "a": rng.normal(50, 10, n).round(1),
            "b": rng.normal(20, 5, n).round(1),
            "cd4": rng.uniform(200, 900, n).round(),
        }
    )


def totals(rows, analyses, columns, folder, derive=None, **floors):
    """Each analysis's total of its own one of these columns, and the rows that the first lost."""
    rows.to_csv(folder / "rows.csv", index=False)
    named = [{"name": f"a{number}", **each} for number, each in enumerate(analyses)]
    plan = {"data": {"site": "site"} | ({"derive": derive} if derive else {}), "analysis": named}
    with ExitStack() as stack:
        sums = {column: stack.enter_context(sums_of(column)) for column in set(columns)}
        results = Study(plan).run(folder / "rows.csv", **floors)
    assert not results.failures
    found = [sums[column].get(f"a{n % len(analyses)}") for n, column in enumerate(columns)]
    return np.array(found), results["a0"].dropped_rows_.get(SINGLED_OUT, 0)


@pytest.mark.parametrize("sizes", [(3, 60, 60), (1, 20, 20), (14, 16, 16, 16)])
def test_a_small_sites_one_exception_to_a_sum_of_columns_is_left_out(sizes, tmp_path):
    rows = patients(*sizes)
    rows["total"] = rows["a"] + rows["b"] / 2 + 7 * (rows.index == 0)
    plan = rows, [model("a + b + total")], ["total", "a", "b"], tmp_path
    assert totals(*plan, **OFF)[0] @ [1, -1, -0.5] == pytest.approx(7)
    sums, lost = totals(*plan)
    assert (sums @ [1, -1, -0.5], lost) == (pytest.approx(0, abs=1e-6), 1)


def test_exceptions_that_are_many_among_the_small_sites_stay(tmp_path):
    rows = patients(4, 4, 4, 60)
    rows["total"] = rows["a"] + rows["b"] + (rows.index < 12) * rows.index.to_numpy() ** 2
    assert totals(rows, [model("a + b + total")], ["a"], tmp_path)[1] == 0


def test_a_small_sites_one_exception_to_a_union_of_levels_is_left_out(tmp_path):
    rows = patients(4, 80, 80)
    rows["advanced"] = 1 * (rows["stage"].isin(["III", "IV"]) | (rows.index == 0))
    assert totals(rows, [table("stage"), table("advanced")], ["cd4"], tmp_path)[1] == 1


def test_four_analyses_at_tiny_sites_do_not_add_up_to_one_person(tmp_path):
    rows = patients(*[12] * 6)
    rows["a"] = rows["a"].mask((rows.index % 4 == 1) | (rows.index == 0))
    rows["b"] = rows["b"].mask((rows.index % 4 == 2) | (rows.index == 0))
    plan = rows, [table(), model("a"), model("b"), model("a + b")], ["cd4"] * 4, tmp_path
    assert totals(*plan, **OFF)[0] @ [1, -1, -1, 1] == pytest.approx(rows["cd4"][0])
    sums, lost = totals(*plan)
    assert (sums @ [1, -1, -1, 1], lost) == (pytest.approx(0, abs=1e-6), 1)


@pytest.mark.parametrize(
    "derive",
    [
        {"other": "pmin(cd4, 1000) / 100"},
        {"hundreds": "cd4 / 100", "other": "ifelse(hundreds > 10, 10, hundreds)"},
    ],
)
def test_a_rescaled_cap_does_not_give_away_the_one_value_above_it(derive, tmp_path):
    rows = patients(2, 40, 40)
    rows.loc[0, "cd4"] = 1234
    capped = {"model": "FederatedSummary", "data": {"features": ["other"]}}
    plan = rows, [table(), capped], ["cd4", "other"], tmp_path, derive
    assert totals(*plan, **OFF)[0] @ [1, -100] == pytest.approx(234)
    sums, lost = totals(*plan)
    assert (sums @ [1, -100], lost) == (pytest.approx(0, abs=1e-6), 1)


def test_a_cap_in_a_formula_does_not_give_away_the_one_value_above_it(tmp_path):
    rows = patients(2, 40, 40)
    rows.loc[0, "a"] = 123.0

    def excess(**floors):
        """The total of a, less that of the capped term, which the model is centred on."""
        rows.to_csv(tmp_path / "rows.csv", index=False)
        plan = {"data": {"site": "site"}, "analysis": [model("pmin(a, 100)") | {"name": "fit"}]}
        with sums_of("a") as sums:
            fit = Study(plan).run(tmp_path / "rows.csv", **floors)["fit"]
        return sums["fit"] - fit.n_obs_ * fit._record.facts["encoder"]["moments"][0][0], fit.n_obs_

    assert excess(**OFF) == (pytest.approx(23), 82)
    assert excess() == (pytest.approx(0, abs=1e-6), 81)


def test_a_cap_that_binds_for_many_costs_nobody(tmp_path):
    assert totals(patients(2, 40, 40), [model("pmin(a, 55)")], ["a"], tmp_path)[1] == 0


def test_a_table_and_a_completion_do_not_differ_in_the_ratings_of_a_rare_item(tmp_path):
    rng, users = np.random.default_rng(0), np.repeat(np.arange(30), 4)
    rows = pd.DataFrame({"site": users % 3, "user": users, "item": np.resize(list("abcd"), 120)})
    rows = rows.assign(rating=rng.integers(1, 11, 120))
    rows.loc[0, "item"] = "rare"
    rows.to_csv(tmp_path / "rows.csv", index=False)
    ratings = {"features": ["user", "item"], "target": "rating"}
    analyses = [
        {"name": f"rank{k}", "model": "MatrixCompletion", "data": ratings, "settings": {"rank": k}}
        for k in (1, 2)
    ]
    analyses.append({"name": "all", "model": "FederatedSummary", "data": {"features": ["rating"]}})
    with sums_of("rating") as sums:
        results = Study({"data": {"site": "site"}, "analysis": analyses}).run(tmp_path / "rows.csv")
    assert [own._record.n_rows for own in results.values()] == [119, 119]
    assert not sums and "the ratings that a completion drops" in results.failures["all"]
