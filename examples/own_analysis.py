"""An analysis from outside fedspan: the share of each column's values above a threshold."""

from dataclasses import dataclass

import fedspan
from fedspan import Counts, Reply, site_step


@dataclass(frozen=True)
class Exceedances:
    threshold: float

    @site_step("exceedances.count", sends={"above": Counts(), "rows": Counts()})
    def count(self, cohort):
        """For each column, the number of rows above the threshold."""
        above = (cohort.rows["X"] > self.threshold).sum(axis=0)
        return Reply(send={"above": above, "rows": cohort.n_rows})


@dataclass
class ShareAbove(fedspan.CustomAnalysis):
    """The share of each column's values above a threshold."""

    threshold: float = 0.0

    def compute(self, federation):
        total = federation.sum(Exceedances(self.threshold).count)
        return {"share": total["above"] / total["rows"]}
