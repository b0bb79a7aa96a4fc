"""What users pass as X, y and sites, turned into frames and sources."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array, column_or_1d

from fedspan.core.errors import DataError, SettingError
from fedspan.core.runfolder import RunRecord
from fedspan.core.sitedata import Source
from fedspan.data import cautions
from fedspan.data.columns import match_column
from fedspan.data.formula import Formula
from fedspan.data.grouping import check_not_empty, group_table
from fedspan.data.intake import Intake
from fedspan.data.selection import check_filter
from fedspan.data.sites import Sites
from fedspan.data.tables import Table


@runtime_checkable
class _HasColumns(Protocol):
    columns: Iterable[Any]


@runtime_checkable
class _ConvertsToPandas(Protocol):
    """A table or column of another library, such as Polars or Arrow."""

    def to_pandas(self) -> Any: ...


def in_pandas(values: Any) -> Any:
    """Another library's table or column as that of pandas, and anything else as it is."""
    return values.to_pandas() if isinstance(values, _ConvertsToPandas) else values


def has_column_names(X: Any) -> bool:
    if isinstance(X, Sites):
        return True
    return isinstance(X, _HasColumns) and all(isinstance(name, str) for name in X.columns)


def as_frame(X: Any) -> pd.DataFrame:
    """X without a copy where possible. Unnamed columns are called x0, x1, ..."""
    if isinstance(X, Sites):
        raise SettingError("only fit takes a Sites: pass the rows as a frame or an array")
    X = in_pandas(X)
    if not isinstance(X, pd.DataFrame):
        X = pd.DataFrame(check_array(X, ensure_all_finite=False), copy=False)
    if any(dtype.kind == "c" for dtype in X.dtypes):
        raise DataError("Complex data not supported")
    if not has_column_names(X):
        names = [n if isinstance(n, str) else f"x{j}" for j, n in enumerate(X.columns)]
        X = X.set_axis(names, axis=1)
    if X.columns.has_duplicates:
        raise DataError(f"X has two columns called {X.columns[X.columns.duplicated()][0]!r}")
    return X


def as_series(values: Any, name: str) -> pd.Series:
    """One value a row, matched to X by position."""
    if isinstance(values, str):
        raise SettingError(f"{name} takes a value for each row, such as table[{values!r}]")
    values = in_pandas(values)
    if isinstance(values, pd.Series):
        return values.rename(values.name if isinstance(values.name, str) else name)
    return pd.Series(column_or_1d(values, warn=True), name=name, copy=False)


def check_not_column_name(sites: Any, X: Any) -> None:
    """Refuse a column's name as `sites`, where one text would be the site of all rows."""
    if isinstance(sites, str) and isinstance(X, _HasColumns) and sites in X.columns:
        raise SettingError(
            f"sites={sites!r} would put every row at one site of that name: pass the column "
            f"itself, as in sites=table[{sites!r}]"
        )


def check_roles(model: str, given: Iterable[str], known: Sequence[str]) -> None:
    """Refuse a column's role, such as "offset", that the model does not have."""
    if unknown := sorted(set(given) - set(known)):
        own = f"its roles are {', '.join(known)}" if known else "it has no roles"
        raise SettingError(
            f"{model} cannot use the role {unknown[0]!r}: {own}. In a plan, an analysis that "
            "gives its own `roles`, such as {}, takes none from [data]"
        )


def check_order(X: Any, **others: Any) -> None:
    """Refuse an argument that has X's index in another order, since rows pair by position."""
    if not isinstance(X, pd.DataFrame | pd.Series):
        return
    for name, values in others.items():
        if isinstance(values, pd.DataFrame | pd.Series) and not values.index.equals(X.index):
            same_labels = values.index.isin(X.index).all() and X.index.isin(values.index).all()
            if len(values) == len(X) and same_labels:
                raise DataError(
                    f"{name} has the index of X in another order, so its rows could be paired in "
                    "two ways: add .loc[X.index] to pair them by label, or .to_numpy() by position"
                )


