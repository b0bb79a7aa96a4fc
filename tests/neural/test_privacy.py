"""Differential privacy, against Opacus, and what real sites let out under it."""

import copy
import json
import random
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.utils import parameters_to_vector

from fedspan import FedspanWarning, NeuralClassifier, load
from fedspan.core.errors import DataError, Refusal, SettingError
from fedspan.core.scope import Budget
from fedspan.estimators import registry
from fedspan.models.neural import report
from fedspan.neural import SCAFFOLD, Auto, Ditto, FedAvg, FedRep, privacy
from fedspan.neural.accounting import noise_multiplier, spent
from fedspan.protocol.site import Site
from fedspan.protocol.site_state import Answered
from tests.support.folder_study import FolderStudy, assert_all_succeed
from tests.support.networks import built, mlp, normalised, site_rows, with_head

X, Y, SITES = site_rows((8, 10, 12))
pytestmark = pytest.mark.filterwarnings("ignore:the noise outweighs")


@pytest.fixture(autouse=True)
def _seeded_secrets(monkeypatch):
    numbers = count()
    monkeypatch.setattr("secrets.token_bytes", lambda size: next(numbers).to_bytes(size))


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(privacy, "noise_multiplier", lambda budget: 0.0)


def fit(module, method=None, rows=(X, Y, SITES), **settings):
    settings = {"epsilon": 2, "rounds": 1, "lr": 1.0} | settings
    return NeuralClassifier(module, method, **settings).fit(*rows)


def vector(module):
    return parameters_to_vector(module.parameters()).detach()


def by_opacus(module, x, y, noise, clip, steps=1):
    model = GradSampleModule(copy.deepcopy(module))
    plain = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
    optimizer = DPOptimizer(
        plain, noise_multiplier=noise, max_grad_norm=clip, expected_batch_size=len(y)
    )
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    return vector(model)


MODULES = {
    "dense": (mlp, X),
    "layer norm": (lambda: with_head(nn.Linear(4, 6), nn.LayerNorm(6)), X),
    "convolution": (lambda: with_head(nn.Conv2d(1, 6, 2), nn.Flatten()), X.reshape(-1, 1, 2, 2)),
    "embedding": (lambda: with_head(nn.Embedding(3, 3), nn.Flatten()), np.c_[Y, Y[::-1]]),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("path", ["auto", "loop"])
@pytest.mark.parametrize("name", MODULES)
def test_each_rows_gradient_is_clipped_as_by_opacus(name, path, no_noise):
    module, x = built(MODULES[name][0]), MODULES[name][1]
    found = fit(module, rows=(x, Y, SITES), clip_norm=1.3, momentum=0.5, rounds=3, path=path)
    expected = by_opacus(module, x, Y, noise=0, clip=1.3, steps=3)
    torch.testing.assert_close(vector(found.module_for()), expected)
    assert not expected.allclose(by_opacus(module, x, Y, noise=0, clip=1e6, steps=3))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("sites", "unit", "adding"), [(None, "row", 1), (SITES, "row", 3), (SITES, "site", 1)]
)
def test_the_noise_has_opacus_scale_for_the_epsilon_reported(sites, unit, adding):
    module = built(mlp, 4, 2000)
    model = fit(module, rows=(X, Y, sites), clip_norm=0.7, privacy_unit=unit)
    multiplier = model._result.privacy["noise_multiplier"]
    assert multiplier == pytest.approx(noise_multiplier(Budget(2, 1e-5, unit, 1, 1)))
    assert 1.99 < model.epsilon_ <= 2
    found = (vector(model.module_for()) - vector(module)) * (30 if unit == "row" else 3)
    expected = (by_opacus(module, X, Y, multiplier, 0.7) - vector(module)) * 30
    assert found.std() / expected.std() == pytest.approx(adding**0.5, rel=0.03)
    assert (found.abs() > 2 * found.std()).double().mean() == pytest.approx(0.0455, abs=0.006)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Optimal order")
