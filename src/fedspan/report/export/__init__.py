"""A page as the file that its name asks for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedspan.core.errors import SettingError
from fedspan.core.storage import check_replaceable, write_atomically
from fedspan.report.blocks import Page, Plot, Table
from fedspan.report.export.contents import Item, chosen

#: What each format can be given a choice of.
FORMATS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((".html", ".htm"), ()),
    ".docx": (Table, Plot),
    **dict.fromkeys((".csv", ".xlsx", ".tex"), (Table,)),
    **dict.fromkeys((".svg", ".pdf", ".png"), (Plot,)),
}
_HOLD_ONE = {".csv": ".xlsx", ".svg": ".pdf", ".png": ".pdf"}


def check_format(path: Path) -> str:
    """The path's suffix, if it names a format."""
    if path.is_dir():
        raise SettingError(f"{path} is a folder: give --out a file, such as {path / 'paper.docx'}")
    if (suffix := path.suffix.lower()) not in FORMATS:
        raise SettingError(
            f"cannot tell what to write from the name {path.name!r}: end it in .html or .docx for "
            "the report, .csv, .xlsx or .tex for tables, or .svg, .pdf or .png for figures"
        )
    return suffix


def write_page(
    page: Page,
    path: Path,
    tables: Sequence[int | str] = (),
    figures: Sequence[int | str] = (),
    overwrite: bool = False,
) -> tuple[list[Item[Any]], list[Item[Any]]]:
    """Write a page to a file. Returns the items written, and those that it had no room for."""
    from fedspan.report.export.marks import is_earlier_export, marked

    suffix = check_format(path)
    items: list[Item[Any]] = []
    for kind, option, wanted in ((Table, "--table", tables), (Plot, "--figure", figures)):
        if wanted and kind not in FORMATS[suffix]:
            raise SettingError(f"{option} does not apply to a {suffix} file")
        if wanted or FORMATS[suffix] == (kind,):
            items += chosen(page, kind, wanted)
    left_out: list[Item[Any]] = []
    if suffix in _HOLD_ONE and len(items) > 1:
        if tables or figures:
            raise SettingError(f"a {suffix} file holds one: for several, use {_HOLD_ONE[suffix]}")
        items, left_out = items[:1], items[1:]
    content = marked(_content(page, suffix, items), suffix)
    check_replaceable(path, overwrite, lambda old: is_earlier_export(old, content))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return items, left_out


def _content(page: Page, suffix: str, items: Sequence[Item[Any]]) -> bytes:
    # Each format's library is imported only when it is asked for.
    match suffix:
        case ".csv":
            from fedspan.report.export.sheets import as_csv

            return as_csv(items[0].block)
        case ".xlsx":
            from fedspan.report.export.sheets import as_workbook

            return as_workbook(page, items)
        case ".tex":
            from fedspan.report.export.latex import as_latex

            return as_latex(items)
        case ".docx":
            from fedspan.report.export.word import as_document

            return as_document(page, items)
        case ".html" | ".htm":
            from fedspan.report.html import as_html

            return as_html(page)
    from fedspan.report.plots import render

    return render([item.block for item in items], suffix[1:], dpi=300)