def table_source(
    X: Any,
    sites: Any,
    others: Mapping[str, Any],
    complete: bool | None = None,
    ids: bool = False,
    formula: Formula | None = None,
    optional: tuple[str, ...] = (),
) -> Source:
    """The source for `fit`: a `Sites` as it stands, or X with `others` ("y", ...) by site.

    Args:
        others: The outcome and every role that the model reads, with None for those not given.
            A `Sites` with any other role is refused, since the model would ignore it.
        complete: True drops incomplete rows, and False says that the model imputes them.
            None leaves it to the `Sites`.
        ids: The columns of X are meant to be ids.
        formula: Decides which missing values make a row of X incomplete.
        optional: The roles in which a missing value costs no row.
    """
    given = {role: values for role, values in others.items() if values is not None}
    if isinstance(X, Sites):
        if given or sites is not None:
            raise SettingError("a Sites names its own columns: pass it to fit alone")
        check_roles("this model", X.roles, [role for role in others if role != "y"])
        if X.complete and complete is False:
            raise SettingError("complete drops the rows that impute would fill in: choose one")
        source = replace(X, optional_roles=optional) if optional else X
        return replace(source, complete=True) if complete else source
    check_not_column_name(sites, X)
    check_order(X, sites=sites, **given)
    series = {role: as_series(values, role) for role, values in given.items()}
    frame = as_frame(X)
    data = group_table(frame, sites, series, bool(complete), formula=formula, optional=optional)
    check_not_empty(data)
    cautions.warn_of_site_names(data.names)
    if has_column_names(X) and not ids:
        cautions.warn_of_features(frame)
    return data


def with_derived(X: Any, derive: Mapping[str, str]) -> Any:
    """A `Sites` that derives these variables too, or a frame that has them."""
    if not derive:
        return X
    if isinstance(X, Sites):
        return replace(X, derive={**(X.derive or {}), **derive})
    return _derived(as_frame(X), Intake(None, None, None, derive), list(derive))


def derived_in(record: RunRecord) -> dict[str, str]:
    """The variables that a fit derived: those of its `Sites`, or of its formula from a frame."""
    return {
        **(record.training["columns"] or {}).get("derive", {}),
        **record.facts.get("derive", {}),
    }


def fitted_columns(record: RunRecord) -> list[str]:
    """The columns that a model predicts from. A network has no schema, and only lists them."""
    if schema := record.facts.get("schema"):
        return [column["name"] for column in schema["columns"]]
    return [name for name in record.facts.get("columns") or () if isinstance(name, str)]


def derived_again(record: RunRecord, frame: pd.DataFrame) -> pd.DataFrame:
    """New rows with the derived variables that the fitted model predicts from."""
    fitted = record.training["columns"] or {"roles": {}}
    names = fitted_columns(record)
    offsets = [name for role, name in fitted["roles"].items() if role in ("offset", "exposure")]
    intake = Intake(fitted.get("codebook"), None, None, derived_in(record), names)
    return _derived(frame, intake, [*names, *offsets])


def _derived(frame: pd.DataFrame, intake: Intake, names: Sequence[str]) -> pd.DataFrame:
    """The frame with the derived variables among these names."""
    wanted = [name for name in names if name in intake.derived]
    table = Table(Path("X"), frame.reset_index(drop=True), np.arange(len(frame)))
    taken = intake.take(table, None, None, lambda name: bool(match_column(wanted, name))).cells
    check_filter(intake.tally())
    intake.unselected()  # for its warnings
    found = filter(None, (match_column(taken.columns, name) for name in wanted))
    frame = frame.copy(deep=False)
    for name in found:
        frame[name] = taken[name].set_axis(frame.index)
    return frame


def frame_for_prediction(model: Any, X: Any, names: Sequence[str]) -> pd.DataFrame:
    """X under the fitted column names: by name if both have names, and else by position."""
    frame = as_frame(X)
    if derived_in(model._record):
        return derived_again(model._record, frame)
    if has_column_names(X) and hasattr(model, "feature_names_in_"):
        return frame
    if frame.shape[1] != len(names):
        raise DataError(
            f"X has {frame.shape[1]} features, but {type(model).__name__} is expecting "
            f"{len(names)} features as input"
        )
    return frame.set_axis(list(names), axis=1)


def expose_columns(model: Any, names: Sequence[str], named: bool) -> None:
    """Set scikit-learn's attributes about the input's columns."""
    model.n_features_in_ = len(names)
    if named:
        model.feature_names_in_ = np.array(names, dtype=object)
