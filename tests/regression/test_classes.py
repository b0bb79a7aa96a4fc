"""Ordinal and multinomial models of awkward classes: their order, and those with little weight."""

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedGLM, Sites, Study
from fedspan.core.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")

_rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"site": _rng.choice(list("abcd"), 600), "x": _rng.normal(size=600)})
ROWS["grade"] = np.digitize(ROWS["x"] + _rng.logistic(size=600), [-1, 0.3, 1.5])
WORDS = ["none", "mild", "bad", "worst"]


def fit(rows=ROWS, family="ordinal", weight=None, **settings):
    model = FederatedGLM(family, formula="grade ~ x", **settings)
    return model.fit(rows, sample_weight=weight, sites=rows["site"])


def labelled(labels):
    return ROWS.assign(grade=np.array(labels)[ROWS["grade"]])


def in_a_secure_study(rows, folder, data=None, **settings):
    rows.to_csv(path := folder / "rows.csv", index=False)
    settings = {"family": "ordinal", "formula": "grade ~ x"} | settings
    analysis = {"name": "model", "model": "FederatedGLM", "settings": settings}
    plan = {"secure": True, "data": {"site": "site", **(data or {})}, "analysis": [analysis]}
    return Study(plan).run(path)


def assert_same(model, other):
    found, wanted = (each.coef_table()[["coef", "std_err"]] for each in (model, other))
    np.testing.assert_allclose(found, wanted, rtol=1e-4)


@pytest.mark.parametrize(
    "labels",
    [
        ["1", "2", "10", "11"],
        ["0-4", "5-9", "10-14", "15+"],
        ["<5", "5", "6 to 10", ">10"],
        ["0.25 mg", "0.5 mg", "2 mg", "10 mg"],
        ["A", "B", "C", "D"],
    ],
)
def test_labels_with_an_evident_order_stand_in_it(labels):
    assert_same(fit(labelled(labels)), fit())


@pytest.mark.parametrize(
    "labels",
    [
        ["N", "L", "M", "H"],
        ["0", "1", "2", "X"],
        ["I", "II", "IV", "IX"],
        ["3 days", "2 weeks", "1 month", "1 year"],
        ["0-499", "500-999", "1,000-1,999", "2,000+"],
        ["10-499", "500-999", "1.000-1.999", "2.000-2.999"],
        ["0-5", "3-9", "10-14", "15+"],
    ],
)
def test_any_other_order_must_be_given(labels):
    with pytest.raises(SettingError, match="in which order"):
        fit(labelled(labels))
    assert_same(fit(labelled(labels), levels=labels), fit())


def test_a_class_cannot_be_listed_in_two_places():
    with pytest.raises(SettingError, match="'worst' in two places"):
        fit(labelled(WORDS), levels=["worst", *WORDS])


def test_a_computed_number_is_no_outcome_of_classes():
    with pytest.raises(SettingError, match=r"computes 'I\(3 - grade\)' as a number"):
        FederatedGLM("ordinal", formula="I(3 - grade) ~ x").fit(ROWS)


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
@pytest.mark.parametrize("grade", [0, 1, 3])
def test_a_class_without_weight_is_named(family, grade):
    with pytest.raises(DataError, match=f"'grade' is '{grade}' has the weight 0"):
        fit(family=family, weight=(ROWS["grade"] != grade) * 1.0)


def test_a_secure_study_names_a_class_without_weight(tmp_path):
    rows = ROWS.assign(w=(ROWS["grade"] != 1) * 1)
    results = in_a_secure_study(rows, tmp_path, {"roles": {"weight": "w"}})
    assert "'grade' is '1' has the weight 0" in results.failures["model"]


