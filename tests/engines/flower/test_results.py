"""What the coordinator and each real site end with, for every kind of model."""

import json

import pandas as pd
import pytest

import fedspan
from fedspan import Factory, Sites
from fedspan.core.runfolder import read_run
from tests.support.flower_adapter import AdapterConsortium

NUMBERS = {"features": ["x0", "x1"]}
LABELLED = NUMBERS | {"target": "y"}
NETWORK = Factory("fedspan.neural:MLP", {"classes": 2, "inputs": 2, "hidden": [4]})
MODELS = {
    "PersonalizedClassifier": (LABELLED, {"rank": 1, "holdout": 0.25, "max_rounds": 4}),
    "FederatedGLM": (LABELLED, {"family": "binomial", "site_effects": True}),
    "FederatedPCA": (NUMBERS, {"n_components": 1}),
    "MatrixCompletion": (
        {"features": ["user", "item"], "target": "x0"},
        {"rank": 1, "max_rounds": 3},
    ),
    "NeuralClassifier": (
        LABELLED,
        {"module": NETWORK, "method": {"name": "FedRep", "head": "head"}, "rounds": 2},
    ),
}


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("kind", MODELS)
def test_a_site_ends_with_its_own_part_and_the_coordinator_with_none(kind, files, tmp_path, cli):
    for site, file in files.items():
        table = pd.read_csv(file)
        table.assign(user=site + (table.index // 5).astype(str), item=table.index % 5).to_csv(
            file, index=False
        )
    columns, settings = MODELS[kind]
    source = Sites(list(files.values()), **columns)
    for name, engine in {"local": "local", "shared": AdapterConsortium(files)}.items():
        getattr(fedspan, kind)(**settings, engine=engine).fit(source).save(tmp_path / name)

    assert not read_run(tmp_path / "shared").private.values
    own = read_run(tmp_path / "s1" / "run")
    assert set(own.private.names) <= {"s1"}
    assert '"s2"' not in json.dumps(own.facts)
    for run in ("shared", "s1/run"):
        assert cli("report", tmp_path / run).code == 0

    new = tmp_path / "new.csv"
    new.write_text(files["s1"].read_text())
    for run, options in {"local": ["--site-name", "s1"], "s1/run": []}.items():
        outcome = cli("predict", tmp_path / run, new, "--out", tmp_path / run / "p.csv", *options)
        assert (outcome.code, outcome.err) == (0, "")
    predicted = (pd.read_csv(tmp_path / run / "p.csv") for run in ("local", "s1/run"))
    pd.testing.assert_frame_equal(*predicted, atol=1e-6)
