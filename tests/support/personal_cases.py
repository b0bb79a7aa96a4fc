"""Generated tables whose sites share a low-rank representation."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass
class Case:
    X: np.ndarray
    y: np.ndarray
    sites: np.ndarray
    basis: np.ndarray

    def select(self, rows):
        return Case(self.X[rows], self.y[rows], self.sites[rows], self.basis)

    def halves(self):
        """Even rows and odd rows, each with every site."""
        return [self.select(slice(half, None, 2)) for half in (0, 1)]

    def table(self):
        frame = pd.DataFrame(self.X).add_prefix("x")
        return frame.assign(y=self.y, site=[f"s{site}" for site in self.sites])


def low_rank_case(sites=30, rows=20, features=5, rank=1, noise=0.3, classes=0, mean=1.0, seed=0):
    rng = np.random.default_rng(seed)
    codes = np.repeat(np.arange(sites), rows)
    X = rng.normal(size=(len(codes), features))
    basis = np.linalg.qr(rng.normal(size=(features, features))).Q[:, :rank]
    outputs = classes if classes > 2 else 1
    models = mean * rng.normal(size=(features, outputs)) / np.sqrt(features)
    models = models + basis @ rng.normal(size=(sites, rank, outputs))
    scores = np.einsum("rd,rdc->rc", X, models[codes]) + noise * rng.normal(size=(len(X), outputs))
    y = (
        scores.argmax(axis=1)
        if classes > 2
        else (scores[:, 0] > 0) * 1
        if classes
        else scores[:, 0]
    )
    return Case(X, y, codes, basis)
