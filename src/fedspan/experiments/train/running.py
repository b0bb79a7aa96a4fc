"""Running each method with each seed, and gathering the results."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from shutil import rmtree
from typing import Any

import pandas as pd

from fedspan.core.runfolder import MANIFEST, RunRecord, read_run, write_run
from fedspan.experiments.train.description import Contender, Experiment, importing_from
from fedspan.experiments.train.split_data import SplitData
from fedspan.models.neural.estimator import NeuralClassifier, NeuralRegressor
from fedspan.models.neural.result import Comparison, FittedNetwork


@dataclass(frozen=True)
class Trial:
    """One method with one seed. `record.facts["score"]` is its headline."""

    label: str
    seed: int
    #: A folder name that is the trial's own.
    name: str
    record: RunRecord


def run_trials(
    experiment: Experiment,
    work: Path | None = None,
    engine: Any = "local",
    notify: Callable[[str], None] | None = None,
) -> Iterator[Trial]:
    """Every method starts from the same weights for a seed, and sees the same sampled sites.

    With `work`, each model is saved there under its trial's name, and running again resumes.
    `notify` is told of each result, and turns on the progress bars.
    """
    split = SplitData.load(experiment, progress=notify is not None)
    facts = {"partition": split.describe() | {"rule": repr(experiment.partitioner)}}
    if split.glove is not None:
        facts["words"] = list(split.glove.words)
    train, test = split.dataset.train, split.dataset.test
    assert test is not None
    kind = NeuralClassifier if split.dataset.classes else NeuralRegressor
    common, scale = {"engine": engine, "progress": bool(notify)}, split.normalization

    def estimator(contender: Contender, seed: int) -> Any:
        settings: dict[str, Any] = common | dict(contender.training) | {"random_state": seed}
        if scale and settings.get("epsilon") in (None, math.inf):  # ε would not cover the scale
            settings.setdefault("normalize", scale)
        return kind(split.module(experiment.model, seed), contender.method, **settings)

    with importing_from(experiment.folder):
        for contender in experiment.contenders:  # the last one's mistake must not cost hours
            estimator(contender, experiment.seeds[0])._check_settings()
        for number, contender in enumerate(experiment.contenders, start=1):
            for seed in experiment.seeds:
                name = f"{number}-{type(contender.method).__name__}-seed{seed}"
                if work is not None and (work / name / MANIFEST).exists():
                    record = read_run(work / name)
                else:
                    model = estimator(contender, seed)
                    model.checkpoint = work and work / f"{name}.checkpoint"
                    tested = (test.X, test.y, test.groups) if len(test) else None
                    model.fit(train.X, train.y, train.groups, test=tested)
                    record = replace(model._record, facts=model._record.facts | facts)
                    if work is not None:
                        write_run(work / name, record)
                        rmtree(model.checkpoint)
                if notify is not None:
                    notify(f"{contender.label}, seed {seed}: {_outcome(record)}")
                yield Trial(contender.label, seed, name, record)


def as_record(trials: Iterable[Trial]) -> RunRecord:
    """The model itself if there is one trial, and otherwise the comparison, with no weights."""
    results, traffic = [], {"exchanges": 0, "bytes_up": 0, "bytes_down": 0}
    for trial in trials:
        record, fitted = trial.record, FittedNetwork.of(trial.record)
        traffic = {name: sum_ + record.training["traffic"][name] for name, sum_ in traffic.items()}
        results.append(
            {
                "label": trial.label,
                "seed": trial.seed,
                "name": trial.name,
                "settings": {name: fitted.setting(record, name) for name in record.settings},
                "history": record.training["history"],
                **{
                    name: getattr(fitted, name)
                    for name in ("score", "last_rounds", "scores", "cautions")
                },
            }
        )
    if len(results) == 1:
        return record
    facts, shared = Comparison(
        metric=fitted.own_headline or fitted.metric,
        held_out_rows=fitted.held_out_rows,
        partition=fitted.partition,
        trials=results,
    ).stored()
    training: dict[str, Any] = record.training | {"traffic": traffic | {"steps": {}}}
    return RunRecord("NeuralExperiment", {}, facts, training, shared)


def _outcome(record: RunRecord) -> str:
    fitted = FittedNetwork.of(record)
    return "done" if fitted.score is None else f"{fitted.headline.name} {fitted.score:.4g}"


def history_table(record: RunRecord) -> pd.DataFrame:
    """A row for each round, and in a comparison for each method and seed."""
    if record.kind != "NeuralExperiment":
        return pd.DataFrame(record.training["history"])
    trials = Comparison.of(record).trials
    named = (({"method": t["label"], "seed": t["seed"]}, t["history"]) for t in trials)
    return pd.DataFrame([names | line for names, history in named for line in history])
