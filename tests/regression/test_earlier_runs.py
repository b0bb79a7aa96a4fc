"""A run of an earlier release can be tested against a new fit."""

import pytest

import fedspan
from tests.fixtures.saved_runs import CASES, RUNS, fit, table


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
@pytest.mark.parametrize(
    ("name", "formula"),
    [("v1-cox", "Surv(item, label) ~ kind"), ("v2-mixed", "label ~ a"), ("v2-glm", "label ~ a")],
)
def test_the_likelihood_ratio_test_is_that_of_a_new_fit(name, formula):
    make, columns, target, _ = CASES[name]
    rows = table()
    smaller = make().set_params(formula=formula, by_site=None)
    smaller.fit(rows[columns], rows[target], sites=rows["site"])
    found = fedspan.likelihood_ratio_test(smaller, fedspan.load(RUNS / name))
    wanted = fedspan.likelihood_ratio_test(smaller, fit(name))
    assert found.df == wanted.df and found.statistic == pytest.approx(wanted.statistic, rel=1e-6)
