"""What the sites do with their raw columns: a first histogram, and the arrays to tabulate."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedspan.algorithms.summaries.histograms import Search, bin_edges, histogram
from fedspan.algorithms.summaries.quantiles import countable
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts
from fedspan.core.rows import AsRead, PreparedRows, Weight
from fedspan.core.types import Array
from fedspan.data import cells, reading
from fedspan.data.agreement import MAX_CLASSES
from fedspan.data.reading import weights
from fedspan.data.schema import Column, Schema
from fedspan.data.survey import SPREAD_SENDS, SpreadSurvey
from fedspan.models.summary.tabulation import QUARTILES

#: The first histograms reach as far as the quartiles of a group with this share of the rows can.
SMALL_GROUP = 0.01


def first_search(means: Array, scales: Array, rows: int) -> Search:
    # The scales come from squares about zero, and so are lost in a large mean.
    return Search.start(QUARTILES, means, np.maximum(scales, 1e-8 * abs(means)), rows, SMALL_GROUP)


@dataclass(frozen=True)
class HistogramSurvey(SpreadSurvey):
    """The schema's second exchange, with the histograms that place the bins of the next."""

    @site_step(
        "HistogramSurvey.measure_and_count",
        sends=SPREAD_SENDS
        | {
            "histograms": Counts("each column's values in coarse bins"),
            "gaps": Counts("with secure sums, each column's gaps by group"),
        },
    )
    def measure_and_count(
        self, cohort: Cohort, means: Array, scales: Array, intervals: Array
    ) -> Reply:
        """Sums of deviations, counts of levels, signs of odd coding, and coarse histograms."""
        reply = self.measure_spread(cohort, means, scales)
        frame = reading.named_columns(cohort.rows["X"], self.numbers, cohort.describe_site())
        block = reading.number_block(frame, cohort.describe_row, self.forms)
        # A row of weight 0 is in no cell of the table.
        block = np.where(_weights(cohort)[:, None] > 0, block, np.nan)
        groups, labels = cells.labels(cohort.rows["y"]) if self.target_kind else (0, [])
        edges = bin_edges(intervals)
        histograms = np.zeros((len(edges), edges.shape[1] + 1), np.int64)
        gaps = {}
        for j, column in enumerate(block.T):
            histograms[j] = histogram(countable(cohort, column, groups), edges[j])
            if cohort.secure and 0 < len(labels) <= MAX_CLASSES and np.isnan(column).any():
                counts = np.bincount(groups, np.isnan(column)).astype(int).tolist()
                gaps[self.numbers[j]] = {g: n for g, n in zip(labels, counts, strict=True) if n}
        tally = {**reply.tally, "gaps": gaps} if gaps else reply.tally
        return replace(reply, send={**reply.send, "histograms": histograms}, tally=tally)


@dataclass(frozen=True)
class Described:
    """Prepares the arrays of `Tabulation`. A column of two codes, such as 0 and 1, is counted."""

    schema: Schema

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
        return {
            "numbers": AsRead(reading.number_block(frame[names], cohort.describe_row, forms)),
            "levels": AsRead(levels),
            "group": AsRead(alone if target is None else _codes(target, cohort.rows["y"])),
            "weight": Weight(_weights(cohort)),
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
