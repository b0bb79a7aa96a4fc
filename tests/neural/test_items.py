"""Datasets, dicts, tuples and collate functions give the model that plain arrays give."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset

from fedspan import Factory, FedspanWarning, NeuralClassifier, Sites, load
from fedspan.core.errors import DataError, SettingError
from fedspan.neural import LSTM, FedRep
from tests.support.networks import Mlp, assert_same_models, built, mlp, site_rows
from tests.support.solo_engine import SoloEngine

X, Y, SITES = site_rows()
ROWS, LABELS = torch.tensor(X), torch.tensor(Y)
LEFT, RIGHT = ROWS[:, :1], ROWS[:, 1:]


class Listed(Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


class TwoInputs(Mlp):
    def forward(self, left, right):
        logits = super().forward(torch.cat([left, right], dim=1))
        return {"other": 2 * logits, "logits": logits}


class OneDict(TwoInputs):
    def forward(self, batch):
        return tuple(super().forward(**batch).values())


def network(module=None, **settings):
    settings = {"rounds": 2, "batch_size": 5, "lr": 0.1, "normalize": None} | settings
    return NeuralClassifier(module or built(mlp), FedRep("h*d", 2), **settings)


def dicts(**columns):
    rows = zip(*columns.values(), strict=True)
    return Listed(dict(zip(columns, row, strict=True)) for row in rows)


@pytest.mark.parametrize("path", ["auto", "loop"])
@pytest.mark.parametrize(
    ("kind", "rows", "settings"),
    [
        (Mlp, (TensorDataset(ROWS, 2 - LABELS, LABELS),), {"input_keys": 0, "target_key": 2}),
        (Mlp, (dicts(image=ROWS, label=Y),), {}),
        (TwoInputs, (TensorDataset(LEFT, RIGHT, LABELS),), {"target_key": 2}),
        (TwoInputs, (Listed(zip(zip(LEFT, RIGHT, strict=True), Y, strict=True)),), {}),
        (TwoInputs, (dicts(right=RIGHT.tolist(), labels=Y, left=LEFT),), {}),
        (TwoInputs, ({"right": RIGHT, "left": X[:, :1]}, Y), {}),
        (OneDict, (dicts(left=LEFT, right=RIGHT, y=Y),), {"target_key": "y", "output_key": 1}),
    ],
)
def test_any_form_of_item_gives_the_same_model(kind, rows, settings, path):
    expected = network(holdout=0.3).fit(X, Y, SITES)
    model = network(built(kind).double(), holdout=0.3, path=path, **settings)
    assert_same_models(model.fit(*rows, sites=SITES), expected)
    assert model.score_ == pytest.approx(expected.score_)
    found = model.predict_proba(rows[0], SITES)
    np.testing.assert_allclose(found, expected.predict_proba(X, SITES))


@pytest.mark.parametrize(
    ("kind", "rows", "settings", "message"),
    [
        (Mlp, (TensorDataset(ROWS, LABELS, LABELS),), {}, "parts 0, 1, 2: say which is the target"),
        (Mlp, (TensorDataset(ROWS, LABELS, LABELS),), {"target_key": 2}, "input_keys picks"),
        (Mlp, (dicts(image=ROWS, label=Y),), {"input_keys": "img"}, "no part 'img'"),
        (Mlp, (Listed(zip(SITES.tolist(), Y, strict=True)),), {}, "text: give a collate"),
        (TwoInputs, ({"left": LEFT, "right": RIGHT}, Y), {"output_key": 3}, "'other', 'logits'"),
        (TwoInputs, ({"left": LEFT, "right": RIGHT}, Y), {"normalize": (0, 2)}, "one tensor"),
        (TwoInputs, ({"left": LEFT, "right": RIGHT[1:]}, Y), {}, "one entry for each row"),
    ],
)
def test_an_unclear_item_is_refused(kind, rows, settings, message):
    with pytest.raises((DataError, SettingError), match=message):
        network(kind().double(), **settings).fit(*rows, sites=SITES)


def test_a_collate_function_pads_each_minibatch(tmp_path):
    def collate(items):
        tokens, labels = zip(*items, strict=True)
        return pad_sequence(tokens, batch_first=True), torch.tensor(labels)

    items = [(torch.arange(1, 2 + row % 5) + label, label) for row, label in enumerate(Y)]
    module, padded = built(LSTM, 3, None, 9, 4, 5).double(), collate(items)[0]
    model = network(module, collate=collate, checkpoint=tmp_path / "checkpoint")
    assert_same_models(model.fit(Listed(items), sites=SITES), network(module).fit(padded, Y, SITES))
    model.save(tmp_path / "run")
    with pytest.raises(SettingError, match="supply its collate"):
        load(tmp_path / "run", module=module).predict(items, SITES)
    loaded = load(tmp_path / "run", module=module, collate=collate)
    np.testing.assert_array_equal(loaded.predict(items, SITES), model.predict(items, SITES))


def test_each_site_has_a_dataset_or_makes_one_from_its_path(tmp_path):
    module, names = Factory("tests.support.networks:mlp"), sorted(set(SITES))
    expected = network(module).fit(X, Y, SITES, test=(X, Y, SITES))
    by_site = {name: TensorDataset(ROWS[name == SITES], LABELS[name == SITES]) for name in names}
    model = network(module).fit(by_site, test=by_site)
    assert_same_models(model, expected, tolerance=0)
    assert model.score_ == expected.score_ and model.score(by_site) == expected.score(X, Y, SITES)
    for name in names:
        np.savez(tmp_path / name, x=X[name == SITES] / 2, y=Y[name == SITES])
    read = Factory("tests.support.networks:read_pairs", {"scale": 2})
    model = network(module, dataset=read, engine=SoloEngine())
    assert_same_models(model.fit(Sites([tmp_path / f"{name}.npz" for name in names])), expected)


def test_held_out_rows_are_read_without_their_augmentation():
    class Blanking(TensorDataset):
        def __getitem__(self, row):
            return nn.functional.dropout(ROWS[row]), LABELS[row]

    plain = TensorDataset(ROWS, LABELS)
    with pytest.warns(FedspanWarning, match="scored after that augmentation"):
        network(holdout=0.3).fit(Blanking(ROWS), sites=SITES)
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*still falling")
        model = network(holdout=0.3, lr=1e-12).fit(Blanking(ROWS), sites=SITES, unaugmented=plain)
    expected = network(holdout=0.3, lr=1e-12).fit(plain, sites=SITES)
    np.testing.assert_allclose(model.site_scores_, expected.site_scores_)
    assert model.history_[0]["train_loss"] != pytest.approx(expected.history_[0]["train_loss"])
