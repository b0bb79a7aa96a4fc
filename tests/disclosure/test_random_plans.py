"""No combination of a random plan's totals rests on fewer people than the floor."""

import os

import numpy as np
import pandas as pd
import pytest

from fedspan import Study
from tests.support.isolating import as_matrix, isolated, summed_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEEDS = range(int(os.environ.get("FEDSPAN_RANDOM_PLANS", 8)))
TERMS = ["arm", "sex", "smoker", "stage", "age", "bmi", "lab", "sex * smoker", "I(age > 70)"]
FILTERS = ["sex == 'F'", "sex == 'M'", "age >= 60", "age < 60", "smoker == 1"]


def consortium(rng):
    """Sites of any size, with missing values, rare levels and perhaps several visits a person."""
    sizes = rng.choice([2, 8, 30, 60, 120], rng.integers(3, 6), p=[0.1, 0.1, 0.2, 0.3, 0.3])
    n = sizes.sum()

    def some(values, share):
        return pd.Series(values).mask(rng.random(n) < rng.choice([0, 0, share / 10, share]))

    rare = rng.choice([0.02, 0.08, 0.3])
    table = pd.DataFrame(
        {
            "site": np.repeat([f"s{j}" for j in range(len(sizes))], sizes),
            "patient": np.arange(n),
            "arm": rng.choice(["drug", "placebo"], n),
            "sex": some(rng.choice(["F", "M"], n), 0.05),
            "smoker": rng.binomial(1, rng.choice([0.1, 0.4]), n),
            "stage": rng.choice(["I", "II", "III"], n, p=[0.5, 0.5 - rare, rare]),
            "age": rng.normal(60, 10, n).round(),
            "bmi": some(rng.normal(27, 4, n).round(1), 0.1),
            "lab": some(rng.normal(size=n).round(2), 0.3),
        }
    )
    has_visits = rng.random() < 0.3
    table = table.loc[table.index.repeat(rng.integers(1, 7, n) if has_visits else 1)]
    return table.assign(y=rng.normal(size=len(table)).round(3)), has_visits


def random_plan(rng, has_visits):
    analyses = []
    for number in range(rng.integers(2, 6)):
        data = {"where": str(rng.choice(FILTERS))} if rng.random() < 0.4 else {}
        if number and rng.random() < 0.3:
            data |= {"features": ["y", "stage"], "target": str(rng.choice(["arm", "sex"]))}
            analyses.append({"name": f"a{number}", "model": "FederatedSummary", "data": data})
            continue
        terms = rng.choice(TERMS, rng.integers(1, 5), replace=False)
        terms = [t for t in terms if data.get("where", "none")[:3] not in t] or ["arm"]
        formula = f"y ~ {' + '.join(terms)}"
        data |= {"roles": {"cluster": "patient"}} if has_visits else {}
        entry = {"model": "FederatedGLM", "data": data, "settings": {"formula": formula}}
        analyses.append({"name": f"a{number}", **entry})
    return {"secure": True, "data": {"site": "site"}, "analysis": analyses}


def views(seed, folder, **floors):
    """The totals and the people as the coordinator has them, and each site less its own term."""
    rng = np.random.default_rng(seed)
    table, has_visits = consortium(rng)
    table.to_csv(folder / "rows.csv", index=False)
    with summed_rows() as found:
        Study(random_plan(rng, has_visits)).run(folder / "rows.csv", **floors)
    matrix, people = as_matrix(found, len(table)), table["patient"].to_numpy()
    others = [(table["site"] != site).to_numpy() for site in (None, *table["site"].unique())]
    return [(matrix[rows], people[rows]) for rows in others]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_combination_of_totals_isolates_fewer_people_than_the_floor(seed, tmp_path):
    for matrix, people in views(seed, tmp_path):
        assert isolated(matrix, people, 4) is None


def test_without_floors_some_do(tmp_path):
    def leaks(seed):
        found = views(seed, tmp_path, min_rows=1, min_level_count=1)
        return any(isolated(matrix, people, 4) for matrix, people in found)

    assert any(map(leaks, SEEDS))
