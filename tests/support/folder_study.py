"""A study through a folder, run in this process with the commands that its parties would type."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from fedspan.protocol.log import read_sent
from fedspan.protocol.site import log
from fedspan.study.coordinating import Coordination
from fedspan.study.joining import Invited
from fedspan.study.studyfile import StudyFile
from tests.support.consortium import seed_secrets, write_toml

AWAITING = 75


class FolderStudy:
    """Every party has a folder of its own. They share `exchange`, unless `shared` is false."""

    def __init__(self, cli, root, tables, shared=True, **study):
        self._locate(cli, root, list(tables), shared)
        (self.coordinator / "keys").mkdir(parents=True)
        self.write(**study)
        for site, table in tables.items():
            seed_secrets(self.home(site), site)
            assert cli("deploy", "key", site, "--folder", self.home(site)).code == 0
            shutil.copy(self.home(site) / f"{site}.pub", self.coordinator / "keys")
            table.to_csv(root / site / "data.csv", index=False)
        self.invited = cli("deploy", "invite", self.path)
        assert self.invited.code == 0, self.invited.err
        for site in self.sites:
            shutil.copy(self.path.with_suffix(".invitation"), root / site)

    @classmethod
    def existing(cls, cli, root, sites):
        """A study whose parties' folders are there already."""
        study = cls.__new__(cls)
        study._locate(cli, root, sites, shared=True)
        return study

    def _locate(self, cli, root, sites, shared):
        self.cli, self.root, self.sites, self.shared = cli, root, sites, shared
        self.coordinator = root / "coordinator"
        self.out, self.path = self.coordinator / "run", self.coordinator / "study.toml"

    def write(self, **study):
        folder = "../exchange" if self.shared else "exchange"
        write_toml(self.path, {"folder": folder, "sites": self.sites} | study)

    def exchange(self, party="coordinator"):
        return self.root / ("" if self.shared else party) / "exchange"

    def home(self, site):
        return self.root / site / site

    def run_command(self):
        return ["deploy", "run", self.path, "--out", self.out]

    def site_command(self, command, site):
        own = self.root / site
        files = own / "data.csv", "--invitation", own / "study.invitation"
        return ["deploy", command, site, *files, "--folder", self.home(site)]

    def run(self, *options):
        return self.cli(*self.run_command(), "--once", *options)

    def join(self, site, *options):
        return self.cli(*self.site_command("join", site), "--once", *options)

    def review(self, site, *options):
        return self.cli(*self.site_command("review", site), *options)

    def finish(self, *options, most=400):
        """Hand over until nobody waits. Returns each party's last outcome."""
        self.passes = 0
        while True:
            outcomes = {"coordinator": self.run()}
            for site in self.sites:
                self._carry("coordinator", site, site)
                outcomes[site] = self.join(site, *options)
                self._carry(site, "coordinator", site)
            self.passes += 1
            if outcomes["coordinator"].code != AWAITING:
                return outcomes
            assert self.passes < most, outcomes

    def watch(self, exchange=None, **own):
        """Every party stays until the end, each in a thread."""
        # Each site puts the logger's level back as it found it, which threads do out of order.
        with patch.object(log, "setLevel"), ThreadPoolExecutor(len(self.sites)) as pool:
            joined = []
            for site in self.sites:
                files = self.root / site / "data.csv", self.root / site / "study.invitation"
                invited = Invited(site, *files, self.home(site), **own)
                invited.review()
                out = self.home(site) / "run"
                joined.append(pool.submit(invited.join, out, len, timeout=300, exchange=exchange))
            Coordination(StudyFile.read(self.path), self.out, len, exchange).run()
            assert [site.result() for site in joined] == [[]] * len(self.sites)

    def sent(self, site):
        return list(read_sent(self.home(site))) if (self.home(site) / "sent.jsonl").exists() else []

    def _carry(self, sender, receiver, site):
        if not self.shared and (files := self.exchange(sender) / site).exists():
            shutil.copytree(files, self.exchange(receiver) / site, dirs_exist_ok=True)


def assert_all_succeed(outcomes):
    assert {party: o.err for party, o in outcomes.items() if o.code} == {}
