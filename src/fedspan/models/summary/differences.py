"""Standardised differences between two sets of rows, which unlike p-values ignore their sizes."""

import numpy as np

from fedspan.core.types import Array


def between_means(means: Array, deviations: Array) -> float:
    """d = |m₁ − m₂| / √((s₁² + s₂²) / 2)."""
    gap, spread = abs(means[0] - means[1]), np.sqrt(np.mean(deviations**2))
    return float(gap / spread) if spread else np.inf if gap else 0.0


def between_shares(counts: Array) -> float:
    """d = √(tᵀS⁻¹t), for the difference t of the shares and their mean multinomial covariance S."""
    shares = counts / counts.sum(axis=1, keepdims=True)
    if not (shares[0] * shares[1]).any():
        return np.inf
    gap = shares[0] - shares[1]
    covariance = (np.diag(shares.sum(axis=0)) - shares.T @ shares) / 2
    return float(np.sqrt(max(0.0, gap @ np.linalg.lstsq(covariance, gap, rcond=1e-12)[0])))
