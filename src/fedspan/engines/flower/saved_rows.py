"""One site's rows on disk, for a rehearsal whose rows are not already in a file for each site."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError
from fedspan.core.sitedata import SiteData
from fedspan.core.storage import write_json
from fedspan.core.types import Json
from fedspan.data import cells, coded

_INDEX = "rows.json"


def save_rows(data: SiteData, site: int, folder: Path) -> Path:
    own = data.select(np.array([site]))
    folder.mkdir()
    columns = {
        name: _write_column(column, name, folder / str(number))
        for number, (name, column) in enumerate(own.columns.items())
    }
    files = None if own.files is None else list(own.files)
    index = {"name": own.names[0], "columns": columns, "lines": own.lines, "files": files}
    write_json(folder / _INDEX, index)
    return folder


@dataclass(frozen=True)
class SavedRows:
    folder: Path | None = None

    def with_files(self, files: Mapping[str, Path]) -> "SavedRows":
        return SavedRows(*files.values())

    def load(self) -> SiteData:
        assert self.folder is not None
        index = json.loads((self.folder / _INDEX).read_bytes())
        columns = {
            name: _read_column(described, self.folder / str(number))
            for number, (name, described) in enumerate(index["columns"].items())
        }
        lines = np.array(index["lines"])
        files = index["files"] and np.array(index["files"], object)
        codes = np.zeros(len(lines), np.intp)
        return SiteData.group(columns, codes, [index["name"]], lines=lines, files=files)


def _write_column(column: Any, name: str, path: Path) -> Json:
    if isinstance(column, pd.Series):
        labelled = _write_frame(column.to_frame("values"), path)
        return {"kind": "series", "name": column.name, "coded": labelled}
    if isinstance(column, pd.DataFrame):
        return {"kind": "frame", "coded": _write_frame(column, path)}
    if not isinstance(column, np.ndarray):
        raise SettingError(
            f"{name} is made on demand, so a real site cannot be given it: use an array"
        )
    with path.open("wb") as file:
        np.save(file, column.astype(str) if column.dtype == object else column, allow_pickle=False)
    return {"kind": "objects" if column.dtype == object else "array"}


def _write_frame(frame: pd.DataFrame, path: Path) -> Json:
    """Write the cells, and return the coded columns, whose codes Arrow would not keep.

    Arrow wants one type a column, so mixed cells become text, as they would in a file.
    """

    def uniform(column: pd.Series) -> pd.Series:
        values = column.cat.categories if column.dtype == "category" else column
        if values.dtype != object or not pd.api.types.infer_dtype(values).startswith("mixed"):
            return column
        return column.astype(object).map(str, na_action="ignore").astype(column.dtype.name)

    columns = {name: uniform(column) for name, column in frame.reset_index(drop=True).items()}
    pd.DataFrame(columns).to_feather(path)
    return {name: coded.to_json(column) for name, column in frame.items() if cells.is_coded(column)}


def _read_column(described: Json, path: Path) -> Any:
    if described["kind"] in ("array", "objects"):
        array = np.load(path, allow_pickle=False)
        return array.astype(object) if described["kind"] == "objects" else array
    frame = pd.read_feather(path)
    for name, stored in described["coded"].items():
        frame[name] = coded.from_json(stored)
    return frame["values"].rename(described["name"]) if described["kind"] == "series" else frame
