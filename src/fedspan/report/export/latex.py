"""Tables to `\\input` into a LaTeX document."""

import re
from collections.abc import Sequence

from pylatexenc.latexencode import unicode_to_latex

from fedspan.report.blocks import Table, format_cell
from fedspan.report.export.contents import Item

#: A longer table may run over pages.
MAX_FLOAT_ROWS = 40
#: The characters that fit across a page in a small font. A wider table is scaled down.
LINE_CHARACTERS = 75


def as_latex(tables: Sequence[Item[Table]]) -> bytes:
    preamble = r"% Needs \usepackage{booktabs,graphicx,longtable} and \usepackage[T1]{fontenc}."
    return "\n\n".join([preamble, *map(_table, tables)]).encode() + b"\n"


def _table(item: Item[Table]) -> str:
    table = item.block
    grid = [list(map(format_cell, row)) for row in (table.columns, *table.rows)]
    sides = "".join("r" if table.is_right_aligned(j) else "l" for j in range(len(table.columns)))
    header, *rows = (" & ".join(map(_escaped, row)) + r" \\" for row in grid)
    if 0 < table.footer < len(rows):
        rows.insert(-table.footer, r"\midrule")
    caption, head = rf"\caption{{{_escaped(item.caption)}}}", [r"\toprule", header, r"\midrule"]
    notes = [rf"\par\smallskip{{\footnotesize\raggedright {_escaped(' '.join(table.notes))}\par}}"]
    notes = notes if table.notes else []
    if len(rows) > MAX_FLOAT_ROWS:
        start = [rf"\begin{{longtable}}{{{sides}}}", caption + r" \\", *head, r"\endfirsthead"]
        lines = [*start, *head, r"\endhead", *rows, r"\bottomrule", r"\end{longtable}"]
        return "\n".join([r"{\footnotesize", *lines, *notes, "}"])
    lines = [rf"\begin{{tabular}}{{{sides}}}", *head, *rows, r"\bottomrule", r"\end{tabular}"]
    if sum(2 + max(map(len, column)) for column in zip(*grid, strict=True)) > LINE_CHARACTERS:
        lines = [r"\resizebox{\linewidth}{!}{%", *lines[:-1], lines[-1] + "}"]
    start = [r"\begin{table}[htbp]", r"\centering\small", caption]
    return "\n".join([*start, *lines, *notes, r"\end{table}"])


def _escaped(text: str) -> str:
    plain: str = unicode_to_latex(format_cell(text), unknown_char_warning=False)
    plain = re.sub(r"-(?=-)", "-{}", plain)  # or two hyphens become a dash
    plain = re.sub(r"(?<![^ (])-(?=\d)", "$-$", plain)
    indent = r"\quad " if text.startswith(" ") else ""
    # After the end of a row, a bracket or a star would be read as its option.
    return indent + re.sub(r"^\s*(?=[\[*])", "{}", plain).strip()
