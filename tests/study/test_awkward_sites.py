"""A study equals the direct fit, whatever its sites lack and in whichever order it asks."""

import json
import os
import re
import warnings
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.core.studyfolder import read_study
from fedspan.protocol.keys import agreement_key
from fedspan.protocol.secure.masks import Masks
from fedspan.study.own_rows import OwnRows
from fedspan.study.plan import Plan
from tests.support import awkward
from tests.support.agreement import assert_same_runs
from tests.support.folder_study import FolderStudy, assert_all_succeed
from tests.support.overhearing import overhearing

pytestmark = pytest.mark.filterwarnings("ignore")

NO_FLOORS = {"min_rows": 1, "min_level_count": 1}
#: The floors rightly change these: they hide counts, coarsen curves and move held-out rows.
CHANGED_BY_FLOORS = {"table", "curves", "regressor", "curved", "classifier", "auto", "imputed"}
#: And they leave out items with few raters.
CHANGED_BY_FLOORS |= {"completion", "projected completion"}
#: Words of the refusals that the floors bring about.
FOR_A_FLOOR = ("fewer than", "three for each coefficient", "would change the other analysis")
#: Each pair of seeds has every trouble and every analysis. Raise it for a wider search.
SEEDS = range(int(os.environ.get("FEDSPAN_TEST_CONSORTIA", "2")))


def pool(tables, file):
    pd.concat(table.assign(site=site) for site, table in tables.items()).to_csv(file, index=False)


class Case:
    def __init__(self, seed, folder):
        self.tables, self.analyses = awkward.consortium(seed), awkward.plan(seed)
        self.files = [folder / f"{site}.csv" for site in self.tables]
        for file, table in zip(self.files, self.tables.values(), strict=True):
            table.to_csv(file, index=False)
        self.pooled = folder / "pooled.csv"
        pool(self.tables, self.pooled)
        self._direct = {}

    def _fit_directly(self, name, file):
        if (name, file) not in self._direct:
            (entry,) = (entry for entry in self.analyses if entry["name"] == name)
            with warnings.catch_warnings(action="ignore"):
                (analysis,) = Plan.parse({"analysis": [entry]}).analyses
                rows = fedspan.Sites(file, site="site", **analysis.data)
                self._direct[name, file] = analysis.estimator().fit(rows)._record
        return self._direct[name, file]

    def rehearse(self, files, plan, **floors):
        study = fedspan.Study({"analysis": self.analyses} | plan)
        return study.run(files, allow="examples", **floors)

    def rehearse_under_floors(self, plan, kept):
        """Also writes the rows that the sites do not leave out to the file `kept`."""
        with patch.object(OwnRows, "screen", autospec=True, side_effect=OwnRows.screen) as screen:
            result = self.rehearse(self.files, plan)
        sites = {call.args[0]._site: call.args[0] for call in screen.call_args_list}
        left_out = {site: own._rows[own.screening.left_out] for site, own in sites.items()}
        pool({site: table.drop(left_out[site]) for site, table in self.tables.items()}, kept)
        return result

    def assert_equals_direct_fit(self, runs, file=None, but=()):
        for name in sorted(runs.keys() - set(but)):
            found, expected = runs[name], self._fit_directly(name, file or self.pooled)
            assert (found.n_rows, found.n_sites) == (expected.n_rows, expected.n_sites), name
            is_network = any(array.dtype == np.float32 for array in expected.shared.values())
            assert_same_runs(found, expected, 1e-5 if is_network else 1e-6)


@pytest.fixture(scope="module", params=SEEDS)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp("consortium"))


def records(result):
    return {name: model._record for name, model in result.items()}


def test_a_plain_rehearsal_of_one_file_equals_the_direct_fit(case):
    result = case.rehearse(case.pooled, {"data": {"site": "site"}, "secure": False}, **NO_FLOORS)
    assert result.failures == {}
    case.assert_equals_direct_fit(records(result))


def test_a_plain_rehearsal_refuses_only_for_a_floor(case, tmp_path):
    result = case.rehearse_under_floors({"secure": False}, kept := tmp_path / "kept.csv")
    for name, why in result.failures.items():
        assert re.search(f"refuses to answer .*({'|'.join(FOR_A_FLOOR)})", why), name
    case.assert_equals_direct_fit(records(result), kept, but=CHANGED_BY_FLOORS)


def test_a_secure_rehearsal_equals_the_direct_fit_and_no_site_stands_out(case):
    with overhearing() as heard:
        result = case.rehearse(case.files, {"secure": True}, **NO_FLOORS)
    assert result.failures == {}
    case.assert_equals_direct_fit(records(result))
    # All that is not under a mask is alike at every site, rows or none.
    visible = defaultdict(set)
    for each in heard:
        if "wanted" in each.request.details:
            plain = {k: v for k, v in each.reply.details.items() if k != "fingerprint"}
            shapes = {name: array.shape for name, array in each.reply.arrays.items()}
            visible[json.dumps(each.request.details)].add(
                json.dumps([plain, shapes], sort_keys=True)
            )
    assert [replies for replies in visible.values() if len(replies) > 1] == []


def test_real_sites_approve_what_a_rehearsal_passes_and_give_its_results(
    case, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedspan.study.amending.write_reports", lambda *_: None)  # which is slow
    study = FolderStudy(cli, tmp_path, case.tables, secure=True, analysis=case.analyses)
    # So that they draw the rehearsal's noise, and the results can be compared to the last bit.
    monkeypatch.setattr("fedspan.protocol.site.Site._keyed", lambda site, rows: rows)
    secrets = {s: Masks(s, agreement_key(study.home(s)), {}, "").secret for s in study.sites}
    monkeypatch.setattr("fedspan.study.rehearsal._secret_of", secrets.get)
    rehearsed = case.rehearse_under_floors({"secure": True}, kept := tmp_path / "kept.csv")
    assert rehearsed.failures == {}
    case.assert_equals_direct_fit(records(rehearsed), kept, but=CHANGED_BY_FLOORS)
    assert_all_succeed({site: study.review(site, "--allow", "examples") for site in study.sites})
    study.watch(allow=["examples"])
    for name, run in read_study(study.out).runs.items():
        for key, array in rehearsed[name]._record.shared.items():
            np.testing.assert_array_equal(run.shared[key], array, err_msg=f"{name}: {key}")
