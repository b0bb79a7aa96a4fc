"""A new file that only its owner can read, on Windows, which ignores a file's mode."""

import ctypes
import os
import sys
from ctypes import byref, wintypes

assert sys.platform == "win32"
import msvcrt  # noqa: E402

_GENERIC_WRITE, _CREATE_NEW, _TOKEN_USER, _SDDL_REVISION = 0x40000000, 1, 1, 1
_THIS_PROCESS_TOKEN, _INVALID_HANDLE = wintypes.HANDLE(-4), wintypes.HANDLE(-1)

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel.CreateFileW.restype = wintypes.HANDLE


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (
        ("length", wintypes.DWORD),
        ("descriptor", wintypes.LPVOID),
        ("inherit_handle", wintypes.BOOL),
    )


def create_private(path: str) -> int:
    """Create the file, and return its descriptor. At no moment can another account open it."""
    # Inherit nothing from the folder (P), and allow (A) full access (FA) to this user.
    text, rule = f"D:P(A;;FA;;;{_user_id()})", wintypes.LPVOID()
    parse = _security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    _check(parse(text, _SDDL_REVISION, byref(rule), None), path)
    try:
        attributes = byref(_SecurityAttributes(ctypes.sizeof(_SecurityAttributes), rule))
        handle = _kernel.CreateFileW(path, _GENERIC_WRITE, 0, attributes, _CREATE_NEW, 0, None)
        _check(handle != _INVALID_HANDLE.value, path)
    finally:
        _kernel.LocalFree(rule)
    return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)


def _user_id() -> str:
    """The security identifier of the account that runs this process, as S-1-5-21-..."""
    # The answer is a pointer to the identifier, and then at most 76 bytes.
    user, size, text = (wintypes.LPVOID * 32)(), wintypes.DWORD(), wintypes.LPWSTR()
    query = _THIS_PROCESS_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), byref(size)
    _check(_security.GetTokenInformation(*query))
    _check(_security.ConvertSidToStringSidW(wintypes.LPVOID(user[0]), byref(text)))
    identifier = str(text.value)
    _kernel.LocalFree(text)
    return identifier


def _check(succeeded: object, path: str | None = None) -> None:
    if not succeeded:
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code), path, code)
