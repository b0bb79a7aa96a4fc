"""The address of a study's folder: a path, or a URL that names a server."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import fsspec

from fedspan.core.errors import SettingError, SiteError
from fedspan.core.provenance import without_password
from fedspan.engines import require


def is_path(address: str) -> bool:
    return "://" not in address


def check_address(address: str) -> None:
    """Refuse a plan's folder if it holds a password, or could make a site run code."""
    if without_password(address) != address:
        raise SettingError(
            "folder must not hold a password, since every site reads it: give it in "
            "FSSPEC_SFTP_PASSWORD, elsewhere in fsspec's configuration, or in --exchange"
        )
    if not address or "::" in address.partition("://")[0] or address.startswith("reference:"):
        raise SettingError(f"folder must be a path or one plain fsspec address, not {address!r}")


def locate(address: str, beside: Path) -> str:
    """The address, with a relative path read from the folder of the file `beside`."""
    return str(beside.parent / Path(address).expanduser()) if is_path(address) else address


def connect(address: str) -> tuple[Any, str]:
    """A new connection with the methods of an fsspec file system, and the folder's path on it."""
    if is_path(address):
        return fsspec.filesystem("file"), Path(address).as_posix()
    try:
        url = urlsplit(address)
        # Libraries would take such a password for a host or a port, and quote it in their errors.
        if ":" in url.netloc and "@" in url.path + url.query + url.fragment:
            raise ValueError
        port = url.port
    except ValueError:
        raise SettingError(
            "the folder's address cannot be read as SCHEME://USER:PASSWORD@HOST:PORT/PATH: in a "
            "password or a path, write / as %2F, @ as %40, ? as %3F, # as %23, [ as %5B, ] as %5D"
        ) from None
    if url.scheme in ("sftp", "ssh"):
        require("sftp")
        from fedspan.engines.folder.sftp import Sftp

        user, password = (part and unquote(part) for part in (url.username, url.password))
        files = Sftp(url.hostname or "", port=port, username=user, password=password)
        # As in other clients, /~/ stands for the home folder.
        return files, re.sub(r"^/~(?=/|$)", ".", unquote(url.path).rstrip("/"))
    if url.scheme in ("s3", "s3a"):
        return _connect_to_s3(address, bucket=url.netloc)
    return _connect_by_fsspec(address)


def _connect_to_s3(address: str, bucket: str) -> tuple[Any, str]:
    require("s3")
    if "@" in bucket:
        raise SettingError(
            "an S3 address holds no credentials: set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        )
    files, root = _connect_by_fsspec(address)
    try:
        with suppress(PermissionError):  # an account may be kept to a part of the bucket
            files.call_s3("head_bucket", Bucket=bucket)
    except FileNotFoundError:  # some servers would make it at the first write
        raise SiteError(f"the bucket {bucket!r} does not exist: check the address") from None
    return files, root


def _connect_by_fsspec(address: str) -> tuple[Any, str]:
    try:
        files, root = fsspec.url_to_fs(address, use_listings_cache=False, skip_instance_cache=True)
    except (ImportError, ValueError, TypeError) as error:
        raise SettingError(f"cannot use the folder: {explained(error, address)}") from None
    return files, root.rstrip("/")


def explained(error: Exception, address: str) -> str:
    """A library's error in one line, less any password that it quotes from the address."""
    text = without_password(" ".join(str(error).split())).rstrip(".") or type(error).__name__
    if not is_path(address) and (password := urlsplit(address).password):
        text = text.replace(password, "...").replace(unquote(password), "...")
    return text
