"""Value labels mean the same in a direct fit and in a study, where a site reads only its file."""

import warnings

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import statsmodels.formula.api as smf

import fedspan
from fedspan import FedspanError, FedspanWarning, PersonalizedClassifier, Sites, Study
from fedspan.data import cells, coded
from fedspan.data.agreement import agree_schema
from fedspan.engines.flower.saved_rows import SavedRows, save_rows
from tests.data.support import OwnFilesEngine, schema_of

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")

SMOKING = {0: "never", 1: "former", 2: "current"}
STATUS, OPPOSITE = {0: "well", 1: "ill"}, {0: "ill", 1: "well"}
WAYS = ["direct", "plain", "secure"]


def write_sites(folder, *sites):
    """A file for each (codes, labels) of the column q. Returns the paths, and all the rows."""
    rng, paths, frames = np.random.default_rng(0), [], []
    for number, (codes, labels) in enumerate(sites):
        frame = pd.DataFrame({"q": np.resize(np.array(codes, float), 48)})
        frame["x"], frame["y"] = rng.normal(size=(2, 48)) + frame.q.to_numpy() / 4
        frame["t"] = rng.exponential(size=48)
        paths.append(folder / f"site{number}.sav")
        pyreadstat.write_sav(frame, str(paths[-1]), variable_value_labels={"q": labels})
        frames.append(frame.assign(label=frame.q.map(labels)))
    return paths, pd.concat(frames, ignore_index=True)


def fit(way, paths, model="FederatedGLM", data=None, **settings):
    if way == "direct":
        return getattr(fedspan, model)(**settings).fit(Sites(paths, **data or {}))
    plan = {"model": model, "settings": settings, "data": data or {}, "secure": way == "secure"}
    (fitted,) = Study(plan).run(paths).values()
    return fitted


def assert_coefficients(model, expected):
    np.testing.assert_allclose([model.intercept_, *model.coef_], expected.params, atol=1e-6)


#: Each site's codes and labels, and the levels that they make together; None for numbers.
CONSORTIA = {
    "one order": ([([0, 1, 2], SMOKING)] * 2, ["never", "former", "current"]),
    "one level a site": ([([2], SMOKING), ([0], SMOKING)], ["never", "current"]),
    "shifted codes": (
        [([0, 1], SMOKING), ([20, 30], {10: "never", 20: "former", 30: "current"})],
        ["never", "former", "current"],
    ),
    "a site's own numbering": (
        [([0, 1, 2], SMOKING), ([0], {0: "current"})],
        ["never", "former", "current"],
    ),
    "opposite orders": ([([0, 1], STATUS), ([0, 1], OPPOSITE)], ["ill", "well"]),
    "opposite orders, shifted": (
        [([0, 1], STATUS), ([1, 2], {1: "ill", 2: "well"})],
        ["ill", "well"],
    ),
    "letter case": ([([0, 1, 1], STATUS), ([0, 1], {0: "well", 1: "Ill"})], ["well", "ill"]),
    "yes first": ([([1, 2], {1: "yes", 2: "no"})] * 2, ["yes", "no"]),
    "one label twice": (
        [([1, 2, 3], {1: "none", 2: "other", 3: "other"})] * 2,
        ["none", "other (2)", "other (3)"],
    ),
    "a site without labels": ([([0, 1], SMOKING), ([0, 1, 2], {})], ["never", "former", "current"]),
    "labels that complete each other": (
        [([0, 1], {0: "never"}), ([1, 2], SMOKING)],
        ["never", "former", "current"],
    ),
    "a value that no site labels": ([([0, 1, 2], SMOKING), ([0, 1, 3], SMOKING)], None),
    "such a value at a site without labels": ([([0, 1, 2], SMOKING), ([0, 3], {})], None),
}


@pytest.mark.parametrize("name", CONSORTIA)
def test_sites_agree_on_the_levels_whoever_reads_the_files(name, tmp_path):
    sites, levels = CONSORTIA[name]
    source = Sites(write_sites(tmp_path, *sites)[0], features=["q"])
    found = []
    for engine in ("local", OwnFilesEngine()):
        with fedspan.connect(source, engine) as federation:
            found += agree_schema(federation).columns
    assert found[0] == found[1]
    assert (found[0].levels, found[0].missing) == (tuple(levels or ()), 0)


def test_the_order_costs_no_exchange(tmp_path):
    paths, _ = write_sites(tmp_path, ([0, 1], STATUS), ([0, 1], STATUS))
    target = schema_of(Sites(paths, target="q"), "category").target
    assert (target.levels, target.codes, target.ordered) == (("well", "ill"), ("0", "1"), True)


