"""A page as a Word document, with tables in the three rules that journals ask for."""

import io
from collections.abc import Sequence
from typing import Any

import docx
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Cm, Inches, Pt, RGBColor

from fedspan.report.blocks import Page, Plot, Section, Table, format_cell, printable
from fedspan.report.export.contents import Item, is_technical, numbered
from fedspan.report.plots import render

#: Word opens no table with more columns, and is slow with more cells.
MAX_COLUMNS, MAX_CELLS = 63, 50_000
#: A table of no more rows is kept on one page.
MAX_UNBROKEN_ROWS = 30
_TEXT_WIDTH, _TEXT_HEIGHT = Cm(16.8), Cm(23)
#: A digit's width as a share of the font's size, and the margins at both sides of a cell.
_CHARACTER_WIDTH, _CELL_MARGINS = 0.6, Pt(11)


def as_document(page: Page, only: Sequence[Item[Any]] = ()) -> bytes:
    """The findings with their text and methods, or `only` these tables and figures."""
    document = _blank(page.title)
    for item in only:
        _add_item(document, item)
    if not only:
        _add_page(document, page)
    document.save(content := io.BytesIO())
    return content.getvalue()


def _blank(title: str) -> Any:
    document = docx.Document()
    properties = document.core_properties
    properties.title, properties.author, properties.comments = printable(title)[:255], "", ""
    paper = document.sections[0]
    paper.page_width, paper.page_height = Cm(21), Cm(29.7)
    paper.left_margin = paper.right_margin = paper.top_margin = paper.bottom_margin = Cm(2)
    document.styles["Normal"].font.name = "Arial"
    document.styles["Normal"].font.size = Pt(10)
    for name in ("Title", "Heading 1", "Caption"):
        document.styles[name].font.color.rgb = RGBColor(0, 0, 0)
    document.styles["Caption"].paragraph_format.space_before = Pt(8)
    return document


def _add_page(document: Any, page: Page) -> None:
    tables, figures = iter(numbered(page, Table)), iter(numbered(page, Plot))
    document.add_heading(printable(page.title), 0)
    for section in [Section("", [page.verdict, *page.lead]), *page.sections]:
        if section.technical:
            continue
        if section.heading:
            document.add_heading(printable(section.heading), 1)
        for block in section.blocks:
            if isinstance(block, str):
                document.add_paragraph(printable(block))
            elif not is_technical(block):
                _add_item(document, next(tables) if isinstance(block, Table) else next(figures))
    if page.methods:
        document.add_heading("Methods", 1)
        for paragraph in page.methods.split("\n\n"):
            document.add_paragraph(printable(paragraph))
    document.add_paragraph().add_run(printable(page.provenance)).font.size = Pt(8)


def _add_item(document: Any, item: Item[Any]) -> None:
    if isinstance(item.block, Table):
        caption = document.add_paragraph(printable(str(item)), "Caption")
        caption.paragraph_format.keep_with_next = True
        _add_table(document, item)
        document.add_paragraph().paragraph_format.space_after = 0
        return
    width, height = map(Inches, item.block.size)
    fitted = int(width * min(1, _TEXT_WIDTH / width, _TEXT_HEIGHT / height))
    document.add_picture(io.BytesIO(render([item.block], "png", dpi=300)), width=fitted)
    document.paragraphs[-1].paragraph_format.keep_with_next = True
    document.add_paragraph(printable(str(item)), "Caption")


def _add_table(document: Any, item: Item[Table]) -> None:
    table = item.block
    if len(table.columns) > MAX_COLUMNS or len(table.columns) * len(table.rows) > MAX_CELLS:
        document.add_paragraph(
            f"With {len(table.rows):,} rows and {len(table.columns):,} columns, this table is too "
            "large for Word. Write it as .xlsx or .csv."
        )
        return
    grid = [list(map(format_cell, row)) for row in (table.columns, *table.rows)]
    size, widths = _fit(grid)
    right = [table.is_right_aligned(position) for position in range(len(widths))]
    drawn = document.add_table(0, len(widths))
    drawn.autofit = False
    for column, width in zip(drawn.columns, widths, strict=True):
        column.width = width
    for number, texts in enumerate(grid):
        row, is_last = drawn.add_row(), number == len(grid) - 1
        row._tr.get_or_add_trPr().append(OxmlElement("w:cantSplit"))
        if number == 0:
            row._tr.trPr.append(OxmlElement("w:tblHeader"))
        for cell, text, is_right in zip(row.cells, texts, right, strict=True):
            paragraph = cell.paragraphs[0]
            paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if is_right else WD_ALIGN_PARAGRAPH.LEFT
            layout = paragraph.paragraph_format
            layout.space_before = layout.space_after = Pt(1.5)
            layout.line_spacing = 1
            layout.keep_with_next = len(grid) <= MAX_UNBROKEN_ROWS and not is_last
            font = paragraph.add_run(text).font
            font.size, font.bold = size, number == 0
            if number == 0 or is_last:
                _rule(cell, ("top", "bottom") if number == 0 else ("bottom",))


def _fit(grid: Sequence[Sequence[str]]) -> tuple[Pt, list[int]]:
    """The largest font in which no figure breaks over lines, and each column's width."""
    # A heading, which is bold, may wrap between words, and so may a long cell.
    characters = [
        min(30, max([*(1.3 * len(word) for word in head.split()), *map(len, cells), 5]))
        for head, *cells in zip(*grid, strict=True)
    ]
    room = max(_TEXT_WIDTH - _CELL_MARGINS * len(characters), _TEXT_WIDTH // 4)
    size = room / Pt(1) / (_CHARACTER_WIDTH * sum(characters))
    widths = [_CELL_MARGINS + int(room * count / sum(characters)) for count in characters]
    return Pt(max(6, min(9, int(2 * size) / 2))), widths


def _rule(cell: Any, edges: Sequence[str]) -> None:
    borders = OxmlElement("w:tcBorders")
    for edge in edges:
        borders.append(OxmlElement(f"w:{edge}", {qn("w:val"): "single", qn("w:sz"): "6"}))
    cell._tc.get_or_add_tcPr().append(borders)
