"""Patients with several rows each, for the models that allow for their rows being alike.

Such a model weighs a patient's mean by a factor that depends on their number of rows, their size,
and on a parameter that changes from round to round. So the rounds' sums can be solved for the sums
of the patients of each size. Under floors, neighbouring sizes are therefore joined into runs, until
each cell of the terms has enough patients in each run, or none. All of a run are then weighed as if
they had its median size.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, Sum, summed
from fedspan.core.rows import Grouping, Prepared
from fedspan.core.types import Array
from fedspan.data.formula import FormulaEncoder
from fedspan.data.formula.crossing import Crossing
from fedspan.regression.outcomes import Outcome
from fedspan.regression.reader import weights_and_clusters

#: By size: its patients, and then how many of them count towards the floor in each cell.
Table = Mapping[int, Array]


@dataclass(frozen=True)
class Patients:
    """What the sites have agreed about their patients, who are the rows' "cluster"."""

    encoder: FormulaEncoder
    outcome: Outcome
    count: int = 0
    rows: int = 0
    weight: float = 0.0
    #: Pairs of a size and the size that it is weighed as. Only secure sums have them: without
    #: those, each site keeps to the floor by itself.
    counted_as: tuple[tuple[int, int], ...] = ()
    #: The squared coefficient of variation of the one over the other. It is 0 if none are joined.
    distortion: float = 0.0

    def agreed(self, federation: Federation) -> Self:
        """One exchange."""
        answer = ask_all(federation, self.survey)
        total, count = answer.total, int(answer.total["patients"])
        if not count:
            raise DataError("every weight is zero, so there is nothing to fit")
        if total["rows"] == count:
            raise DataError(
                "no patient has more than one row, so nothing shows how alike a patient's rows "
                "are: fit an ordinary regression"
            )
        tallied = answer.tally.get("sizes", {})
        cells = sorted({cell for own in tallied.values() for cell in own}, key=int)
        table = {int(n): np.array([own.get(c, 0) for c in cells]) for n, own in tallied.items()}
        # No site counts for more than the floor, so twice that leaves enough at the others.
        runs = _runs(table, 2 * federation.floors.level_count)
        mean, square = (total["excess"] + _excess(table, runs)) / count
        return replace(
            self,
            count=count,
            rows=int(total["rows"]),
            weight=float(total["weight"]),
            counted_as=tuple(runs.items()),
            distortion=float((square - mean**2) / (1 + mean) ** 2),
        )

    @site_step(
        "patients.survey",
        sends=summed("patients", "rows", "weight")
        | {
            "sizes": Counts("its patients with each number of rows, and by cell up to the floor"),
            "excess": Sum("without secure sums, how far it has joined those numbers itself"),
        },
    )
    def survey(self, cohort: Cohort) -> Reply:
        """Its patients, their rows and weight, and under secure sums how many rows they have."""
        prepared = weights_and_clusters(cohort.unprepared())
        sizes, table = _sizes(cohort, prepared)[1], self._table(cohort, prepared)
        own = {} if cohort.secure else table
        sums = {
            "patients": np.count_nonzero(sizes),
            "rows": sizes.sum(),
            "weight": prepared["weight"].values.sum(),
            "excess": _excess(own, _runs(own, cohort.floors.level_count)),
        }
        tally = {str(n): {str(k): int(c) for k, c in enumerate(row)} for n, row in table.items()}
        return Reply(send=sums, tally={"sizes": tally} if cohort.secure else {})

    def prepare(self, cohort: Cohort, prepared: dict[str, Prepared]) -> dict[str, Prepared]:
        """Add each row's "size", the number of rows that its patient is weighed as having."""
        patient, sizes = _sizes(cohort, prepared)
        runs = dict(self.counted_as)
        if not cohort.secure:
            runs = _runs(self._table(cohort, prepared), cohort.floors.level_count)
        counted = np.array([runs.get(size, size) for size in range(sizes.max(initial=0) + 1)])
        return prepared | {"size": Grouping(counted[sizes][patient])}

    def facts(self) -> dict[str, Any]:
        """The fields of a `Fit`."""
        return {"n_patients": self.count, "sizes_joined": self.distortion > 0}

    def _table(self, cohort: Cohort, prepared: Mapping[str, Prepared]) -> Table:
        """The cells are the outcome's two classes, or else one for all, and those of the terms."""
        if (floor := cohort.floors.level_count) == 1 or not cohort.n_rows:
            return {}
        (patient, sizes), raw = _sizes(cohort, prepared), cohort.unprepared().rows
        crossing, target = Crossing(self.encoder), self.encoder.target
        y = self.outcome.read(
            self.encoder.outcome(raw["y"], cohort.describe_row), cohort.describe_row
        )
        is_binary = bool(self.outcome.classes or (target and target.two_codes))
        cells = np.c_[is_binary & (y > self.outcome.average), 2 + crossing.cell_numbers(raw["X"])]
        used, within = (
            prepared["weight"].values > 0,
            np.zeros((len(sizes), 2 + len(crossing.cells))),
        )
        within[patient[used, None], cells[used]] = 1
        return {
            size: np.append(
                np.sum(sizes == size), within[sizes == size].sum(axis=0).clip(max=floor)
            )
            for size in np.unique(sizes[sizes > 0]).tolist()
        }


def joined_sentence(joined: bool) -> str:
    text = (
        "Some numbers of rows were too rare for the sites' floor, so those patients were "
        "weighed as if they had a neighbouring number. All their rows were used."
    )
    return text if joined else ""


def _sizes(cohort: Cohort, prepared: Mapping[str, Prepared]) -> tuple[Array, Array]:
    """Each row's patient, and each patient's number of rows that carry weight."""
    codes = prepared["cluster"].values
    keys = cohort.site_numbers * (int(codes.max(initial=0)) + 1) + codes
    patient = np.unique(keys, return_inverse=True)[1]
    return patient, np.bincount(patient, prepared["weight"].values > 0).astype(int)


def _runs(table: Table, least: int) -> dict[int, int]:
    """For each size, the median of its run, which has `least` of each cell, or none, or all."""
    whole = sum(table.values(), np.zeros(1))

    def is_safe(run: list[int]) -> bool:
        own = sum((table[size] for size in run), np.zeros(1))
        return bool(((own == 0) | (own >= least) | (own == whole))[1:].all())

    runs: list[list[int]] = []
    for size in sorted(table):
        if not runs or is_safe(runs[-1]):
            runs.append([])
        runs[-1].append(size)
    while runs and not is_safe(runs[-1]):
        runs[-2:] = [runs[-2] + runs[-1]]
    sizes = (np.repeat(run, [int(table[size][0]) for size in run]) for run in runs)
    return {size: int(own[len(own) // 2]) for own in sizes for size in np.unique(own).tolist()}


def _excess(table: Table, runs: Mapping[int, int]) -> Array:
    """The patients' sums of the share by which their size exceeds its median, and of its square."""
    shares = np.array([size / median - 1 for size, median in runs.items()])
    return np.asarray([shares, shares**2] @ np.array([table[size][0] for size in runs]))
