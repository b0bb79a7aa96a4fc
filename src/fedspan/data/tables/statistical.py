"""The files of Stata, SPSS and SAS, read by pyreadstat."""

import io
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, listed
from fedspan.data import coded
from fedspan.data.precision import as_typed
from fedspan.data.tables.layout import check_memory, check_width
from fedspan.data.tables.table import TEXT, Table
from fedspan.data.tables.time_formats import sas_clock, spss_clock, stata_clock
from fedspan.data.tables.typed import Unreadable, decoded, typed_table
from fedspan.data.unpacking import parsing

#: For each way in which a file begins: pyreadstat's reader, and how its formats mark dates.
_READERS = {
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01": ("read_dta", stata_clock),
    rb"\$FL[23]": ("read_sav", spss_clock),
    rb"(?s).{200,470}SPSSPORT[A-Z]": ("read_por", spss_clock),
    rb"HEADER RECORD\*{7}LIB": ("read_xport", sas_clock),
    rb"\0{12}\xc2\xea\x81\x60": ("read_sas7bdat", sas_clock),
}
#: In these, iconv holds back a cell's last letter in case an accent follows, and pyreadstat
#: then gives that letter to the next cell.
_COMBINING_ENCODINGS = "1255|1258"
#: Gives each byte a character of its own, so that the bytes can be had back.
_BYTES = "ISO-8859-1"


def is_statistical(content: bytes) -> bool:
    return any(re.match(start, content) for start in _READERS)


def read_statistical(content: bytes, path: Path, encoding: str | None) -> Table:
    """Read a Stata, SPSS or SAS file, with its value labels, dates and missing values."""
    import pyreadstat

    reader, clock_of = next(_READERS[start] for start in _READERS if re.match(start, content))
    if reader == "read_xport":
        _check_transport(content, path)

    def read(**options: Any) -> Any:
        if reader == "read_por":  # It names its own characters, and takes no encoding.
            del options["encoding"]
        source = io.BytesIO(content)
        return getattr(pyreadstat, reader)(source, disable_datetime_conversion=True, **options)

    with parsing(path):
        _, about = read(metadataonly=True, encoding=_BYTES)
        check_width(about.number_columns, path)
        check_memory(8 * (about.number_rows or 0) * about.number_columns, path)
        frame, about, undecoded = _read_cells(read, about, encoding)

    def text(written: str) -> str:
        return written if undecoded is None else decoded(written.encode(_BYTES), undecoded)

    def column(name: str) -> pd.Series:
        if name not in frame:
            raise Unreadable("holds binary data, or long text that is not UTF-8: leave it out")
        values, kind = frame[name], about.readstat_variable_types[name]
        written = about.variable_value_labels.get(name, {})
        labels = {text(c) if isinstance(c, str) else c: text(label) for c, label in written.items()}
        if kind == "string":
            if undecoded and not _is_long_text(about, name):
                values = values.map({cell: text(cell) for cell in values.dropna().unique()})
            return coded.with_labels(values.astype(TEXT).fillna(""), labels)
        numbers, display = values.to_numpy(float), about.original_variable_types[name] or ""
        if clock := clock_of(display, numbers):
            return clock.read(numbers)
        if re.match("%-?tb", display):
            raise Unreadable("counts business days: convert it to ordinary dates with dofb()")
        if kind == "float":
            values = as_typed(values.astype(np.float32))
        return coded.with_labels(values if values.dtype != object else pd.Series(numbers), labels)

    names = about.column_names
    if undecoded:
        spelled = (name.encode(_BYTES).decode(undecoded, "backslashreplace") for name in names)
        names = [unicodedata.normalize("NFC", name) for name in spelled]
    return typed_table(path, names, about.column_names, column, len(frame))


def _read_cells(
    read: Callable[..., Any], about: Any, encoding: str | None
) -> tuple[pd.DataFrame, Any, str | None]:
    """The cells, the file's description, and the encoding of their text if it is left as bytes.

    pyreadstat refuses a whole file for one cell that it cannot decode. Then each column's text is
    decoded apart, so that only the columns that are used can fail.
    """
    import pyreadstat

    declared = encoding
    with suppress(UnicodeError, pyreadstat.ReadstatError):
        declared = encoding or read(metadataonly=True, encoding=None)[1].file_encoding
        if not re.search(_COMBINING_ENCODINGS, declared or ""):
            frame, described = read(encoding=encoding)
            return frame, described, None
    long = [name for name in about.column_names if _is_long_text(about, name)]
    frame, _ = read(encoding=_BYTES, usecols=[n for n in about.column_names if n not in long])
    for name in long:
        with suppress(UnicodeError):
            frame[name] = read(encoding=_BYTES, usecols=[name])[0][name]
    return frame, about, declared or "UTF-8"


def _is_long_text(about: Any, name: str) -> bool:
    """Whether it is a strL of Stata's, which pyreadstat takes for UTF-8 whatever it is told."""
    return bool(about.variable_storage_width[name] == 0)


def _check_transport(content: bytes, path: Path) -> None:
    """A transport file has records of 80 bytes, and no count of rows to say where a table ends."""
    if len(content) % 80:
        raise DataError(f"{path} is truncated or damaged: it ends inside a record")
    headers = re.finditer(rb"HEADER RECORD\*{7}MEMB(ER|V8)  HEADER RECORD", content)
    # Two records after its header, a table's name follows the word SAS.
    names = [
        content[header.start() + 168 :][: 8 if header[1] == b"ER" else 32].decode(_BYTES).strip()
        for header in headers
        if header.start() % 80 == 0
    ]
    if len(names) > 1:
        raise DataError(f"{path} holds several tables ({listed(names)}): export one to a file")
