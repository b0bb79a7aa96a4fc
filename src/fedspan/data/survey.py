"""The two site steps behind a schema: what kind of cells the columns hold, then their spread."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.reading import named_columns, number_block

#: Below this many rows, a site's distinct labels say little about whether a column is an id.
ROWS_TO_SPOT_AN_ID = 50


@dataclass(frozen=True)
class CellSurvey:
    @site_step
    def count_cells(self, cohort: Cohort) -> Reply:
        """Column names, each with its counts of numbers and words and the sum of its numbers."""
        tally = {"columns": _count_frame(cohort, cohort.rows["X"])}
        if "y" in cohort.rows:
            tally["target"] = _count_frame(cohort, cohort.rows["y"].to_frame())
        return Reply(tally=tally)


@dataclass(frozen=True)
class SpreadSurvey:
    """The target, if any, is the last of its kind in `numbers` or `categories`."""

    numbers: tuple[str, ...]
    categories: tuple[str, ...]
    target_kind: str | None

    @site_step
    def measure_spread(self, cohort: Cohort, means: Array) -> Reply:
        """Sums of deviations from the pooled means, and the count of each category level."""
        frame, where = cohort.rows["X"], f"site {cohort.names[0]!r}"
        numeric = [named_columns(frame, self.numbers, where)]
        labelled = [column for _, column in named_columns(frame, self.categories, where).items()]
        if self.target_kind == "number":
            numeric.append(cohort.rows["y"].to_frame())
        elif self.target_kind == "category":
            labelled.append(cohort.rows["y"])
        deviations = np.hstack([number_block(part, cohort.describe_row) for part in numeric])
        deviations -= means
        deviations[np.isnan(deviations)] = 0
        squares = np.einsum("ij,ij->j", deviations, deviations)
        levels = {str(number): _count_levels(column) for number, column in enumerate(labelled)}
        return Reply(
            send={"deviations": deviations.sum(axis=0), "squares": squares},
            tally={"levels": levels} if levels else {},
        )


def _count_frame(cohort: Cohort, frame: pd.DataFrame) -> Json:
    dtypes = list(frame.dtypes)
    plain = [j for j, t in enumerate(dtypes) if isinstance(t, np.dtype) and cells.is_number_type(t)]
    block = (frame if len(plain) == len(dtypes) else frame.iloc[:, plain]).to_numpy(float)
    counts = dict(zip(plain, _count_numbers(block), strict=True))
    return {
        name: {"rows": len(frame), "position": position * len(frame)}
        | (counts.get(position) or _count_text(cohort, frame.iloc[:, position]))
        for position, name in enumerate(frame.columns)
    }


def _count_numbers(block: Array) -> list[dict[str, float]]:
    sums, counts = block.sum(axis=0), np.full(block.shape[1], len(block))
    if (gaps := ~np.isfinite(sums)).any():
        partial = block[:, gaps]
        # Infinities are reported, by row, in the next step.
        sums[gaps] = np.nan_to_num(partial.sum(axis=0, where=np.isfinite(partial)))
        counts[gaps] -= np.isnan(partial).sum(axis=0)
    return [{"numbers": n, "sum": s} for n, s in zip(counts.tolist(), sums.tolist(), strict=True)]


def _count_text(cohort: Cohort, column: pd.Series) -> dict[str, float]:
    values, words = cells.numbers(column)
    counts = _count_numbers(values[:, None])[0] | {"words": int(words.sum())}
    if column.dtype == "category":
        counts["declared"] = len(column)
    codes, names = cells.labels(column)
    telling = cohort.spread(cohort.sizes >= ROWS_TO_SPOT_AN_ID) & words
    pairs = cohort.spread(np.arange(len(cohort)))[telling] * len(names) + codes[telling]
    return counts | {"sampled": len(pairs), "distinct": len(np.unique(pairs))}


def _count_levels(column: pd.Series) -> dict[str, int]:
    codes, names = cells.labels(column)
    return dict(zip(names, np.bincount(codes[codes >= 0]).tolist(), strict=True))
