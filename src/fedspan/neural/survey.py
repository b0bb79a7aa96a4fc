"""What the sites agree on before training: the rows' shape, the columns and the classes."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import Tensor

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, FedspanError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.holdout import hold_out
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, summed
from fedspan.core.rows import (
    AsRead,
    Design,
    Grouping,
    HeldOut,
    Levels,
    Prepared,
    PreparedRows,
    Variable,
)
from fedspan.core.types import Array, Json
from fedspan.neural.devices import check_present
from fedspan.neural.ends import find_ends
from fedspan.neural.items import Inputs
from fedspan.neural.network import NOTHING, first_line
from fedspan.neural.paths.tracing import Recorder, gives_probabilities
from fedspan.neural.tasks import ONE_CLASS, TASKS, are_shares, checked_targets, find_task
from fedspan.neural.threads import seeded
from fedspan.neural.trainer import Trainer

MAX_CLASSES = 100_000
_FORMS = Counts("the shape of a row, and the names of its columns")


@dataclass(frozen=True)
class Form:
    """What all sites' rows have in common. See `FittedNetwork`."""

    row_shape: Sequence[int]
    columns: Sequence[str] | None
    classes: Sequence[Any] | None
    metric: str
    #: The fields of `Ends`.
    ends: Mapping[str, Any]
    target_shape: Sequence[int]
    task: str
    has_bytes: bool


@dataclass(frozen=True)
class Survey(Workload):
    """The first exchange, in which each site tries the module on its rows."""

    trainer: Trainer
    classify: bool

    cohort_bytes: ClassVar[int] = 1 << 40  # only two rows of X are read

    def agree(self, federation: Federation, classes: Sequence[Any] | None = None) -> Form:
        """The form of the rows. A fit that goes on has its `classes` already."""
        tally = federation.ask(self.describe).tally
        forms = [json.loads(form) for form in sorted(tally["forms"])]
        tasks = {form.pop("task", ONE_CLASS) for form in forms}
        if tasks == {"multi-label", "soft labels"}:  # some site's rows have one label each
            tasks = {"multi-label"}
        if len(tasks) > 1:
            raise DataError(f"the sites' targets differ in kind: {' and '.join(sorted(tasks))}")
        if len({json.dumps(f | {"columns": sorted(f["columns"] or [])}) for f in forms}) > 1:
            raise DataError(f"the sites' rows differ in form: {forms[0]} and {forms[-1]}")
        form, task = forms[0], tasks.pop()
        if self.classify:
            labels = [json.loads(label) for label in tally.get("levels", {}).get("target", ())]
            count = form["outputs"]
            classes = (classes or _classes(labels, count)) if task == ONE_CLASS else [*range(count)]
            metric = TASKS[task].metric
        elif form["outputs"] == form["targets"]:
            metric = "rmse"
        elif isinstance(self.trainer.loss, str):
            raise SettingError(
                f"the module gives {form['outputs']} outputs a row, but y has {form['targets']}"
            )
        else:
            metric = "loss"
        return Form(
            form["row_shape"],
            form["columns"],
            classes,
            metric,
            form.get("ends", {}),
            form.get("target_shape", ()),
            task,
            form.get("bytes", False),
        )

    @site_step(
        "Survey.describe",
        sends={"forms": _FORMS, "levels": Counts("the rows of each class", floored=True)},
    )
    def describe(self, cohort: Cohort) -> Reply:
        """The shape of a row, the names of any columns, and the number of rows of each class."""
        if not (tally := self._form(cohort)):
            return Reply()
        if self.classify and (y := np.asarray(cohort.rows["y"])).ndim == 1:
            counts: Counter[str] = Counter()
            for value, count in Counter(y.tolist()).items():
                counts[json.dumps(as_label(value))] += count
            if len(counts) > MAX_CLASSES:
                raise DataError(f"y has over {MAX_CLASSES:,} classes: is this a regression?")
            tally["levels"] = {"target": counts}
        return Reply(tally=tally)

    def _form(self, cohort: Cohort) -> dict[str, Json]:
        """The tally of the rows' form, which is empty if there are no rows."""
        check_present(self.trainer.device)
        if "y" not in cohort.rows:
            raise SettingError("name the column to predict: Sites(..., target=...)")
        if not cohort.n_rows:
            return {}
        probed = np.array([0, cohort.n_rows - 1])
        form = self._tried(cohort.take("X", probed), np.asarray(cohort.rows["y"]), probed)
        return {"forms": {json.dumps(form): len(cohort)}}

    def _tried(self, x: Any, y: Array, probed: Array) -> dict[str, Json]:
        """What the module makes of x, which is the `probed` rows."""
        columns = list(x.columns) if isinstance(x, pd.DataFrame) else None
        if columns is not None:
            x = np.zeros(x.shape)
        inputs = self.trainer.inputs(x)
        outputs = self._outputs(inputs)
        form = {
            "row_shape": x.shape[1:],
            "columns": columns,
            "ends": asdict(find_ends(self.trainer.network, inputs)),
        }
        if not self.classify:
            sizes = {"outputs": outputs[0].numel(), "targets": y[0].size}
            return form | sizes | {"target_shape": y.shape[1:]}
        task, classes = find_task(self.trainer.network.module, inputs, outputs, y[probed])
        is_soft = task == "multi-label" and self._has_shares(y)
        return form | {"task": "soft labels" if is_soft else task, "outputs": classes}

    def _has_shares(self, y: Array) -> bool:
        return are_shares(y)

    def _outputs(self, inputs: Inputs) -> Tensor:
        network = self.trainer.network
        try:
            with seeded(0, network.device), Recorder() as recorder:
                outputs = network.replica.run(network.fresh_weights(), inputs.clone(), NOTHING)
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError) as error:
            if isinstance(error, FedspanError):
                raise
            rows = "these items (input_keys picks their parts)"
            if isinstance(inputs, Tensor):
                rows = f"rows of shape {tuple(inputs.shape[1:])} and type {inputs.dtype}"
            raise SettingError(f"the module cannot take {rows}: {first_line(error)}") from error
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != (len(inputs),):
            raise SettingError("the module must return a tensor with an entry for each row")
        if self.classify and gives_probabilities(recorder.calls, outputs):
            raise SettingError(
                "the module ends in a sigmoid or softmax, but must give logits: take that out, "
                "and use predict_proba for probabilities"
            )
        return outputs


