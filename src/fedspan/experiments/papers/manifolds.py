"""The experiments of Zhang, Hu, So and Johansson 2024."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import pandas as pd

from fedspan.core.errors import SettingError
from fedspan.experiments.papers import manifolds_problems as problems
from fedspan.experiments.papers.manifolds_problems import Problem, Settings
from fedspan.experiments.reproduction import Reproduction, Setup

_TARGET = 1e-10
_LABELS = {"ProjectedGradient": "projected"}
_DISTANCE = "principal angle distance"


def _synthetic(setup: Setup) -> Problem:
    return problems.kpca(problems.unlike_sites(10, setup.size(500, 100), 30, setup.seed), 5)


def _completion(setup: Setup) -> Problem:
    shape = setup.size((100, 1000, 10, 0.22), (20, 100, 4, 0.6))
    return problems.completion(*shape, setup.seed)


def _mnist(setup: Setup) -> Problem:
    if setup.quick:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
    elif setup.data is None:
        raise SettingError("this experiment needs MNIST: give its folder with --data")
    else:
        from fedspan.data.datasets import load_dataset, read_dataset

        packed = next(setup.data.rglob("mnist.npz"), None)
        train = (read_dataset(packed) if packed else load_dataset("mnist", setup.data)).train
        images, labels = train.X, train.y
    return problems.kpca(problems.compressed(problems.by_class(images, labels)), 2)


def _compare(make: Callable[[Setup], Problem], setup: Setup) -> pd.DataFrame:
    problem, limits = cache(partial(make, setup)), (setup.size(120, 50), _TARGET, setup.seed)

    def tuned(method: str) -> tuple[Settings, problems.History]:
        tried = problems.candidates(method, coarse=setup.quick)
        return problems.at_best_step(problem(), method, tried, *limits)

    def automatic() -> tuple[Settings, problems.History]:
        return {"local_steps": 5}, problems.race(problem(), "ProjectedGradient", {}, *limits)

    trials: dict[str, Callable[[], Any]] = {
        _LABELS.get(method, method): partial(tuned, method) for method in problems.METHODS
    }
    curves = []
    for label, trial in {**trials, "projected, automatic step": automatic}.items():
        settings, history = setup.trial(f"{make.__name__.strip('_')}: {label}", trial)
        curves.append(pd.DataFrame(history).assign(method=label, **settings))
    return pd.concat(curves).drop(columns="skew").set_index("method").reset_index()


def _draw_comparison(figure: Any, table: pd.DataFrame) -> None:
    table = table.assign(megabytes=table["bytes_up"] / 1e6)
    axes_labels = {"round": "rounds", "megabytes": "MB uploaded", "seconds": "seconds"}
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (column, label) in zip(panels, axes_labels.items(), strict=True):
        for method, curve in table.groupby("method", sort=False):
            style = "--" if method == "RFedProx" else "-"
            axes.semilogy(curve[column], curve["distance"], style, label=method)
        axes.set_xlabel(label)
    panels[0].set_ylabel(_DISTANCE)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)


def _vary(name: str, cases: dict[str, list[Settings]], setup: Setup) -> pd.DataFrame:
    makers = {"kPCA": _synthetic, "completion": _completion}
    curves = []
    for title, variants in cases.items():
        problem = makers[title](setup)
        for settings in variants[:: setup.size(1, 3)]:
            limits = (setup.size(300, 140), _TARGET, setup.seed)
            trial = partial(problems.race, problem, "ProjectedGradient", settings, *limits)
            history = setup.trial(f"{title}: {settings}", trial)
            curves.append(
                pd.DataFrame(history).assign(problem=title, **{name: settings[name] or 0})
            )
    return pd.concat(curves)[["problem", name, "round", "seconds", "distance"]]


def _draw_variants(name: str, legend: str, figure: Any, table: pd.DataFrame) -> None:
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (title, part) in zip(panels, table.groupby("problem", sort=False), strict=True):
        for value, curve in part.groupby(name, sort=False):
            axes.semilogy(curve["round"], curve["distance"], label=value or "all")
        axes.set(title=title, xlabel="rounds")
        axes.legend(title=legend, loc="center left", bbox_to_anchor=(1, 0.5))
    panels[0].set_ylabel(_DISTANCE)


def _same_step(step: float) -> list[Settings]:
    return [{"local_steps": count, "reach": step * count} for count in (1, 2, 5, 10, 20)]


def _batches(*sizes: int | None) -> list[Settings]:
    return [{"batch_size": size, "reach": 1} for size in sizes]


def _comparison(name: str, about: str, make: Callable[[Setup], Problem]) -> Reproduction:
    about += ": four methods by rounds, bytes and time"
    return Reproduction(name, about, partial(_compare, make), _draw_comparison, (9, 3.4))


REPRODUCTIONS = [
    _comparison("manifolds-kpca", "kPCA on unlike synthetic sites", _synthetic),
    _comparison("manifolds-mnist", "kPCA on MNIST, one digit a site", _mnist),
    _comparison("manifolds-completion", "Noiseless matrix completion", _completion),
    Reproduction(
        "manifolds-local-steps",
        "The projected method with more local steps of one size",
        partial(_vary, "local_steps", {"kPCA": _same_step(0.1), "completion": _same_step(0.05)}),
        partial(_draw_variants, "local_steps", "τ"),
        (9, 3.2),
    ),
    Reproduction(
        "manifolds-batch-size",
        "The projected method with minibatches of rows, or of users",
        partial(
            _vary,
            "batch_size",
            {"kPCA": _batches(4, 40, 400, None), "completion": _batches(2, 5, 25, None)},
        ),
        partial(_draw_variants, "batch_size", "batch"),
        (9, 3.2),
    ),
]
