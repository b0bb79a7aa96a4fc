"""What the R package calls.

reticulate converts frames differently in each of its releases, and loses missing values in some. So
a data frame arrives as the bytes of an .rds file, and results go back as plain lists.
"""

import inspect
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fedspan
from fedspan.cli.commands.deploy import AWAITING
from fedspan.cli.main import build_app
from fedspan.core import provenance
from fedspan.core.checks import check_choice, check_keys
from fedspan.core.errors import FedspanError, SettingError, listed, warn
from fedspan.data.cells import is_missing, label
from fedspan.data.tables.r_files import read_r_file
from fedspan.regression.estimator import Regression

_INTERRUPTED = 130


def call(action: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Run an action. R raises its `warnings` and any `error` as conditions of its own."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            outcome = {"value": action(**arguments)}
        except (FedspanError, OSError) as error:
            outcome = {"error": str(error)}
        finally:
            sys.stdout.flush()
    return outcome | {"warnings": list(dict.fromkeys(str(each.message) for each in caught))}


def fit(model: str, data: bytearray, roles: bytearray, settings: dict[str, Any]) -> Any:
    """`roles` has a column for each keyword of `fit` that is given by row, such as `sites`."""
    kind = getattr(fedspan, model)
    check_keys("a setting", settings, inspect.signature(kind).parameters)
    rows, given = _frame(data, settings), dict(_frame(roles).items())
    return _described(kind(**settings).fit(rows, **given))


def rehearse(plan: str | dict[str, Any], files: list[str], options: dict[str, Any]) -> Any:
    result = fedspan.Study(plan).run(files, **options)
    return {"fits": {name: _described(result[name]) for name in result}, "failed": result.failures}


def load(path: str) -> Any:
    return _described(fedspan.load(path))


def save(model: Any, path: str, overwrite: bool) -> None:
    model.save(path, overwrite)


def table(model: Any, name: str | None, options: dict[str, Any]) -> Any:
    """The model's table of this name, or without one the names that it has."""
    known = {
        member.removesuffix("_table").removesuffix("_"): own
        for member, own in inspect.getmembers(model)
        if not member.startswith(("_", "predict")) and _is_table(own)
    }
    if name is None:
        return list(known)
    check_choice("the table", name, known)
    found = known[name]
    parameters = inspect.signature(found).parameters if callable(found) else {}
    check_keys("an argument of this table", options, parameters)
    needed = [n for n, p in parameters.items() if p.default is p.empty and n != "texts"]
    if missing := [n for n in needed if n not in options]:
        raise SettingError(f"this table needs `{missing[0]}`")
    texts = np.atleast_1d(options.pop("texts", [])).tolist()
    if "at" in options:
        options["at"] = np.atleast_1d(options["at"])
    return _columns(found(*texts, **options) if callable(found) else found)


def predict(model: Any, data: bytearray, roles: bytearray, scale: str) -> Any:
    rows, given = _frame(data, {"formula": model.formula or "."}), dict(_frame(roles).items())
    if scale == "probs":
        names = list(map(label, model.classes_))
        return _columns(pd.DataFrame(model.predict_proba(rows, **given), columns=names))
    if scale == "absolute":
        return _columns(model.predict_risk(rows, **given).rename_axis(["row", "time"]))
    method = model.predict_link if scale == "link" else model.predict
    return _columns(pd.DataFrame({"value": method(rows, **given)}))


def compare(first: Any, second: Any) -> Any:
    test = fedspan.likelihood_ratio_test(first, second)
    return {"statistic": float(test.statistic), "df": int(test.df), "p.value": float(test.p_value)}


def command(arguments: list[str]) -> bool:
    """Run a command as a terminal would. False means that it awaits files."""
    try:
        with provenance.running(provenance.command_line(arguments)):
            build_app()(arguments, prog_name="fedspan", standalone_mode=False)
    except SystemExit as ended:
        if ended.code == AWAITING:
            return False
        if ended.code:
            interrupted = ended.code == _INTERRUPTED
            why = "was interrupted" if interrupted else f"ended with the status {ended.code}"
            raise FedspanError(f"the command {why}") from None
    except Exception as error:
        # typer's class for a mistyped command is not public.
        if hasattr(error, "format_message"):
            raise SettingError(error.format_message()) from None
        raise
    return True


def _frame(content: bytearray, settings: dict[str, Any] | None = None) -> pd.DataFrame:
    """A data frame's cells, with the errors and warnings of the columns that `settings` name."""
    wanted = repr(list(settings.values())) if settings else None
    read = read_r_file(bytes(content), Path("the data"), None)
    for name, column in read.cells.items():
        if wanted and not re.search(rf"(?<![\w.])({re.escape(name)}|\.)(?![\w.])", wanted):
            continue
        if name in read.unreadable:
            raise read.unreadable[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            marks = column[column.notna() & is_missing(column)].unique().tolist()
            if marks:
                warn(f"in {name!r}, {listed(marks)} counts as missing: rename it if it is a level")
    return read.cells


def _described(model: Any) -> dict[str, Any]:
    """A model, and what R keeps of it so that a saved workspace can still print it."""
    described = {"model": model, "kind": type(model).__name__}
    if not isinstance(model, Regression):
        return described
    fitted, table = model._fitted, model.coef_table()
    return described | {
        "family": str(vars(model).get("family")),
        "classes": list(fitted.classes),
        "table": _columns(table),
        "covariance": None if fitted.covariance is None else fitted.covariance.ravel().tolist(),
        "text": model.summary(),
        "nobs": int(fitted.n_obs),
        "events": getattr(model, "n_events_", None),
        "log_likelihood": model.log_likelihood_,
        "aic": model.aic_,
    }


def _is_table(member: Any) -> bool:
    if inspect.ismethod(member):
        return inspect.signature(member).return_annotation is pd.DataFrame
    return isinstance(member, pd.DataFrame)


def _columns(frame: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """By column, and with any index first: its values, and the places of the missing ones."""
    is_numbered = frame.index.names == [None] and isinstance(frame.index, pd.RangeIndex)
    frame = frame if is_numbered else frame.reset_index()
    columns = {}
    for name, column in frame.infer_objects().items():
        if column.dtype.kind in "fiu":
            values = column.astype(float).tolist()
        else:
            values = column.tolist() if column.dtype == bool else list(map(str, column))
        columns[str(name)] = {"values": values, "missing": np.flatnonzero(column.isna()).tolist()}
    return columns
