"""What a method of one's own may override, and the two published ones that rest on it."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedspan import Factory, NeuralClassifier
from fedspan.neural import FedAdam, FedAvg, FedBABU, FedProx, Part
from tests.support.networks import assert_same_models, built, mlp, site_rows
from tests.support.solo_engine import SoloEngine

X, Y, SITES = site_rows()
START = built(mlp)


def fit(method, module=START, **settings):
    settings = {"rounds": 3, "lr": 0.1, "batch_size": 30, "normalize": None} | settings
    return NeuralClassifier(module, method, **settings).fit(X, Y, SITES)


def descend(model, part="", rows=..., extra=lambda outputs, x: 0):
    """One step on all rows, which is FedAvg's round when each site has one minibatch."""
    x, y = torch.tensor(X[rows]), torch.tensor(Y[rows])
    model.zero_grad()
    (cross_entropy(model(x), y) + extra(model(x), x)).backward()
    torch.optim.SGD(model.get_submodule(part).parameters(), 0.1).step()
    return model


def test_fedadam_follows_its_rule_and_moves_as_many_bytes_as_fedavg():
    model, m, v = copy.deepcopy(START), 0, 0
    for _ in range(3):
        w = parameters_to_vector(model.parameters()).detach().clone()
        change = parameters_to_vector(descend(model).parameters()).detach() - w
        m, v = 0.9 * m + 0.1 * change, 0.99 * v + 0.01 * change**2
        vector_to_parameters(w + 0.01 * m / (v.sqrt() + 0.001), model.parameters())
    found, plain = fit(FedAdam()), fit(FedAvg())
    torch.testing.assert_close(found.module_for().state_dict(), model.state_dict())
    assert all(found.traffic_[way] == plain.traffic_[way] for way in ("bytes_up", "bytes_down"))
    assert_same_models(fit(FedAdam(), rounds=1).continue_fit(X, Y, SITES, rounds=2), found, 0)


def test_fedbabu_trains_the_body_under_the_initial_head_and_then_fine_tunes():
    model = copy.deepcopy(START)
    for _ in range(3):
        descend(model, "body")
    for _ in range(5):
        descend(model, rows=SITES == "s3")
    found = fit(FedBABU("head"))
    torch.testing.assert_close(found.module_for("s3").state_dict(), model.state_dict())
    assert not any("head" in name for name in found.traffic_["steps"]["Training.train"]["sent"])


class TunesItsHead(FedAvg):
    def personalize(self, sites, shared, private):
        return sites.train(shared, 4, Part.of("head"))


def test_personalize_needs_no_other_override():
    assert_same_models(fit(TunesItsHead()), fit(FedAvg(head="head", finetune_epochs=4)))


class Proximal(FedAvg):
    def loss(self, batch):
        drift = sum((w - batch.shared[name]).square().sum() for name, w in batch.weights.items())
        return batch.loss + 0.7 / 2 * drift


class Distils(FedAvg):
    def loss(self, batch):
        return batch.loss + mse_loss(batch.outputs, batch.outputs_of(batch.shared))


def test_a_methods_loss_may_use_the_weights_or_another_models_outputs():
    assert_same_models(fit(Proximal(2), batch_size=4), fit(FedProx(2, mu=0.7), batch_size=4))
    model = copy.deepcopy(START)
    for _ in range(3):
        descend(model, extra=lambda outputs, x: mse_loss(outputs, START(x)))
    found = NeuralClassifier(START, Distils(3), rounds=1, lr=0.1, normalize=None).fit(X, Y)
    torch.testing.assert_close(found.module_for().state_dict(), model.state_dict())


@dataclass(frozen=True)
class Jitters(FedAvg):
    def update(self, sites, shared, private):
        noise = torch.stack([torch.randn(3, generator=own) for own in sites.generators])
        return shared | {"head.bias": shared["head.bias"] + noise}, private

    def aggregate(self, before, mean, sampled):
        return mean | {"body.bias": mean["body.bias"] + torch.randn(6)}


def test_a_methods_draws_follow_the_seed_however_sites_are_grouped():
    module = Factory("tests.support.networks:mlp")
    assert_same_models(fit(Jitters(), module), fit(Jitters(), module, engine=SoloEngine()))
    first, other = (fit(Jitters(), random_state=seed).module_for() for seed in (0, 1))
    assert not np.isclose(*(m.head.bias.detach() for m in (first, other))).any()
    assert not np.isclose(*(m.body.bias.detach() for m in (first, other))).any()
