"""A page as a Word document, with tables in the three rules that journals ask for."""

import io
import re
from collections.abc import Sequence
from typing import Any

import docx
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Cm, Inches, Pt, RGBColor

from fedspan.report.blocks import INDENT, Page, Plot, Section, Table, format_cell, printable
from fedspan.report.export.contents import Item, is_technical, numbered
from fedspan.report.plots import render

#: Word opens no table with more columns, and is slow with more cells.
MAX_COLUMNS, MAX_CELLS = 63, 50_000
#: A table of no more rows is kept on one page.
MAX_UNBROKEN_ROWS = 30
_TEXT_WIDTH, _TEXT_HEIGHT = Cm(16.8), Cm(23)
#: A digit's width as a share of the font's size, and the margins at both sides of a cell.
_CHARACTER_WIDTH, _CELL_MARGINS = 0.6, Pt(11)
#: A column of words may wrap at this many characters, before the font is made smaller.
_WRAPPED = 16
_SMALL = Pt(7.5)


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
    for name, size in {"Title": 16, "Heading 1": 12, "Caption": 10}.items():
        style = document.styles[name]
        # The template's own font and rule would override those set here.
        for element in style.element.xpath(".//w:rFonts | .//w:pBdr"):
            element.getparent().remove(element)
        style.font.color.rgb, style.font.size, style.font.bold = RGBColor(0, 0, 0), Pt(size), True
    document.styles["Caption"].paragraph_format.space_before = Pt(8)
    document.styles["Caption"].paragraph_format.space_after = Pt(4)
    return document


def _add_page(document: Any, page: Page) -> None:
    tables, figures = iter(numbered(page, Table)), iter(numbered(page, Plot))
    document.add_heading(printable(page.title), 0)
    for section in [Section("", [page.verdict, *page.lead]), *page.sections]:
        blocks = [] if section.technical else [b for b in section.blocks if not is_technical(b)]
        # Tables and figures have captions, so only text needs a heading.
        if section.heading and any(isinstance(block, str) for block in blocks):
            document.add_heading(printable(section.heading), 1)
        for block in blocks:
            if isinstance(block, str):
                document.add_paragraph(printable(block))
            else:
                _add_item(document, next(tables) if isinstance(block, Table) else next(figures))
    if page.methods:
        document.add_heading("Methods", 1)
        for paragraph in page.methods.split("\n\n"):
            document.add_paragraph(printable(paragraph))
    document.add_paragraph().add_run(printable(page.provenance)).font.size = Pt(8)


def _add_item(document: Any, item: Item[Any]) -> None:
    if isinstance(item.block, Plot):
        width, height = map(Inches, item.block.size)
        fitted = int(width * min(1, _TEXT_WIDTH / width, _TEXT_HEIGHT / height))
        document.add_picture(io.BytesIO(render([item.block], "png", dpi=300)), width=fitted)
        layout = document.paragraphs[-1].paragraph_format
        layout.keep_with_next, layout.space_after = True, 0
    caption = document.add_paragraph(printable(str(item)), "Caption")
    caption.paragraph_format.keep_with_next = True
    if isinstance(item.block, Table):
        _add_table(document, item)
    notes = document.add_paragraph()
    notes.paragraph_format.space_before, notes.paragraph_format.keep_together = Pt(3), True
    notes.add_run(printable(" ".join(item.block.notes))).font.size = Pt(8)


def _add_table(document: Any, item: Item[Table]) -> None:
    table = item.block
    if len(table.columns) > MAX_COLUMNS or len(table.columns) * len(table.rows) > MAX_CELLS:
        document.add_paragraph(
            f"With {len(table.rows):,} rows and {len(table.columns):,} columns, this table is too "
            "large for Word. Write it as .xlsx or .csv."
        )
        return
    grid = [list(map(format_cell, row)) for row in (table.columns, *table.rows)]
    right = [table.is_right_aligned(position) for position in range(len(table.columns))]
    size, widths = _fit(grid, right)
    if size < _SMALL:
        # Each interval goes below its estimate.
        grid[1:] = [
            [re.sub(r"(?<=[\d%]) (?=[(\[].*( to|,) )", "\n", t) for t in row] for row in grid[1:]
        ]
        size, widths = _fit(grid, right)
    style = _cell_style(document, size)
    # A heading does not break within "(95% CI)" or "(n = 20)".
    grid[0] = [re.sub(r"(?<=\(n) = |(?<=%) (?=CI)", _unbroken, head) for head in grid[0]]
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
            paragraph._p.style = style
            paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if is_right else WD_ALIGN_PARAGRAPH.LEFT
            layout = paragraph.paragraph_format
            layout.keep_with_next = len(grid) <= MAX_UNBROKEN_ROWS
            label = text.lstrip(INDENT)
            layout.left_indent = size * (len(text) - len(label))
            paragraph.add_run(label).bold = number == 0
            if number == 0:
                _rule(cell, ("top", "bottom"))
            elif is_last or number == len(grid) - 1 - table.footer:
                _rule(cell, ("bottom",))


def _unbroken(found: re.Match[str]) -> str:
    return found[0].replace(" ", "\N{NO-BREAK SPACE}")


def _cell_style(document: Any, size: Pt) -> str:
    """The id of a style for cells. Only a style also sets the height of one that is empty."""
    if (name := f"Table text {size.pt:g}") not in document.styles:
        style = document.styles.add_style(name, WD_STYLE_TYPE.PARAGRAPH)
        style.base_style, style.font.size = document.styles["Normal"], size
        layout = style.paragraph_format
        layout.space_before, layout.space_after, layout.line_spacing = Pt(1.5), Pt(1.5), 1
    return str(document.styles[name].style_id)


def _fit(grid: Sequence[Sequence[str]], right: Sequence[bool]) -> tuple[Pt, list[int]]:
    """The largest font in which no figure breaks over lines, and each column's width."""
    least, wanted = [], []
    for (head, *cells), is_figure in zip(zip(*grid, strict=True), right, strict=True):
        # A heading, which is bold, may wrap between words.
        word = max((1.15 * len(word) for word in head.split()), default=0)
        longest = min(45, max(map(len, "\n".join(cells).split("\n"))))
        least.append(max(word, 7, longest if is_figure else min(longest, _WRAPPED)))
        wanted.append(max(least[-1], longest))
    room = max(_TEXT_WIDTH - _CELL_MARGINS * len(least), _TEXT_WIDTH // 4)
    size = max(6, min(9, int(2 * room / Pt(1) / (_CHARACTER_WIDTH * sum(least))) / 2))
    # What room is left goes first to the words that would wrap.
    spare = room / Pt(1) / (_CHARACTER_WIDTH * size) - sum(least)
    share = min(1, max(0, spare) / (sum(wanted) - sum(least) or 1))
    characters = [low + share * (high - low) for low, high in zip(least, wanted, strict=True)]
    return Pt(size), [_CELL_MARGINS + int(room * count / sum(characters)) for count in characters]


def _rule(cell: Any, edges: Sequence[str]) -> None:
    borders = OxmlElement("w:tcBorders")
    for edge in edges:
        borders.append(OxmlElement(f"w:{edge}", {qn("w:val"): "single", qn("w:sz"): "6"}))
    cell._tc.get_or_add_tcPr().append(borders)
