"""The experiments of Pathak and Wainwright 2020, "FedSplit"."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedspan.algorithms.convex import (
    AcceleratedFedSplit,
    FedGD,
    FedProx,
    FedSplit,
    GradientProx,
    paper_step,
)
from fedspan.core.loop import Algorithm
from fedspan.experiments.papers.fedsplit_problems import Problem, isotropic, logistic, spiked
from fedspan.experiments.reproduction import Reproduction, Setup

#: Smaller gaps are rounding.
SMALLEST_GAP = 1e-12
KAPPA_TOLERANCE = 1e-3
GAP_LABEL = "F(x) − F*"


def fixed_points(setup: Setup) -> pd.DataFrame:
    problem = isotropic(*setup.size((25, 500, 100), (4, 30, 8)), setup.seed)
    gradient_step, step = 1 / problem.bounds[1], paper_step(*problem.bounds)
    methods: dict[str, Algorithm] = {"FedSplit": FedSplit(problem.loss, step)}
    limits = {"FedSplit": problem.optimum}
    for epochs in (1, 10, 100):
        methods[f"FedGD, e = {epochs}"] = FedGD(problem.loss, gradient_step, epochs)
        limits[f"FedGD, e = {epochs}"] = problem.fedgd_limit(gradient_step, epochs)
    methods["FedProx"], limits["FedProx"] = FedProx(problem.loss, step), problem.fedprox_limit(step)
    curves = _curves(setup, "fixed points", problem, methods, rounds=50)
    predicted = {name: problem.gap(limit) for name, limit in limits.items()}
    return curves.assign(predicted_gap=curves["method"].map(predicted))


def least_squares(setup: Setup) -> pd.DataFrame:
    shape = setup.size((10, 400, 100), (4, 30, 8))
    problems = {
        "isotropic": isotropic(*shape, setup.seed),
        "spiked, κ = 10": spiked(*shape, 10, setup.seed),
    }
    return pd.concat(
        [
            _curves(setup, name, problem, _compared(problem), 200)
            for name, problem in problems.items()
        ]
    )


def logistic_regression(setup: Setup) -> pd.DataFrame:
    problem = logistic(*setup.size((10, 1000, 100), (4, 100, 4)), setup.seed)
    return _curves(setup, "logistic", problem, _compared(problem), setup.size(3000, 50))


def conditioning(setup: Setup) -> pd.DataFrame:
    lines = []
    for kappa in np.logspace(0.5, *setup.size((4, 8), (2, 3))):
        problem = spiked(*setup.size((10, 400, 100), (4, 30, 8)), kappa, setup.seed)
        for name, method in kappa_methods(problem).items():
            count = partial(rounds_needed, problem, method)
            lines.append((kappa, name, setup.trial(f"κ = {kappa:.0f}: {name}", count)))
    return pd.DataFrame(lines, columns=["kappa", "method", "rounds"])


def kappa_methods(problem: Problem) -> dict[str, Algorithm]:
    step = paper_step(*problem.bounds)
    return {
        "FedSplit": FedSplit(problem.loss, step),
        "FedGD, step 1/L": FedGD(problem.loss, 1 / problem.bounds[1]),
        "FedGD, best step": FedGD(problem.loss, problem.best_gradient_step()),
        "FedSplit, accelerated": AcceleratedFedSplit(problem.loss, step, balanced=False),
    }


def rounds_needed(problem: Problem, method: Algorithm) -> int | None:
    result = problem.solve(method, 500_000, KAPPA_TOLERANCE)
    return result.n_rounds if result.converged else None


def growth(table: pd.DataFrame) -> float:
    """The p of rounds ∝ κᵖ, fitted over the upper half of the range of κ."""
    upper = table[table["kappa"] >= table["kappa"].median()].dropna()
    return float(np.polyfit(np.log(upper["kappa"]), np.log(upper["rounds"]), 1)[0])


def _compared(problem: Problem) -> dict[str, Algorithm]:
    step = paper_step(*problem.bounds)
    return {
        "FedSplit, exact": FedSplit(problem.loss, step),
        "FedGD, e = 1": FedGD(problem.loss, 1 / problem.bounds[1]),
        **{
            f"FedSplit, e = {e}": FedSplit(problem.loss, step, GradientProx(e, *problem.bounds))
            for e in (1, 5, 10)
        },
    }


def _curves(
    setup: Setup, title: str, problem: Problem, methods: Mapping[str, Algorithm], rounds: int
) -> pd.DataFrame:
    def gaps(method: Algorithm) -> list[float]:
        history = problem.solve(method, rounds, SMALLEST_GAP).history
        return [problem.gap(0 * problem.optimum), *(line["gap"] for line in history)]

    lines = [
        (title, name, number, gap)
        for name, method in methods.items()
        for number, gap in enumerate(setup.trial(f"{title}: {name}", partial(gaps, method)))
    ]
    return pd.DataFrame(lines, columns=["problem", "method", "round", "gap"])


def draw_curves(figure: Any, table: pd.DataFrame) -> None:
    problems = table.groupby("problem", sort=False)
    panels = figure.subplots(1, len(problems), squeeze=False, sharey=True)[0]
    for axes, (title, curves) in zip(panels, problems, strict=True):
        for name, curve in curves.groupby("method", sort=False):
            style = {"linewidth": 3.5} if name == curves["method"].iloc[0] else {}
            (line,) = axes.semilogy(curve["round"], curve["gap"], label=name, **style)
            if "predicted_gap" in curve and curve["predicted_gap"].iloc[0] > SMALLEST_GAP:
                axes.axhline(curve["predicted_gap"].iloc[0], color=line.get_color(), linestyle=":")
        axes.set(xlabel="round", title=title if len(panels) > 1 else "")
    panels[0].set(ylabel=GAP_LABEL, ylim=(SMALLEST_GAP, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")


def draw_conditioning(figure: Any, table: pd.DataFrame) -> None:
    axes = figure.subplots()
    for name, line in table.groupby("method", sort=False):
        label = f"{name} (slope {growth(line):.2f})"
        axes.loglog(line["kappa"], line["rounds"], marker="o", label=label)
    axes.set(xlabel="condition number κ", ylabel=f"rounds to {GAP_LABEL} ≤ {KAPPA_TOLERANCE:g}")
    axes.legend()


REPRODUCTIONS = [
    Reproduction(
        "fedsplit-fixed-points",
        "FedSplit, Figure 1: FedGD with several local steps, and FedProx, stop at wrong points.",
        fixed_points,
        draw_curves,
    ),
    Reproduction(
        "fedsplit-least-squares",
        "FedSplit, Figure 2: exact and inexact steps on the isotropic and spiked ensembles.",
        least_squares,
        draw_curves,
        (9.0, 3.6),
    ),
    Reproduction(
        "fedsplit-logistic",
        "FedSplit, Figure 3: exact and inexact steps on logistic regression.",
        logistic_regression,
        draw_curves,
    ),
    Reproduction(
        "fedsplit-conditioning",
        "FedSplit: rounds against the condition number, beside FedGD.",
        conditioning,
        draw_conditioning,
    ),
]
