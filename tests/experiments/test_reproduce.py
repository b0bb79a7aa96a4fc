import json

import pandas as pd
import pytest

from fedspan.experiments.reproduction import Setup, catalogue


@pytest.mark.parametrize("name", catalogue())
def test_the_quick_version_writes_its_figure_and_table(cli, tmp_path, name):
    outcome = cli("reproduce", name, "--quick", "--out", tmp_path, "--json")
    assert outcome.code == 0, outcome.err
    files = json.loads(outcome.out)
    assert len(pd.read_csv(files["table"])) > 1
    assert sorted(map(str, tmp_path.iterdir())) == [files["table"], files["figure"]]


def test_fedrep_needs_fewer_rows_than_training_alone(tmp_path):
    table = catalogue()["fedrep-rows"].run(Setup(True, None, 0, tmp_path))
    errors = table[table["rows"] == 10].groupby("method")["mse"].mean()
    assert errors["FedRep"] < 0.1 * min(errors["Local only"], errors["FedAvg"])


def test_the_codes_protocol_searches_each_rate_but_fedreps(tmp_path):
    setup = Setup(True, None, 0, tmp_path, seeds=1, only=("FedRep", "Local"))
    table = catalogue()["fedrep-tables-code"].run(setup)
    assert dict(zip(table["method"], table["rate"], strict=True)) == {"FedRep": 0.05, "Local": 0.1}


def test_a_finished_trial_is_not_run_again(tmp_path):
    calls = []
    for seed in (0, 0, 1):
        Setup(True, None, seed, tmp_path).trial("one", lambda: calls.append(1))
    assert len(calls) == 2


def test_a_wrong_name_or_missing_data_says_what_to_do(cli, tmp_path):
    assert "fedrep-tables" in cli("reproduce", "figure-9", "--out", tmp_path).err
    assert "--data" in cli("reproduce", "fedrep-epochs", "--out", tmp_path).err
    assert "FedRep" in cli("reproduce", "fedrep-tables", "--only", "x", "--out", tmp_path).err
