"""A fit and its page from totals alone, as under secure sums."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from fedspan import Factory, FedspanWarning, NeuralClassifier, NeuralRegressor, Sites, Study
from fedspan.core.private import PrivateState
from fedspan.models.neural import report as page
from fedspan.neural import SCAFFOLD, Auto, FedRep
from tests.fixtures.saved_runs import RUNS
from tests.support.networks import assert_same_models, site_rows
from tests.support.solo_engine import SoloEngine


class TotalsOnly(SoloEngine):
    secure = True

    def open(self, source):
        census = super().open(source)
        return replace(census, rows=dict.fromkeys(census.rows), total=sum(census.rows.values()))

    def exchange(self, request):
        before = len(self.log)
        answer = super().exchange(request)
        sent = [[(n, v.shape) for n, v in own.total.items()] for *_, own in self.log[before:]]
        assert all(shapes == sent[0] for shapes in sent)
        return replace(answer, facts={})

    def collect(self, names):
        return PrivateState()


@pytest.mark.parametrize("method", [FedRep("head", 2), Auto("head"), SCAFFOLD()], ids=repr)
def test_the_score_and_the_page_need_only_totals(method):
    settings = {"rounds": 5, "lr": 0.01, "holdout": 0.3}
    module, rows = Factory("tests.support.networks:mlp"), site_rows()
    plain = NeuralClassifier(module, method, **settings).fit(*rows)
    secure = NeuralClassifier(module, method, engine=TotalsOnly(), **settings).fit(*rows)
    assert secure.score_ == pytest.approx(plain.score_) and secure.site_scores_.empty
    shown = page.page(secure._record)
    assert shown.verdict == page.page(plain._record).verdict
    assert shown.lead[0].startswith("Used 30 rows from 5 sites")
    assert "Each site's own score stayed at the site." in str(shown.sections)


def test_a_report_needs_no_torch(tmp_path):
    arguments = ["report", str(RUNS / "v1-neural-classifier"), "--out", str(tmp_path / "r.html")]
    code = f"import sys, fedspan.cli.main as cli\ntry: cli.main({arguments})\n"
    code += "finally: assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def plan(data, **settings):
    settings = {"module": "tests.support.networks:mlp", "rounds": 4, "holdout": 0.25} | settings
    settings |= {"lr": 0.01}
    return {"name": "net", "model": "NeuralClassifier", "data": data, "settings": settings}


@pytest.mark.parametrize("method", [{"name": "Auto", "head": "head"}, "SCAFFOLD"], ids=str)
def test_a_secure_study_over_datasets_equals_the_local_fit(method, tmp_path):
    X, y, sites = site_rows((40, 44, 60))
    files = [tmp_path / f"{site}.npz" for site in sorted(set(sites))]
    for file in files:
        np.savez(file, x=X[sites == file.stem], y=y[sites == file.stem])
    analysis = plan({}, method=method, dataset="tests.support.networks:read_pairs")
    study = Study({"secure": True, "analysis": [analysis]})
    found = study.run(files, tmp_path / "out", allow="tests")["net"]
    expected = NeuralClassifier(**analysis["settings"]).fit(Sites(files))
    assert_same_models(found, expected)
    assert found.score_ == pytest.approx(expected.score_) and found.site_scores_.empty
    with pytest.warns(FedspanWarning, match="analysis 'net' failed.*--allow tests"):
        assert not study.run(files)


def test_the_defaults_work_from_secure_sums_on_a_raw_table(tmp_path):
    X, _, sites = site_rows((40, 44, 60))
    rows = pd.DataFrame(1000 * X + 5000, columns=list("abcd")).assign(y=300 * X[:, 0], site=sites)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    data = {"target": "y", "site": "site"}
    module = {
        "factory": "fedspan.neural:MLP",
        "arguments": {"classes": 1, "inputs": 4, "hidden": [8]},
    }
    plan = {"model": "NeuralRegressor", "data": data, "settings": {"module": module, "rounds": 2}}
    (found,) = Study(plan | {"secure": True}).run(tmp_path / "rows.csv").values()
    expected = NeuralRegressor(module, rounds=2).fit(Sites(tmp_path / "rows.csv", **data))
    assert (found.optimizer_, found.lr_) == (expected.optimizer_, expected.lr_)
    np.testing.assert_allclose(found.predict(rows, sites), expected.predict(rows, sites), atol=0.1)


def test_a_rare_class_is_held_to_the_floor(tmp_path):
    X, y, sites = site_rows((40, 44, 60), classes=2)
    y[np.flatnonzero(sites == "s0")[:2]] = 2
    files = [tmp_path / f"{site}.npz" for site in sorted(set(sites))]
    for file in files:
        np.savez(file, x=X[sites == file.stem], y=y[sites == file.stem])
    study = Study({"analysis": [plan({}, dataset="tests.support.networks:read_pairs")]})
    with pytest.warns(FedspanWarning, match="level of column 'target' has fewer than 5 rows"):
        assert not study.run(files, allow="tests")


class Mirrored(TensorDataset):
    """Rows whose class is the sign of their first value, after a random change of sign."""

    def __getitem__(self, row):
        x = self.tensors[0][row] * (-1) ** torch.randint(2, ())
        return x, int(x[0] > 0)


def read_mirrored(path):
    return Mirrored(torch.tensor(np.load(path)["x"]))


def test_real_sites_train_on_the_targets_of_each_rounds_draw(tmp_path):
    X, _, sites = site_rows((40, 44, 60))
    files = [tmp_path / f"{site}.npz" for site in sorted(set(sites))]
    for file in files:
        np.savez(file, x=X[sites == file.stem])
    settings = {"module": {"factory": "torch.nn:Linear"}, "method": "FedAvg", "rounds": 3, "lr": 3}
    settings["module"]["arguments"] = {"in_features": 4, "out_features": 2}
    settings["dataset"] = f"{__name__}:read_mirrored"
    study = Study({"model": "NeuralClassifier", "settings": settings})
    (found,) = study.run(files, allow=["tests", "torch"]).values()
    assert found.score(X, 1 * (X[:, 0] > 0)) > 0.9
