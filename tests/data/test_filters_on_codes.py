"""A row filter keeps the same people at sites that store a column in different ways."""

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
def test_a_quoted_number_is_a_code_whether_or_not_a_site_labels_it(way, where, tmp_path):
    paths, rows = write_sites(tmp_path, *(([0, 1, 2], own) for own in (SMOKING, SMOKING, {})))
    model = fit(way, paths, formula="y ~ x", data={"where": where})
    assert_coefficients(model, smf.ols("y ~ x", rows.query(where.replace("'", ""))).fit())


def test_a_quoted_number_is_a_label_where_labels_are_numbers(tmp_path):
    paths, rows = write_sites(tmp_path, ([1, 2, 3], {1: "0", 2: "1", 3: "2 or more"}))
    model = fit("direct", paths, formula="y ~ x", data={"where": "q == '1'"})
    assert_coefficients(model, smf.ols("y ~ x", rows.query("q == 2")).fit())


@pytest.mark.parametrize("where", ["q == '1'", "q > '0'"])
def test_sites_that_label_the_code_differently_are_refused(where, tmp_path):
    paths, _ = write_sites(tmp_path, ([0, 1], STATUS), ([0, 1], OPPOSITE))
    with pytest.raises(FedspanError, match="the codes of column 'q' are needed"):
        fit("direct", paths, formula="y ~ x", data={"where": where})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("labels", "where"),
    [(SMOKING, "q == 'current'"), (SMOKING, "q != 'never'"), ({1: "yes", 2: "no"}, "q == 'no'")],
)
def test_a_label_is_not_sought_among_bare_codes(way, labels, where, tmp_path):
    paths, _ = write_sites(tmp_path, *((list(labels), own) for own in (labels, labels, {})))
    with pytest.raises(FedspanError, match="some files have words there and others only numbers"):
        fit(way, paths, formula="y ~ x", data={"where": where})


def with_words_at_the_last_site(folder, labels):
    """Three CSV files, of which two have the codes."""
    paths, rows = write_sites(folder, *[(list(labels), labels)] * 3)
    paths = [path.with_suffix(".csv") for path in paths]
    for number, column in enumerate(["q", "q", "label"]):
        own = rows[48 * number : 48 * (number + 1)]
        own[["x", "y"]].assign(q=own[column]).to_csv(paths[number], index=False)
    return paths, rows


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("where", ["q == 2", "q in ('never', 'former')"])
def test_files_of_codes_and_of_words_are_refused(way, where, tmp_path):
    paths, _ = with_words_at_the_last_site(tmp_path, SMOKING)
    with pytest.raises(FedspanError, match="some files have words there and others only numbers"):
        fit(way, paths, formula="y ~ x", data={"where": where})


@pytest.mark.parametrize("where", ["q == 1", "q == 'yes'"])
def test_one_and_yes_are_the_same_answer(where, tmp_path):
    paths, rows = with_words_at_the_last_site(tmp_path, {0: "no", 1: "yes"})
    model = fit("direct", paths, formula="y ~ x", data={"where": where})
    assert_coefficients(model, smf.ols("y ~ x", rows.query("q == 1")).fit())


@pytest.mark.parametrize("way", WAYS)
def test_the_labels_of_a_site_that_keeps_no_row_are_compared_too(way, tmp_path):
    others = [([1, 2], {1: "well", 2: "ill"})] * 3
    paths, _ = write_sites(tmp_path, *others, ([0, 1], STATUS))
    with pytest.raises(FedspanError, match="the codes of column 'q' are needed"):
        fit(way, paths, formula="y ~ x", data={"where": "q == 2"})
