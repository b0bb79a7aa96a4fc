"""`fedspan reproduce`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from fedspan.cli import options
from fedspan.cli.flags import split_names
from fedspan.cli.output import notify, print_result
from fedspan.core.checks import check_choice
from fedspan.core.errors import SettingError
from fedspan.report.blocks import Plot, Table


def command(
    name: Annotated[str | None, typer.Argument(help="Leave it out to list them.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for NAME.png and NAME.csv.")] = Path(
        "reproduced"
    ),
    data: Annotated[Path | None, typer.Option(help="The folder that holds the data sets.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A small version, in seconds.")] = False,
    seed: options.Seed = 0,
    seeds: Annotated[int | None, typer.Option(min=1, help="How many seeds to repeat.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Run just these methods or settings (comma-separated).")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Rerun an experiment from the papers. Run it again to resume."""
    from fedspan.core.storage import locked, write_atomically
    from fedspan.data.tables import write_table
    from fedspan.experiments.reproduction import Setup, catalogue
    from fedspan.report.plots import render

    known = catalogue()
    if name is None:
        about = {name: reproduction.about for name, reproduction in known.items()}
        return print_result(as_json, about, Table(("Name", "Experiment"), list(about.items())))
    check_choice("the experiment", name, known)
    reproduction, stem = known[name], f"{name}-quick" if quick else name
    for option, value in {"seeds": seeds, "only": only}.items():
        if value and option not in reproduction.takes:
            raise SettingError(f"the experiment {name} takes no --{option}")
    work = out / f".{stem}-unfinished"
    parts = tuple(split_names(only))
    with locked(work):
        results = reproduction.run(Setup(quick, data, seed, work, seeds, parts, notify))
        files = {"table": out / f"{stem}.csv", "figure": out / f"{stem}.png"}
        write_table(results, files["table"])
        plot = Plot(name, lambda figure: reproduction.draw(figure, results), reproduction.size)
        write_atomically(files["figure"], render([plot], "png"))
    shutil.rmtree(work)
    written = {part: str(path) for part, path in files.items()}
    return print_result(as_json, written, f"Wrote {files['figure']} and {files['table']}.")
