"""Accuracy under differential privacy, with no setting but the budget.

    python benchmarks/neural_privacy.py DATA

DATA holds images/mnist.npz. The noise is secret, so no two runs agree exactly.
"""

import argparse
from pathlib import Path

import numpy as np
from measure import print_table

from fedspan import Factory, NeuralClassifier
from fedspan.data.datasets import read_dataset

IMAGES = 20_000
#: The number of sites, and the settings.
CASES = [
    (10, {"epsilon": 3}),
    (2000, {"epsilon": 3, "privacy_unit": "site", "participation": 0.1}),
]


def accuracy(data, sites, settings):
    model = NeuralClassifier(Factory("fedspan.neural:MLP", {"hidden": [64]}), **settings)
    model.fit(data.train.X[:IMAGES], data.train.y[:IMAGES], np.arange(IMAGES) % sites)
    return f"{model.epsilon_:.2f}", f"{model.score(data.test.X, data.test.y):.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    given = parser.parse_args()
    data = read_dataset(given.data / "images" / "mnist.npz")
    rows = ((sites, settings, *accuracy(data, sites, settings)) for sites, settings in CASES)
    print_table(("Sites", "Settings", "ε spent", "Test accuracy"), rows)


if __name__ == "__main__":
    main()
