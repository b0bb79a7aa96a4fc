"""Real SFTP and S3 servers on loopback, and a line to them that a test can cut."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

HOST = "127.0.0.1"
USER = getpass.getuser()
#: The made-up account on SeaweedFS. Its password holds every sign that an address gives a meaning.
ACCOUNT, PASSWORD = "ann", "Zq7Kv2Wm9/x@y:z#w? 9"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test/secret+key"
BUCKET = "studies"


def program(name, package):
    """The server's path. The test is skipped without it, except in CI."""
    if found := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return found
    stop = pytest.fail if os.environ.get("FEDSPAN_REQUIRE_SERVERS") else pytest.skip
    return stop(f"`{name}` is not on PATH: install {package}")


def new_key(path):
    """Write a private SSH key, and return the public one."""
    key = Ed25519PrivateKey.generate()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    form = formats.PrivateFormat.OpenSSH
    path.write_bytes(key.private_bytes(formats.Encoding.PEM, form, formats.NoEncryption()))
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    return public.decode()


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextmanager
def running(command, folder, ports):
    """Run a server until the block ends. The block begins once it listens on these ports."""
    log = folder / "server.log"
    with log.open("wb") as out:
        process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=out)
    try:
        deadline = time.monotonic() + 120
        while ports:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
            with suppress(OSError), socket.create_connection((HOST, ports[0])):
                ports = ports[1:]
            time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def openssh(folder):
    """A server that neither renames nor deletes. Yields its port and public key.

    It admits the current user with the key `folder/client`.
    """
    sshd, (port,) = program("sshd", "OpenSSH's server"), free_ports(1)
    if os.geteuid() == 0:  # as root it needs the folder that its service would make
        Path("/run/sshd").mkdir(exist_ok=True)
    public = new_key(folder / "host")
    (folder / "authorized").write_text(new_key(folder / "client"))
    settings = {
        "ListenAddress": f"{HOST}:{port}",
        "HostKey": folder / "host",
        "AuthorizedKeysFile": folder / "authorized",
        "AuthenticationMethods": "publickey",
        "PidFile": "none",
        "StrictModes": "no",
        "DisableForwarding": "yes",
        "Subsystem": "sftp internal-sftp",
        "ForceCommand": f"internal-sftp -d {folder} -P posix-rename,rename,remove",
    }
    (folder / "config").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
    with running([sshd, "-D", "-e", "-f", folder / "config"], folder, [port]):
        yield port, public


@contextmanager
def seaweedfs(folder):
    """Yields the ports of its S3 server and of its SFTP server, and the latter's public key.

    That one takes a password, which OpenSSH would check against the machine's own accounts.
    """
    weed, public = program("weed", "seaweedfs, from conda-forge"), new_key(folder / "host")
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": ACCOUNT, "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    user = {"Username": ACCOUNT, "Password": PASSWORD, "HomeDir": "/", "Permissions": {"/": ["*"]}}
    (folder / "users.json").write_text(json.dumps([user]))
    parts = ("master", "volume", "filer", "s3")
    names = ["sftp.port", *(f"{part}.port{grpc}" for part in parts for grpc in ("", ".grpc"))]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ports | {
        "ip": HOST,
        "dir": folder,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 8,
        "volume.max": 40,
        "volume.minFreeSpace": "10MiB",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
        "sftp": "true",
        "sftp.sshPrivateKey": "host",
        "sftp.userStoreFile": "users.json",
        **{f"{part}.localSocket": f"{part}.sock" for part in ("filer", "s3", "sftp")},
    }
    served = [ports["s3.port"], ports["sftp.port"]]
    with running([weed, "server", *(f"-{k}={v}" for k, v in flags.items())], folder, served):
        yield *served, public
    for part in parts:  # it offers no other place for these
        port = ports[f"{part}.port.grpc"]
        Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


class Line:
    """Relays a port of its own to a server's."""

    def __init__(self, server_port):
        self._server, self._listener = (HOST, server_port), socket.create_server((HOST, 0))
        self.port, self._ends = self._listener.getsockname()[1], []
        #: The connections so far, and the bytes after which each new one is cut.
        self.connections, self.allowance = 0, float("inf")
        #: Whether it hangs up on every caller, and the ends that lose all that they are sent.
        self.is_down, self._dead = False, set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        _hang_up(self._ends)

    def go_dead(self):
        """Let the open connections fall silent, as a firewall does with idle ones."""
        self._dead = set(self._ends)

    def close(self):
        _hang_up([self._listener, *self._ends])
        for end in (self._listener, *self._ends):
            end.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                caller = self._listener.accept()[0]
                if self.is_down:
                    caller.close()
                    continue
                ends = caller, socket.create_connection(self._server)
                self._ends += ends
                self.connections += 1
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, source, target):
        left = self.allowance
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (chunk := source.recv(1 << 14)) and (left := left - len(chunk)) > 0:
                if target not in self._dead:
                    target.sendall(chunk)
        _hang_up([source, target])


def _hang_up(ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