@pytest.mark.parametrize("way", WAYS)
def test_an_outcome_with_opposite_codes(way, tmp_path):
    paths, rows = write_sites(
        tmp_path, ([0, 0, 1], STATUS), ([0, 0, 1], OPPOSITE), ([0, 1], STATUS)
    )
    model = fit(way, paths, family="binomial", formula="q ~ x", positive="ill")
    assert_coefficients(model, smf.logit("I(1 * (label == 'ill')) ~ x", rows).fit(disp=0))
    with pytest.warns(FedspanWarning, match="levels of column 'q' in different orders"):
        fit(way, paths, family="binomial", formula="q ~ x")
    for settings in ({"formula": "q ~ x"}, {"formula": "y ~ x", "data": {"where": "q == 1"}}):
        with pytest.raises(FedspanError, match="0 is labelled 'ill' in one file and 'well' in"):
            fit(way, paths, **settings)
    model = fit(way, paths, formula="y ~ x", data={"where": "q == 'ill'"})
    assert_coefficients(model, smf.ols("y ~ x", rows[rows.label == "ill"]).fit())


@pytest.mark.parametrize("way", WAYS)
def test_a_column_that_one_site_labels_in_part_is_numbers_at_all(way, tmp_path):
    paths, rows = write_sites(tmp_path, *[([0, 1, 2], SMOKING)] * 2, ([0, 1, 2, 3], SMOKING))
    assert_coefficients(fit(way, paths, formula="y ~ q"), smf.ols("y ~ q", rows).fit())
    # Also in a subgroup that has no value without a label.
    model = fit(way, paths, formula="y ~ q", data={"where": "q <= 2"})
    assert_coefficients(model, smf.ols("y ~ q", rows[rows.q <= 2]).fit())
    assert_coefficients(fit(way, paths, formula="y ~ C(q)"), smf.ols("y ~ C(q)", rows).fit())


