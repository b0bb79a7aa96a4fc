"""`fedspan check`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedspan.cli import options
from fedspan.cli.flags import grouped
from fedspan.cli.output import MAX_TERMINAL_ROWS, print_blocks, print_json
from fedspan.core.errors import listed
from fedspan.report.blocks import Block, Table, counted

if TYPE_CHECKING:
    from fedspan.data.codebook.listing import FileDepartures


@grouped()
def command(
    data: Annotated[list[Path], typer.Argument(help="The tables to check.")],
    codebook: Annotated[Path, typer.Option(help=options.CODEBOOK_HELP)],
    reading: options.Reading,
    mapping: options.Mapping = None,
    site: options.Site = None,
    site_name: options.SiteName = None,
    as_json: options.AsJson = False,
) -> None:
    """List the cells that depart from a codebook, by row. Nothing is sent or written.

    It exits with 1 if there are any.
    """
    from fedspan.data.codebook.listing import list_departures
    from fedspan.data.sites import Sites

    names = None if site_name is None else [site_name]
    source = Sites(data, site, names=names, codebook=codebook, mapping=mapping, **reading.given())
    listings = list_departures(source)
    if as_json:
        print_json({"files": [vars(listing) for listing in listings]})
    else:
        print_blocks(*(block for listing in listings for block in _blocks(listing)))
    raise typer.Exit(any(listing.departures or not listing.columns_fit for listing in listings))


def _blocks(listing: "FileDepartures") -> list[Block]:
    cells = [(d["row"], d["column"], d["value"], d["problem"]) for d in listing.departures]
    verdict = f"{counted(len(cells), 'cell')} of its" if cells else "no cell of its"
    verb = "depart" if len(cells) > 1 else "departs"
    rows = counted(listing.rows, "row")
    blocks: list[Block] = [f"{listing.file}: {verdict} {rows} {verb} from the codebook."]
    if listing.absent:
        blocks.append(f"It lacks these fields of the codebook: {listed(listing.absent, 50)}.")
    if listing.undeclared:
        blocks.append(f"Not in the codebook, and not checked: {listed(listing.undeclared, 50)}.")
    if not (listing.columns_fit or listing.absent):
        blocks.append("Its columns are not as the codebook's fieldsMatch asks.")
    if listing.unchecked:
        blocks.append(f"These settings cannot be checked: {'; '.join(listing.unchecked)}.")
    if cells:
        kinds = Counter((column, problem) for _, column, _, problem in cells)
        blocks.append(Table(("Column", "Problem", "Rows"), [(*k, n) for k, n in kinds.items()]))
        shown = [(str(row), *rest) for row, *rest in cells[:MAX_TERMINAL_ROWS]]
        blocks.append(Table(("Row", "Column", "Value", "Problem"), shown, right=("Row",)))
        if len(cells) > len(shown):
            blocks.append(f"--json lists the other {len(cells) - len(shown):,} too.")
    return blocks
