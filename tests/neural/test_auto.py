import json

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

from fedspan import Factory, NeuralClassifier, NeuralRegressor, load
from fedspan.core.errors import DataError, SettingError
from fedspan.core.portable import class_id, to_json
from fedspan.models.neural import report as page
from fedspan.neural import MLP, Auto, FedAvg, FedRep, heads
from fedspan.neural.objectives import CrossEntropy, SquaredError
from tests.support.networks import (
    assert_same_models,
    built,
    fixed_body,
    mlp,
    normalised,
    site_rows,
    with_head,
)
from tests.support.recording_engine import Recording
from tests.support.solo_engine import SoloEngine

X, Y, SITES = site_rows((1, 9, 14, 14, 25))


def shrunk(y, loss, outputs, prior):
    """The head's outputs, the trained head's, and the features as its prior sees them."""
    weight, bias = built(nn.Linear, 4, outputs).double().requires_grad_(False).parameters()
    features = torch.tensor(X * [1, 2, 3, 4] + 5)
    new = heads.shrunk_heads(features, torch.tensor(y), (weight, bias), loss, torch.tensor([prior]))
    z = (features - features.mean(dim=0)).numpy()
    z = np.c_[np.full(len(z), prior[1] ** 0.5), z * (prior[2] / (z**2).sum(axis=1).mean()) ** 0.5]
    return (features @ new[0][0].T + new[1]).numpy(), (features @ weight.T + bias).numpy(), z


def test_a_shrunk_head_is_ridge_regression_on_the_trained_heads_residuals():
    found, trained, z = shrunk(X[:, 0] ** 2, SquaredError(), 1, (0.5, 3, 0.2))
    ridge = Ridge(0.5, fit_intercept=False).fit(z, X[:, 0] ** 2 - 0.5 * trained[:, 0])
    np.testing.assert_allclose(found[:, 0], 0.5 * trained[:, 0] + ridge.predict(z), rtol=1e-6)


def test_a_head_that_forgets_is_penalised_logistic_regression():
    found, _, z = shrunk(Y, CrossEntropy(), 3, (0, 10, 16))
    expected = LogisticRegression(fit_intercept=False, tol=1e-10).fit(z, Y).decision_function(z)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("renamed", [False, True])
def test_auto_keeps_up_with_whichever_method_suits_the_sites(renamed):
    images, digits = load_digits(return_X_y=True)
    sites = np.arange(len(digits)) % 20
    names = np.random.default_rng(0).permuted(np.tile(np.arange(10), (20, 1)), axis=1)
    rows = images / 16, names[sites, digits] if renamed else digits, sites
    settings = {"rounds": 30, "batch_size": 16, "lr": 0.2, "holdout": 0.5, "last_rounds": 1}
    auto, *others = (
        NeuralClassifier(built(MLP, 10, 64, (24,)), method, **settings).fit(*rows)
        for method in (Auto("head", head_epochs=4), FedAvg(), FedRep("head", 4))
    )
    assert auto.choice_["body"] == ("FedRep" if renamed else "FedAvg")
    scores = [other.score_ for other in others]
    assert auto.score_ > max(scores) - 0.02 > min(scores)
    assert auto.score_ == pytest.approx(auto.site_scores_["accuracy"].mean())
    assert f"Auto chose {auto.choice_['body']}" in page.page(auto._record).lead[-1]


def test_a_regression_finds_each_sites_offset_and_does_not_depend_on_the_test_rows():
    y = X[:, 0] + 3 * np.unique(SITES, return_inverse=True)[1]
    model = NeuralRegressor(built(mlp, 4, 6, 1), Auto("head"), rounds=20, lr=0.02)
    before = model.fit(X, y, SITES).predict(X, SITES)
    assert model.score(X, y, SITES) > 0.95
    model.fit(X, y, SITES, test=(X, -y, SITES))
    np.testing.assert_allclose(model.predict(X, SITES), before)


def test_a_few_alike_sites_do_not_overfit_heads_of_their_own():
    rng = np.random.default_rng(0)
    x, sites = rng.normal(size=(1200, 4)), np.arange(1200) % 5
    y = x[:, 0] + rng.normal(size=1200)
    auto, shared = (
        NeuralRegressor(built(mlp, 4, 32, 1), method, rounds=20, lr=0.05)
        .fit(x[:200], y[:200], sites[:200])
        .score(x[200:], y[200:], sites[200:])
        for method in (Auto("head"), "FedAvg")
    )
    assert auto > shared - 0.02


class WithinScope(SoloEngine):
    def exchange(self, request):
        assert request.label in self.scope.steps and request.exchange < self.scope.exchanges
        for part in (request.algorithm, request.preparer):
            self.scope.build(json.loads(json.dumps(to_json(part, class_id))))
        return super().exchange(request)


@pytest.mark.parametrize("name", ["normalised", "fixed_body"])
def test_real_sites_within_their_scope_reach_the_same_models(name, tmp_path):
    module = Factory(f"tests.support.networks:{name}")
    settings = {"rounds": 4, "holdout": 0.2, "statistics": "private", "schedule": "linear"}
    settings |= {"evaluate_every": 1, "lr": 0.01}
    together = NeuralClassifier(module, Auto("head"), **settings).fit(X, Y, SITES)
    alone = NeuralClassifier(module, Auto("head"), engine=WithinScope(), **settings)
    alone.engine.scope = alone._scope()
    assert_same_models(alone.fit(X, Y, SITES), together)
    together.save(tmp_path)
    loaded = load(tmp_path, module=module).adapt(X, Y, "new")
    assert_same_models(loaded, together, tolerance=0)
    assert loaded.choice_ == together.choice_


@pytest.mark.parametrize("exchange", [6, 12, 21])
def test_an_interrupted_fit_resumes_to_the_same_bits(exchange, tmp_path, monkeypatch):
    def fit(**settings):
        model = NeuralClassifier(built(normalised), Auto("head"), rounds=4, holdout=0.2, **settings)
        model.set_params(lr=0.01)
        return model.fit(X, Y, SITES)

    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path, engine=Recording(exchange))
    assert_same_models(fit(checkpoint=tmp_path), fit(), tolerance=0)


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (with_head(nn.Linear(4, 3), head=nn.LayerNorm(3)), {}, "ends in a linear layer"),
        (with_head(head=nn.Sequential(nn.Linear(4, 3), nn.Tanh())), {}, "output to be that of"),
        (fixed_body(), {"loss": nn.CrossEntropyLoss()}, "default loss"),
    ],
)
def test_what_auto_cannot_shrink_is_named(module, settings, message):
    with pytest.raises(SettingError, match=message):
        NeuralClassifier(module, Auto("head"), **settings).fit(X, Y, SITES)


def test_auto_needs_rows_to_validate_on():
    with pytest.raises(DataError, match="set some aside"):
        NeuralClassifier(mlp(), Auto("head")).fit(X, Y, np.arange(len(Y)))
