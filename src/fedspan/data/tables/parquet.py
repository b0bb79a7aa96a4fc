"""Parquet files, which keep their own types."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from fedspan.data import coded
from fedspan.data.precision import with_typed_columns
from fedspan.data.tables.layout import check_memory, check_names, check_width
from fedspan.data.tables.table import Table, as_frame
from fedspan.data.unpacking import parsing


def read_parquet(content: bytes, path: Path) -> Table:
    from pyarrow import parquet

    with parsing(path):
        file = parquet.ParquetFile(pa.BufferReader(content))
        facts = file.metadata
        check_width(facts.num_columns, path)
        stored = sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups))
        check_memory(max(stored, 8 * facts.num_rows * facts.num_columns), path)
        # pandas stores an index without a name under this one.
        kept = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
        check_names([name.strip() for name in kept], path)
        table = file.read().select(kept).rename_columns([name.strip() for name in kept])
        frame = with_typed_columns(as_frame(table), table.column_names)
        # Other programs number a dictionary's values as they meet them, which is no order.
        from_pandas = file.schema_arrow.pandas_metadata is not None
        for name, column in frame.select_dtypes("category").items():
            if from_pandas or column.cat.ordered:
                levels = list(map(str, column.cat.categories))
                frame[name] = coded.factor(column.cat.codes.to_numpy(), levels)
        return Table(path, frame, np.arange(table.num_rows) + 1)
