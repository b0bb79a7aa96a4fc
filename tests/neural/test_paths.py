"""Every fast path gives what the loop gives, and each module takes the path meant for it."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fedspan import NeuralClassifier, NeuralRegressor
from fedspan.neural import APFL, CNN, LSTM, MLP, FedAvg, FedProx, FedRep, group, trainer
from fedspan.neural.network import EVERYTHING
from fedspan.neural.paths.dropout import OwnDropout
from fedspan.neural.paths.images import PooledConvolutions
from fedspan.neural.paths.span import SpanLinear
from tests.support.networks import (
    Mlp,
    assert_same_models,
    built,
    mlp,
    normalised,
    site_rows,
    with_head,
)


class Around(Mlp):
    """The two layers of `Mlp`, with any code around them."""

    def __init__(self, code, head=None):
        super().__init__()
        self.code, self.head = code, head or self.head
        self.register_buffer("level", torch.full((4,), 0.3))

    def forward(self, x):
        return self.code(self, x)


class Scaled(nn.Linear):
    def forward(self, x, scale=1):
        return scale * super().forward(x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, slope):
        return -slope


def reassigning(m, x):
    if m.training:
        m.level = 0.9 * m.level + 0.1 * x.mean(dim=0)
    return m.head(m.body(x - m.level).relu())


def viewing_cnn():
    return with_head(nn.Conv2d(1, 2, 3, stride=5), nn.ReLU(), Mlp(18, 6, 6))


def frozen_first():
    module = with_head(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 5), nn.GELU(), nn.Linear(5, 6))
    module.body[0].requires_grad_(False)
    module.body[4].weight.requires_grad_(False)
    return module


def around(code):
    return lambda: Around(code)


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.gru, self.head = nn.GRU(2, 3, **options), nn.LazyLinear(3)
        self(torch.zeros(1, 4, 2))

    def forward(self, x):
        first = self.gru.batch_first
        states, last = self.gru(x if first else x.transpose(0, 1))
        return self.head(torch.cat([states.mean(dim=int(first)), *last], dim=1))


def deep_head():
    head = nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3))
    return with_head(nn.Linear(4, 6), nn.ReLU(), head=head)


# The module, the shape of a row (or a length of tokens), and the paths of FedRep's two phases.
CASES = {
    "mlp": (mlp, (4,), "Dense Dense"),
    "wide": (lambda: MLP(3, 36, (8, 5)), (6, 6), "Dense Span"),
    "cnn": (lambda: CNN(3, (2, 16, 16)), (2, 16, 16), "Dense Loop"),
    "cnn with view": (viewing_cnn, (1, 16, 16), "Dense Loop"),
    "lstm": (lambda: LSTM(3, words=9, width=4, hidden=5), 6, "Dense Loop"),
    "frozen lstm": (lambda: LSTM(3, np.eye(9), hidden=5), 6, "Dense Loop"),
    "gru": (lambda: Recurrent(batch_first=True), (4, 2), "Dense Vmapped"),
    "deep gru": (lambda: Recurrent(num_layers=2, bidirectional=True), (4, 2), "Dense Vmapped"),
    "gru with no bias": (lambda: Recurrent(bias=False), (4, 2), "Dense Loop"),
    "embedding": (
        lambda: with_head(nn.Embedding(9, 2, sparse=True), nn.Flatten()),
        3,
        "Dense Vmapped",
    ),
    "batch norm": (normalised, (4,), "Dense Vmapped"),
    "cumulative batch norm": (
        lambda: with_head(nn.Linear(4, 6), nn.BatchNorm1d(6, momentum=None)),
        (4,),
        "Dense Loop",
    ),
    "batch norm with no statistics": (
        lambda: with_head(nn.Linear(4, 6), nn.BatchNorm1d(6, track_running_stats=False)),
        (4,),
        "Vmapped Vmapped",
    ),
    "frozen layers": (frozen_first, (4,), "Dense Dense"),
    "deep head": (deep_head, (4,), "Vmapped Vmapped"),
    "log softmax": (
        around(lambda m, x: m.head(functional.elu(m.body(x - m.level), 0.5, True)).log_softmax(1)),
        (4,),
        "Dense Dense",
    ),
    "residual": (
        around(lambda m, x: m.head(m.body(x).tanh() + x[:, :1])),
        (4,),
        "Dense Vmapped",
    ),
    "scaled logits": (around(lambda m, x: 2 * m.head(m.body(x))), (4,), "Vmapped Vmapped"),
    "own backward": (
        around(lambda m, x: m.head(Reversed.apply(m.body(x)))),
        (4,),
        "Dense Loop",
    ),
    "branch on a value": (
        around(lambda m, x: m.head(m.body(x).relu() if x[0, 0] > 0 else m.body(x))),
        (4,),
        "Loop Loop",
    ),
    "branch by chance": (
        around(lambda m, x: m.head(m.body(x) if random.random() < 1 else x)),
        (4,),
        "Loop Loop",
    ),
    "head with a keyword": (
        lambda: Around(lambda m, x: m.head(m.body(x), scale=2), Scaled(6, 3)),
        (4,),
        "Vmapped Vmapped",
    ),
    "transformer": (
        lambda: with_head(
            nn.TransformerEncoderLayer(2, 1, 4, dropout=0, batch_first=True), nn.Flatten()
        ),
        (3, 2),
        "Dense Loop",
    ),
    "weight norm": (lambda: with_head(nn.utils.weight_norm(nn.Linear(4, 6))), (4,), "Dense Loop"),
    "rows that mix": (
        around(lambda m, x: m.head(m.body(x - x.mean(dim=0)))),
        (4,),
        "Vmapped Vmapped",
    ),
    "changes its input": (around(lambda m, x: m.head(m.body(x.mul_(2)))), (4,), "Vmapped Vmapped"),
    "reassigned buffer": (around(reassigning), (4,), "Dense Vmapped"),
}


def case(name):
    make, shape, _ = CASES[name]
    X, y, sites = site_rows(shape=shape if isinstance(shape, tuple) else (shape,))
    if isinstance(shape, int):
        X = (np.abs(X) * 5).astype(int) % 9
    return built(make).double(), (X, y, sites)


def both_paths(module, method, rows, kind=NeuralClassifier, **settings):
    settings = {"rounds": 2, "batch_size": 5, "lr": 0.05, "momentum": 0.5} | settings
    fast, loop = (kind(module, method, path=p, **settings).fit(*rows) for p in ("auto", "loop"))
    assert_same_models(fast, loop, 1e-9)
    assert fast.history_[-1] == pytest.approx(loop.history_[-1])
    return fast, loop


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(trainer, "THREADED_WORK", 0)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:.*is deprecated", "error:There is a performance drop")
@pytest.mark.parametrize("name", CASES)
def test_the_fast_path_is_chosen_and_agrees_with_the_loop(name, monkeypatch, threads):
    threads(1)
    taken, gradient = [], group.Group._gradient

    def spy(self, path, *arguments, **keywords):
        spans = isinstance(getattr(path, "layers", [None])[0], SpanLinear)
        taken.append("Span" if spans else type(path).__name__)
        return gradient(self, path, *arguments, **keywords)

    module, rows = case(name)
    X = rows[0].copy()
    fast, loop = both_paths(module, FedRep("head", head_epochs=2), rows, weight_decay=0.01)
    np.testing.assert_allclose(fast.predict_proba(X, rows[2]), loop.predict_proba(X, rows[2]))
    np.testing.assert_array_equal(X, rows[0])
    monkeypatch.setattr(group.Group, "_gradient", spy)
    fast.set_params(rounds=1).fit(*rows)
    assert f"{taken[0]} {taken[-1]}" == CASES[name][2]


@pytest.mark.parametrize("name", ["wide", "batch norm", "frozen layers", "cnn with view"])
@pytest.mark.parametrize("method", [FedProx(mu=0.5), APFL()], ids=repr)
def test_whole_models_agree_with_the_loop(name, method):
    module, rows = case(name)
    both_paths(module, method, rows, holdout=0.3, statistics="private")


@pytest.mark.parametrize("name", ["wide", "batch norm"])
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adam", "momentum": 0, "lr": 1e-3, "weight_decay": 0.1},
        {"momentum": 0},
        {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]).double(), label_smoothing=0.1)},
        {"loss": lambda out, y: functional.cross_entropy(out, y) * (1 + float(y[0]))},
        {"augment": lambda x: x + torch.randn_like(x)},
    ],
    ids=["adam", "no momentum", "weighted loss", "unbatchable loss", "augment"],
)
def test_settings_agree_with_the_loop(name, settings):
    module, rows = case(name)
    both_paths(module, FedRep("head", head_epochs=2), rows, **settings)


@pytest.mark.parametrize(
    ("between", "size", "layout"),
    [
        (nn.ReLU(inplace=True), 6, "PooledConvolutions"),
        (nn.Identity(), 7, "PooledConvolutions"),
        (nn.GELU(), 6, "ChannelsLast"),
        (nn.BatchNorm2d(2), 6, "ChannelsLast"),
    ],
)
def test_pooling_is_fused_only_where_that_is_exact_even_with_ties(between, size, layout):
    def make():
        convolution = nn.Conv2d(1, 2, 3, padding=1)
        nn.init.constant_(convolution.weight, 0.25)  # so that different patches tie
        nn.init.zeros_(convolution.bias)
        return with_head(convolution, between, nn.MaxPool2d(2), Mlp(18, 6, 6))

    X, y, sites = site_rows(sizes=(2, 5), shape=(1, size, size))
    fast, _ = both_paths(built(make), FedAvg(), (X > 0, y, sites), rounds=1)
    plan = fast._models.trainer.plan(EVERYTHING, (), torch.tensor(X))
    assert plan.runner.images.__name__ == layout


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("kernel", "padding", "size"), [(5, 0, (14, 14)), ((2, 3), (1, 2), (9, 12)), (1, 0, (2, 3))]
)
def test_fused_pooling_has_torchs_outputs_and_gradients(kernel, padding, size, rows):
    convolution = built(nn.Conv2d, 6, 16, kernel, 1, padding, 1, 1, False).double()
    convolution.weight.data.sign_()  # with pixels of 0 and 1, many corners tie
    x = (built(torch.rand, rows, 6, *size) > 0.5).double().requires_grad_()

    def run():
        return functional.max_pool2d(convolution(x).relu_(), 2)

    with PooledConvolutions() as mode:
        fused = run()
    assert mode._stand_ins
    found, expected = (
        (y, *torch.autograd.grad(y.square().sum(), (x, convolution.weight))) for y in (fused, run())
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("loss", [None, functional.l1_loss])
@pytest.mark.parametrize("ending", [lambda out: out, torch.squeeze])
def test_regression_agrees_with_the_loop(loss, ending):
    module = built(Around, lambda m, x: ending(m.head(m.body(x).tanh())))
    module.head = nn.Linear(6, 1)
    X, _, sites = site_rows()
    both_paths(module.double(), FedRep("head"), (X, X[:, 0], sites), NeuralRegressor, loss=loss)


@pytest.mark.parametrize("name", ["wide", "batch norm", "lstm"])
def test_threads_and_the_division_of_sites_change_only_rounding(name, threads, monkeypatch):
    module, rows = case(name)

    def fit():
        return NeuralClassifier(module, FedRep("head", 2), rounds=2, batch_size=5, lr=0.01).fit(
            *rows
        )

    threads(1)
    single = fit()
    threads(3)
    monkeypatch.setattr(trainer, "GROUP_BYTES", 4000)
    monkeypatch.setattr(group, "BATCH_WEIGHT_BYTES", 400)
    first, second = fit(), fit()
    assert_same_models(first, second, tolerance=0)
    assert_same_models(first, single)
    assert torch.get_num_threads() == 3


def test_little_work_is_one_group_on_one_core(threads, monkeypatch):
    seen = []

    class Watched(FedAvg):
        def update(self, sites, shared, private):
            seen.append((len(sites), torch.get_num_threads()))
            return shared, private

    threads(2)
    monkeypatch.undo()
    NeuralClassifier(nn.Linear(4, 3), Watched(), rounds=1, lr=0.1).fit(*site_rows())
    assert seen == [(5, 1)]


@pytest.mark.parametrize("layer", [nn.Identity(), nn.LayerNorm(6)], ids=["dense", "vmapped"])
@pytest.mark.parametrize("path", ["auto", "loop"])
def test_dropout_acts_repeatably_and_leaves_the_callers_stream_alone(layer, path, threads):
    threads(2)
    rows = site_rows()

    def fit(probability):
        module = built(lambda: with_head(nn.Linear(4, 6), layer, nn.Dropout(probability)))
        state = torch.get_rng_state()
        model = NeuralClassifier(module, FedAvg(), rounds=2, lr=0.3, path=path)
        model.set_params(normalize=None).fit(*rows)
        assert torch.equal(state, torch.get_rng_state())
        return model

    first = fit(0.5)
    assert_same_models(first, fit(0.5), tolerance=0)
    assert not np.allclose(first.predict_proba(rows[0]), fit(0.0).predict_proba(rows[0]))
    np.testing.assert_array_equal(first.predict_proba(rows[0]), first.predict_proba(rows[0]))
    # With every unit dropped, no gradient reaches the body.
    untouched = built(lambda: with_head(nn.Linear(4, 6))).body[0].weight
    torch.testing.assert_close(fit(1.0).module_for().body[0].weight, untouched)


def test_own_dropout_drops_at_its_rate_and_keeps_the_mean():
    with OwnDropout(1):
        first, second = (functional.dropout(torch.ones(100_001), 0.2) for _ in range(2))
    assert first.unique().tolist() == [0, 1.25]
    assert float((first == 0).double().mean()) == pytest.approx(0.2, abs=0.005)
    assert float((first * second == 0).double().mean()) == pytest.approx(0.36, abs=0.005)


@pytest.mark.parametrize("mask", [None, torch.ones(4, 4).tril(-1).bool(), torch.eye(4).double()])
@pytest.mark.parametrize("scale", [None, 2.0])
def test_attention_with_next_to_no_dropout_is_torchs(mask, scale):
    parts = built(torch.randn, 3, 2, 4, 5).double().requires_grad_()
    expected = functional.scaled_dot_product_attention(*parts, mask, scale=scale)
    with OwnDropout(0):
        found = functional.scaled_dot_product_attention(*parts, mask, 1e-12, scale=scale)
    torch.testing.assert_close(found, expected)
    slopes = [torch.autograd.grad(output.square().sum(), parts) for output in (found, expected)]
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"need_weights": True},
        {"key_padding_mask": torch.arange(4) > torch.tensor([[1], [3], [0]])},
        {"attn_mask": torch.arange(96).view(6, 4, 4) % 3 == 0},
        {"attn_mask": torch.eye(4).bool(), "key_padding_mask": torch.eye(3, 4).bool()},
    ],
    ids=["plain", "weights", "padding", "a mask a head", "both"],
)
def test_self_attention_with_next_to_no_dropout_is_torchs(options):
    layer = built(lambda: nn.MultiheadAttention(6, 2, 1e-12, batch_first=True).double())
    nn.init.normal_(layer.in_proj_bias)
    x, options = torch.randn(3, 4, 6).double(), {"need_weights": False} | options
    with OwnDropout(0):
        found = layer(x, x, x, **options)
    torch.testing.assert_close(found, layer(x, x, x, **options))


@pytest.mark.parametrize(
    ("code", "own"),
    [
        (lambda m, x: m.body(x), True),
        (lambda m, x: m.body(x) + torch.randn(1), False),
        (lambda m, x: checkpoint(m.body, x, use_reentrant=False), False),
    ],
    ids=["dropout alone", "other draws", "recomputed"],
)
def test_a_transformer_has_its_own_dropout_only_if_that_is_all_it_draws(code, own, threads):
    threads(2)
    module = built(Around, lambda m, x: m.head(code(m, x).flatten(1)))
    module.body = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
    rows, state = site_rows(sizes=(5, 6), shape=(3, 2)), torch.get_rng_state()
    first, second = (NeuralClassifier(module, rounds=2, lr=0.01).fit(*rows) for _ in range(2))
    plan = first._models.trainer.plan(EVERYTHING, (), torch.tensor(rows[0]).float())
    assert plan.runner.own_dropout == own
    assert_same_models(first, second, tolerance=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("path", ["auto", "loop"])
def test_gradient_checkpointing_under_threads_keeps_dropouts_masks(path, threads):
    def fit(count):
        threads(count)
        module = built(Around, lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=False)))
        module.body = nn.Sequential(module.body, *(nn.Dropout(0.1) for _ in range(8)))
        model = NeuralClassifier(
            module.double(), FedAvg(), rounds=2, lr=0.01, batch_size=2, path=path
        )
        return model.fit(*site_rows(sizes=(12, 12, 12)))

    assert_same_models(fit(3), fit(1))
