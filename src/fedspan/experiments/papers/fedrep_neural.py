"""The neural experiments of Collins et al. 2021."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fedspan.core import seeding
from fedspan.core.errors import DataError, NonFiniteError, SettingError
from fedspan.core.types import Json
from fedspan.data.datasets import Dataset, Examples
from fedspan.data.partition import FemnistLetters
from fedspan.experiments.papers.fedrep_settings import (
    CODE_SETTINGS,
    QUICK,
    QUICK_CODE,
    QUICK_SMALL,
    QUICK_TENTH,
    SETTINGS,
    SMALL_SETTINGS,
    TENTH_SETTINGS,
    Setting,
    find_dataset,
)
from fedspan.experiments.reproduction import Reproduction, Setup

TRANSFER_METHODS = ("FedRep", "FedAvg", "Per-FedAvg", "LG-FedAvg", "L2GD", "FedProx", "APFL")
#: The paper's FEMNIST sites hold this many images each on average, test rows included.
IMAGES_A_SITE = 164


def tables(full: dict[str, Setting], quick: Setting, setup: Setup) -> pd.DataFrame:
    settings = setup.size(full, {"digits": quick})
    _check_only(setup, [*settings, *quick.methods()])
    lines = []
    for name in _chosen(setup, settings):
        setting = settings[name]
        split = cache(partial(setting.split, setup))
        try:
            split(setup.seed)
        except DataError as error:
            if name in setup.only:
                raise
            setup.notify(f"skipping {name}: {error}")
            continue
        for method in _chosen(setup, setting.methods()):
            given, rates = setting.methods()[method], [setting.rate]
            if setting.rates and method != "FedRep":
                rates = _ranked_rates(setup, setting, split, given, name)
            rate, scores = _first_stable(setup, setting, split, given, name, rates)
            paper = setting.paper if method == "FedRep" else None
            figures = 100 * np.mean(scores), _margin(scores), len(scores), paper, rate
            lines.append((name, method, *figures))
    if not lines:
        raise DataError(f"none of the paper's data sets is in {setup.data}")
    columns = ["setting", "method", "accuracy", "margin_95", "seeds", "paper", "rate"]
    return pd.DataFrame(lines, columns=columns).astype({"margin_95": float, "paper": float})


def local_epochs(full: Setting, quick: Setting, setup: Setup) -> pd.DataFrame:
    setting = setup.size(full, quick).with_training(evaluate_every=setup.size(10, 1), last_rounds=1)
    split = cache(partial(setting.split, setup))
    counts = [str(count) for count in setup.size([1, 10, 20, 40], [1, 3])]
    methods = {"FedRep": "head_epochs", "FedAvg": "epochs"}
    _check_only(setup, [*methods, *counts])
    lines = []
    for name, count in product(_chosen(setup, methods), _chosen(setup, counts)):
        method = setting.methods()[name] | {methods[name]: int(count)}
        curve = _trained(setup, setting, split, method, setup.seed, "epochs")["curve"]
        lines += [(name, int(count), round, 100 * accuracy) for round, accuracy in curve]
    return pd.DataFrame(lines, columns=["method", "epochs", "round", "accuracy"])


def letters_to_digits(setup: Setup) -> pd.DataFrame:
    _check_only(setup, TRANSFER_METHODS)
    setting = setup.size(SETTINGS["femnist-letters"], QUICK)
    dataset = find_dataset(setting.dataset, setup.data)
    if not setup.quick:
        # A sample of FEMNIST gets fewer sites, so that they keep the paper's size.
        letters = np.isin(dataset.train.y, range(36, 46)).sum()
        sites = int(np.clip(letters // IMAGES_A_SITE, 10, 150))
        setting = replace(setting, partitioner=FemnistLetters(sites))
    split = setting.split(setup, setup.seed)
    tuning, testing = _digit_sites(dataset, *setup.size((100, 500, 100), (3, 50, 20)), setup.seed)

    def transfer(method: str) -> list[float]:
        model = setting.fit(setup, split, setting.methods()[method], setup.seed, method)
        accuracies = []
        for _ in range(setup.size(10, 2)):
            model.adapt(tuning.X, tuning.y, tuning.groups, epochs=1, head="head")
            scores = model.site_scores(testing.X, testing.y, testing.groups)
            accuracies.append(100 * scores["accuracy"].mean())
        return accuracies

    lines = [
        (method, epochs, accuracy)
        for method in _chosen(setup, TRANSFER_METHODS)
        for epochs, accuracy in enumerate(setup.trial(method, partial(transfer, method)), start=1)
    ]
    return pd.DataFrame(lines, columns=["method", "head_epochs", "accuracy"])


def _digit_sites(
    dataset: Dataset, sites: int, tuning: int, testing: int, seed: int
) -> list[Examples]:
    """New sites of five digits each. Sites may share images, but tuning and testing never do."""
    generator = seeding.generator(seed, "digit sites")
    digits = generator.permutation(np.flatnonzero(dataset.train.y < 10))
    classes = [generator.permutation(10)[:5] for _ in range(sites)]
    parts = []
    for pool, rows in zip(np.split(digits, [len(digits) * 4 // 5]), (tuning, testing), strict=True):
        offered = [pool[np.isin(dataset.train.y[pool], own)] for own in classes]
        drawn = [generator.choice(own, rows, replace=len(own) < rows) for own in offered]
        names = np.repeat([f"new {site}" for site in range(sites)], rows)
        parts.append(replace(dataset.train.select(np.concatenate(drawn)), groups=names))
    return parts


def _trained(
    setup: Setup, setting: Setting, split: Any, method: Json, seed: int, name: str
) -> Json:
    trial = f"{name}, seed {seed}: " + " ".join(map(str, method.values()))
    # A trial that another protocol left unfinished must not be taken up.
    setup = replace(setup, work=setup.work / f"{seeding.stream_key(repr(setting)):016x}")

    def train() -> Json:
        model = setting.fit(setup, split(seed), method, seed, trial)
        tested = [line for line in model.history_ if "test_accuracy" in line]
        return {"score": model.score_, "curve": [(x["round"], x["test_accuracy"]) for x in tested]}

    return setup.trial(trial, train)


def _first_stable(
    setup: Setup, setting: Setting, split: Any, method: Json, name: str, rates: list[float]
) -> tuple[float, list[float]]:
    """The first rate at which no seed's whole run diverges, and those runs' scores."""

    def scores(rate: float) -> list[float]:
        own, label = setting.with_training(lr=rate), f"{name} at rate {rate}"
        return [_trained(setup, own, split, method, seed, label)["score"] for seed in _seeds(setup)]

    for rate in rates[:-1]:
        with suppress(NonFiniteError):
            return rate, scores(rate)
    return rates[-1], scores(rates[-1])


def _ranked_rates(
    setup: Setup, setting: Setting, split: Any, method: Json, name: str
) -> list[float]:
    """Best first, by their scores on a fifth of the training rows. The test rows have no say."""

    def score(rate: float) -> float:
        trial, label = setting.trial(method, rate), f"{name} trying rate {rate}"
        try:
            return float(_trained(setup, trial, split, method, setup.seed, label)["score"])
        except NonFiniteError:
            return 0.0

    return sorted(setting.rates, key=score, reverse=True)


def _seeds(setup: Setup) -> range:
    return range(setup.seed, setup.seed + (setup.seeds or setup.size(3, 2)))


def _margin(scores: list[float]) -> float | None:
    if (count := len(scores)) < 2:
        return None
    return float(100 * stdtrit(count - 1, 0.975) * np.std(scores, ddof=1) / np.sqrt(count))


def _chosen(setup: Setup, names: Iterable[str]) -> list[str]:
    """Those named in --only, or all if it names none of them."""
    return [name for name in names if name in setup.only] or list(names)


def _check_only(setup: Setup, names: Iterable[str]) -> None:
    if unknown := [word for word in setup.only if word not in names]:
        raise SettingError(f"--only takes {', '.join(names)}, not {unknown[0]!r}")


def _draw_tables(figure: Any, table: pd.DataFrame) -> None:
    axes, place = figure.subplots(), 0
    for setting, own in table.groupby("setting", sort=False):
        places = place + np.arange(len(own))
        axes.barh(places, own["accuracy"], xerr=own["margin_95"].fillna(0), label=setting)
        axes.plot(own["paper"], places, "k|", markersize=10, markeredgewidth=2)
        place += len(own)
    axes.set_yticks(range(len(table)), table["method"], size=min(9, 300 / len(table)))
    axes.set(xlabel="test accuracy, %; a black mark is the paper's", xlim=(0, 100))
    axes.invert_yaxis()
    figure.legend(loc="outside right upper")


def _draw_epochs(figure: Any, table: pd.DataFrame) -> None:
    axes, counts = figure.subplots(), sorted(set(table["epochs"]))
    for (method, epochs), own in table.groupby(["method", "epochs"], sort=False):
        style = f"C{counts.index(epochs)}{'-' if method == 'FedRep' else '--'}"
        axes.plot(own["round"], own["accuracy"], style, label=f"{method}, E = {epochs}")
    axes.set(xlabel="round", ylabel="test accuracy, %")
    figure.legend(loc="outside right upper")


def _draw_transfer(figure: Any, table: pd.DataFrame) -> None:
    axes = figure.subplots()
    for method, own in table.groupby("method", sort=False):
        axes.plot(own["head_epochs"], own["accuracy"], "o-", markersize=3, label=method)
    axes.set(xlabel="epochs of tuning the head", ylabel="accuracy on digits, %")
    figure.legend(loc="outside right upper")


def _table_by(name: str, about: str, full: dict[str, Setting], quick: Setting) -> Reproduction:
    run = partial(tables, full, quick)
    return Reproduction(name, about, run, _draw_tables, size=(7.5, 6), takes=("seeds", "only"))


REPRODUCTIONS = [
    Reproduction(
        "fedrep-epochs",
        "FedRep Figure 5: more local epochs, on CIFAR-10",
        partial(local_epochs, SETTINGS["cifar10-100-2"], QUICK),
        _draw_epochs,
        takes=("only",),
    ),
    Reproduction(
        "fedrep-epochs-small",
        "FedRep Figure 5 over 40 rounds, at sites with a tenth of the images",
        partial(
            local_epochs, TENTH_SETTINGS["cifar10-1000-2"].with_training(rounds=40), QUICK_TENTH
        ),
        _draw_epochs,
        takes=("only",),
    ),
    Reproduction(
        "fedrep-transfer",
        "FedRep Figures 6 and 8: trained on letters, tuned on digits",
        letters_to_digits,
        _draw_transfer,
        takes=("only",),
    ),
    _table_by(
        "fedrep-tables",
        "FedRep Tables 1 and 2: every method on every data set at hand, by the paper's text",
        SETTINGS,
        QUICK,
    ),
    _table_by(
        "fedrep-tables-code",
        "FedRep Table 1 on CIFAR, by the authors' code, with a rate searched for each baseline",
        CODE_SETTINGS,
        QUICK_CODE,
    ),
    _table_by(
        "fedrep-tables-small",
        "FedRep Table 1 on CIFAR by the paper's text, with no augmentation in the head's epochs",
        SMALL_SETTINGS,
        QUICK_SMALL,
    ),
    _table_by(
        "fedrep-baselines-small",
        "FedRep Table 1's baselines at searched rates, on a tenth of the sites of two settings",
        TENTH_SETTINGS,
        QUICK_TENTH,
    ),
]
