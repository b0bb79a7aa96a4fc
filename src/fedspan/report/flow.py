"""The flow diagram: everyone in the files, those left out, those analysed, and their groups."""

import textwrap
from collections.abc import Mapping
from typing import Any

from fedspan.core.runfolder import RunRecord
from fedspan.report.blocks import Plot, counted, plot_label
from fedspan.report.methods import reason_in_words
from fedspan.report.rows import pooled_reasons
from fedspan.report.titles import Titles

#: More reasons are left to the report's table of rows, and more groups are not drawn.
MAX_REASONS, MAX_GROUPS = 12, 6
#: In inches: the figure's width, a line of text, and the room for an arrow.
_WIDTH, _LINE, _ARROW = 7.5, 0.18, 0.4


def flow_diagram(record: RunRecord, groups: Mapping[str, int], people: int = 0) -> Plot:
    """`people` is their number, if each has several rows. No count is got by subtraction."""
    titles, unit = Titles.of(record), " rows" if people else ""
    reasons = sorted(pooled_reasons(record).items())
    lost = sum(count for _, count in reasons)
    held = [f"At {counted(record.n_sites, 'site')}", f"n = {record.n_rows + lost:,}{unit}"]
    used = ["Analysed", f"n = {record.n_rows:,}{unit}" + f" of {people:,} people" * bool(people)]
    out = [f"Left out: n = {lost:,}{unit}"] if reasons else []
    for why, count in reasons[:MAX_REASONS]:
        out += textwrap.wrap(f"{reason_in_words(why, titles.name)}: {count:,}", 42, max_lines=3)
    out += [f"and {len(reasons) - MAX_REASONS} other reasons"] * (len(reasons) > MAX_REASONS)
    arms = [
        [*textwrap.wrap(name, 72 // len(groups), max_lines=3), f"n = {count:,}{unit}"]
        for name, count in (groups.items() if len(groups) <= MAX_GROUPS else ())
    ]
    used_top = 0.1 + _height(held) + _height(out) + _ARROW
    arms_top = used_top + _height(used) + 1.5 * _ARROW
    height = 0.1 + (arms_top + max(map(_height, arms)) if arms else used_top + _height(used))

    def draw(figure: Any) -> None:
        axes, middle = figure.add_axes((0, 0, 1, 1)), _WIDTH / 2
        figure.set_layout_engine("none")
        axes.set(xlim=(0, _WIDTH), ylim=(height, 0))
        axes.set_axis_off()
        _box(axes, held, middle, 0.1, 2.6)
        _arrow(axes, (middle, 0.1 + _height(held)), (middle, used_top))
        if out:
            top = 0.1 + _height(held) + _ARROW / 2
            _box(axes, out, middle + 2.05, top, 3.2)
            _arrow(axes, (middle, top + _height(out) / 2), (middle + 0.45, top + _height(out) / 2))
        _box(axes, used, middle, used_top, 2.6)
        for number, lines in enumerate(arms):
            step, fork = min(3.0, _WIDTH / len(arms)), arms_top - 0.75 * _ARROW
            centre = middle + step * (number - (len(arms) - 1) / 2)
            path = [middle, middle, centre], [used_top + _height(used), fork, fork]
            axes.plot(*path, color="black", linewidth=0.8)
            _arrow(axes, (centre, fork), (centre, arms_top))
            _box(axes, lines, centre, arms_top, step - 0.15)

    return Plot("Flow diagram of those who took part.", draw, (_WIDTH, height))


def _height(lines: list[str]) -> float:
    return _LINE * (len(lines) + 1) if lines else 0


def _box(axes: Any, lines: list[str], centre: float, top: float, width: float) -> None:
    axes.bar(centre, _height(lines), width, top, fill=False, edgecolor="black", linewidth=0.8)
    text = "\n".join(plot_label(line, 60) for line in lines)
    axes.text(centre, top + _height(lines) / 2, text, ha="center", va="center", size=9.5)


def _arrow(axes: Any, start: tuple[float, float], end: tuple[float, float]) -> None:
    style = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.8, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style)
