"""A small algorithm with private state, randomness and two exchanges a round."""

from dataclasses import dataclass

import numpy as np

from fedspan import Reply, SiteData, site_step


def toy_data(sizes=(3, 1, 3, 5, 2, 2), seed=0):
    rng = np.random.default_rng(seed)
    return SiteData.from_sites(
        {f"s{i}": {"X": rng.normal(size=(size, 2))} for i, size in enumerate(sizes)}
    )


@dataclass(frozen=True)
class Drift:
    poisoned_round: int = -1

    def start(self, federation):
        return {"x": np.zeros(2)}

    def round(self, federation, state):
        moved = federation.sum(self.move, x=state["x"])
        seen = federation.sum(self.look)
        return {"x": (moved["z"] + seen["z"]) / (2 * moved["sites"]), "size": seen["z"].sum()}

    @site_step
    def move(self, cohort, x):
        """A noisy running mean."""
        pull = cohort.totals(cohort.rows["X"] * cohort.uniform("noise")[:, None])
        z = (cohort.private("z", default=x) + x + pull) / 3
        return Reply(keep={"z": z}, send={"z": z.sum(axis=0), "sites": len(cohort)})

    @site_step
    def look(self, cohort):
        z = cohort.private("z", default=np.zeros(2))
        if cohort.round == self.poisoned_round:
            z[np.array(cohort.names) == "s4"] = np.nan
        return Reply(send={"z": z.sum(axis=0)})


@dataclass(frozen=True)
class TableRows:
    """Prepares a table of two numeric columns for `Drift`."""

    def prepare(self, cohort):
        return {"X": cohort.rows["X"].to_numpy(float)}
