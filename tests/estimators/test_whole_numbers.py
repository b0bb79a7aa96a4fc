"""R has no literal for a whole number but 5L, so its 5 arrives as 5.0."""

import numpy as np
import pytest
from sklearn.base import clone

import fedspan
from fedspan.core.errors import SettingError
from fedspan.core.release import Floors

X = np.random.default_rng(0).normal(size=(40, 3))
GAPPY = np.where(np.arange(120).reshape(40, 3) % 17, X, np.nan)[:, 1:]


def test_a_fit_with_whole_floats_is_the_fit_with_integers():
    fits = [
        fedspan.FederatedGLM(impute=kind(2), random_state=kind(7)).fit(GAPPY, X[:, 0])
        for kind in (int, float)
    ]
    assert fits[0].coef_.tolist() == fits[1].coef_.tolist()


def test_only_a_setting_that_takes_no_fraction_is_converted():
    model = clone(fedspan.FederatedGLM(alpha=1.0).set_params(max_rounds=9.0))
    assert repr((model.alpha, model.max_rounds)) == "(1.0, 9)"
    assert repr(clone(fedspan.PersonalizedRegressor(rank=[1.0, 2.0])).rank) == "[1, 2]"
    assert repr(Floors(20.0, 5.0)) == repr(Floors(20, 5))
    # As a share of the variance, 1.0 does not mean one component.
    with pytest.raises(SettingError, match="as a share"):
        fedspan.FederatedPCA(1.0).fit(X)


@pytest.mark.parametrize("value", [2.5, float("nan"), float("inf")])
def test_any_other_number_is_refused(value):
    with pytest.raises(SettingError, match="impute must be a whole number"):
        fedspan.FederatedGLM(impute=value).fit(GAPPY, X[:, 0])
