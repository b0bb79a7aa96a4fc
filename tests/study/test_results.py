"""What the coordinator and each real site end with, for every kind of model."""

import json
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import Factory, Sites
from fedspan.core.release import Floors
from fedspan.core.runfolder import read_run
from tests.support.folder_study import FolderStudy

NUMBERS = {"features": ["x0", "x1"]}
LABELLED = NUMBERS | {"target": "y"}
NETWORK = {"factory": "fedspan.neural:MLP", "arguments": {"classes": 2, "inputs": 2, "hidden": [4]}}
MODELS = {
    "PersonalizedClassifier": (LABELLED, {"rank": 1, "holdout": 0.25, "max_rounds": 2}),
    "FederatedGLM": (LABELLED, {"family": "binomial", "site_effects": True}),
    "FederatedPCA": (NUMBERS, {"n_components": 1}),
    "MatrixCompletion": (
        {"features": ["user", "item"], "target": "x0"},
        {"rank": 1, "max_rounds": 3},
    ),
    "NeuralClassifier": (
        LABELLED,
        {"module": NETWORK, "method": {"name": "FedRep", "head": "head"}, "rounds": 2}
        | {"lr": 0.01, "epsilon": np.inf},
    ),
}


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
def test_a_site_ends_with_its_own_part_and_the_coordinator_with_none(secure, tables, tmp_path, cli):
    tables = {
        site: table.assign(user=[f"{site}{n // 3}" for n in range(len(table))]).assign(
            item=np.arange(len(table)) % 5
        )
        for site, table in tables.items()
    }
    plan = [{"name": k, "model": k, "data": d, "settings": s} for k, (d, s) in MODELS.items()]
    study = FolderStudy(cli, tmp_path, tables, analysis=plan, secure=secure)
    with patch("fedspan.report.plots.render", return_value=b""):  # they are drawn below
        study.watch(floors=Floors(level_count=1))
    assert (study.home("s1") / "run" / "report.html").exists()

    new = tmp_path / "s1" / "data.csv"
    files = [tmp_path / site / "data.csv" for site in tables]
    for kind, (columns, settings) in MODELS.items():
        runs = {"local": tmp_path / kind, "own": study.home("s1") / "run" / kind}
        if "module" in settings:
            settings = settings | {"module": Factory(*NETWORK.values())}
        getattr(fedspan, kind)(**settings).fit(Sites(files, **columns)).save(runs["local"])
        assert not read_run(study.out / kind).private.values
        own = read_run(runs["own"])
        assert set(own.private.names) <= {"s1"}
        assert '"s2"' not in json.dumps(own.facts)
        assert own.site_rows == {
            "s0": None if secure else 30,
            "s1": 45,
            "s2": None if secure else 60,
        }
        for run in (study.out / kind, runs["own"]):
            assert cli("report", run).code == 0
        for name, options in {"local": ["--site-name", "s1"], "own": []}.items():
            outcome = cli("predict", runs[name], new, "--out", runs[name] / "p.csv", *options)
            assert (outcome.code, outcome.err) == (0, "")
        predicted = (pd.read_csv(run / "p.csv") for run in runs.values())
        pd.testing.assert_frame_equal(*predicted, atol=1e-6)

    shared, own = (
        fedspan.load(run / "PersonalizedClassifier") for run in (study.out, runs["own"].parent)
    )
    local = fedspan.load(tmp_path / "PersonalizedClassifier")
    assert set(shared.site_scores_) == (set() if secure else set(tables))
    assert own.site_scores_["s1"] == pytest.approx(local.site_scores_["s1"])
    assert shared.comparison_["error"] == pytest.approx(local.comparison_["error"])