@dataclass(frozen=True)
class PrivateSurvey(Survey):
    """The same under differential privacy, where no class is named or counted."""

    @site_step("PrivateSurvey.describe", sends={"forms": _FORMS})
    def describe(self, cohort: Cohort) -> Reply:
        """The shape of a row, and the names of any columns."""
        return Reply(tally=self._form(cohort))

    def _tried(self, x: Any, y: Array, probed: Array) -> dict[str, Json]:
        form = super()._tried(x, y, probed)
        if self.classify and y.ndim == 1:
            _check_numbered(y, max(2, form["outputs"]))
        return form | {"bytes": isinstance(x, np.ndarray) and x.dtype == np.uint8}

    def _has_shares(self, y: Array) -> bool:
        """By the type alone, since one row's values could otherwise change the answer."""
        if y.ndim == 2 and y.dtype.kind == "f" and not are_shares(y):
            raise DataError("with epsilon, give multi-label targets as whole numbers or booleans")
        return y.ndim == 2 and y.dtype.kind == "f"


class Unfloored(AsRead):
    """Enters only gradients, and needs no floor: pixels, tokens, or anything under noise."""


@dataclass(frozen=True)
class Preparation(Workload):
    """Gives steps y as class numbers or floats, a table X as an array, `held_out` and a `draw`."""

    columns: Sequence[str] | None
    classes: Sequence[Any] | None
    #: The share of each site's rows to hold out at random, unless the data marks its own.
    holdout: float
    task: str = ONE_CLASS
    #: Under differential privacy the counts that floors need would be a leak of their own.
    is_private: bool = False

    cohort_bytes: ClassVar[int] = 256 << 20

    def prepare(self, cohort: Cohort) -> PreparedRows:
        y = self.encoded(cohort.rows["y"], cohort.describe_row)
        prepared: dict[str, Prepared] = {
            "y": self._typed(y),
            "draw": Grouping(cohort.uniform("validation")),
        }
        if self.columns is not None:
            X = table_array(cohort.rows["X"], self.columns, cohort.describe_row)
            prepared["X"] = Unfloored(X) if self.is_private else Design(X, self.columns)
        return prepared | {"held_out": HeldOut(self._held_out(cohort))}

    def encoded(self, y: Array, describe_row: Any) -> Array:
        return encode_targets(y, self.classes, self.task, describe_row)

    def _typed(self, y: Array) -> Prepared:
        if self.is_private:
            return Unfloored(y)
        if self.classes is None or (y.dtype.kind == "f" and y.ndim == 2):
            return Variable(y, "the outcome")
        return Levels(y, "the outcome") if self.task == ONE_CLASS else Unfloored(y)

    def _held_out(self, cohort: Cohort) -> Array:
        if "held_out" in cohort.rows:
            return np.asarray(cohort.rows["held_out"], bool)
        if not self.holdout:
            return np.zeros(cohort.n_rows, bool)
        counts = np.rint(self.holdout * cohort.sizes)
        return hold_out(cohort, cohort.permutation("holdout"), counts)

    @site_step("Preparation.count", sends=summed("held_out"))
    def count(self, cohort: Cohort) -> Reply:
        """The number of rows held out for testing."""
        return Reply(send={"held_out": cohort.rows["held_out"].sum()})


