"""Find the one rotation that aligns two sensors, from noisy readings held at three sites.

The cost is a robust one that fedspan does not have, and so is the manifold: rotations without
reflections.
"""

import numpy as np
from scipy.spatial.transform import Rotation

import fedspan
from fedspan.algorithms.riemannian import (
    CustomManifold,
    CustomObjective,
    ProjectedGradient,
    check_gradient,
)


def cost(rotation, rows):
    misses = rows["X"] @ rotation - rows["y"]
    return np.sqrt(0.01 + (misses**2).sum(axis=1)).sum()


def gradient(rotation, rows):
    misses = rows["X"] @ rotation - rows["y"]
    return rows["X"].T @ (misses / np.sqrt(0.01 + (misses**2).sum(axis=1, keepdims=True)))


def nearest_rotation(matrix):
    left, _, right = np.linalg.svd(matrix)
    return left * [1, 1, np.linalg.det(left @ right)] @ right


def tangent_part(rotation, vector):
    return (vector - rotation @ vector.T @ rotation) / 2


def readings(rng, truth, axis):
    """Each site sees little but one axis, and a tenth of its readings are wild."""
    X = rng.normal(size=(200, 3)) * np.where(np.arange(3) == axis, 1, 0.05)
    noise = np.where(rng.random((200, 1)) < 0.1, 3, 0.05)
    return {"X": X, "y": X @ truth + noise * rng.normal(size=X.shape)}


rng = np.random.default_rng(0)
truth = Rotation.from_euler("xyz", [40, -25, 110], degrees=True).as_matrix()
sites = fedspan.SiteData.from_sites({f"site {i}": readings(rng, truth, i) for i in range(3)})
objective = CustomObjective(cost, gradient)
rotations = CustomManifold((3, 3), nearest_rotation, tangent_part)

with fedspan.connect(sites) as federation:
    print(f"Error of the gradient: {check_gradient(objective, rotations, federation):.0e}")
    method = ProjectedGradient(objective, rotations)
    result = fedspan.run(method, federation, rounds=200, tolerance=1e-8)

angle = np.degrees(Rotation.from_matrix(result.state["point"] @ truth.T).magnitude())
print(f"Stopped {result.reason}. The rotation is {angle:.2f}° from the truth.")
assert result.converged
assert angle < 1
