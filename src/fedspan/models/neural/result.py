"""What a neural run stores beside its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.estimators.results import Fitted

#: By site: its number of test rows as "rows", its "loss", and each metric.
SiteScores = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Headline:
    """The score that a run is judged by."""

    name: str
    more_is_better: bool

    @classmethod
    def of(cls, metric: str) -> "Headline":
        is_error = metric.startswith("-") or metric in ("loss", "rmse", "perplexity")
        return cls(metric.removeprefix("-"), not is_error)

    @property
    def words(self) -> str:
        return {"rmse": "RMSE", "f1": "F1 score", "iou": "mean IoU"}.get(self.name, self.name)


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedNetwork(Fitted):
    #: The method's name.
    method: str
    row_shape: Sequence[int]
    #: None unless X was a table, and unless y held classes.
    columns: Sequence[str] | None
    classes: Sequence[Any] | None
    #: The names of the weights that the coordinator held, and of those that differ by site.
    shared: Sequence[str]
    personal: Sequence[str]
    #: The fields of the `Part` that a new site trains.
    adapted: Mapping[str, Any]
    held_out_rows: int
    #: The task's own score, and the mean of the `headline` over the sites and the `last_rounds`.
    metric: str
    score: float | None
    last_rounds: int
    #: Empty where a secure study withheld them.
    scores: SiteScores
    per_site: Sequence[str] = ()
    #: The digest of the frozen weights that the run leaves to the module's factory.
    rebuilt: str | None = None
    #: What `Auto` chose: see `NeuralClassifier.choice_`.
    choice: Json = None
    #: The settings that the fit chose for itself: the fields of a `Tuning`.
    tuning: Mapping[str, Any] = field(default_factory=dict)
    #: What lies at the module's ends: the fields of `Ends`.
    ends: Mapping[str, Any] = field(default_factory=dict)
    #: The user's own headline, after a minus sign if less is better.
    own_headline: str | None = None
    #: Under differential privacy: its `Budget` with the ε spent, the noise multiplier and the norm.
    privacy: Json = None
    cautions: Sequence[str] = field(default_factory=list)
    #: How `fedspan train` split the rows over the sites.
    partition: Json = None

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        """A private fit's scores never left the sites, so only their own records have them."""
        fitted, private = super().of(record), record.private
        kept = {
            n.removeprefix("final score "): v
            for n, v in private.values.items()
            if n.startswith("final score ")
        }
        if fitted.privacy is None or not kept:
            return fitted
        scores: dict[str, Any] = {
            site: {name: v[place, 0].item() if v[place, 1] else None for name, v in kept.items()}
            | {"rows": rows}
            for place, site in enumerate(private.names)
            if (rows := int(kept["rows"][place, 0]))
        }
        own = [v for each in scores.values() if (v := each[fitted.headline.name]) is not None]
        held_out, score = int(kept["rows"][:, 0].sum()), float(np.mean(own)) if own else None
        return replace(fitted, scores=scores, score=score, held_out_rows=held_out, last_rounds=1)

    @property
    def task(self) -> str:
        return str(self.tuning.get("task", "class"))

    @property
    def headline(self) -> Headline:
        return Headline.of(self.own_headline or self.metric)

    def setting(self, record: RunRecord, name: str) -> Json:
        """A setting as it took effect, whether the fit chose it or the user did."""
        value = self.tuning.get(name, record.settings.get(name))
        if value is None and name == "schedule":
            return "cosine" if record.settings["lr"] is None else "constant"
        return {"optimizer": "sgd", "method": {}}.get(name) if value is None else value


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison(Fitted):
    """What `fedspan train` stores of several methods or seeds."""

    metric: str
    held_out_rows: int
    partition: Json
    #: For each: its label, seed, name, settings, history, score, last_rounds, scores and cautions.
    trials: Sequence[Json]
