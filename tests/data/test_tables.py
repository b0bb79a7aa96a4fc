import gzip
import io
import warnings
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedspan import FedspanWarning
from fedspan.core.errors import DataError, SettingError
from fedspan.data import cells, unpacking
from fedspan.data.reading import number_column
from fedspan.data.tables import Dialect, layout, read_table, table_name, write_table
from tests.data.support import clinics, seeded, table_of

pytestmark = pytest.mark.filterwarnings("error::fedspan.FedspanWarning")


def workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            if isinstance(rows, dict):
                sheet[row] = rows[row]
            else:
                sheet.append(row)
    book.save(content)
    return content.getvalue()


def zipped(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(name, "a,b\n1,2\n")
    return content.getvalue()


ROWS = [["a", "b"], [1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("a,b,c\n1,2,3\n\n4,5\n6,7,8\n", "row 4 of .* has 2 cells, but the header has 3"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "row 3 of .* has 3 cells, but the header has 2"),
        ("a,b\nx,1,5\ny,2,5\nz,3,5\n", "row 2 of .* has 3 cells, but the header has 2"),
        ('a,b\n1,"x\n2,y\n3,z\n', "row 2 of .* quote that is not closed"),
        ('a,b\n1,"x\n2,y\n3,"z\n4,w\n', "row 2 of .* quote that is not closed"),
        ('a,b\n1,x\n2,"cut off', "row 3 of .* quote that is not closed"),
        ("id,b\n1,1,5\n2,2,5\n", "row 2 of .* has 3 cells, but the header has 2"),
        ("a,b\n1,5,1,5\n2,5,2,5\n3,5,1,5\n", "row 2 of .* has 4 cells, but the header has 2"),
        ("a,b,c\n#1,2,3\n#2,3\n#3,4,5\n", "row 3 of .* has 2 cells"),
        ("a,,c\n1,,3\n1,2,3\n", "column 2 of .* has a value in row 3 but no name"),
        ('[{"a": 1}]', "holds JSON"),
        (b"\xd0\xcf\x11\xe0 and so on", "old or password-protected Excel"),
        (np.random.default_rng(0).bytes(4000), "is not text"),
        ("a,b\n1,2\n".encode("utf-16")[:-1], "not whole utf-16"),
        (gzip.compress(b"a,b\n1,2\n" * 99)[:-12], "truncated or damaged"),
        (gzip.compress(gzip.compress(b"a,b\n1,2\n")), "compressed twice"),
        (clinics().to_parquet()[:-40], "truncated or damaged"),
        (workbook(one=ROWS)[:-40], "truncated or damaged"),
        (zipped("t.csv"), "zip archive but no xlsx"),
        (workbook(north=ROWS, south=ROWS), "same columns on the sheets 'north' and 'south'"),
        (workbook(one=[*ROWS, [5, "=A4*2"]]), "cell B4 of .* formula without its result"),
        (workbook(one={"A1": "a", "A2": 1, "XFD1048576": 1}), "spans more than 50,000,000 cells"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_gets_one_line(content, message, tmp_path):
    with pytest.raises(DataError, match=message) as caught:
        table_of(tmp_path, content)
    assert "t.csv" in caught.value.public
    assert "\n" not in str(caught.value)


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(DataError, match="is a folder"):
        read_table(tmp_path)


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path):
    table = table_of(tmp_path, 'Title\n\na,b\n1,"two\nlines"\n\n  \n,\n2,x\n')
    assert table.lines.tolist() == [4, 8]
    assert table.cells.b.tolist() == ["two\nlines", "x"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x\n1,5\n2,25\n3\n", {"x": [1.5, 2.25, 3]}),
        ("x\n1\n\n2\n", {"x": [1, 2]}),
        ("x\n5\n", {"x": [5]}),
        ("a,b\n", {"a": [], "b": []}),
        ("0,1,2\n7,8,9\n", {"0": [7], "1": [8], "2": [9]}),
        ("Sales,,\nid,2023,2024\n1,2,3\n", {"id": [1], "2023": [2], "2024": [3]}),
        ("#id,b\n1,2\n", {"#id": [1], "b": [2]}),
        ("a,b\n#1,2\n#2,3\n", {"a": ["#1", "#2"], "b": [2, 3]}),
        (",a,b\nr,x,y\ns,z,w\n", {"": ["r", "s"], "a": ["x", "z"], "b": ["y", "w"]}),
        ("a, kg;b, m\n1,5;2,5\n", {"a, kg": [1.5], "b, m": [2.5]}),
        ("a,b\nx;y,1\nz;w,2\n", {"a": ["x;y", "z;w"], "b": [1, 2]}),
        ("a;b\n1.234;0.5\n567;2\n", {"a": [1.234, 567], "b": [0.5, 2]}),
        ("a;b\n1,234;0,5\n567;2\n", {"a": [1.234, 567], "b": [0.5, 2]}),
        ('a\n"12,34,567"\n"1,234"\n', {"a": [1234567, 1234]}),
        ("  a   b\n------\n1 7 0.5\n2 8 1.0\n", {"": [1, 2], "a": [7, 8], "b": [0.5, 1]}),
        ("dose  score\n   1    2.1\n  10    3.9\n", {"dose": [1, 10], "score": [2.1, 3.9]}),
        (
            "ward      bed no\nday care  1\neast      12\n",
            {"ward": ["day care", "east"], "bed no": [1, 12]},
        ),
        (
            "a,b\nx,1\nTotal,2\ny,3\nTotal,4\n",
            {"a": ["x", "Total", "y", "Total"], "b": [1, 2, 3, 4]},
        ),
        (workbook(data=[["a"], [1.234], ["(2.345)"], [0.5]]), {"a": [1.234, -2.345, 0.5]}),
        (workbook(notes=[["Read me"]], data=ROWS), {"a": [1, 3], "b": [2, 4]}),
        (workbook(data=[["a", "b"], [1.234, "0,5"]]), {"a": [1.234], "b": [0.5]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_small_tables(content, expected, tmp_path):
    assert table_of(tmp_path, content).typed().to_dict("list") == expected


@pytest.mark.parametrize(
    ("content", "value", "reading"),
    [
        ("a;b\n1.234;1\n", 1.234, "a decimal mark"),
        ("a;b\n1,234;1\n", 1.234, "a decimal mark"),
        ('a,b\n"1,234",1\n', 1234, "a mark between thousands"),
        ('a,b\n"1,234",0.5\n', 1234, "a mark between thousands"),
        ("a;b\n1.234;0,5\n", 1234, "a mark between thousands"),
        (workbook(data=[["a", "b"], ["1.234", "0,5"]]), 1234, "a mark between thousands"),
        ('a,b\n1.000,"0,5"\n', 1000, "a mark between thousands"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mark_that_its_column_does_not_explain_gets_a_warning(content, value, reading, tmp_path):
    with pytest.warns(FedspanWarning, match=f"column 'a' of .* read as {reading}.* --decimal"):
        assert table_of(tmp_path, content).typed().a.tolist() == [value]


@pytest.mark.parametrize(
    ("content", "form", "message"),
    [
        ("a\tb\n1,234\t1\n5,678\t2\n", "plain", "row 0: .* commas and points"),
        ("a;b\n1.5;1\n2,5;2\n", "plain", "row 1: .* commas and points"),
        ("a;b\n1,5;1\n2,5;2\n3,5;2\nlost;3\n", "plain", "row 3: .* 'lost'"),
        (workbook(one=[*ROWS, ["#DIV/0!", 5]]), "plain", "row 2: .* '#DIV/0!'"),
        ("a,b\n$1,1\n€2,2\n", "plain", "row 0: .* holds numbers"),
        ("a\n" + "5%\n" * 30 + "7\n", "plain", "row 30: .* '7 without %'"),
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", "date", "row 0: .* day or the month"),
        ("a,b\n13/02/2024,1\n02/13/2024,2\n", "date", "row 0: .* day or the month"),
        ("a,b\n2024-02-28,1\n2024-02-30,2\n", "date", "row 1: .* holds dates"),
        ("a,b\n45000,1\n45001,2\n", "date", "row 0: .* holds dates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "xlsx",
)
def test_a_cell_that_could_be_misread_is_refused_when_used(content, form, message, tmp_path):
    column = table_of(tmp_path, content).typed().a
    with pytest.raises(DataError, match=message):
        number_column(column, form=form)


def test_another_column_can_show_the_order_of_day_and_month(tmp_path):
    with pytest.warns(FedspanWarning, match="'a' .* day first.* --date-format mdy"):
        frame = table_of(tmp_path, "a,b\n01/02/1970,25/12/1970\n").typed()
    assert number_column(frame.a, form="date").tolist() == [31]


@pytest.mark.parametrize(
    "content",
    [
        "0.5,1.5\n2.5,3.5\n",
        "196,242,3\n186,302,4\n",
        "north,63,male\nnorth,41,female\nsouth,50,male\n",
        "P001,63,2024-01-31\nP002,41,2024-02-01\n",
        "5\n6\n",
    ],
)
def test_a_file_without_a_header_gets_a_warning(content, tmp_path):
    with pytest.warns(FedspanWarning, match="seems to have no header"):
        table_of(tmp_path, content)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "Москва столица,Нижний Новгород"),
        ("cp1250", "Wrocław,Białystok,Rzeszów"),
        ("cp1252", "Orléans,Mâcon,Sète"),
        ("cp1252", "Logroño,Cádiz"),
        ("cp1254", "Eskişehir,Diyarbakır"),
        ("cp932", "東京都,大阪府"),
    ],
)
def test_a_code_page_is_found_and_named(encoding, words, tmp_path):
    text = "town,x\n" + "Oslo,1\n" * 40_000 + "".join(f"{w},2\n" for w in words.split(","))
    with pytest.warns(FedspanWarning, match=f"not Unicode, and is read as {encoding}.* --encoding"):
        towns = table_of(tmp_path, text.encode(encoding)).cells.town
    assert ",".join(towns[40_000:]) == words


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_lines_of_utf8_and_of_windows_1252_may_share_a_file(start, tmp_path):
    lines = "Zürich,1\nGenève,2\n"
    content = f"{start}town,x\n{lines * 1000}".encode() + lines.encode("cp1252")
    with pytest.warns(FedspanWarning, match="not Unicode"):
        towns = table_of(tmp_path, content).cells.town
    assert towns.tolist() == ["Zürich", "Genève"] * 1001


@pytest.mark.parametrize("line", [b"x", b"x" * 1023 + b"\n"], ids=["one line", "many lines"])
def test_a_row_meets_the_stated_limit(line, tmp_path):
    def rows(size):
        return b"a,b\n" + b"1,x\n" * 30 + b'2,"' + line * (size // len(line)) + b'"\n3,x\n'

    assert len(table_of(tmp_path, rows(15 << 20)).cells) == 32
    with pytest.raises(DataError, match=r"row 32 of .* longer than 16 MiB, the limit"):
        table_of(tmp_path, rows(17 << 20))


def test_limits_are_stated(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "_UNMEASURED_BYTES", 100)
    assert len(table_of(tmp_path, gzip.compress(b"a,b\n" + b"1,2\n" * 1000)).cells) == 1000
    monkeypatch.setattr(unpacking, "MAX_UNPACKED_BYTES", 1000)
    for content in (gzip.compress(b"1,2\n" * 1000), workbook(one=ROWS)):
        with pytest.raises(DataError, match="unpacks to more than"):
            table_of(tmp_path, content)
    monkeypatch.undo()
    monkeypatch.setattr("fedspan.data.tables.workbook.MAX_STYLE_BYTES", 100)
    with pytest.raises(DataError, match="of cell styles, which is the limit"):
        table_of(tmp_path, workbook(one=ROWS))
    monkeypatch.setattr(layout, "MAX_COLUMNS", 2)
    with pytest.raises(DataError, match="3 columns, and the limit is 2"):
        table_of(tmp_path, "a,b,c\n1,2,3\n")


def test_a_file_names_its_site_without_its_suffixes(tmp_path):
    names = [table_name(tmp_path / name) for name in ("007.csv", "NA.CSV.gz", "st.mary.xlsx")]
    assert names == ["007", "NA", "st.mary"]


def test_written_text_cannot_run_as_a_formula(tmp_path):
    texts = ["=1+1", "@x", "+a", "-2+3", " =A1", "-1.5", "-1,5", "-", "007"]
    frame = pd.DataFrame({"=name": texts, "x": -1.0})
    write_table(frame, tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert written["'=name"].tolist() == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert set(written.x) == {"-1.0"}
    read_back = read_table(tmp_path / "out.csv").cells["=name"]
    assert list(map(cells.label, read_back)) == list(map(cells.label, texts))

    write_table(frame, tmp_path / "out.xlsx")
    column = next(openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_cols())
    assert [cell.value for cell in column] == ["=name", *texts[:5], -1.5, *texts[6:]]
    assert "f" not in {cell.data_type for cell in column}


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.csv.gz", "t.xlsx", "t.parquet"])
def test_a_written_table_reads_back(name, tmp_path):
    write_table(clinics(), tmp_path / "new" / name)
    frame = read_table(tmp_path / "new" / name).typed(keep_text=["clinic"])
    pd.testing.assert_frame_equal(frame, clinics(), check_dtype=False)


def test_a_copy_keeps_semicolons_and_decimal_commas(tmp_path):
    table = table_of(tmp_path, "a;b\nx;1,5\n")
    write_table(table.cells.assign(prediction=0.25), tmp_path / "out.csv", like=table)
    assert (tmp_path / "out.csv").read_text() == "a;b;prediction\nx;1,5;0,25\n"
    with pytest.raises(SettingError, match="name a CSV"):
        write_table(table.cells, tmp_path / "out.json")


@seeded
@given(
    rows=st.lists(
        st.tuples(st.text('ab é,;\t"\n\r|1.', max_size=8), st.floats(-1e12, 1e12)),
        min_size=1,
        max_size=8,
    ),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "A title\r\n\r\n"]),
)
def test_any_cells_survive_any_dialect(rows, separator, encoding, title, tmp_path):
    frame = pd.DataFrame(rows, columns=["text", "x"]).assign(y=0.5)
    decimal = "," if separator == ";" else "."
    text = frame.to_csv(index=False, sep=separator, decimal=decimal, lineterminator="\r\n")
    (tmp_path / "t.csv").write_bytes((title + text).encode(encoding))
    # Random letters are in no language, so they show no code page.
    dialect = Dialect(encoding if encoding == "cp1252" else None)
    read = read_table(tmp_path / "t.csv", dialect).typed(keep_text=["text"])
    assert read.to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "xlsx", "parquet"])
def test_a_damaged_file_is_read_or_refused_and_never_crashes(kind, tmp_path):
    warnings.simplefilter("ignore", FedspanWarning)
    write_table(clinics(20), tmp_path / f"whole.{kind}")
    whole, rng, refused = (tmp_path / f"whole.{kind}").read_bytes(), np.random.default_rng(0), 0
    for _ in range(80):
        content = np.frombuffer(whole, np.uint8).copy()
        content[rng.integers(len(content), size=3)] = rng.choice(list(b'\0\n",;\xff9'), 3)
        end = rng.integers(len(content)) if rng.random() < 0.2 else None
        try:
            table_of(tmp_path, content[:end].tobytes()).typed()
        except DataError:
            refused += 1
    assert refused > 10


@seeded
@given(lines=st.lists(st.text('a1,;."\t -%(/#\0é', max_size=12), max_size=6))
def test_any_text_is_read_or_refused(lines, tmp_path):
    warnings.simplefilter("ignore", FedspanWarning)
    try:
        table = table_of(tmp_path, "\n".join(lines))
    except DataError as error:
        assert "t.csv" in str(error)
    else:
        assert len(table.typed()) == len(table.lines) < len(lines)