@pytest.mark.parametrize(("rounds", "sampling"), [(1, 1), (100, 1), (100, 0.1), (1000, 0.01)])
def test_opacus_finds_the_same_epsilon(rounds, sampling):
    budget, accountant = Budget(2, 1e-5, "row", rounds, sampling), PRVAccountant()
    accountant.history = [(noise_multiplier(budget), sampling, rounds)]
    # Opacus gives an upper bound, which lies about `eps_error` above the truth.
    expected = accountant.get_epsilon(1e-5, eps_error=0.01) - 0.01
    assert 1.98 < expected < spent(budget, rounds) + 0.001 and spent(budget, rounds) <= 2
    assert rounds == 1 or spent(budget, rounds // 2) < 1.6


def test_the_review_lists_no_class_counts():
    steps = NeuralClassifier("fedspan.neural:MLP", epsilon=3)._scope().steps.values()
    assert {name for step in steps for name in step.sends} == {"forms", "*"}


class OwnNetwork(NeuralClassifier):
    pass


def test_a_subclass_is_a_network_too(monkeypatch):
    monkeypatch.setattr(registry, "MODELS", dict(registry.MODELS))
    assert registry.is_network(registry.register(OwnNetwork))
    assert not registry.is_network("FederatedGLM")


def test_a_fit_that_is_mostly_noise_says_so():
    assert not fit(built(mlp), epsilon=20, rounds=2)._result.cautions
    with pytest.warns(FedspanWarning, match="outweighs all that so few sites can tell"):
        fit(built(mlp), privacy_unit="site")


def test_an_augmentation_repeats_whichever_global_stream_it_draws_from(no_noise):
    """Or repeating a request would get fresh noise."""

    def augment(x):
        return x * random.random() + np.random.random()  # noqa: NPY002

    def once():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("secrets.token_bytes", bytes)
            return vector(fit(built(mlp), augment=augment).module_for())

    assert once().equal(once())


@pytest.mark.parametrize("unit", ["row", "site"])
def test_the_same_noise_never_meets_another_sum(unit, monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", bytes)  # as for a request that is repeated
    own = np.random.default_rng(0)
    settings = {"privacy_unit": unit, "augment": lambda x: x + 1e-3 * own.random()}
    first, second = (vector(fit(built(mlp), **settings).module_for()) for _ in range(2))
    assert (first - second).std() > (first - vector(built(mlp))).std() / 2


def test_the_noise_and_the_sample_do_not_follow_the_seed(no_noise):
    """Each row has a column of its own, so the weights that move show which rows were sampled."""
    module, rows = nn.Linear(400, 2), (np.eye(400), np.arange(400) % 2, None)
    fits = [fit(module, rows=rows, participation=0.25).module_for() for _ in range(2)]
    first, second = ((own.weight != module.weight).any(dim=0) for own in fits)
    assert 70 < first.sum() < 130 and (first & second).sum() < 50


def test_a_sites_whole_change_is_clipped(no_noise):
    start, changes = built(mlp), []
    for site in ("s0", "s1", "s2"):
        alone = fit(
            start, FedAvg(), (X[site == SITES], Y[site == SITES]), epsilon=None, normalize=None
        )
        changes.append(vector(alone.module_for()) - vector(start))
    limit = float(np.median([change.norm() for change in changes]))
    expected = sum(change * min(1, limit / change.norm()) for change in changes) / 3
    found = fit(start, privacy_unit="site", clip_norm=limit).module_for()
    torch.testing.assert_close(vector(found) - vector(start), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("unit", ["row", "site"])
def test_only_the_noisy_body_leaves_and_each_site_keeps_its_head_and_score(unit, tmp_path):
    y = np.unique(SITES, return_inverse=True)[1]
    settings = {"privacy_unit": unit, "holdout": 0.3, "rounds": 3, "lr": 0.3, "participation": 0.5}
    fit(built(mlp), FedRep("head"), (X, y, SITES), batch_size=2, **settings).save(tmp_path)
    model = load(tmp_path, module=mlp())
    sent = {name for step in model.traffic_["steps"].values() for name in step["sent"]}
    assert sent - {"training rows"} == {"facts", "forms", "body.weight", "body.bias"}
    assert model.score_ == 1 and model._record.facts["score"] is None
    assert (
        f"differentially private for each {unit}, with ε = 2" in report.page(model._record).methods
    )


def test_a_head_that_shapes_the_bodys_gradients_has_noise_too(monkeypatch):
    spreads, noisy = {}, privacy.SecretStream.noisy
    monkeypatch.setattr(
        privacy.SecretStream,
        "noisy",
        lambda self, values, spread: noisy(self, values, spreads.setdefault(values.shape, spread)),
    )
    multiplier = fit(built(mlp), FedRep("head"))._result.privacy["noise_multiplier"]
    assert spreads[3, 3, 6] == multiplier


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"module": normalised()}, "BatchNorm 'body.1' mixes rows"),
        ({"method": Auto("head")}, "Auto's choices"),
        ({"method": Ditto()}, "not Ditto"),
        ({"method": SCAFFOLD(), "privacy_unit": "site"}, "more than changed weights"),
        ({"epsilon": 0}, "epsilon, unless inf, must be"),
        ({"epsilon": None, "delta": 1e-6}, "no effect without"),
        ({"rows": (X, np.array(list("abc"))[Y], SITES)}, "number them 0 to 2"),
    ],
)
def test_what_would_break_the_promise_is_refused(settings, message):
    with pytest.raises((SettingError, DataError), match=message):
        fit(**{"module": mlp()} | settings)


