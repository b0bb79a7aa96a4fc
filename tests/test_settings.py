"""A setting's declaration holds in Python and in a plan."""

import pytest

import fedspan
from fedspan.core.errors import SettingError

WRONG = [
    ("FederatedGLM", {"solver": "newtn"}, "solver must be one of .* did you mean 'newton'"),
    ("FederatedGLM", {"l1_ratio": 2}, "l1_ratio must be a finite number at least 0 and at most 1"),
    ("FederatedGLM", {"alpha": None}, "alpha must be a finite number at least 0, not None"),
    ("FederatedMixed", {"max_rounds": 0}, "max_rounds must be a whole number of at least 1"),
    ("FederatedMixed", {"reference": "a"}, "reference must map columns to levels"),
    ("FederatedMixed", {"reml": "false"}, "(?i)reml must be true or false"),
    ("FederatedCox", {"time_transform": "km"}, "time_transform must be one of identity, log"),
    ("FederatedPCA", {"solver": "projected", "step": 0}, "step must be a finite number above 0"),
    ("FederatedSummary", {"min_level_count": 2.5}, "min_level_count must be a whole number"),
    ("MatrixCompletion", {"bounds": [5, 1]}, "the upper bound must be a finite number above 5"),
    ("PersonalizedRegressor", {"rank": [1, "two"]}, 'rank, unless "auto", must be a whole'),
    ("PersonalizedRegressor", {"nonlinear": "no"}, "nonlinear must be true or false"),
]


@pytest.mark.parametrize(("model", "settings", "message"), WRONG)
def test_a_wrong_value_gets_the_same_message_in_python_and_in_a_plan(model, settings, message):
    with pytest.raises(SettingError, match=message):
        getattr(fedspan, model)(**settings).fit([[0, 1], [1, 0], [2, 2]], [1, 2, 4])
    with pytest.raises(SettingError, match=message):
        fedspan.Study({"model": model, "data": {"target": "y"}, "settings": settings})


def test_a_plan_s_keys_are_the_settings():
    with pytest.raises(SettingError, match="not 'lnk'; did you mean 'link'"):
        fedspan.Study({"model": "FederatedGLM", "data": {"target": "y"}, "settings": {"lnk": 1}})