def test_a_class_of_little_weight_is_fitted():
    # polr(factor(grade) ~ x, rows, weights = ifelse(grade == 1, 1e-4, 1), start = c(1, -0.3,
    #      -0.2999, 1), control = list(reltol = 1e-15, maxit = 5000))
    model = fit(weight=np.where(ROWS["grade"] == 1, 1e-4, 1))
    assert model.converged_
    np.testing.assert_allclose(
        model.coef_table()["coef"], [1.178634, -0.285057, -0.284884, 1.154228], atol=1e-5
    )


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
@pytest.mark.parametrize("grades", [[0], [1], [1, 2], [0, 1]])
def test_a_left_out_site_may_be_the_only_one_with_a_class(family, grades):
    rows = ROWS[~ROWS["grade"].isin(grades) | (ROWS["site"] == "a")]
    own, others = rows.query("site == 'a'"), fit(rows.query("site != 'a'"), family)
    risks = np.zeros((len(own), 4))
    risks[:, others.classes_] = others.predict_proba(own)
    brier = ((risks - np.eye(4)[own["grade"]]) ** 2).sum(axis=1).mean()
    found = fit(rows, family, validate="leave-site-out").leave_site_out_["sites"]["a"]
    assert found["brier"] == pytest.approx(brier, rel=1e-4)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("size", [-40, 8, 40])
def test_a_large_offset_only_moves_the_thresholds(link, size):
    model = FederatedGLM("ordinal", link=link, formula="grade ~ x")
    moved = model.fit(ROWS, offset=size + ROWS["x"] / 2).coef_table()[["coef", "std_err"]]
    moved["coef"] += [0.5, -size, -size, -size]
    np.testing.assert_allclose(moved, fit(link=link).coef_table()[["coef", "std_err"]], rtol=1e-6)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("size", [-40, 40])
def test_a_secure_study_takes_a_large_offset(link, size, tmp_path):
    settings = {"link": link, "formula": "grade ~ x + offset(shift)"}
    found = in_a_secure_study(ROWS.assign(shift=size), tmp_path, **settings)["model"]
    np.testing.assert_allclose(found.thresholds_ - size, fit(link=link).thresholds_, atol=1e-6)


def test_classes_that_are_codes_are_predicted_as_written():
    rows = labelled(["01", "1", "2", "003"])
    model = fit(rows, "multinomial")
    assert model.classes_.tolist() == ["003", "01", "1", "2"]
    wanted = np.array(["01", "1", "2", "003"])[fit(family="multinomial").predict(ROWS)]
    assert model.predict(rows).tolist() == wanted.tolist()


def test_an_alphabetical_order_counts_only_where_it_is_surely_meant(tmp_path):
    def from_codebook(labels, listed):
        labelled(labels).to_csv(path := tmp_path / "rows.csv", index=False)
        fields = [
            {"name": "grade", "type": "string", "categories": listed},
            {"name": "x", "type": "number"},
        ]
        files = Sites(path, site="site", codebook={"fields": fields})
        return FederatedGLM("ordinal", formula="grade ~ x").fit(files)

    bands, spelled = ["0-4", "5-9", "10-14", "15+"], sorted(WORDS)
    assert_same(from_codebook(WORDS, WORDS), fit())
    assert_same(from_codebook(bands, sorted(bands)), fit())
    assert_same(fit(labelled(bands).astype({"grade": "category"})), fit())
    with pytest.raises(SettingError, match="in which order"):
        from_codebook(WORDS, spelled)
    with pytest.raises(SettingError, match="in which order"):
        fit(labelled(WORDS).astype({"grade": "category"}))

    assert_same(fit(labelled(spelled), levels=spelled), fit())
    ordered = pd.CategoricalDtype(spelled, ordered=True)
    assert_same(fit(labelled(spelled).astype({"grade": ordered})), fit())
    ROWS.to_stata(path := tmp_path / "rows.dta", value_labels={"grade": dict(enumerate(spelled))})
    assert_same(FederatedGLM("ordinal", formula="grade ~ x").fit(Sites(path, site="site")), fit())


def test_reference_chooses_a_multinomial_models_first_class(tmp_path):
    wanted = fit(family="multinomial", levels=[2, 0, 1, 3])
    settings = {"family": "multinomial", "reference": {"grade": 2}}
    assert_same(fit(**settings), wanted)
    assert_same(in_a_secure_study(ROWS, tmp_path, **settings)["model"], wanted)
    with pytest.raises(SettingError, match="have no reference"):
        fit(reference={"grade": 2})
