import numpy as np
import pytest

from fedspan.models.personal.shrunk.heads import MAX_SWEPT, _inverses_and_log_determinant


@pytest.mark.parametrize("sites", [0, 1, 40])
@pytest.mark.parametrize("width", [1, 3, MAX_SWEPT, MAX_SWEPT + 1])
def test_sweeping_agrees_with_lapack(sites, width):
    roots = np.random.default_rng(0).normal(size=(sites, 2, width, width))
    roots *= np.geomspace(1, 1e3, width)[:, None]
    matrices = roots @ roots.mT + np.eye(width)
    inverses, log_determinant = _inverses_and_log_determinant(matrices)
    np.testing.assert_allclose(inverses, np.linalg.inv(matrices), rtol=1e-8, atol=1e-14)
    assert log_determinant == pytest.approx(np.linalg.slogdet(matrices)[1].sum(), rel=1e-12)
