"""What is frozen stays as it came, and what cannot be trained is not passed over."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedspan import FedspanWarning, NeuralClassifier, Sites, load
from fedspan.core.errors import DataError, SettingError
from fedspan.neural import SCAFFOLD, FedAvg, FedRep, features
from fedspan.neural.devices import deterministic
from fedspan.neural.items import digest
from fedspan.neural.network import EVERYTHING, Network
from fedspan.neural.objectives import UserLoss
from tests.support.networks import assert_same_models, built, fixed_body, mlp, site_rows, with_head
from tests.support.solo_engine import SoloEngine

X, Y, SITES = site_rows()


def pretrained():
    module = with_head(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.ReLU())
    module.body[1].running_mean.fill_(0.7)
    module.body.requires_grad_(False).eval()
    return module


@pytest.mark.parametrize("path", ["auto", "loop"])
def test_a_frozen_body_in_evaluation_mode_trains_as_in_a_plain_loop(path):
    module = built(pretrained)
    settings = {"method": FedAvg(), "rounds": 3, "batch_size": 30, "lr": 0.1, "path": path}
    model = NeuralClassifier(module, **settings).fit(X, Y, SITES)
    optimizer = torch.optim.SGD(module.head.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        cross_entropy(module(torch.tensor(X)), torch.tensor(Y)).backward()
        optimizer.step()
    torch.testing.assert_close(model.module_for().state_dict(), module.state_dict())
    assert not any("body" in name for name in model.traffic_["steps"]["Training.train"]["sent"])


@pytest.mark.parametrize(
    ("change", "moves"),
    [
        (lambda module: module.train(), False),
        (lambda module: module.requires_grad_().train().body[1].eval(), False),
        (lambda module: module.requires_grad_().eval(), True),
    ],
    ids=["frozen in training mode", "the layer alone in evaluation mode", "all in evaluation mode"],
)
def test_statistics_move_unless_their_layer_is_frozen(change, moves):
    module = built(pretrained)
    change(module)
    mean = (
        NeuralClassifier(module, rounds=1, lr=0.01)
        .fit(X, Y, SITES)
        .module_for()
        .body[1]
        .running_mean
    )
    assert bool((mean != 0.7).any()) == moves


class Counting(nn.Linear):
    rows = 0

    def forward(self, x):
        Counting.rows += len(x)
        return super().forward(x).tanh()


class Flat(nn.Module):
    """A frozen body, and then dropout, a neck and a head side by side."""

    def __init__(self, dropout):
        super().__init__()
        self.body, self.dropout = Counting(4, 5).requires_grad_(False), nn.Dropout(dropout)
        self.neck, self.head = nn.Linear(5, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.neck(self.dropout(self.body(x))).relu())


def norm_head():
    head = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 3))
    return with_head(Counting(4, 6).requires_grad_(False), head=head)


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (lambda: Flat(0), FedRep("head", 2)),
        (lambda: Flat(0), SCAFFOLD()),
        (lambda: Flat(0.5), FedAvg()),
        (norm_head, FedAvg()),
    ],
)
def test_a_frozen_bodys_features_are_computed_once(make, method, monkeypatch):
    # How many rows are checked for constant predictions would depend on those predictions.
    monkeypatch.setattr("fedspan.neural.algorithm.CHECKED_ROWS", (64,))

    def fit(rounds, **settings):
        Counting.rows, settings = 0, settings | {"holdout": 0.3, "evaluate_every": 1}
        model = NeuralClassifier(module, method, rounds=rounds, **settings).fit(X, Y, SITES)
        return model, Counting.rows

    module = built(make).double()
    (_, once), (model, rows) = fit(1), fit(5)
    assert rows == once
    if not any(getattr(layer, "p", 0) for layer in module.modules()):
        assert_same_models(model, fit(5, path="loop")[0])


def test_an_arrays_rows_are_hashed_once_and_anew_in_the_next_fit(monkeypatch):
    hashed = []
    monkeypatch.setattr(features, "digest", lambda x: hashed.append(len(x)) or digest(x))
    module, rows = built(norm_head), X.copy()
    model = NeuralClassifier(module, FedAvg(), lr=0.1, rounds=6).fit(rows, Y, SITES)
    assert len(X) <= sum(hashed) <= 2 * len(X)  # the rounds, and the check at the end
    rows[:] = rows[::-1].copy()
    loop = NeuralClassifier(module, FedAvg(), lr=0.1, rounds=6, path="loop")
    assert_same_models(model.fit(rows, Y, SITES), loop.fit(rows, Y, SITES))


def test_features_of_randomly_transformed_rows_are_never_stale():
    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, row):
            return self.tensors[0][row] + torch.randn(4), self.tensors[1][row]

    module, rows = built(norm_head), Noisy(torch.tensor(X), torch.tensor(Y))
    fits = (NeuralClassifier(module, rounds=3, lr=0.01, path=path) for path in ("auto", "loop"))
    assert_same_models(*(model.fit(rows, sites=SITES) for model in fits))


def test_a_run_leaves_out_the_frozen_weights_that_its_factory_rebuilds(tmp_path):
    name = "tests.support.networks:fixed_body"
    model = NeuralClassifier(name, rounds=2, lr=0.01).fit(X, Y, SITES)
    model.save(tmp_path)
    assert set(model._record.shared) == {"body.2.weight", "body.2.bias", "head.weight", "head.bias"}
    for module in (name, fixed_body()):
        assert_same_models(load(tmp_path, module=module), model, tolerance=0)
    module.body[0].weight.data[0, 0] += 1e-9
    with pytest.raises(SettingError, match="frozen weights are not those"):
        load(tmp_path, module=module)


def test_a_method_with_nothing_to_share_says_so():
    with pytest.warns(FedspanWarning, match="each site trains alone"):
        NeuralClassifier(built(pretrained), FedRep("head"), rounds=1, lr=0.01).fit(X, Y, SITES)


def test_a_loss_with_parameters_is_refused():
    temperature = nn.Parameter(torch.ones(()))
    model = NeuralClassifier(mlp(), loss=lambda out, y: cross_entropy(out / temperature, y))
    with pytest.raises(SettingError, match="parameters of its own"):
        model.fit(X, Y, SITES)


def test_a_module_can_normalise_as_the_estimator_does():
    rows = (np.abs(X) * 50).astype(np.uint8)
    model = NeuralClassifier(mlp(), rounds=1, normalize=([9, 20, 30, 40], 25)).fit(rows, Y)
    found = model.module_for()(torch.tensor(rows)).softmax(dim=1)
    np.testing.assert_allclose(found.detach(), model.predict_proba(rows))
    assert type(model.module_for(normalize=False)) is type(mlp())


def test_tokens_from_a_table_stay_whole(tmp_path):
    module, tokens = built(with_head, nn.Embedding(5, 3), nn.Flatten()), np.stack([Y, 4 - Y], 1)
    table = pd.DataFrame(tokens, columns=["a", "b"])
    table.assign(y=Y, site=SITES).to_csv(tmp_path / "rows.csv", index=False)
    model = NeuralClassifier(module, rounds=2, lr=0.01)
    expected = copy.deepcopy(model).fit(tokens, Y, SITES)
    model.fit(Sites(tmp_path / "rows.csv", site="site", target="y"))
    assert_same_models(model, expected, tolerance=0)
    with pytest.raises(DataError, match="holds a fraction"):
        model.predict(table + 0.5)


def test_a_frozen_lstm_is_in_training_mode_for_cudnn_and_drops_nothing():
    lstm = nn.LSTM(2, 2, num_layers=2, dropout=0.5).requires_grad_(False).eval()
    network = Network(nn.ModuleDict({"lstm": lstm, "head": nn.Linear(2, 2)}), torch.device("cpu"))
    network.replica._set_mode(EVERYTHING)
    x, own = torch.rand(9, 2), network.replica.module["lstm"]
    assert own.training and own(x)[0].equal(lstm(x)[0])


def test_a_loss_goes_to_the_device_as_a_copy():
    loss = nn.CrossEntropyLoss(torch.ones(3))
    assert UserLoss(loss, torch.device("meta"))._function.weight.is_meta and loss.weight.is_cpu


def test_a_gpu_is_asked_to_repeat_itself(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with deterministic(torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()


def test_only_the_sites_need_the_gpu(monkeypatch):
    for module in ("survey", "trainer"):  # the sites' checks
        monkeypatch.setattr(f"fedspan.neural.{module}.check_present", lambda name: None)
    settings = {"rounds": 1, "device": "cuda:99", "engine": SoloEngine()}
    model = NeuralClassifier("tests.support.networks:mlp", FedAvg(), **settings).fit(X, Y, SITES)
    monkeypatch.undo()
    assert model.predict(X).shape == Y.shape


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_module_in_half_precision_is_trained_and_saved_in_float32(dtype, tmp_path):
    half, rows = built(fixed_body).to(dtype), site_rows()
    NeuralClassifier(half, rounds=2, lr=0.01).fit(*rows).save(tmp_path)
    loaded = load(tmp_path, module=half)
    assert half.head.weight.dtype == dtype
    assert_same_models(loaded, NeuralClassifier(half.float(), rounds=2, lr=0.01).fit(*rows), 0)


def test_a_hook_that_asks_for_the_gradient_of_a_layers_output_changes_nothing():
    """Hugging Face's gradient checkpointing adds one."""
    plain, hooked, rows = built(mlp), built(mlp), site_rows()
    hooked.body.register_forward_hook(lambda _, x, output: output.requires_grad_())
    for path in ("auto", "loop"):
        first, second = (
            NeuralClassifier(module, FedRep("head"), rounds=2, lr=0.01, holdout=0.3, path=path).fit(
                *rows
            )
            for module in (plain, hooked)
        )
        assert_same_models(first, second)
        np.testing.assert_allclose(*(m.predict_proba(rows[0], rows[2]) for m in (first, second)))
