"""Robust regression with a loss of your own, fitted by FedSplit without pooling the rows."""

from dataclasses import dataclass

import numpy as np

import fedspan
from fedspan.algorithms.convex import AcceleratedFedSplit, LeastSquares, LinearLoss


@dataclass(frozen=True)
class PseudoHuber(LinearLoss):
    """Quadratic for small residuals and linear for large ones, so outliers count for little."""

    knee: float = 1.0

    def terms(self, predictor, y):
        residual = predictor - y
        root = np.sqrt(1 + (residual / self.knee) ** 2)
        return self.knee**2 * (root - 1), residual / root, root**-3


def laboratories(truth):
    """Five sites, one of which misplaces the decimal point in a tenth of its results."""
    rng, sites = np.random.default_rng(0), {}
    for number in range(5):
        X = rng.normal(number / 4, 1, (200, len(truth)))
        y = X @ truth + rng.normal(0, 0.3, 200)
        if number == 4:
            y[:20] *= 10
        sites[f"lab {number}"] = {"X": X, "y": y}
    return fedspan.SiteData.from_sites(sites)


def fit(loss, sites):
    with fedspan.connect(sites) as federation:
        return fedspan.run(AcceleratedFedSplit(loss), federation, rounds=200, tolerance=1e-6)


if __name__ == "__main__":
    truth = np.array([2.0, -1.0, 0.5])
    print(f"{'truth':>12}: {truth}")
    for loss in (LeastSquares(), PseudoHuber(knee=0.5)):
        result = fit(loss, laboratories(truth))
        print(f"{type(loss).__name__:>12}: {result.state['best'].round(3)}; {result.reason}")
