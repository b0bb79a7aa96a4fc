"""The demo's table: real handwritten digits, dealt to sites that see different ones."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from fedspan.core import seeding

SITES = 30


def demo_table(seed: int) -> pd.DataFrame:
    """scikit-learn's 1,797 digits (Alpaydin and Kaynak 1998), 8 × 8 pixels each.

    The target says whether the digit is odd. Sites differ in size and each mostly sees a few of
    the ten digits, so one linear rule suits none of them. Only that deal is made up.
    """
    digits = load_digits(as_frame=True)
    generator = seeding.generator(seed, "demo")
    shares = generator.dirichlet(np.full(10, 0.3), SITES) * generator.lognormal(0, 0.6, (SITES, 1))
    shares /= shares.sum(axis=0)
    sites = [generator.choice(SITES, p=shares[:, digit]) for digit in digits.target]
    return digits.data.assign(
        parity=np.where(digits.target % 2, "odd", "even"), site=[f"site {n + 1:02}" for n in sites]
    )
