"""A study through a folder that is amended, and all that its totals are sums of."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pandas as pd

from fedspan.core.studyfolder import read_study
from fedspan.protocol.site import Site
from tests.support.folder_study import FolderStudy
from tests.support.isolating import isolated


def trial(sizes=(200, 200, 200), seed=0):
    """Each site's table, with no missing value. `y` is what the recoveries are after."""
    rng, n = np.random.default_rng(seed), sum(sizes)
    table = pd.DataFrame(
        {
            "patient": np.arange(n),
            "arm": rng.choice(["drug", "placebo"], n),
            "sex": rng.choice(["F", "M"], n),
            "age": rng.normal(60, 10, n).round(),
            "bmi": rng.normal(27, 4, n).round(1),
        }
    )
    table["y"] = (0.5 * (table.arm == "drug") + 0.02 * table.age + rng.normal(size=n)).round(3)
    table["died"] = rng.binomial(1, np.where(table.arm == "drug", 0.3, 0.45))
    sites = np.repeat(list("abcdefgh"[: len(sizes)]), sizes)
    return {site: own.reset_index(drop=True) for site, own in table.groupby(sites)}


def model(name, formula, where=None, **settings):
    entry = {"name": name, "model": "FederatedGLM", "settings": {"formula": formula, **settings}}
    return entry | ({"data": {"where": where}} if where else {})


def table(name, features, by="arm"):
    return {"name": name, "model": "FederatedSummary", "data": {"features": features, "target": by}}


class Amended(FolderStudy):
    #: For the coordinator's next command only.
    next_options = ()

    def __init__(self, cli, root, tables, analyses, sites=None, **study):
        self.plan, self.tables = {"analysis": analyses, **study}, {}
        super().__init__(cli, root, tables, **self.plan)
        for site, own in tables.items():
            self.correct(site, own)
        if sites:
            self.amend(sites=sites)

    def amend(self, analyses=None, sites=None, send=True, **study):
        self.plan |= study | ({"analysis": analyses} if analyses else {})
        self.sites = list(sites or self.sites)
        self.write(**self.plan)
        assert (invited := self.cli("deploy", "invite", self.path)).code == 0, invited.err
        for site in self.sites if send is True else send:
            self.send(site)

    def send(self, site):
        shutil.copy(self.path.with_suffix(".invitation"), self.root / site)

    def correct(self, site, own):
        self.tables[site] = own
        own.to_csv(self.root / site / "data.csv", index=False)

    def run(self, *options):
        options, self.next_options = (*options, *self.next_options), ()
        return super().run(*options)

    def redo(self):
        self.next_options = ["--corrected"]
        return self.finish()

    def record(self, site=None):
        return read_study(self.home(site) / "run" if site else self.out)

    def asked(self, site="a"):
        """The analyses of all the replies that a site has sent, in order."""
        return [line["analysis"] for line in self.sent(site) if "analysis" in line]

    @contextmanager
    def watched(self):
        """Note what each person's `y` is multiplied by, in every total of a regression or table."""
        self.totals, step = {}, Site._step

        def spy(site, opened, request, details, state):
            passed, sent = step(site, opened, request, details, state)
            data, rows, name = opened.gate.host.data, opened.gate.host.prepared, site._settings.name
            if len(data.order) and ("X" in rows or "group" in rows):
                own = self.tables[name].iloc[data.lines[data.order] - 2]
                matrix = rows["X"] if "X" in rows else rows["group"][:, None] == np.arange(4)
                whose = "" if opened.approved.policy.secure else name
                total = (
                    details["run"],
                    details["attempt"],
                    request.exchange,
                    len(details.get("pooled", ())),
                )
                terms = self.totals.setdefault((*total, whose), {})
                terms.update(
                    zip(zip(own.patient, own.index, own.y, strict=True), matrix, strict=True)
                )
                if passed.waiting:
                    terms[None] = "noise"
            return passed, sent

        with patch.object(Site, "_step", spy):
            yield

    def singled_out(self):
        """Fewer than five people whose `y` some combination of those totals rests on, or None."""
        totals = [terms for terms in self.totals.values() if None not in terms]
        blocks = [
            pd.DataFrame(list(terms.values()), [(who, y) for who, _, y in terms], dtype=float)
            for terms in totals
        ]
        if not blocks:
            return None
        whole = pd.concat([block.groupby(level=0).sum() for block in blocks], axis=1).fillna(0)
        whole = whole[[not np.isnan(y) for _, y in whole.index]]
        people, names = pd.factorize(np.array([who for who, _ in whole.index]))
        found = isolated(whole.to_numpy(), people, 4)
        return found and sorted(names[found].tolist())
