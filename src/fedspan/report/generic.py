"""The report of an analysis from another package: its arrays as tables."""

from typing import Any

import numpy as np

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.report.blocks import Page, Table
from fedspan.report.sections import data_sentence, traffic_section

MAX_ROWS, MAX_COLUMNS = 1_000, 20


def summary(record: RunRecord) -> dict[str, Any]:
    return {"result": {name: array.tolist() for name, array in record.shared.items()}}


def page(record: RunRecord) -> Page:
    columns = record.facts.get("columns", [])
    tables = [_table(name, array, columns) for name, array in record.shared.items()]
    title = record.kind.rpartition(":")[2]
    methods = f"The analysis was {record.kind}, which is not part of fedspan."
    return Page(title, data_sentence(record), tables, [traffic_section(record)], methods)


def _table(name: str, array: Array, columns: list[str]) -> Table | str:
    values = np.reshape(array, (len(array), -1) if array.ndim and array.size else (1, -1))
    if len(values) > MAX_ROWS or values.shape[1] > MAX_COLUMNS:
        return f"{name} has shape {array.shape}, and is in the run folder."

    def labels(count: int) -> list[str]:
        return columns if count == len(columns) else [str(n) for n in range(1, count + 1)]

    heads = labels(values.shape[1]) if array.ndim > 1 else ["value"]
    rows = zip(labels(len(values)) if array.ndim else [""], values.tolist(), strict=False)
    return Table([name, *heads], [[label, *row] for label, row in rows])
