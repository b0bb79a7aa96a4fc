"""Federated k-means, as an algorithm of one's own."""

from dataclasses import dataclass

import numpy as np

import fedspan


@dataclass(frozen=True)
class KMeans:
    """Lloyd's algorithm: each centre moves to the mean of the rows nearest to it."""

    clusters: int
    features: int

    def start(self, federation):
        generator = np.random.default_rng(federation.seed)
        return {"centers": generator.normal(size=(self.clusters, self.features))}

    def round(self, federation, state):
        total = federation.sum(self.assign, centers=state["centers"])
        counts = total["counts"][:, None]
        centers = np.where(counts > 0, total["sums"] / np.maximum(counts, 1), state["centers"])
        return {"centers": centers, "residual": np.abs(centers - state["centers"]).max()}

    @fedspan.site_step
    def assign(self, cohort, centers):
        """For each centre, the number and the sum of the rows nearest to it."""
        X = cohort.rows["X"]
        nearest = ((centers**2).sum(axis=1) - 2 * X @ centers.T).argmin(axis=1)
        members = np.eye(self.clusters)[nearest]
        return fedspan.Reply(
            send={"counts": members.sum(axis=0), "sums": members.T @ X},
            keep={"own_counts": cohort.totals(members)},
        )


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    truth = np.array([[-3.0, 0.0], [3.0, 0.0]])
    sites = {f"site {i}": {"X": rng.normal(truth[i % 2], size=(20 + i, 2))} for i in range(50)}
    with fedspan.connect(fedspan.SiteData.from_sites(sites)) as federation:
        result = fedspan.run(KMeans(clusters=2, features=2), federation, rounds=50, tolerance=1e-9)
        print(result.reason)
        print(result.state["centers"].round(1))
        print(federation.collect().values["own_counts"][:2])
