"""What only Windows' Python can test. `make windows` runs it under Wine."""

import ctypes
import re
import threading
from ctypes import byref, wintypes

import pytest

from fedspan.core.storage import write_atomically
from fedspan.protocol import keys, windows


def access_list(path):
    """The accounts that the file's access list allows anything, in Windows' notation."""
    security, dacl = ctypes.windll.advapi32, 4
    found, text = ctypes.create_string_buffer(4096), wintypes.LPWSTR()
    assert security.GetFileSecurityW(str(path), dacl, found, len(found), byref(wintypes.DWORD()))
    as_text = security.ConvertSecurityDescriptorToStringSecurityDescriptorW
    assert as_text(found, 1, dacl, byref(text), None)
    return set(re.findall(r"\(A;[^)]*;([^;)]+)\)", text.value))


def test_only_its_owner_may_read_a_private_key(tmp_path):
    public = keys.ensure_site_keys(tmp_path, "Zürich")
    # Wine keeps a list as a Unix mode, and adds the system's account to what it reads back.
    owner = {windows._user_id(), "SY"}
    for name in (keys.SITE_KEY, keys.AGREEMENT_KEY):
        assert access_list(tmp_path / name) | {"SY"} == owner
    assert access_list(public) - owner


def test_a_secret_is_written_byte_for_byte_and_never_into_an_existing_file(tmp_path):
    keys.write_secret(tmp_path / "ключ", b"a\nb\x1a")
    assert (tmp_path / "ключ").read_bytes() == b"a\nb\x1a"
    with pytest.raises(FileExistsError):
        windows.create_private(str(tmp_path / "ключ"))


def test_a_file_is_replaced_once_another_program_lets_go_of_it(tmp_path):
    write_atomically(path := tmp_path / "file", b"old")
    (tmp_path / "other").touch()
    with path.open("rb") as held:
        with pytest.raises(PermissionError):
            (tmp_path / "other").replace(path)
        threading.Timer(0.5, held.close).start()
        write_atomically(path, b"new")
    assert path.read_bytes() == b"new"
