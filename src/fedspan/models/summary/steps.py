"""What the sites do with their raw columns: a first histogram, and the arrays to tabulate."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedspan.algorithms.summaries.blurring import Blur
from fedspan.algorithms.summaries.quantiles import column_histograms
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts
from fedspan.core.rows import AsRead, Prepared, PreparedRows, Weight
from fedspan.core.types import Array
from fedspan.data import cells, reading
from fedspan.data.reading import weights
from fedspan.data.schema import Column, Schema
from fedspan.data.survey import SPREAD_SENDS, SpreadSurvey
from fedspan.regression.weighting.propensity import Weights


@dataclass(frozen=True)
class HistogramSurvey(SpreadSurvey):
    """The schema's second exchange, with the histograms that place the bins of the next."""

    @site_step(
        "HistogramSurvey.measure_and_count",
        sends=SPREAD_SENDS | {"histograms": Counts("each column's values in coarse bins")},
    )
    def measure_and_count(
        self, cohort: Cohort, means: Array, scales: Array, edges: Array, blur: Array | None = None
    ) -> Reply:
        """Sums of deviations, counts of levels, signs of odd coding, and blurred histograms."""
        reply = self.measure_spread(cohort, means, scales)
        frame = reading.named_columns(cohort.rows["X"], self.numbers, cohort.describe_site())
        block = reading.number_block(frame, cohort.describe_row, self.forms)
        # A row of weight 0 is in no cell of the table.
        block = np.where(_weights(cohort)[:, None] > 0, block, np.nan)
        histograms = column_histograms(Blur.of(cohort, blur), block, edges)
        return replace(reply, send={**reply.send, "histograms": histograms})


@dataclass(frozen=True)
class Described:
    """Prepares the arrays of `Tabulation`. A column of two codes, such as 0 and 1, is counted."""

    schema: Schema
    propensity: Weights | None = None

    @cached_property
    def numbers(self) -> list[Column]:
        return [column for column in self.schema.columns if column.name not in self.levels]

    @cached_property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """By the name of each column that is counted."""
        columns = self.schema.columns
        return {
            c.name: c.levels or c.two_codes for c in columns if c.kind != "number" or c.two_codes
        }

    def prepare(self, cohort: Cohort) -> PreparedRows:
        frame = reading.named_columns(cohort.rows["X"], self.schema.names, cohort.describe_site())
        forms = {column.name: column.form for column in self.schema.columns}
        names = [column.name for column in self.numbers]
        levels = np.empty((cohort.n_rows, len(self.levels)), np.intp)
        counted = (column for column in self.schema.columns if column.name in self.levels)
        for j, column in enumerate(counted):
            levels[:, j] = _codes(column, frame[column.name])
        target, alone = self.schema.target, np.zeros(cohort.n_rows, np.intp)
        weight: dict[str, Prepared] = {"weight": Weight(_weights(cohort))}
        return (self.propensity.add(self, cohort, weight) if self.propensity else weight) | {
            "numbers": AsRead(reading.number_block(frame[names], cohort.describe_row, forms)),
            "levels": AsRead(levels),
            "group": AsRead(alone if target is None else _codes(target, cohort.rows["y"])),
        }


def _weights(cohort: Cohort) -> Array:
    if "weight" not in cohort.rows:
        return np.ones(cohort.n_rows)
    return weights(cohort.rows["weight"], cohort.describe_row)


def _codes(column: Column, values: pd.Series) -> Array:
    if column.kind == "number":
        numbers = cells.read(values)[0]
        return np.where(np.isnan(numbers), -1, numbers > column.mean)
    return column.indices(values)
