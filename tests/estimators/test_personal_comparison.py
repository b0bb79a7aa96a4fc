import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error

from fedspan import PersonalizedClassifier, PersonalizedRegressor, SiteData, report
from fedspan.core.cohort import Cohort
from fedspan.core.host import SiteHost
from fedspan.data.schema import Column
from fedspan.engines.local import LocalEngine
from fedspan.models.personal.comparison import compare
from fedspan.models.personal.holdout import Holdout
from fedspan.models.personal.scoring import add_sites
from fedspan.models.personal.verdict import verdict
from tests.support.personal_cases import low_rank_case

CLASSES = Column("y", "category", levels=("no", "yes"))


class Unchanged:
    def prepare(self, cohort):
        return {}


def held_out_rows(case):
    names = [str(site) for site in np.unique(case.sites)]
    data = SiteData.group({"X": case.X}, case.sites, names)
    cohort = Cohort(SiteHost(data), np.arange(len(names)), seed=0, round=0)
    return data.order[Holdout(Unchanged(), 0.25).prepare(cohort)["training"].values == 0]


def test_the_baselines_are_as_good_as_well_tuned_ridge():
    train, test = low_rank_case(rows=30, features=8, noise=1).halves()
    model = PersonalizedRegressor(baselines=True, nonlinear=False).fit(
        train.X, train.y, sites=train.sites
    )
    errors = model.compare(test.X, test.y, sites=test.sites)["error"]

    def alone(penalty):
        predicted = np.empty(len(test.y))
        for site in range(30):
            own = train.sites == site
            predicted[own] = Ridge(penalty).fit(train.X[own], train.y[own]).predict(test.X[own])
        return root_mean_squared_error(test.y, predicted)

    pooled = root_mean_squared_error(test.y, RidgeCV().fit(train.X, train.y).predict(test.X))
    assert errors["global"] == pytest.approx(pooled, rel=0.005)
    assert errors["alone"] == pytest.approx(min(map(alone, [1, 2, 3, 4, 6, 10])), rel=0.01)
    own = root_mean_squared_error(test.y, model.predict(test.X, sites=test.sites))
    assert errors["personalized"] == pytest.approx(own)
    assert verdict(model.comparison_).startswith("Personalising beat both")


def test_a_classifier_is_scored_by_log_loss_and_accuracy():
    train, test = low_rank_case(rows=40, classes=3).halves()
    model = PersonalizedClassifier(baselines=True, nonlinear=False).fit(
        train.X, train.y, sites=train.sites
    )
    comparison = model.compare(test.X, test.y, sites=test.sites)
    expected = log_loss(test.y, model.predict_proba(test.X, sites=test.sites))
    assert comparison["error"]["personalized"] == pytest.approx(expected)
    assert comparison["accuracy"]["personalized"] == model.score(test.X, test.y, sites=test.sites)


def test_the_interval_is_scipy_s_paired_one():
    ours, alone, pooled = np.random.default_rng(0).exponential([1, 1.3, 2], size=(50, 3)).T
    terms = [np.ones(50), ours, alone, pooled, (alone - ours) ** 2, (pooled - ours) ** 2]
    terms = np.column_stack([*terms, np.zeros((50, 3))])
    totals = add_sites(np.array([terms[:20].sum(axis=0), terms[20:].sum(axis=0)])[:, None])
    gain = compare(totals, CLASSES, "test")["gain_over"]["alone"]
    assert gain["interval"] == pytest.approx(stats.ttest_rel(alone, ours).confidence_interval())


def test_held_out_rows_are_scored_by_a_model_that_never_saw_them():
    case = low_rank_case(sites=31, rows=np.array([1] + [20] * 30))
    test = held_out_rows(case)
    assert np.bincount(case.sites[test]).tolist() == [0] + [5] * 30
    # Permuted among themselves, the test labels can only be predicted from the training rows.
    scrambled = case.y.copy()
    scrambled[test] = np.random.default_rng(0).permutation(case.y[test])
    train = np.setdiff1d(np.arange(len(case.y)), test)
    blind = PersonalizedRegressor(nonlinear=False).fit(
        case.X[train], case.y[train], sites=case.sites[train]
    )
    predicted = blind.predict(case.X[test], sites=case.sites[test])
    for y in (case.y, scrambled):
        model = PersonalizedRegressor(holdout=0.25, nonlinear=False).fit(
            case.X, y, sites=case.sites
        )
        expected = root_mean_squared_error(y[test], predicted)
        assert model.comparison_["error"]["personalized"] == pytest.approx(expected, rel=1e-3)


def test_the_refit_is_the_plain_fit():
    case = low_rank_case()
    plain, scored = (
        PersonalizedRegressor(holdout=share, nonlinear=False).fit(case.X, case.y, sites=case.sites)
        for share in (None, 0.25)
    )
    assert plain.site_coefficients().equals(scored.site_coefficients())


@pytest.mark.parametrize("seed", range(3))
def test_it_says_when_personalising_does_not_help(seed):
    case = low_rank_case(rank=0, noise=1, seed=seed)
    model = PersonalizedRegressor(holdout=0.25, nonlinear=False).fit(
        case.X, case.y, sites=case.sites
    )
    assert verdict(model.comparison_).startswith("Personalising does not help")


def test_a_baseline_s_lead_is_a_share_of_the_personalised_error():
    # Over 50 rows, losses of 4 against 1 for training alone and 5 for the global model.
    sums = 50 * np.array([1, 4, 1, 5, 9, 1, 0, 0, 0])
    comparison = compare(add_sites(sums[None, None]), CLASSES, "test")
    assert "75.0% lower with training alone" in verdict(comparison)


class Withholding(LocalEngine):
    def exchange(self, request):
        answer = super().exchange(request)
        if request.label == "Scoring.score":
            self.facts, answer.facts = answer.facts, {}
        return answer


def test_the_comparison_needs_nothing_by_site():
    case, engine = low_rank_case(sites=5, classes=2), Withholding()
    whole, part = (
        PersonalizedClassifier(holdout=0.25, engine=each, nonlinear=False).fit(
            case.X, case.y, sites=case.sites
        )
        for each in ("local", engine)
    )
    assert part.comparison_ == whole.comparison_
    assert report.page(part._record).verdict == report.page(whole._record).verdict
    own = part._own_facts(part._record.facts, "3", "site_scores", engine.facts["3"])
    assert own["site_scores"] == {"3": whole.site_scores_["3"]}
    assert own["site_validation"] == {"3": whole.validation_["sites"]["3"]}
