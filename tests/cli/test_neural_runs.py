import sys

import pandas as pd

import fedspan
from tests.support.personal_cases import low_rank_case


def test_predict_and_adapt_take_the_user_s_module(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    (tmp_path / "two_layers.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 1))\n"
    )
    table = low_rank_case(sites=3).table()
    table.to_csv("data.csv", index=False)
    model = fedspan.NeuralRegressor("two_layers:build", {"name": "FedRep", "head": "1"}, rounds=2)
    model.fit(fedspan.Sites("data.csv", site="site", target="y")).save("run")

    assert "module" in cli("predict", "run", "data.csv", "--out", "out.csv").err
    module = ("--module", "two_layers:build")
    assert cli("predict", "run", "data.csv", "--out", "out.csv", *module).code == 0
    expected = model.predict(table, sites=table["site"])
    assert abs(pd.read_csv("out.csv")["prediction"] - expected).max() < 1e-6
    assert cli("adapt", "run", "data.csv", "--out", "more", *module).code == 0