def test_rows_are_not_scaled_by_their_own_sums_and_a_fit_cannot_go_on():
    with pytest.warns(FedspanWarning, match="far from unit scale"):
        fit(mlp(), rows=(X / 1000, Y, SITES))
    with pytest.warns(FedspanWarning, match="far from unit scale"):
        model = fit(mlp(), rows=(100 * X, Y, SITES))
    with pytest.raises(SettingError, match="spent its epsilon"):
        model.continue_fit(X, Y, SITES, rounds=1)


def test_a_site_repeats_its_noise_and_answers_no_more_rounds_than_the_budget(tmp_path):
    keys = [Answered(tmp_path, False).spend("plan", question, 2) for question in "aba"]
    assert keys[0] == keys[2] != keys[1]
    with pytest.raises(Refusal, match="2 rounds that the plan's epsilon allows"):
        Answered(tmp_path, False).spend("plan", "c", 2)
    (tmp_path / "other").mkdir()
    assert Answered(tmp_path / "other", False).spend("plan", "a", 2) != keys[0]


@pytest.mark.parametrize(("secure", "unit"), [(True, "site"), (True, "row"), (False, "row")])
def test_real_sites_repeat_their_bytes_and_count_no_class(secure, unit, cli, tmp_path, monkeypatch):
    def twice(self, request):
        reply = answer(self, request)
        if not request.is_last:
            for stored in self._settings.folder.rglob("last.reply"):
                stored.unlink()
            assert answer(self, request).to_bytes() == reply.to_bytes()
        return reply

    answer = Site.__call__
    monkeypatch.setattr(Site, "__call__", twice)
    x, y, sites = site_rows((30, 30, 30), (2,), classes=2)
    rows = pd.DataFrame(x, columns=["a", "b"]).assign(y=[2, *y[1:]])  # a class under any floor
    module = {
        "factory": "fedspan.neural:MLP",
        "arguments": {"inputs": 2, "hidden": [3], "classes": 3},
    }
    settings = {"module": module, "method": {"name": "FedRep", "head": "head"}, "rounds": 2}
    plan = {"model": "NeuralClassifier", "data": {"target": "y"}, "secure": secure}
    private = settings | {"epsilon": 3, "privacy_unit": unit, "holdout": 0.3, "participation": 0.8}
    study = FolderStudy(cli, tmp_path, dict(list(rows.groupby(sites))), settings=private, **plan)
    (promise,) = json.loads(study.review("s0", "--json").out)["learns"]["privacy"]
    assert f"epsilon = 3 and delta = 1e-05 for each {unit}" in promise
    assert_all_succeed(study.finish())
    whole, own = load(study.out), load(study.home("s1") / "run")
    assert 2.99 < whole.epsilon_ <= 3
    assert whole.score_ is None and list(own.site_scores_.index) == ["s1"]
    assert not whole.dropped_rows_ and "levels" not in json.dumps(study.sent("s0"))
    study.write(settings=settings, **plan)
    assert "must state `epsilon`" in cli("deploy", "invite", study.path).err
