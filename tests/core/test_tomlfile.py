import pytest

from fedspan.core.errors import SettingError
from fedspan.core.tomlfile import read_toml


def read(tmp_path, text):
    (tmp_path / "plan.toml").write_text(text)
    return read_toml(tmp_path / "plan.toml", "a study file")


@pytest.mark.parametrize("end", ["", "\nsecure = true\n"])
@pytest.mark.parametrize(
    "line",
    [
        r'folder = "C:\Users\ann"',
        r'folder = "\\server\study"',
        r'folder = "D:\"',
        # These are valid TOML, for other paths than were meant.
        r'folder = "D:\new\trial"',
        r'keys = "study\received"',
        r'data = {codebook = "files\book.toml"}',
    ],
)
def test_a_backslash_in_a_path_is_explained(tmp_path, line, end):
    with pytest.raises(SettingError, match=r"backslash begins an escape.* single quotes"):
        read(tmp_path, f"sites = []\n{line}{end}")


def test_paths_that_are_written_rightly_and_other_escapes_are_read(tmp_path):
    lines = [r"folder = 'D:\new'", r'keys = "D:\\new"', r'separator = "\t"']
    wanted = {"folder": r"D:\new", "keys": r"D:\new", "separator": "\t"}
    assert read(tmp_path, "\n".join(lines)) == wanted
    with pytest.raises(SettingError, match=r"line 4, column \d+\)$"):
        read(tmp_path, "\n".join([*lines, "secure = yes", ""]))
