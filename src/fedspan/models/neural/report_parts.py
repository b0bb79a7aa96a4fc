"""What the pages of one neural model and of a comparison both show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.models.neural.result import Headline
from fedspan.report.blocks import PALETTE, Plot, Section, counted, format_cell, plot_label
from fedspan.report.sections import data_sentence

History = Sequence[Mapping[str, float]]


def format_score(value: float | None, metric: Headline) -> str:
    return f"{value:.1%}" if metric.name == "accuracy" and value is not None else format_cell(value)


def rows_sentence(record: RunRecord, held_out: int) -> str:
    tested = f" Of the rows used, {held_out:,} were held out for testing." if held_out else ""
    return data_sentence(record) + tested


def curves(runs: Mapping[str, Sequence[History]], metric: Headline) -> Plot:
    """The score and loss by round. `runs` has each method's histories, one a seed."""
    panels = {
        f"test_{metric.name}": f"mean test {plot_label(metric.words)}",
        "train_loss": "training loss",
    }
    lines = [line for histories in runs.values() for history in histories for line in history]
    shown = [key for key in panels if any(key in line for line in lines)] or ["train_loss"]

    def draw(figure: Any) -> None:
        for axes, key in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
            for number, (label, histories) in enumerate(runs.items()):
                _draw_curve(axes, histories, key, number, plot_label(label))
            axes.set(xlabel="round", ylabel=panels[key])
            axes.locator_params(axis="x", integer=True)
            if key == "test_accuracy":
                axes.yaxis.set_major_formatter(_percent)
        if len(runs) > 1:
            figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")

    several = any(len(histories) > 1 for histories in runs.values())
    bands = " Lines are means over the seeds, and bands their range." if several else ""
    return Plot(f"Progress by round.{bands}", draw, (8.0, 3.4))


def spread(scores: Mapping[str, Sequence[float]], metric: Headline) -> Plot:
    def draw(figure: Any) -> None:
        axes, rng = figure.subplots(), np.random.default_rng(0)
        for number, values in enumerate(scores.values()):
            dots = np.sort(values)[:: -(-len(values) // 1000)]
            heights = number + rng.uniform(-0.25, 0.25, len(dots))
            axes.scatter(dots, heights, 10, _colour(number), alpha=0.5, linewidths=0)
            quartiles = np.percentile(values, [25, 50, 75])
            axes.plot(quartiles, [number] * 3, "k|-", markersize=12)
        axes.set_yticks(range(len(scores)), map(plot_label, scores))
        axes.set(xlabel=f"a site's test {plot_label(metric.words)}", ylim=(len(scores) - 0.4, -0.6))
        if metric.name == "accuracy":
            axes.xaxis.set_major_formatter(_percent)

    caption = "Each dot is a site under its final model. The marks are the quartiles."
    return Plot(caption, draw, (7.5, 1.2 + 0.45 * len(scores)))


def partition_section(partition: Json) -> Section:
    counts, classes = np.array(partition["counts"]), partition["classes"]
    # Sites with the same commonest classes stand together, so that a pattern can be seen.
    ranked = np.argsort(-counts, axis=1, kind="stable")
    counts = counts[np.lexsort(ranked[:, :2].T[::-1])]

    def draw(figure: Any) -> None:
        sizes, grid = figure.subplots(2, 1, sharex=True, height_ratios=(1, 3))
        sizes.bar(range(len(counts)), counts.sum(axis=1), width=1)
        sizes.set(ylabel="rows")
        shares = (counts / counts.sum(axis=1, keepdims=True)).T
        image = grid.imshow(shares, "Blues", aspect="auto", interpolation="nearest", vmin=0)
        grid.set(xlabel="site", ylabel="class", xticks=[])
        grid.grid(False)
        if len(classes) <= 20:
            grid.set_yticks(range(len(classes)), [plot_label(name, 14) for name in classes])
        figure.colorbar(image, label="share of the site's rows")

    least, median, most = partition["sizes"]
    rows = f"{least:,} to {most:,} training rows; the median is {median:,}"
    if least == most:
        rows = f"{counted(most, 'training row')} each"
    some = f", for {len(counts)} of the sites" if len(counts) < partition["sites"] else ""
    return Section(
        "The partition",
        [
            f"{partition['rule']} made {counted(partition['sites'], 'site')} with {rows}.",
            Plot(f"Training rows by site and class{some}.", draw, (7.5, 4.0)),
        ],
    )


def _draw_curve(axes: Any, histories: Sequence[History], key: str, number: int, label: str) -> None:
    by_round: dict[float, list[float]] = {}
    for line in (line for history in histories for line in history if key in line):
        by_round.setdefault(line["round"], []).append(line[key])
    rounds = sorted(by_round)
    low, mean, high = ([f(by_round[r]) for r in rounds] for f in (np.min, np.mean, np.max))
    style = "-" if number < len(PALETTE) else "--"
    marker = "." if len(rounds) <= 5 else None
    axes.plot(rounds, mean, style, color=_colour(number), marker=marker, label=label)
    axes.fill_between(rounds, low, high, color=_colour(number), alpha=0.15, linewidth=0)


def _percent(share: float, position: int) -> str:
    return f"{100 * share:.4g}%"


def _colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]
