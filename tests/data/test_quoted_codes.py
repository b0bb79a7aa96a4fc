"""A number in quotes, in a row filter on a column with value labels."""

import pytest
import statsmodels.formula.api as smf

from fedspan import FedspanError
from tests.data.test_value_labels import (
    OPPOSITE,
    SMOKING,
    STATUS,
    WAYS,
    assert_coefficients,
    fit,
    write_sites,
)

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("where", ["q == '2'", "q != '2'", "q > '0'"])
def test_it_is_a_code_whether_or_not_a_site_labels_it(way, where, tmp_path):
    paths, rows = write_sites(tmp_path, *(([0, 1, 2], own) for own in (SMOKING, SMOKING, {})))
    model = fit(way, paths, formula="y ~ x", data={"where": where})
    assert_coefficients(model, smf.ols("y ~ x", rows.query(where.replace("'", ""))).fit())


def test_it_is_a_label_where_labels_are_numbers(tmp_path):
    paths, rows = write_sites(tmp_path, ([1, 2, 3], {1: "0", 2: "1", 3: "2 or more"}))
    model = fit("direct", paths, formula="y ~ x", data={"where": "q == '1'"})
    assert_coefficients(model, smf.ols("y ~ x", rows.query("q == 2")).fit())


@pytest.mark.parametrize("where", ["q == '1'", "q > '0'"])
def test_sites_that_label_the_code_differently_are_refused(where, tmp_path):
    paths, _ = write_sites(tmp_path, ([0, 1], STATUS), ([0, 1], OPPOSITE))
    with pytest.raises(FedspanError, match="the codes of column 'q' are needed"):
        fit("direct", paths, formula="y ~ x", data={"where": where})
