import numpy as np
import pytest
import sklearn
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fedspan import PersonalizedClassifier, PersonalizedRegressor, WithinSiteKFold
from fedspan.core.errors import DataError, SettingError
from tests.support.personal_cases import low_rank_case


@parametrize_with_checks([PersonalizedRegressor(), PersonalizedClassifier()])
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def test_sites_are_routed_through_a_pipeline_and_a_search(routing):
    case = low_rank_case(rows=12, features=8, rank=2, noise=0.1)
    pipeline = make_pipeline(StandardScaler(), PersonalizedRegressor())
    grid = {"personalizedregressor__rank": [0, 2]}
    search = GridSearchCV(pipeline, grid, cv=WithinSiteKFold(3), error_score="raise")
    search.fit(case.X, case.y, sites=case.sites)
    assert search.best_params_ == {"personalizedregressor__rank": 2}
    assert search.best_score_ > 0.98
    assert search.best_estimator_.predict(case.X, sites=case.sites).shape == case.y.shape


def test_a_classifier_is_cross_validated(routing):
    case = low_rank_case(classes=2, noise=0.1)
    scores = cross_val_score(
        PersonalizedClassifier(),
        case.X,
        case.y,
        cv=WithinSiteKFold(2),
        params={"sites": case.sites},
    )
    assert scores.min() > 0.8


def test_named_scorers_find_the_sites_in_a_column():
    table = low_rank_case(sites=8, rows=30, classes=2, mean=0).table()
    X, y, sites = table.drop(columns="y"), table["y"], table["site"]
    folds = list(WithinSiteKFold(2).split(X, groups=sites))
    model = PersonalizedClassifier(0, site_column="site")
    scores = cross_val_score(model, X, y, cv=folds, scoring="roc_auc", error_score="raise")
    (train, test), X = folds[0], X.drop(columns="site")
    plain = PersonalizedClassifier(0).fit(X.iloc[train], y[train], sites[train])
    expected = roc_auc_score(y[test], plain.decision_function(X.iloc[test], sites[test]))
    assert scores[0] == expected > 0.75
    with pytest.raises(DataError, match="site_column="):
        get_scorer("roc_auc")(plain, X, y)
    with pytest.raises(DataError, match="no column 'site'"):
        model.fit(X, y)
    with pytest.raises(SettingError, match="no sites="):
        model.fit(table, y, sites)


def test_the_splitter_keeps_every_site_in_every_training_set():
    sites = np.repeat(list("abcd"), [1, 2, 5, 9])
    folds = list(WithinSiteKFold(3).split(sites, groups=sites))
    assert all(set(sites[train]) == set("abcd") for train, _ in folds)
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(1, 17))
    assert [(sites[test] == "d").sum() for _, test in folds] == [3, 3, 3]
