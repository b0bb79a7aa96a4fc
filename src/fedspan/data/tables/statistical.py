"""The files of Stata, SPSS and SAS, read by pyreadstat."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedspan.core.errors import DataError
from fedspan.data import cells
from fedspan.data.tables.layout import check_memory, check_names, check_width
from fedspan.data.tables.table import TEXT, Table

#: pyreadstat's reader for each way in which a file begins.
_READERS = {
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01": "read_dta",
    rb"\$FL[23]": "read_sav",
    rb"HEADER RECORD\*{7}LIB": "read_xport",
    rb"\0{12}\xc2\xea\x81\x60": "read_sas7bdat",
}


def is_statistical(content: bytes) -> bool:
    return any(re.match(start, content) for start in _READERS)


def read_statistical(content: bytes, path: Path, encoding: str | None) -> Table:
    """Read a Stata, SPSS or SAS file, with values as their labels and missing values as gaps."""
    import pyreadstat

    read = next(getattr(pyreadstat, _READERS[s]) for s in _READERS if re.match(s, content))
    # A transport file has records of 80 bytes, and no count of its rows to miss.
    if read is pyreadstat.read_xport and len(content) % 80:
        raise DataError(f"{path} is truncated or damaged: it ends inside a record")
    try:
        _, about = read(io.BytesIO(content), metadataonly=True, encoding=encoding)
        check_width(about.number_columns, path)
        check_memory(8 * (about.number_rows or 0) * about.number_columns, path)
        frame, about = read(io.BytesIO(content), encoding=encoding)
    except DataError:
        raise
    except Exception as error:
        # pyreadstat raises many kinds for a malformed file.
        advice = "if it is whole, give its --encoding, or save it as CSV"
        raise DataError(f"{path} is truncated or damaged: {advice}", error) from None
    check_names(frame.columns, path)
    columns, codes, notes = {}, {}, {}
    for name, column in frame.items():
        if pd.api.types.infer_dtype(column) == "string":
            column = column.astype(TEXT).fillna("")
        elif about.readstat_variable_types[name] == "float" and column.dtype.kind == "f":
            column = _as_displayed(column)
        columns[name] = column
        labels = _labels(column, about.variable_value_labels.get(name, {}))
        values = set(column.dropna()) - {""} if labels else set()
        if values and (column.dtype == TEXT or values <= labels.keys()):
            columns[name] = (
                column.map({v: labels.get(v, v) for v in values}).astype(TEXT).fillna("")
            )
            # With 0 for yes, the codes would name the wrong event.
            said = [cells.truth(labels.get(code, "")) for code in (0, 1)]
            if labels.keys() <= {0, 1} and said[0] is not True and said[1] is not False:
                codes[name] = column
        elif used := sorted(values & labels.keys(), key=abs):
            notes[name] = (
                f"column {name!r} of {path} has a label for {cells.label(used[-1])} "
                f"({labels[used[-1]]!r}) but not for every value, so all are read as numbers"
            )
    lines = np.arange(len(frame)) + 1
    return Table(path, pd.DataFrame(columns), lines, binary_codes=codes, notes=notes)


def _labels(column: pd.Series, labels: dict[Any, str]) -> dict[Any, str]:
    """A column's value labels, less empty ones and those of Stata's lettered missing values."""
    is_text = column.dtype == TEXT
    return {k: text for k, text in labels.items() if text.strip() and isinstance(k, str) == is_text}


def _as_displayed(column: pd.Series) -> pd.Series:
    """Single-precision numbers as they were typed: 2.3, and not the stored 2.2999999523."""
    shortest = pa.array(column.to_numpy(np.float32)).cast(pa.string()).cast(pa.float64())
    return pd.Series(shortest.to_numpy(), column.index)
