import os
import time
from pathlib import Path

import filelock
import numpy as np
import pytest

from fedspan.core.errors import RunFolderError
from fedspan.core.storage import ArrayStore, locked, plain_json, read_versioned, write_atomically


def test_arrays_of_any_layout_come_back_under_a_name_set_by_their_content(tmp_path):
    store, matrix = ArrayStore(tmp_path), np.arange(6.0).reshape(2, 3).T
    name = store.write("shared", {"m": matrix})
    np.testing.assert_array_equal(store.read(name)["m"], matrix)
    assert store.write("shared", {"m": matrix.copy()}) == name != store.write("shared", {})


def test_a_listed_name_cannot_leave_the_folder(tmp_path):
    (tmp_path / "run").mkdir()
    name = ArrayStore(tmp_path).write("shared", {})
    with pytest.raises(RunFolderError, match="not an array file's name"):
        ArrayStore(tmp_path / "run").read(f"../{name}")


def test_pruning_spares_what_is_listed_and_what_is_not_ours(tmp_path):
    store = ArrayStore(tmp_path)
    kept, old = (store.write("private", {"a": np.array(n)}) for n in (1, 2))
    for name in ("model.safetensors", f"{old}.partial"):
        (tmp_path / name).touch()
    store.prune([kept])
    assert {path.name for path in tmp_path.iterdir()} == {kept, "model.safetensors"}


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_a_rename_that_a_virus_scanner_blocks_is_tried_again_but_not_for_ever(
    tmp_path, monkeypatch
):
    rename, pauses, held_for = Path.replace, [], 1.0

    def scanned(partial, path):
        if sum(pauses) < held_for:
            raise PermissionError(13, "Access is denied")
        rename(partial, path)

    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(Path, "replace", scanned)
    write_atomically(tmp_path / "file", b"old")
    held_for = 60.0
    with pytest.raises(PermissionError, match=r"Access is denied: .*file'"):
        write_atomically(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format_version": "1"}', "[" * 100_000])
def test_foreign_json_is_named(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(RunFolderError, match=r"a\.json is truncated or was not written by"):
        read_versioned(tmp_path / "a.json", 1)


def test_the_lock_is_reentrant_but_excludes_another_holder(tmp_path):
    with locked(tmp_path), locked(tmp_path):
        pass
    with (
        filelock.FileLock(tmp_path / ".lock"),
        pytest.raises(RunFolderError, match="being written by another process"),
        locked(tmp_path),
    ):
        pass


def test_plain_json_is_what_a_file_would_give_back():
    value = {"a": (np.float32(0.5), np.arange(2)), "b": Path("x")}
    assert plain_json(value) == {"a": [0.5, [0, 1]], "b": "x"}
    with pytest.raises(TypeError, match="a set cannot be stored"):
        plain_json({1})