def _check_numbered(y: Array, classes: int) -> None:
    if not set(map(as_label, set(y.tolist()))) <= set(range(classes)):
        raise DataError(
            f"with epsilon, the classes' names stay at the sites: number them 0 to {classes - 1}"
        )


def as_label(value: Any) -> Any:
    """A class as JSON. 7 and 7.0 are the same class."""
    if isinstance(value, float):
        if not value.is_integer():
            raise DataError("y must hold classes; use NeuralRegressor for numbers", value)
        return int(value)
    return value if isinstance(value, int) else str(value)


def encode_targets(y: Any, classes: Sequence[Any] | None, task: str, describe_row: Any) -> Array:
    y = np.asarray(y)
    if classes is None:
        return _finite_numbers(y, "y", describe_row)
    if (y.ndim == 1) != (task == ONE_CLASS):
        raise DataError(f"y has shape {y.shape}, which is not that of the model's targets")
    if task != ONE_CLASS:
        return checked_targets(y, task, len(classes), describe_row)
    numbers = {label: number for number, label in enumerate(classes)}
    values = y.tolist()
    codes = {v: numbers.get(as_label(v), numbers.get(str(as_label(v)), -1)) for v in set(values)}
    encoded = np.fromiter(map(codes.__getitem__, values), np.int64, len(values))
    if len(unknown := np.flatnonzero(encoded < 0)):
        where = describe_row(int(unknown[0]))
        raise DataError(f"y in {where} is not one of the model's classes", values[unknown[0]])
    return encoded


def table_array(frame: Any, columns: Sequence[str], describe_row: Any) -> Array:
    """These columns of a data frame, as they are: a network's inputs are the user's to encode."""
    if missing := [name for name in columns if name not in frame.columns]:
        raise DataError(f"X has no column {missing[0]!r}")
    return np.column_stack(
        [_finite_numbers(np.asarray(frame[n]), f"column {n!r}", describe_row) for n in columns]
    )


def _finite_numbers(values: Array, name: str, describe_row: Any) -> Array:
    try:
        numbers = values.astype(np.float64)
    except (ValueError, TypeError):
        numbers = np.vectorize(_number_or_nan, otypes=[float])(values)
    if len(bad := np.argwhere(~np.isfinite(numbers))):
        where = describe_row(int(bad[0, 0]))
        raise DataError(f"{name} in {where} is not a finite number", values[tuple(bad[0])])
    return numbers


def _number_or_nan(value: Any) -> float:
    try:
        return float(value)
    except (ValueError, TypeError):
        return np.nan


def _classes(labels: list[Any], outputs: int) -> list[Any]:
    """The class of each output: 0 to K − 1 if the labels are among those, or else sorted."""
    count = max(outputs, 2)
    if all(type(label) is int and 0 <= label < count for label in labels):
        return list(range(count))
    if len(set(map(type, labels))) > 1:
        labels = list(set(map(str, labels)))
    if len(labels) != count:
        raise SettingError(
            f"the module gives {outputs} outputs a row, but y has {len(labels)} classes that are "
            f"not all among the numbers 0 to {count - 1}"
        )
    return sorted(labels)
