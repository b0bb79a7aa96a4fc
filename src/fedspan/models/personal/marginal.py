"""The covariance of a site's rows once its head is integrated out."""

import numpy as np
from scipy.linalg import lapack

from fedspan.core.ragged import Ragged
from fedspan.core.types import Array


class Marginal:
    """V = I + AAᵀ at each site, factored through AAᵀ if it has few rows, and else through AᵀA.

    With CCᵀ = I + AᵀA, V⁻¹ = I − AC⁻ᵀC⁻¹Aᵀ = RᵀR for R = I − A(C + I)⁻ᵀC⁻¹Aᵀ.
    """

    def __init__(self, sites: Ragged, A: Array) -> None:
        self.sites, self.A = sites, A
        self._roots = []
        for _, (a,) in sites.stacks(A):
            gram = a @ a.mT if _is_short(a) else a.mT @ a
            root = np.linalg.cholesky(gram + np.eye(gram.shape[1]))
            self._roots.append((root, _inverses(root)))

    def solve(self, B: Array) -> Array:
        """V⁻¹B."""
        solved = np.empty_like(B)
        for (_, (a, b, out)), (_, inverse) in zip(
            self.sites.stacks(self.A, B, solved), self._roots, strict=True
        ):
            if _is_short(a):
                out[:] = inverse.mT @ (inverse @ b)
            else:
                out[:] = b - a @ (inverse.mT @ (inverse @ (a.mT @ b)))
        return solved

    def whiten(self, B: Array, scales: Array) -> Array:
        """R(scales·B), whose cross products are those of generalised least squares."""
        whitened = np.empty(B.shape)
        for (_, (a, b, scale, out)), (root, inverse) in zip(
            self.sites.stacks(self.A, B, scales, whitened), self._roots, strict=True
        ):
            if _is_short(a):
                np.matmul(inverse * scale.mT, b, out=out)
            else:
                b = scale * b
                middle = np.linalg.solve((root + np.eye(root.shape[1])).mT, inverse)
                np.subtract(b, (a @ middle) @ (a.mT @ b), out=out)
        return whitened

    def diagonal(self) -> Array:
        """The diagonal of V⁻¹."""
        diagonal = np.empty(len(self.A))
        for (_, (a, out)), (_, inverse) in zip(
            self.sites.stacks(self.A, diagonal), self._roots, strict=True
        ):
            if _is_short(a):
                out[:] = (inverse**2).sum(axis=1)
            else:
                out[:] = 1 - ((a @ inverse.mT) ** 2).sum(axis=2)
        return diagonal


def _inverses(roots: Array) -> Array:
    """The inverses of lower triangular matrices. A call for each pays only if they are large."""
    if roots.shape[1] < 20:
        return np.linalg.inv(roots)
    return np.array([lapack.dtrtri(root.T)[0].T for root in roots])


def _is_short(stack: Array) -> bool:
    """Whether sites have so few rows that one product with V's own factor beats two with A."""
    return bool(stack.shape[1] <= 2 * stack.shape[2])
