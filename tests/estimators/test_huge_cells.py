"""Table 1 and a spline's knots, where a few cells are far larger than the rest."""

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedGLM, FederatedSummary, Study

pytestmark = pytest.mark.filterwarnings("ignore:.*column '[xyz]' (varies|holds|is):UserWarning")

NORMAL = np.random.default_rng(0).normal(size=300)
USUAL = np.round(5.5 + NORMAL, 1)
GROUPS, SITES = np.tile(["p", "q"], 150), np.repeat(["a", "b", "c"], 100)


def with_cells(values, *cells):
    return np.concatenate([cells, values[len(cells) :]])


COLUMNS = {
    "one": with_cells(USUAL, 1e12),
    "negative": with_cells(USUAL, -1e30),
    "several": with_cells(USUAL, 1e9, 0, -1e20, 1e130, 1e15, 9.96921e36),
    "a third": with_cells(5.5 + NORMAL, *[1e15] * 100),
    "skewed": np.exp(12 * NORMAL),
    "offset": with_cells(1e9 + NORMAL, 1e25),
    "offset and a zero": with_cells(1.7e12 + NORMAL, 0),
    "tiny": with_cells(1e-20 * NORMAL, 999),
    "mostly zero": with_cells(np.maximum(NORMAL - 1, 0), 1e18),
}


def assert_like_pandas(table, x, within):
    for part, values in {"all": x, "p": x[GROUPS == "p"], "q": x[GROUPS == "q"]}.items():
        line = table[table["part"] == part].iloc[0]
        assert line[["mean", "sd"]].tolist() == pytest.approx([values.mean(), values.std(ddof=1)])
        expected = np.quantile(values, [0.25, 0.5, 0.75])
        lower, upper = np.diff(expected)
        allowed = within * np.array([lower, min(lower, upper), upper]) + 1e-14 * np.abs(expected)
        assert (np.abs(line["q1":"q3"].to_numpy(float) - expected) <= allowed).all()


@pytest.mark.parametrize("name", COLUMNS)
def test_the_table_equals_pandas_in_every_group(name):
    model = FederatedSummary().fit(pd.DataFrame({"x": COLUMNS[name]}), GROUPS, SITES)
    assert_like_pandas(model.table_, COLUMNS[name], within=0.01)


@pytest.mark.parametrize("name", ["one", "several", "offset"])
def test_whole_weights_give_the_quartiles_of_repeated_rows(name):
    x, weights = COLUMNS[name], 1 + np.arange(300) % 4
    model = FederatedSummary().fit(pd.DataFrame({"x": x}), sites=SITES, sample_weight=weights)
    expected = np.quantile(np.repeat(x, weights), [0.25, 0.5, 0.75], method="inverted_cdf")
    assert model.table_.loc[0, "q1":"q3"].tolist() == pytest.approx(expected, rel=0, abs=1e-3)


def test_ordinary_columns_with_ties_cost_no_further_exchange():
    rows = pd.DataFrame({"cost": np.maximum(NORMAL - 1, 0), "score": np.minimum(NORMAL + 16, 15)})
    rows = rows.assign(constant=1 / 3, stage=np.round(NORMAL / 1.5) + 2)
    assert FederatedSummary().fit(rows, GROUPS, SITES).n_exchanges_ == 4


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("name", ["one", "several", "offset"])
def test_a_study_finds_them_under_its_floors(name, secure, tmp_path):
    """A study's quartiles are blurred, so this takes the median of three draws of the noise."""
    rows = pd.DataFrame(dict.fromkeys("xyz", COLUMNS[name])).assign(g=GROUPS, site=SITES)
    rows.to_parquet(path := tmp_path / "rows.parquet")
    plan = {"model": "FederatedSummary", "data": {"site": "site", "target": "g"}, "secure": secure}
    (model,) = Study(plan).run([path]).values()
    figures = model.table_.set_index("part")[["mean", "sd", "q1", "median", "q3"]].astype(float)
    assert_like_pandas(figures.groupby("part").median().reset_index(), COLUMNS[name], within=0.3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("term", ["x", "2 * x"])
@pytest.mark.parametrize("cells", [[1e12], [-1e10, 1e9]])
def test_knots_lie_at_the_quantiles(cells, term):
    rows = pd.DataFrame({"x": with_cells(USUAL, *cells), "y": np.sin(np.arange(300))})
    model = FederatedGLM(formula=f"y ~ ns({term}, df=3)").fit(rows, sites=SITES)
    (knots,) = model._fitted.encoder.knots.values()
    assert knots == pytest.approx(np.quantile(rows.eval(term), [0.05, 1 / 3, 2 / 3, 0.95]))