@pytest.mark.parametrize("way", WAYS)
def test_a_site_without_labels_takes_the_others(way, tmp_path):
    paths, rows = write_sites(tmp_path, *[([0, 1], STATUS)] * 2, ([0, 0, 1], {}))
    assert_coefficients(fit(way, paths, formula="y ~ q"), smf.ols("y ~ q", rows).fit())
    model = fit(way, paths, family="binomial", formula="q ~ x")
    assert_coefficients(model, smf.logit("q ~ x", rows).fit(disp=0))
    table = fit(way, paths, "FederatedSummary", {"features": ["q"]}).table_
    overall = table[table.split == "overall"]
    assert list(zip(overall.level, overall["count"], strict=True)) == [("well", 80), ("ill", 64)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("others", [OPPOSITE, {}], ids=["opposite", "unlabelled"])
def test_a_status_means_its_labels(way, others, tmp_path):
    paths, rows = write_sites(tmp_path, *[([0, 1, 1], STATUS)] * 2, ([0, 0, 1], others))
    ill = rows.label.fillna(rows.q.map(STATUS)) == "ill"
    data, site = {"target": "q", "features": ["x"], "roles": {"time": "t"}}, rows.index // 48
    model = fit(way, paths, "FederatedCox", data, positive="ill")
    expected = smf.phreg("t ~ x", rows, status=ill.to_numpy(), strata=site.to_numpy()).fit()
    np.testing.assert_allclose(model.coef_, expected.params, atol=1e-6)


@pytest.mark.parametrize("way", WAYS)
def test_curves_are_grouped_by_labels_in_the_order_of_their_codes(way, tmp_path):
    paths, _ = write_sites(tmp_path, *[([0, 1], STATUS)] * 2, ([0, 1], {}))
    model = fit(way, paths, "FederatedCox", formula="Surv(t, y > -1) ~ x", curves="q")
    assert model.survival_table().index.unique(0).tolist() == ["well", "ill"]


def test_a_classifier_s_target_means_its_labels(tmp_path):
    paths, rows = write_sites(tmp_path, ([0, 0, 1], STATUS), ([0, 0, 1], OPPOSITE))
    model = PersonalizedClassifier().fit(Sites(paths, target="q", features=["x"]))
    sites = [f"site{number}" for number in rows.index // 48]
    expected = PersonalizedClassifier().fit(rows[["x"]], rows.label, sites=sites)
    np.testing.assert_allclose(model.coef_, expected.coef_)


def test_a_code_still_names_its_level(tmp_path):
    paths, rows = write_sites(tmp_path, ([0, 0, 1], STATUS))
    with warnings.catch_warnings(action="error"):
        usual = fit("direct", paths, family="binomial", formula="q ~ x")
    assert_coefficients(usual, smf.logit("q ~ x", rows).fit(disp=0))
    other = fit("direct", paths, family="binomial", formula="q ~ x", positive=0)
    np.testing.assert_allclose(other.coef_, -usual.coef_)
    model = fit("direct", paths, formula="y ~ q", reference={"q": 1})
    assert list(model.coef_names_) == ["q=well"]
    by_code, by_label = (model.predict(pd.DataFrame({"q": q})) for q in ([0, 1], ["well", "ill"]))
    np.testing.assert_array_equal(by_code, by_label)


@pytest.mark.parametrize("labels", [{1: "yes", 2: "no"}, {0: "yes", 1: "no"}, {0: "no", 1: "yes"}])
def test_yes_is_1_in_a_target_of_numbers(labels, tmp_path):
    paths, rows = write_sites(tmp_path, (list(labels), labels), ([0, 1, 1], {0: "no", 1: "yes"}))
    expected = smf.ols("I(1 * (label == 'yes')) ~ x", rows).fit()
    assert_coefficients(fit("direct", paths, formula="q ~ x"), expected)


@pytest.mark.parametrize(
    ("sites", "problem"),
    [
        ([([0, 1], {0: "yes", 1: "no"}), ([0, 1], {})], "'yes' for 0, and also numbers with no"),
        ([([1, 2], {1: "10", 2: "20"}), ([1, 3], {1: "10"})], "'10' for 1, and also numbers"),
        ([([0, 1, 5], SMOKING), ([3, 5], {3: "never"})], "'never' is 0 in one file and 3 in"),
    ],
)
def test_codes_that_could_mean_two_things_are_refused(sites, problem, tmp_path):
    with pytest.raises(FedspanError, match=problem):
        fit("direct", write_sites(tmp_path, *sites)[0], formula="y ~ q")


def test_only_shared_labels_get_their_codes():
    labels = coded.distinct_labels({1: "none", 2.0: "other", 3: "other "})
    assert list(labels.values()) == ["none", "other (2)", "other (3)"]


def test_a_label_that_marks_a_gap_is_a_gap(tmp_path):
    paths, _ = write_sites(tmp_path, ([1.5, 2, -9], {-9: "N/A"}))
    (column,) = schema_of(Sites(paths, features=["q"])).columns
    assert (column.kind, column.mean, column.missing) == ("number", 1.75, 16)
    paths, _ = write_sites(tmp_path, ([1, 2, 3], {1: "north", 2: "south", 3: "NA"}))
    (column,) = schema_of(Sites(paths, features=["q"])).columns
    assert (column.levels, column.missing) == (("north", "south"), 16)
    assert Sites(paths, site="q").load().names == ("NA", "north", "south")


def test_a_parquet_category_keeps_its_order(tmp_path):
    stage = pd.Categorical(["high", "low", "mid"], ["low", "mid", "high"])
    pd.DataFrame({"stage": stage}).to_parquet(tmp_path / "t.parquet")
    assert schema_of(Sites(tmp_path / "t.parquet")).columns[0].levels == ("low", "mid", "high")


def test_a_site_s_saved_rows_keep_codes_and_labels(tmp_path):
    paths, _ = write_sites(tmp_path, ([0, 1, np.nan, 7], STATUS))
    data = Sites(paths).load()
    back = SavedRows(save_rows(data, 0, tmp_path / "rows")).load().columns["X"].q
    np.testing.assert_equal(cells.read(back), cells.read(data.columns["X"].q))
    assert cells.labels(back)[1] == ["7", "ill", "well"]
    assert (back[0].scheme.by_code, back[0].scheme.unlabelled) == (STATUS, {7})


def test_a_codebook_settles_labels_that_differ(tmp_path):
    paths, rows = write_sites(tmp_path, ([0, 1, 5], {0: "no pain"}), ([0, 2, 5], {0: "none"}))
    with pytest.raises(FedspanError, match="or declare the column in a codebook"):
        fit("direct", paths, formula="y ~ q")
    codebook = {"fields": [{"name": "q", "type": "number"}]}
    model = fit("direct", paths, data={"codebook": codebook}, formula="y ~ q")
    assert_coefficients(model, smf.ols("y ~ q", rows).fit())
