"""The report of a `FederatedPCA`."""

from typing import Any

import numpy as np

from fedspan.core.runfolder import RunRecord
from fedspan.models.pca.result import FittedPCA
from fedspan.report import sections
from fedspan.report.blocks import Block, Page, Plot, Section, Table, counted, plot_label

_MAX_SCREE = 30
_MAX_COMPONENTS = 8
_MAX_COLUMNS = 25


def summary(record: RunRecord) -> dict[str, Any]:
    fit = FittedPCA.of(record)
    count = len(fit.components)
    return {
        "solver": fit.solver,
        "features": len(fit.schema.names),
        "components": count,
        "explained_variance": fit.variances[:count].tolist(),
        "explained_variance_ratio": fit.shares[:count].tolist(),
    }


def page(record: RunRecord) -> Page:
    fit = FittedPCA.of(record)
    components, names = fit.components, fit.schema.names
    shares = fit.shares[: len(components)]
    columns = counted(len(names), "scaled column" if record.settings["scale"] else "column")
    verdict = (
        f"{shares.sum():.1%} of the variance of {columns} lies in "
        f"{counted(len(components), 'component')}."
    )
    if not record.training["converged"]:
        verdict += " The solver did not converge, so they may differ from the pooled ones."
    rows = [
        (f"pc{j + 1}", variance, f"{shares[j]:.1%}", f"{shares[: j + 1].sum():.1%}", leaders)
        for j, variance in enumerate(fit.variances[: len(components)])
        for leaders in [", ".join(names[i] for i in np.argsort(-abs(components[j]))[:3])]
    ]
    heads = ("Component", "Variance", "Share", "Together", "Largest loadings")
    lead: list[Block] = [
        Table(heads, rows, right=("Share", "Together")),
        f"{sections.data_sentence(record)} Solver: {fit.solver}.",
    ]
    if not record.settings["scale"] and (dominant := _dominant_column(fit)):
        lead.append(f"{dominant!r} alone holds most of the variance. If units differ, use --scale.")
    return Page(
        "Principal components",
        verdict,
        lead,
        [
            Section("Variance", [_scree(fit)]),
            Section("Loadings", _loadings(fit)),
            sections.convergence_section(record, {"residual": "residual"}),
            sections.traffic_section(record),
        ],
        _methods(fit, record.settings["scale"]),
    )


def _methods(fit: FittedPCA, scaled: bool) -> str:
    solvers = {
        "covariance": "from the pooled covariance matrix",
        "krylov": "by a block Krylov method",
        "projected": "by projected gradient steps with drift correction",
    }
    return (
        f"Principal components of {counted(len(fit.schema.names), 'column')} were found "
        f"{solvers[fit.solver]}, keeping the first {len(fit.components):,}. Each column was "
        "centred on its pooled mean, and "
        f"{'divided by its pooled standard deviation' if scaled else 'not scaled'}."
    )


def _dominant_column(fit: FittedPCA) -> str | None:
    variances = np.array([column.scale for column in fit.schema.columns]) ** 2
    dominant = len(variances) > 2 and variances.max() > 0.7 * variances.sum()
    return fit.schema.names[variances.argmax()] if dominant else None


def _scree(fit: FittedPCA) -> Plot:
    shares, kept = 100 * fit.shares[:_MAX_SCREE], len(fit.components)
    numbers = np.arange(1, len(shares) + 1)

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        axes.bar(numbers[:kept], shares[:kept], label="kept")
        if len(shares) > kept:
            axes.bar(numbers[kept:], shares[kept:], color="#bbbbbb", label="left out")
        axes.plot(numbers, shares.cumsum(), "C1.-", label="together")
        axes.set(xlabel="component", ylabel="% of the variance", ylim=(0, None))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        figure.legend(loc="outside right upper")

    return Plot("Scree plot: each component's share of the variance.", draw, (7.5, 3.0))


def _loadings(fit: FittedPCA) -> list[Block]:
    components, names = fit.components[:_MAX_COMPONENTS], fit.schema.names
    shown = np.sort(np.argsort(-abs(components).max(axis=0), kind="stable")[:_MAX_COLUMNS])
    labels = [f"pc{j + 1}" for j in range(len(components))]

    def draw(figure: Any) -> None:
        panels = figure.subplots(1, len(components), sharex=True, sharey=True, squeeze=False)[0]
        for axes, label, loadings in zip(panels, labels, components[:, shown], strict=True):
            axes.barh(range(len(shown)), loadings, color=np.where(loadings < 0, "C1", "C0"))
            axes.set_title(label)
        panels[0].set_yticks(range(len(shown)), [plot_label(names[i]) for i in shown])
        panels[0].invert_yaxis()

    caption = "The weight of each column in the leading components."
    if len(shown) < len(names):
        caption += f" These are the {len(shown)} columns, of {len(names):,}, that weigh most."
    return [
        Plot(caption, draw, (7.5, 1.0 + 0.22 * len(shown))),
        Table(("Column", *labels), [(names[i], *components[:, i]) for i in shown]),
    ]
