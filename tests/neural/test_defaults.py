"""What a network does for someone who gives only a module and data."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import LinearRegression
from torch import nn

from fedspan import Factory, FedspanWarning, NeuralClassifier, NeuralRegressor, load
from fedspan.core.errors import Refusal
from fedspan.core.portable import class_id, to_json
from fedspan.neural import MLP, FedAvg, FedRep
from fedspan.neural.algorithm import Training
from fedspan.neural.tuning import Tuning
from tests.neural.test_auto import WithinScope
from tests.support.networks import assert_same_models, built, mlp, site_rows, with_head
from tests.support.recording_engine import Recording

X, Y, SITES = site_rows((12, 14, 25))
RAW, AMOUNT = X * [1, 1e3, 1e-3, 50] + [0, 1e4, 5, -300], 500 + 80 * X[:, 2]
QUICK = {"rounds": 1, "lr": 0.05}


def split(load, **options):
    x, y = load(return_X_y=True, **options)
    rows = np.arange(len(y))
    return [(x[part], y[part], rows[part] // 4 % 4) for part in (rows % 4 < 3, rows % 4 == 3)]


def test_raw_digits_are_learnt():
    train, test = split(load_digits)
    with warnings.catch_warnings(action="error"):
        model = NeuralClassifier(built(MLP, 10, 64, [32]), rounds=30).fit(*train)
    assert model.score(*test) > 0.95 and model.choice_["body"] == "FedAvg"


def test_a_small_noisy_table_is_not_overfitted():
    train, test = split(load_diabetes, scaled=False)
    model = NeuralRegressor(built(MLP, 1, 10, [64])).fit(*train)
    assert model.score(*test) > LinearRegression().fit(*train[:2]).score(*test[:2]) - 0.03


def test_a_given_rate_is_plain_sgd_on_the_standardised_table():
    start = built(mlp, 4, 6, 1)
    model = NeuralRegressor(start, batch_size=60, **QUICK).fit(RAW, AMOUNT)
    x, y = (torch.tensor((v - v.mean(axis=0)) / v.std(axis=0)) for v in (RAW, AMOUNT))
    nn.functional.mse_loss(start(x)[:, 0], y).backward()
    torch.optim.SGD(start.parameters(), 0.05).step()
    expected = start(x)[:, 0].detach().numpy() * AMOUNT.std() + AMOUNT.mean()
    np.testing.assert_allclose(model.predict(RAW), expected)
    assert (model.optimizer_, model.lr_) == ("sgd", 0.05)
    rmse = np.sqrt(np.mean((expected - AMOUNT) ** 2))
    assert model.site_scores(RAW, AMOUNT)["rmse"].item() == pytest.approx(rmse)


@pytest.mark.parametrize("first", [nn.Linear(4, 6), nn.Linear(4, 6, bias=False)], ids=str)
def test_a_sites_module_takes_raw_rows_also_after_loading(first, tmp_path):
    module = with_head(first, nn.Tanh(), head=nn.Linear(6, 2))
    frame, y = pd.DataFrame(RAW, columns=list("abcd")).assign(d=7.0), np.c_[AMOUNT, X[:, 0]]
    model = NeuralRegressor(module, FedRep("head", 1), **QUICK).fit(frame, y, SITES)
    model.save(tmp_path)
    own = load(tmp_path, module=module).module_for("s1")
    if first.bias is not None:  # the scales are in its weights
        module.load_state_dict(own.state_dict())
        own = module
    found = own(torch.tensor(frame.to_numpy())).detach()
    np.testing.assert_allclose(found, model.predict(frame, "s1"))


class Logs(nn.Module):
    def forward(self, x):
        return x.abs().log()


@pytest.mark.parametrize(
    ("module", "rows", "scaled"),
    [
        (nn.Linear(4, 1), RAW, {"normalize", "target_scale"}),
        (nn.Sequential(nn.Linear(4, 1), nn.ReLU()), X, {"normalize"}),
        (nn.Sequential(Logs(), nn.Linear(4, 1)), RAW, {"target_scale"}),
        (
            nn.Sequential(nn.Linear(4, 2).requires_grad_(False), nn.Linear(2, 1)),
            X,
            {"target_scale"},
        ),
        (MLP(1, 4, [3]), X.reshape(-1, 1, 2, 2), {"target_scale"}),
        (
            MLP(1, 4, [3]),
            (X.reshape(-1, 1, 2, 2) * 9 + 99).astype(np.uint8),
            {"normalize", "target_scale"},
        ),
    ],
)
def test_only_what_the_module_takes_or_gives_as_it_is_gets_standardised(module, rows, scaled):
    model = NeuralRegressor(module, FedAvg(), rounds=1, lr=1e-5).fit(rows, AMOUNT, SITES)
    assert set(model._result.tuning) == scaled


@pytest.mark.parametrize(
    ("last", "settings", "method"),
    [
        (nn.Identity(), {}, "Auto"),
        (nn.LogSoftmax(1), {}, "FedAvg"),
        (nn.Identity(), {"loss": nn.CrossEntropyLoss()}, "FedAvg"),
    ],
)
def test_the_default_is_auto_where_that_applies(last, settings, method):
    module = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3), last)
    assert NeuralClassifier(module, **QUICK, **settings).fit(X, Y, SITES)._result.method == method


def test_the_default_model_predicts_without_sites_and_trains_on(tmp_path):
    y = AMOUNT + 200 * (SITES == "s0")
    NeuralRegressor(built(mlp, 4, 6, 1), rounds=2, lr=0.03).fit(RAW, y, SITES).save(tmp_path)
    model = load(tmp_path, module=mlp(4, 6, 1))
    with pytest.warns(FedspanWarning, match="no sites= given.*population model"):
        np.testing.assert_array_equal(model.predict(RAW), model.predict(RAW, "elsewhere"))
    before = model.score(RAW, y, SITES)
    assert model.continue_fit(RAW, y, SITES, rounds=60).score(RAW, y, SITES) > max(before, 0.95)


def test_real_sites_allow_the_search_and_it_resumes_to_the_same_bits(tmp_path, monkeypatch):
    def model(**settings):
        return NeuralRegressor(module, rounds=4, holdout=0.2, **settings)

    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
    module, rows = Factory("tests.support.networks:mlp", {"outputs": 1}), (RAW, AMOUNT, SITES)
    together, alone = model().fit(*rows), model(engine=WithinScope())
    alone.engine.scope = alone._scope()
    assert_same_models(alone.fit(*rows), together, 1e-6)
    with pytest.raises(KeyboardInterrupt):
        model(checkpoint=tmp_path, engine=Recording(30)).fit(*rows)
    assert_same_models(model(checkpoint=tmp_path).fit(*rows), together, 0)


def test_a_site_refuses_another_rate_than_its_plan_states():
    model = NeuralClassifier("tests.support.networks:mlp", FedAvg(), lr=0.1)
    asked = Training(FedAvg(), model._trainer(0), tuning=Tuning(lr=9.0))
    with pytest.raises(Refusal, match="another setting of 'lr'"):
        model._scope().build(json.loads(json.dumps(to_json(asked, class_id))))


def test_the_search_passes_over_rates_that_diverge():
    model = NeuralRegressor(
        built(mlp, 4, 6, 1), FedAvg(5), rounds=8, optimizer="sgd", normalize=None
    )
    assert model.fit(30 * X, 30 * X[:, 0], SITES).score(30 * X, 30 * X[:, 0]) > 0.5
    assert model.lr_ < 0.01


def test_a_site_that_was_never_sampled_is_scored_with_a_fitted_head():
    y, settings = np.unique(SITES, return_inverse=True)[1], {"rounds": 1, "participation": 0.3}
    model = NeuralClassifier(built(mlp), FedRep("head"), lr=0.5, holdout=0.3, **settings)
    assert model.fit(X, y, SITES).score_ == 1 == model.score(X, y, SITES)


def test_it_says_when_the_loss_is_still_falling_or_predictions_are_constant():
    with pytest.warns(FedspanWarning, match="still falling"):
        NeuralClassifier(built(mlp), FedAvg(), rounds=12, lr=0.01, batch_size=30).fit(X, Y, SITES)
    dead = built(mlp)
    dead.body.bias.data -= 100
    with pytest.warns(FedspanWarning, match="predictions are constant"):
        NeuralClassifier(dead, FedAvg(), **QUICK).fit(X, Y, SITES)
