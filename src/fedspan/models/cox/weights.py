"""Whether a Cox model's weights can be numbers of like rows, which its usual errors assume."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts
from fedspan.data.reading import weights


@dataclass(frozen=True)
class WeightSurvey:
    def has_fractions(self, federation: Federation) -> bool:
        federation.prepare(None)
        return bool(ask_all(federation, self.count_fractions).total["sites"])

    @site_step("WeightSurvey.count_fractions", sends={"sites": Counts("the sites that have one")})
    def count_fractions(self, cohort: Cohort) -> Reply:
        """Whether any weight is not a whole number."""
        fractions = weights(cohort.rows["weight"], cohort.describe_row) % 1
        return Reply(send={"sites": np.count_nonzero(cohort.totals(fractions))})
