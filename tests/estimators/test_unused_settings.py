"""A setting changes the result, or is refused."""

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import Sites
from fedspan.core.errors import DataError, SettingError


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(60, 2)), columns=["x", "y"])
    return rows.assign(stage=rng.integers(1, 4, 60), sick=np.arange(60) % 2, site=np.arange(60) % 3)


@pytest.fixture
def path(table, tmp_path):
    table.to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def network(**settings):
    torch = pytest.importorskip("torch")
    return fedspan.NeuralClassifier(torch.nn.Linear(2, 2), rounds=1, **settings)


@pytest.mark.parametrize("part", ["1 + .", "1 + offset(x)"])
def test_a_random_part_holds_only_terms(table, part):
    with pytest.raises(SettingError, match="a random part cannot hold"):
        fedspan.FederatedMixed(f"y ~ x + ({part} | site)").fit(table)


@pytest.mark.parametrize("setting", [{"input_keys": ["x"]}, {"target_key": "y"}])
def test_a_network_refuses_the_keys_of_items_for_a_table(table, path, setting):
    frame = table[["x", "y"]]
    files = Sites(path, site="site", target="sick", features=["x", "y"])
    for rows in ([frame, table["sick"]], [frame.to_numpy(), table["sick"]], [files]):
        with pytest.raises(SettingError, match="pick the parts of a Dataset's items"):
            network(**setting).fit(*rows)


@pytest.mark.parametrize("columns", [{"features": ["x", "Stage"]}, {"drop": ["y"]}])
def test_a_network_does_not_take_a_category_for_a_number(path, columns):
    with pytest.raises(SettingError, match="'stage' cannot be categorical"):
        network().fit(Sites(path, site="site", target="sick", categorical=["stage"], **columns))


@pytest.mark.parametrize("columns", [{"features": ["x", "y"]}, {"drop": ["stage"]}])
def test_a_networks_target_and_unused_columns_can_be_categorical(path, columns):
    files = Sites(path, site="site", target="sick", categorical=["stage", "sick"], **columns)
    assert list(network().fit(files).feature_names_in_) == ["x", "y"]


def test_a_completion_cannot_drop_its_items(path):
    files = Sites(path, target="y", features=["site", "stage"], drop=["stage"])
    with pytest.raises(SettingError, match="'stage', which is also dropped"):
        fedspan.MatrixCompletion().fit(files)


def test_folds_do_not_pretend_to_keep_groups_together(table):
    folds = fedspan.WithinSiteKFold(2).split(table, groups=table["stage"], sites=table["site"])
    with pytest.raises(DataError, match="give sites or groups, not both"):
        next(folds)
