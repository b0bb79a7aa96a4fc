"""`fedspan report --out`: each file is opened again by a reader of its format."""

import csv
import re
import shutil
import subprocess
import xml.etree.ElementTree as ET

import docx
import numpy as np
import openpyxl
import pandas as pd
import pytest

import fedspan
from fedspan.core.errors import SettingError
from fedspan.report.blocks import Page, Plot, Section, Table
from fedspan.report.export import FORMATS, write_page

AWKWARD = ["=1+1", "@SUM(A1)", "-2+3", "[a] & 5% $x_1 #2", r"\input{secret}", "β ≥ 2 \x07<b>"]


def line(label):
    return lambda figure: figure.subplots().set(xlabel=label)


PAGE = Page(
    "A study",
    "It worked.",
    [Table(["=name", "value"], [[text, -0.1 / 3] for text in AWKWARD])],
    [
        Section("Traffic", [Table(["bytes"], [[7]]), Plot("Rounds.", line("r"))], technical=True),
        Section("Effects", [Plot("First.", line("dose")), Plot("Second.", line("age"))]),
        Section("Sites", [Table(["site", "effect"], [["a", "-0.5 (-0.9 to 0.1)"], ["b", None]])]),
    ],
    methods="We fitted it.",
)


def csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_csv_holds_one_table_with_whole_numbers_and_no_formula(tmp_path):
    _, left_out = write_page(PAGE, tmp_path / "t.csv")
    header, *rows = csv_rows(tmp_path / "t.csv")
    assert [str(item) for item in left_out] == ["Table 2. Sites"]
    assert header == ["'=name", "value"]
    assert [row[0] for row in rows[:5]] == ["'=1+1", "'@SUM(A1)", "'-2+3", *AWKWARD[3:5]]
    assert {float(row[1]) for row in rows} == {-0.1 / 3}
    for name in ("2", "SITES", "sit"):
        write_page(PAGE, tmp_path / "s.csv", tables=[name])
        assert csv_rows(tmp_path / "s.csv")[1:] == [["a", "-0.5 (-0.9 to 0.1)"], ["b", ""]]


def test_a_workbook_has_a_sheet_for_each_table_and_no_formula(tmp_path):
    write_page(PAGE, tmp_path / "t.XLSX")
    book = openpyxl.load_workbook(tmp_path / "t.XLSX")
    assert book.sheetnames == ["Table 1", "Table 2", "About"]
    names, values = book["Table 1"].columns
    assert [cell.value for cell in names[:6]] == ["=name", *AWKWARD[:5]]
    assert {cell.data_type for cell in names} == {"s"}
    assert values[1].value == pytest.approx(-0.1 / 3, rel=1e-15)
    assert ("Methods", "We fitted it.") in book["About"].values


def test_word_holds_the_findings_and_the_methods(tmp_path):
    write_page(PAGE, tmp_path / "p.docx")
    document = docx.Document(tmp_path / "p.docx")
    texts = [paragraph.text for paragraph in document.paragraphs if paragraph.text]
    assert texts == [
        *("A study", "It worked.", "Table 1. A study"),
        *("Figure 1. First.", "Figure 2. Second."),
        *("Table 2. Sites", "Methods", "We fitted it."),
    ]
    assert [row.cells[0].text for row in document.tables[0].rows][1:6] == AWKWARD[:5]
    assert len(document.inline_shapes) == 2

    write_page(PAGE, tmp_path / "p.docx", tables=["traffic"])
    (table,) = docx.Document(tmp_path / "p.docx").tables
    assert table.cell(1, 0).text == "7"


