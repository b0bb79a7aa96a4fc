"""A connection to an SFTP server.

fsspec has one too, but it hands the password to any server that answers, and waits for ever on a
line that has gone dead.
"""

import io
import logging
import weakref
from typing import Any

import fsspec.config
import paramiko

from fedspan.core.errors import SiteError

#: How long the server may stay silent before the connection counts as dropped.
TIMEOUT_SECONDS = 60.0

# Without a handler, each dropped connection would print a traceback.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class Sftp:
    """The four methods of an fsspec file system that a study's folder needs.

    Args:
        given: Keywords of paramiko's `connect`. They override those in fsspec's configuration.
    """

    def __init__(self, host: str, **given: Any) -> None:
        options = fsspec.config.conf.get("sftp", {}) | {k: v for k, v in given.items() if v}
        client = paramiko.SSHClient()
        weakref.finalize(self, client.close)
        client.load_system_host_keys()
        client.set_missing_host_key_policy(_RefuseUnknown())
        try:
            client.connect(host, **{"timeout": TIMEOUT_SECONDS} | options)
        except paramiko.BadHostKeyException:
            raise SiteError(
                f"the SFTP server {host} shows another key than the one in ~/.ssh/known_hosts: "
                "ask whoever runs it whether its key has changed"
            ) from None
        except paramiko.SSHException as error:
            line = client.get_transport()
            if not (line.is_active() and line.initial_kex_done):
                raise  # it dropped, and the login is not to blame
            # This is not tried again, since a server may lock the account.
            raise SiteError(
                f"the SFTP server {host} refused the login ({str(error).rstrip('.')}): check the "
                "user's name, and use an SSH key or set FSSPEC_SFTP_PASSWORD. fedspan stores no "
                "password"
            ) from None
        client.get_transport().set_keepalive(TIMEOUT_SECONDS)
        self._sftp = client.open_sftp()
        self._sftp.get_channel().settimeout(TIMEOUT_SECONDS)

    def ls(self, path: str, detail: bool = False) -> list[str]:
        return list(self._sftp.listdir(path or "/"))

    def cat_file(self, path: str) -> bytes:
        self._sftp.getfo(path, content := io.BytesIO())
        return content.getvalue()

    def pipe_file(self, path: str, content: bytes) -> None:
        self._sftp.putfo(io.BytesIO(content), path)

    def mkdir(self, path: str, create_parents: bool = False) -> None:
        self._sftp.mkdir(path)


class _RefuseUnknown(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: paramiko.SSHClient, host: str, key: paramiko.PKey) -> None:
        raise SiteError(
            f"the SFTP server {host} is not in ~/.ssh/known_hosts: connect once with `sftp`, and "
            f"accept its key if whoever runs it confirms the fingerprint {key.fingerprint}"
        )
