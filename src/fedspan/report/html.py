"""A page as one self-contained HTML file."""

import base64
import warnings
from pathlib import Path

import jinja2

from fedspan.core.storage import write_atomically
from fedspan.report.blocks import Page, Plot, Table, format_cell


def write_html(page: Page, path: Path) -> None:
    with warnings.catch_warnings():
        # Only an export that was asked for speaks of fonts.
        warnings.filterwarnings("ignore", "no installed font")
        write_atomically(path, as_html(page))


def as_html(page: Page) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedspan.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"cell": format_cell, "png": _data_address}
    environment.tests |= {
        "table": lambda block: isinstance(block, Table),
        "plot": lambda block: isinstance(block, Plot),
    }
    text = environment.get_template("report.html.jinja").render(page=page)
    return text.encode(errors="replace")


def _data_address(plot: Plot) -> str:
    from fedspan.report.plots import render  # Matplotlib is slow to import

    return "data:image/png;base64," + base64.b64encode(render([plot], "png")).decode()
