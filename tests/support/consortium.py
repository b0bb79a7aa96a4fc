"""A study on loopback, run with the commands that its coordinator and its sites would type."""

import hashlib
import json
import shutil
import socket
import time
from contextlib import suppress

import psutil
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedspan.protocol.keys import AGREEMENT_KEY, ensure_site_keys, write_secret
from fedspan.protocol.log import read_sent
from fedspan.protocol.site_state import NOISE_KEY
from tests.support import forked

#: Only a hang takes this long.
PATIENCE = 900


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return str(float(value))  # JSON has no inf
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def write_toml(path, given):
    path.write_text("".join(f"{key} = {as_toml(value)}\n" for key, value in given.items()))
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def seed_secrets(home, site):
    """A site's noise and its totals' last bits follow from these, so tests fix them."""
    seed = hashlib.sha256(site.encode()).digest()
    key = X25519PrivateKey.from_private_bytes(seed)
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    write_secret(home / AGREEMENT_KEY, pem)
    write_secret(home / NOISE_KEY, seed)


class Consortium:
    """Every party has a folder of its own, and only invitations and public keys cross."""

    def __init__(self, folder, tables, **study):
        self.folder, self.sites, self.processes = folder, list(tables), {}
        self.coordinator = folder / "coordinator"
        (self.coordinator / "keys").mkdir(parents=True)
        self.address = f"127.0.0.1:{free_port()}"
        study = {"address": self.address, "sites": self.sites, "timeout": PATIENCE} | study
        write_toml(self.coordinator / "study.toml", study)
        for site, table in tables.items():
            seed_secrets(folder / site / site, site)
            shutil.copy(ensure_site_keys(folder / site / site, site), self.coordinator / "keys")
            table.to_csv(folder / site / "data.csv", index=False)

    def __enter__(self):
        self.start("coordinator", "deploy", "invite", "study.toml")
        assert self.wait("coordinator") == 0, self.output("coordinator")
        return self

    def __exit__(self, *_):
        for party in self.processes:
            self.kill(party)

    def start(self, party, *arguments):
        own = self.folder / party
        self.processes[party] = forked.start(["-m", "fedspan", *arguments], own, own / "output.txt")

    def run(self):
        self.start("coordinator", "deploy", "run", "study.toml", "--out", "run")

    def join(self, site, *options, party=None):
        party = party or site
        shutil.copy(self.coordinator / "study.invitation", self.folder / party)
        self.start(
            party, "deploy", "join", site, "data.csv", "--invitation", "study.invitation", *options
        )

    def family(self, party):
        """The party's command and all that it started."""
        if self.processes[party].exitcode is not None:
            return []
        root = psutil.Process(self.processes[party].pid)
        return [root, *root.children(recursive=True)]

    def kill(self, party):
        """As a power cut would: nothing gets to say goodbye."""
        family = self.family(party)
        for send in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    send(process)
        self.processes[party].join()

    def wait(self, party):
        self.processes[party].join(PATIENCE)
        return self.processes[party].exitcode

    def wait_for_round(self, site, number):
        deadline = time.monotonic() + PATIENCE
        while not any(line.get("round", 0) >= number for line in self.sent(site)):
            for party in ("coordinator", site):
                assert self.processes[party].exitcode is None, self.output(party)
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def wait_for(self, party, words):
        deadline = time.monotonic() + PATIENCE
        while words not in self.output(party):
            assert self.processes[party].exitcode is None and time.monotonic() < deadline
            time.sleep(0.05)

    def finish(self):
        for party in ("coordinator", *self.sites):
            assert self.wait(party) == 0, self.output(party)

    def home(self, site):
        return self.folder / site / site

    def sent(self, site):
        return list(read_sent(self.home(site))) if (self.home(site) / "sent.jsonl").exists() else []

    def output(self, party):
        return (self.folder / party / "output.txt").read_text()


def listening_hosts(processes):
    hosts = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            listening = (c for c in process.net_connections() if c.status == psutil.CONN_LISTEN)
            hosts |= {connection.laddr.ip.removeprefix("::ffff:") for connection in listening}
    return hosts
