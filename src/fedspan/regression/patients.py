"""Patients with several rows each, for the models that allow for their rows being alike.

Such a model weighs a patient's mean by a factor that depends on their number of rows, and on a
parameter that changes from round to round. So the rounds' sums can be solved for the sums of the
patients with each number of rows. Under floors, a number that too few patients have is therefore
joined with its neighbours, and all of that run are weighed as if they had its median number.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, summed
from fedspan.core.rows import Grouping, Prepared
from fedspan.core.types import Array
from fedspan.regression.reader import weights_and_clusters


@dataclass(frozen=True)
class Patients:
    """What the sites have agreed about their patients, who are the rows' "cluster"."""

    count: int = 0
    rows: int = 0
    weight: float = 0.0
    #: Pairs of a number of rows and the number that it is weighed as. Only secure sums have them:
    #: without those, each site keeps to the floor by itself.
    counted_as: tuple[tuple[int, int], ...] = ()
    #: Whether any patient is weighed as if they had another number of rows.
    joined: bool = False

    @classmethod
    def agree(cls, federation: Federation) -> "Patients":
        """One exchange."""
        answer = ask_all(federation, cls().survey)
        total, tallied = answer.total, answer.tally.get("sizes", {})
        if total["rows"] == 0:
            raise DataError("every weight is zero, so there is nothing to fit")
        if total["rows"] == total["patients"]:
            raise DataError(
                "no patient has more than one row, so nothing shows how alike a patient's rows "
                "are: fit an ordinary regression"
            )
        # No site tallies more than the floor, so twice that leaves a floor's worth at the others.
        least = 2 * federation.floors.level_count
        runs = _runs({int(size): count for size, count in tallied.items()}, least)
        joined = bool(total["joined"]) or any(size != other for size, other in runs.items())
        counts = int(total["patients"]), int(total["rows"]), float(total["weight"])
        return cls(*counts, tuple(runs.items()), joined)

    @site_step(
        "patients.survey",
        sends=summed("patients", "rows", "weight", "joined")
        | {"sizes": Counts("its patients with each number of rows, counted up to the floor")},
    )
    def survey(self, cohort: Cohort) -> Reply:
        """Its patients, their rows and weight, and under secure sums how many rows they have."""
        prepared = weights_and_clusters(cohort.unprepared())
        sizes, floor = _sizes(cohort, prepared)[1], cohort.floors.level_count
        counts, tally = Counter(sizes[sizes > 0].tolist()), {}
        if is_pooled := cohort.secure and floor > 1:
            tally["sizes"] = {str(size): min(count, floor) for size, count in counts.items()}
        sums: dict[str, Any] = {
            "patients": counts.total(),
            "rows": sizes.sum(),
            "weight": prepared["weight"].values.sum(),
            "joined": int(not is_pooled and len(set(_runs(counts, floor).values())) < len(counts)),
        }
        return Reply(send=sums, tally=tally)

    def prepare(self, cohort: Cohort, prepared: dict[str, Prepared]) -> dict[str, Prepared]:
        """Add each row's "size", the number of rows that its patient is weighed as having."""
        patient, sizes = _sizes(cohort, prepared)
        counts = Counter(sizes[sizes > 0].tolist())
        runs = _runs(counts, cohort.floors.level_count) | dict(self.counted_as)
        counted = np.array([runs.get(size, 1) for size in range(sizes.max(initial=0) + 1)])
        return prepared | {"size": Grouping(counted[sizes][patient])}

    def facts(self) -> dict[str, Any]:
        """The fields of a `Fit`."""
        return {"n_patients": self.count, "sizes_joined": self.joined}


def joined_sentence(joined: bool) -> str:
    text = (
        "Too few patients had some numbers of rows to keep to the sites' floor, so those were "
        "weighed as if they had a neighbouring number. All their rows were used."
    )
    return text if joined else ""


def _sizes(cohort: Cohort, prepared: Mapping[str, Prepared]) -> tuple[Array, Array]:
    """Each row's patient, and each patient's number of rows that carry weight."""
    codes = prepared["cluster"].values
    keys = cohort.site_numbers * (int(codes.max(initial=0)) + 1) + codes
    patient = np.unique(keys, return_inverse=True)[1]
    return patient, np.bincount(patient, prepared["weight"].values > 0).astype(int)


def _runs(counts: Mapping[int, int], least: int) -> dict[int, int]:
    """For each size, the median of its run of neighbouring sizes, which hold `least` patients."""
    runs: list[list[int]] = [[]]
    for size in sorted(counts):
        if len(runs[-1]) >= least:
            runs.append([])
        runs[-1] += [size] * counts[size]
    if len(runs) > 1 and len(runs[-1]) < least:
        runs[-2:] = [runs[-2] + runs[-1]]
    return {size: run[len(run) // 2] for run in runs for size in run}