def test_latex_is_escaped(tmp_path):
    long = Table(["n", "x" * 90], [[n, "a--b"] for n in range(100)])
    write_page(Page("100% & more", "", [*PAGE.lead, long], []), tmp_path / "t.tex")
    text = (tmp_path / "t.tex").read_text()
    assert r"{}[a] \& 5\% \$x\_1 \#2 & $-$0.03333 \\" in text
    assert r"\input" not in text and r"\caption{100\% \& more}" in text
    assert r"\begin{longtable}{rl}" in text and "a-{}-b" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_latex_compiles(tmp_path):
    tables = [Table(["n", "x" * width], [[1, "χ²"]] * rows) for rows, width in [(50, 5), (2, 90)]]
    write_page(Page("50% & more", "", [*PAGE.lead, *tables], []), tmp_path / "t.tex")
    packages = "".join(re.findall(r"\\usepackage\S*}", (tmp_path / "t.tex").read_text()))
    body = r"\begin{document}\input{t}\end{document}"
    (tmp_path / "main.tex").write_text(r"\documentclass{article}" + packages + body)
    command = ["pdflatex", "-halt-on-error", "-draftmode", "main"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout.decode(errors="replace")


def test_figures_are_what_their_names_say(tmp_path):
    write_page(PAGE, tmp_path / "f.svg", figures=["second"])
    assert "age" in [text.strip() for text in ET.parse(tmp_path / "f.svg").getroot().itertext()]
    write_page(PAGE, tmp_path / "f.png")
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")
    write_page(PAGE, tmp_path / "f.pdf")
    assert re.search(rb"^%PDF.*/Count 2\b", (tmp_path / "f.pdf").read_bytes(), re.DOTALL)


@pytest.mark.parametrize(
    ("name", "choice", "words"),
    [
        ("t.txt", {}, "cannot tell what to write"),
        ("t.xls", {}, "cannot tell what to write"),
        ("t.csv", {"tables": ["9"]}, r"no table '9': choose from 1 \(A study\); 2 \(Sites\)"),
        ("t.csv", {"tables": ["s"]}, "names several tables"),
        ("t.csv", {"tables": [1, 2]}, "holds one: for several, use .xlsx"),
        ("t.csv", {"figures": [1]}, "--figure does not apply"),
        ("t.html", {"tables": [1]}, "--table does not apply"),
    ],
)
def test_a_request_that_cannot_be_met_writes_nothing(tmp_path, name, choice, words):
    with pytest.raises(SettingError, match=words):
        write_page(PAGE, tmp_path / name, **choice)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", sorted(FORMATS.keys() - {".htm"}))
def test_only_an_empty_file_or_an_earlier_export_is_replaced(tmp_path, suffix):
    page = Page("A study", "", [*PAGE.lead, Plot("Small.", lambda figure: None, (1, 1))], [])
    path = tmp_path / f"mine{suffix}"
    path.write_text("months of work\n")
    with pytest.raises(SettingError, match="--overwrite"):
        write_page(page, path)
    assert path.read_text() == "months of work\n"
    write_page(page, path, overwrite=True)
    write_page(page, path)
    path.write_text("")
    write_page(page, path)
    assert path.stat().st_size


def test_an_export_that_was_edited_is_kept(tmp_path):
    page = Page("A study", "", PAGE.lead, [])
    word, book, latex = (tmp_path / name for name in ("p.docx", "p.xlsx", "p.tex"))
    for path in (word, book, latex):
        write_page(page, path)
    docx.Document(word).save(word)
    openpyxl.load_workbook(book).save(book)
    latex.write_text(latex.read_text().replace("A study", "My study"))
    for path in (word, book, latex):
        with pytest.raises(SettingError, match="--overwrite"):
            write_page(page, path)


def test_a_regressions_csv_is_its_coefficient_table(cli, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.normal(size=200), "arm": rng.choice(["a", "b"], 200)})
    model = fedspan.FederatedGLM(family="binomial").fit(
        X, rng.random(200) < 0.4, sites=[1, 2] * 100
    )
    model.save(run := tmp_path / "run")
    assert cli("report", run, "--out", tmp_path / "t.csv").code == 0
    written = pd.read_csv(tmp_path / "t.csv", index_col="term")
    pd.testing.assert_frame_equal(written, model.coef_table(), rtol=1e-13)
    assert "Table 1. Odds ratios for y" in cli("report", run, "--list").out
    assert not (run / "report.html").exists()
