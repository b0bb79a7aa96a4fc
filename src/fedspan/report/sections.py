"""Sections that every kind of run has."""

from collections.abc import Mapping
from typing import Any

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.report.blocks import Block, Plot, Section, Table, counted, format_bytes

MAX_LISTED_ARRAYS = 8
_PLAIN = (
    "No row was sent. These sums are not secure, and there is no differential privacy: a "
    "coordinator of real sites sees each site's own term, which can reveal that site's model and, "
    "for a site with very few rows, the rows themselves."
)
_SECURE = (
    "No row was sent. Each site masked its terms, so the coordinator learned only their totals, "
    "and of values by site only those that the plan lists. The sizes are those before masking. "
    "There is no differential privacy."
)


def data_sentence(record: RunRecord) -> str:
    dropped = record.training["dropped"]
    text = f"Used {counted(record.n_rows, 'row')} from {counted(record.n_sites, 'site')}."
    if dropped:
        reasons = (f"{counted(count, 'row')} for {why}" for why, count in dropped.items())
        text += f" Dropped {', '.join(reasons)}."
    if silent := record.training["traffic"].get("silent"):
        absences = (
            f"{site!r} in {counted(len(rounds), 'round')}" for site, rounds in silent.items()
        )
        text += f" Went on without an answer from {', '.join(absences)}."
    return text


def traffic_sentence(record: RunRecord) -> str:
    traffic = record.training["traffic"]
    return (
        f"In {counted(traffic['exchanges'], 'exchange')} the sites together sent "
        f"{format_bytes(traffic['bytes_up'])} and received {format_bytes(traffic['bytes_down'])}."
    )


def convergence_section(record: RunRecord, curves: Mapping[str, str]) -> Section:
    """A panel for each entry of the history in `curves`, which gives its label."""
    training = record.training
    history = training["history"]
    shown = {key: label for key, label in curves.items() if any(key in line for line in history)}

    def draw(figure: Any) -> None:
        panels = figure.subplots(1, len(shown), squeeze=False)[0]
        for axes, (key, label) in zip(panels, shown.items(), strict=True):
            rounds, values = zip(*((x["round"], x[key]) for x in history if key in x), strict=True)
            axes.plot(rounds, values, marker="." if len(rounds) <= 40 else None)
            axes.set(xlabel="round", ylabel=label)
            axes.locator_params(axis="x", integer=True)
            if max(values) > 20 * min(values) >= 0:
                axes.set_yscale("log", nonpositive="mask")

    outcome = "Converged" if training["converged"] else "Did not converge"
    blocks: list[Block] = [f"{outcome}: {training['reason']}."]
    if shown and len(history) > 1:
        blocks.append(Plot("Progress by round.", draw, (7.5, 3.0)))
    return Section("Convergence", blocks, technical=True)


def traffic_section(record: RunRecord) -> Section:
    steps = record.training["traffic"]["steps"]
    rows = [
        (step["about"] or name, _sent(step), step["exchanges"], format_bytes(step["bytes_up"]))
        for name, step in steps.items()
    ]
    notes = [(site, n) for site, own in record.training.get("notes", {}).items() for n in own]
    return Section(
        "What left the sites",
        [
            traffic_sentence(record),
            Table(("What", "Names and shapes", "Exchanges", "Sent"), rows, right=("Sent",)),
            _SECURE if record.training.get("secure") else _PLAIN,
            *([Table(("Site", "Noted at the site"), notes)] if notes else []),
        ],
        technical=True,
    )


def _sent(step: Json) -> str:
    def shape(value: Json) -> str:
        return value if isinstance(value, str) else "×".join(map(str, value)) or "1"

    # Of arrays named "candidate/part", the largest of each part stands for all.
    parts: dict[str, Json] = {}
    for name, value in step["sent"].items():
        part = name.rpartition("/")[2] if len(step["sent"]) > MAX_LISTED_ARRAYS else name
        parts[part] = max(value, parts.get(part, value))
    listed = [f"{name} ({shape(value)})" for name, value in parts.items()][:MAX_LISTED_ARRAYS]
    more = len(step["sent"]) - len(listed)
    return ", ".join(listed) + (f", and {more:,} more" if more else "")
