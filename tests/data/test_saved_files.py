"""A file saved in another way gives a model the same rows as the clean one."""

import bz2
import gzip
import io
import lzma
import unicodedata

import numpy as np
import pandas as pd
import pytest

from fedspan import FedspanWarning
from tests.data.support import assert_same, clinics, encoded

pytestmark = pytest.mark.filterwarnings(
    "error::fedspan.FedspanWarning", "ignore:'NA' counts as a site"
)

FRAME = clinics()
VISITS = pd.to_datetime(FRAME.visit)
GERMAN = str.maketrans(",.", ".,")


def csv(sep=",", na_rep="", decimal=".", **changed):
    return FRAME.assign(**changed).to_csv(index=False, sep=sep, na_rep=na_rep, decimal=decimal)


def spelled(column, pattern):
    return FRAME[column].map(pattern, na_action="ignore")


def saved(method, frame=FRAME, **options):
    content = io.BytesIO()
    getattr(frame, method)(content, **options)
    return content.getvalue()


CLEAN = csv()
HEADER, BODY = CLEAN.split("\n", 1)
SAME = {
    "semicolons": csv(";"),
    "decimal commas": csv(";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "tabs": csv("\t"),
    "bars": csv("|"),
    "spaces": csv(" ", "NA"),
    "space after separator": csv("|")
    .replace("day care, short", '"day care, short"')
    .replace("|", ", "),
    "padded cells": csv(";").replace(";", " ; "),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "sep line": "sep=;\n" + csv(";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "decomposed accents": CLEAN.replace("ü", unicodedata.normalize("NFD", "ü"), 3),
    "colour codes": CLEAN.replace("east", "\x1b[32meast\x1b[0m", 1),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "title": "Visits, 2024\n\n" + CLEAN,
    "padded title": "Visits,,,,,,,\nRows,60,,,,,,\n,,,,,,,\n" + CLEAN,
    "remarks": "# a, b, c\n" + CLEAN + "# end\n",
    "group names": "Who,,,,Visit,,Outcome,\n" + CLEAN,
    "empty rows": f"\n{HEADER}\n\n   \n,,,,,,,\n{BODY}\n,,\n\n",
    "separator ends rows": CLEAN.replace("\n", ",\n"),
    "separator ends data rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "separator ends header": HEADER + ",\n" + BODY,
    "index column": FRAME.to_csv(),
    "index saved twice": FRAME.to_csv(index_label="Unnamed: 0"),
    "R row labels": FRAME.set_axis(FRAME.index.astype(str)).to_csv(index_label=False, quoting=2),
    "reversed capitals": FRAME.iloc[:, ::-1].rename(columns=str.upper).to_csv(index=False),
    **{f"missing as {mark}": csv(na_rep=mark) for mark in ("NA", "?", ".", "#N/A", " ", "NULL")},
    "thousands commas": csv(income=spelled("income", "{:,.2f}".format)),
    "thousands points": csv(
        ";", decimal=",", income=spelled("income", lambda x: f"{x:,.2f}".translate(GERMAN))
    ),
    "thousands spaces": csv(income=spelled("income", lambda x: f"{x:_}".replace("_", "\xa0"))),
    "currency": csv(income=spelled("income", "${:,.2f}".format)),
    "percent": csv(change=spelled("change", "{:.1%}".format)),
    "brackets": csv(change=spelled("change", lambda x: f"({-x})" if x < 0 else x)),
    "minus sign": csv(score=spelled("score", lambda x: str(x).replace("-", "−"))),
    "aligned": FRAME.to_string(index=False, col_space=17),
    **{
        f"dates as {pattern}": csv(visit=VISITS.dt.strftime(pattern))
        for pattern in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y", "%FT%TZ")
    },
    "some other spellings of yes": csv(
        smoker=FRAME.smoker.mask((FRAME.index < 20) & (FRAME.smoker == "yes"), "TRUE")
    ),
    "xlsx": saved("to_excel", FRAME.assign(visit=VISITS), index=False),
    "xlsx with index and margins": saved("to_excel", startrow=2, startcol=1),
    "parquet": saved("to_parquet", FRAME.assign(visit=VISITS.dt.date)),
    "parquet with site as index": saved("to_parquet", FRAME.set_index("clinic")),
    "parquet with row labels": saved("to_parquet", FRAME.set_axis(FRAME.index.to_numpy() ** 2)),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(tmp_path_factory.mktemp("clean"), CLEAN)


def read(folder, content):
    (folder / "data.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return encoded(folder / "data.txt")


def test_the_clean_file_is_read_as_pandas_has_it(clean):
    names, columns = clean
    assert sorted(names) == ["007", "NA", "Zürich"]
    frame = pd.concat([FRAME[FRAME.clinic == name] for name in names])
    np.testing.assert_allclose(columns["y"], frame.score)
    income = frame.income
    np.testing.assert_allclose(columns["income"], (income - income.mean()) / income.std(ddof=0))
    days = (VISITS - pd.Timestamp(0)).dt.days
    assert columns["mean of visit"] == pytest.approx(days.mean())


@pytest.mark.parametrize("name", SAME)
def test_same_result_as_the_clean_file(name, clean, tmp_path):
    assert_same(clean, read(tmp_path, SAME[name]))


@pytest.mark.parametrize(("yes", "no"), [("Y", "N"), ("TRUE", "false"), ("ja", "nein"), ("1", "0")])
def test_yes_and_no_give_the_same_feature_in_any_spelling(yes, no, clean, tmp_path):
    _, columns = read(tmp_path, csv(smoker=FRAME.smoker.map({"yes": yes, "no": no})))
    feature = columns["smoker" if yes == "1" else f"smoker={yes.lower()}"]
    np.testing.assert_allclose(feature, clean[1]["smoker=yes"])


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (CLEAN.encode("cp1252"), "is not Unicode"),
        (csv(age=spelled("age", "{:04}".format)), "'age' .* leading zeros, but is read as numbers"),
    ],
    ids=["cp1252", "padded"],
)
def test_a_guess_gives_the_same_result_and_is_announced(content, warning, clean, tmp_path):
    with pytest.warns(FedspanWarning, match=warning):
        assert_same(clean, read(tmp_path, content))


def test_a_row_of_totals_is_left_out_with_a_warning(clean, tmp_path):
    with pytest.warns(FedspanWarning, match="row 62 .* is a total"):
        assert_same(clean, read(tmp_path, CLEAN + "Total,2900,2500000,,,,1.5,3.2\n"))


def test_several_summary_rows_are_left_out(clean, tmp_path):
    with pytest.warns(FedspanWarning, match="row 6[23] .* is a total") as caught:
        assert_same(clean, read(tmp_path, CLEAN + "Total,2900,,,,,,3.2\nMean,48,,,,,,0.05\n"))
    assert len({str(warning.message) for warning in caught if "total" in str(warning)}) == 2


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["1", "2", "3", "4", "5", "-"], "'age' holds mostly numbers, but also '-'"),
        (["0", "1", "yes", "no", "unsure"], "'age' says yes or no, but also '0'"),
    ],
)
def test_numbers_do_not_become_levels_in_silence(cells, warning, tmp_path):
    with pytest.warns(FedspanWarning, match=warning):
        read(tmp_path, csv(age=np.resize(cells, len(FRAME))))
