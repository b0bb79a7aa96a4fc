import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedspan.core import runfolder
from fedspan.core.errors import RunFolderError
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import MANIFEST, RunRecord, read_run, write_run

seeded = settings(derandomize=True, deadline=None, max_examples=30)
NAMES = st.text(min_size=1, max_size=6)
DTYPES = st.sampled_from(["f8", "f4", "i8", "u1", "?"])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
JSON = st.dictionaries(NAMES, st.none() | st.floats(allow_nan=False) | st.lists(NAMES), max_size=2)


@st.composite
def records(draw):
    private = PrivateState(sorted(draw(st.sets(NAMES, min_size=1, max_size=4))))
    for name in draw(st.sets(NAMES, max_size=2)):
        sites = sorted(draw(st.sets(st.integers(0, len(private.names) - 1), min_size=1)))
        values = draw(arrays.arrays(DTYPES, (len(sites), *draw(SHAPES))))
        private.write(name, np.array(sites), values)
    shared = draw(st.dictionaries(NAMES, arrays.arrays(DTYPES, SHAPES), max_size=3))
    return RunRecord(draw(NAMES), draw(JSON), draw(JSON), draw(JSON), shared, private)


def bits(record):
    def of(named):
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in named.items()}

    private = record.private
    held = private.values and (private.names, of(private.values), of(private.written))
    return record.kind, record.settings, record.facts, record.training, of(record.shared), held


def simple(value=1.0):
    return RunRecord("Model", {}, {}, {}, {"x": np.array([value])})


@seeded
@given(records(), records())
def test_a_record_comes_back_bit_for_bit_even_over_another(first, second):
    with tempfile.TemporaryDirectory() as folder:
        for record in (first, second):
            write_run(Path(folder), record, overwrite=True)
            assert bits(read_run(Path(folder))) == bits(record)
        assert len(list(Path(folder).glob("*.safetensors"))) == 1 + len(second.private.shards())


@seeded
@given(records(), st.data())
def test_any_truncation_or_missing_file_is_reported(record, data):
    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder), record)
        file = data.draw(st.sampled_from(sorted(Path(folder).glob("[a-z]*"))))
        content = file.read_bytes()
        file.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
        with pytest.raises(RunFolderError, match=f"{file.name} is truncated"):
            read_run(Path(folder))
        file.unlink()
        with pytest.raises(RunFolderError, match=file.name):
            read_run(Path(folder))


@seeded
@given(records(), st.data())
def test_any_flipped_bit_in_the_arrays_is_reported(record, data):
    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder), record)
        file = data.draw(st.sampled_from(sorted(Path(folder).glob("*.safetensors"))))
        content = bytearray(file.read_bytes())
        content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
        file.write_bytes(content)
        with pytest.raises(RunFolderError, match="checksum does not match"):
            read_run(Path(folder))


@seeded
@given(st.integers(min_value=runfolder.FORMAT_VERSION + 1), JSON)
def test_a_newer_version_is_neither_read_nor_replaced(version, rest):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, MANIFEST).write_text(json.dumps(rest | {"format_version": version}))
        with pytest.raises(RunFolderError, match=f"version {version}, .* upgrade fedspan"):
            read_run(Path(folder))
        with pytest.raises(RunFolderError, match="upgrade fedspan"):
            write_run(Path(folder), simple(), overwrite=True)


def test_a_write_that_dies_before_the_manifest_leaves_the_old_run(tmp_path, monkeypatch):
    def die(path, value):
        raise KeyboardInterrupt

    write_run(tmp_path, simple(1.0))
    monkeypatch.setattr(runfolder, "write_checked", die)
    with pytest.raises(KeyboardInterrupt):
        write_run(tmp_path, simple(2.0), overwrite=True)
    assert read_run(tmp_path).shared["x"] == 1.0


def test_nothing_is_written_over_unasked(tmp_path):
    write_run(tmp_path / "run", simple())
    with pytest.raises(RunFolderError, match="already holds a run"):
        write_run(tmp_path / "run", simple())
    with pytest.raises(RunFolderError, match="holds other files"):
        write_run(tmp_path, simple(), overwrite=True)


@pytest.mark.parametrize(
    "change",
    [{"facts": {"scale": 2}}, {"kind": "Other"}, {"checksum": None}, {"format_version": 1}],
)
def test_an_edited_manifest_is_refused(change, tmp_path):
    write_run(tmp_path, simple())
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    (tmp_path / MANIFEST).write_bytes(json.dumps(manifest, indent=4).replace("\n", "\r\n").encode())
    assert read_run(tmp_path).kind == manifest["kind"]
    (tmp_path / MANIFEST).write_text(json.dumps(manifest | change))
    with pytest.raises(RunFolderError, match="was edited or is damaged"):
        read_run(tmp_path)


def test_a_new_run_never_stands_beside_the_old_report(tmp_path):
    write_run(tmp_path, simple(1.0))
    (tmp_path / runfolder.REPORT).write_text("of the old run")
    write_run(tmp_path, simple(2.0), overwrite=True)
    assert not (tmp_path / runfolder.REPORT).exists()


def test_a_failed_write_names_its_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: .*shared-\w+\.safetensors'"):
        write_run(tmp_path, simple())
    assert [path.name for path in tmp_path.glob("[a-z]*")] == []
