import numpy as np
import pytest

from fedspan import SiteData, connect
from fedspan.algorithms.convex import LeastSquares, Logistic, check_gradient
from fedspan.core.errors import SettingError


class SlightlyOff(LeastSquares):
    def terms(self, predictor, y):
        value, slope, curvature = super().terms(predictor, y)
        return value, 1.001 * slope, curvature


def test_a_right_gradient_passes_and_a_slightly_wrong_one_is_named():
    rng = np.random.default_rng(0)
    sites = {
        name: {"X": rng.normal(size=(rows, 3)) * [1, 10, 300], "y": rng.integers(2, size=rows)}
        for name, rows in (("a", 9), ("b", 20))
    }
    with connect(SiteData.from_sites(sites)) as federation:
        assert check_gradient(Logistic(), federation) < 1e-7
        with pytest.raises(SettingError, match="does not match"):
            check_gradient(SlightlyOff(), federation)
        assert check_gradient(SlightlyOff(), federation, 1) == pytest.approx(1e-3, rel=0.01)
