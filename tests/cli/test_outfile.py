"""What --out may replace."""

import pytest


@pytest.fixture(params=["predict", "recommend"])
def write_to(request, cli, tmp_path):
    rows = [f"u{user},i{item},{user * item % 5}" for user in range(6) for item in range(user + 1)]
    (data := tmp_path / "t.csv").write_text("\n".join(["user,item,rating", *rows]))
    assert cli("complete", data, "--rank=1", "--out", tmp_path / "run").code == 0
    given = [tmp_path / "run", data] if request.param == "predict" else [tmp_path / "run"]
    return lambda out, *flags: cli(request.param, *given, "--out", out, *flags)


def test_only_an_empty_file_or_an_earlier_output_is_replaced_unasked(write_to, tmp_path):
    (other := tmp_path / "other.csv").write_text("user,item,rating\na,b,1\n")
    for path in (other, *filter(lambda p: p.stat().st_size, (tmp_path / "run").iterdir())):
        before = path.read_bytes()
        refused = write_to(path)
        assert (refused.code, path.read_bytes()) == (1, before)
        assert "--overwrite" in refused.err
    (empty := tmp_path / "empty.csv").touch()
    assert [write_to(empty).code, write_to(empty).code] == [0, 0]
    assert write_to(other, "--overwrite").code == 0
    assert other.read_text() == empty.read_text() != ""
