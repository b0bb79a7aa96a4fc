"""`fedspan report`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from fedspan.cli import options
from fedspan.cli.output import notify, print_blocks, print_json, print_result
from fedspan.core.errors import SettingError


def command(
    run: Annotated[Path, typer.Argument(help="A run folder, or the folder of a plan.")],
    out: Annotated[
        Path | None,
        typer.Option(
            help="The file to write: .html or .docx for the report; .csv, .xlsx or .tex for "
            "tables; .svg, .pdf or .png for figures. By default report.html in the run."
        ),
    ] = None,
    table: Annotated[
        list[str] | None,
        typer.Option(help="Write this table, by number or words of its caption. Repeatable."),
    ] = None,
    figure: Annotated[
        list[str] | None,
        typer.Option(help="Write this figure, by number or words of its caption. Repeatable."),
    ] = None,
    plan: Annotated[
        Path | None,
        typer.Option(help="Take the list of tables and figures from this file, not the study's."),
    ] = None,
    listing: Annotated[
        bool, typer.Option("--list", help="List the tables and figures, and write nothing.")
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a run's report, tables or figures, and print its summary."""
    from fedspan.core.runfolder import REPORT
    from fedspan.core.storage import naming_damage
    from fedspan.report.blocks import Plot, Table
    from fedspan.report.export import write_page
    from fedspan.report.export.contents import Item, numbered
    from fedspan.study import report as pages
    from fedspan.study.contents import read_contents

    if listing and (out or table or figure):
        raise SettingError("--list writes nothing, so it takes no --out, --table or --figure")
    study, only = pages.read_whole(run)
    if plan:
        if study.single or only:
            raise SettingError("--plan is for the folder of a whole plan of [[analysis]] tables")
        contents = read_contents(plan, study.models)
        study = replace(study, details=study.details | {"contents": contents})
    with naming_damage(run):
        page, path = pages.page(study, only), out or run / REPORT
    if listing:
        items: list[Item[Any]] = [*numbered(page, Table), *numbered(page, Plot)]
        return print_result(as_json, {i.label: i.caption for i in items}, *map(str, items))
    written, left_out = write_page(page, path, table or (), figure or (), overwrite or not out)
    if left_out:
        option = written[0].label.split()[0].lower()
        notify(
            f"{path} holds only the first of {1 + len(left_out)} {option}s: choose another with "
            f"--{option}, and see them all with --list."
        )
    if as_json:
        return print_json(pages.summary(study, run, only) | {"report": str(path)})
    if path.suffix.lower() not in (".html", ".htm"):
        # A paper does not print them, but whoever writes it must know.
        blocks = [*page.lead, *(block for section in page.sections for block in section.blocks)]
        for text in dict.fromkeys(block for block in blocks if isinstance(block, str)):
            if text.startswith(("Warning: ", "Check the data")):
                notify(text)
        return print_blocks(*map(str, written), f"Written to {path}")
    return print_blocks(page.verdict, *page.lead, f"Report: {path}")
