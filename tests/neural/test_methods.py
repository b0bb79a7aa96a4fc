"""Each method against its published rule, written as a plain loop with torch's own optimisers."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedspan import Factory, NeuralClassifier, load, neural
from fedspan.core import seeding
from fedspan.core.errors import SettingError
from fedspan.core.runfolder import read_run, write_run
from tests.support.networks import assert_same_models, built, mlp, site_rows
from tests.support.solo_engine import SoloEngine

LR, BATCH, ROUNDS = 0.1, 5, 4
SETTINGS = {"lr": LR, "momentum": 0.5, "weight_decay": 0.01}
X, Y, SITES = site_rows(shape=(30,))
NAMES = sorted(set(SITES))
START = built(mlp, 30)


def batches(site, epochs=1):
    x, y = torch.tensor(X[site == SITES]), torch.tensor(Y[site == SITES])
    return epochs * list(zip(x.split(BATCH), y.split(BATCH), strict=True))


def gradient(model, batch):
    return torch.autograd.grad(cross_entropy(model(batch[0]), batch[1]), list(model.parameters()))


def step(optimizer, model, slopes):
    for parameter, slope in zip(model.parameters(), slopes, strict=True):
        parameter.grad = slope
    optimizer.step()


def train(model, site, epochs, part="", pull=0, anchor=None, lr=LR):
    optimizer = torch.optim.SGD(model.get_submodule(part).parameters(), **SETTINGS | {"lr": lr})
    for batch in batches(site, epochs):
        pairs = zip(model.parameters(), (anchor or model).parameters(), strict=True)
        drift = [(own - other).detach() for own, other in pairs]
        slopes = [g + pull * d for g, d in zip(gradient(model, batch), drift, strict=True)]
        step(optimizer, model, slopes)
    return model


def blend(models, shares):
    states, blended = [model.state_dict() for model in models], copy.deepcopy(START)
    blended.load_state_dict(
        {n: sum(s * state[n] for s, state in zip(shares, states, strict=True)) for n in states[0]}
    )
    return blended


def samples():
    for number in range(1, ROUNDS + 1):
        chosen = seeding.generator(0, "sample", number).choice(5, 3, replace=False)
        yield number, [NAMES[site] for site in chosen]


def averaging(update, shared=""):
    """Each site's model, when the submodule `shared` is averaged by rows after each round."""
    models = {site: copy.deepcopy(START) for site in NAMES}
    for _, sample in samples():
        rows = np.array([np.sum(site == SITES) for site in sample])
        mean = blend([update(models[site], site) for site in sample], rows / rows.sum())
        for model in models.values() if shared is not None else ():
            model.get_submodule(shared).load_state_dict(mean.get_submodule(shared).state_dict())
    return models


def mean_of_all(update):
    models = {site: copy.deepcopy(START) for site in NAMES}
    for number, sample in samples():
        mean = blend(models.values(), [1 / 5] * 5)
        models |= {site: update(models[site], site, mean, number) for site in sample}
    return models


def l2gd(model, site, mean, number):
    if seeding.generator(0, "coin", number).random() < 0.4:
        share = LR * 2 / 0.4
        return blend([model, mean], [1 - share, share])
    return train(model, site, 2, lr=LR / 0.6)


def per_fedavg():
    def update(model, site):
        optimizer = torch.optim.SGD(model.parameters(), **SETTINGS)
        for batch in batches(site, 2):
            ahead = copy.deepcopy(model)
            step(torch.optim.SGD(ahead.parameters(), 0.05), ahead, gradient(model, batch))
            step(optimizer, model, gradient(ahead, batch))
        return model

    models = averaging(update)
    for site, model in models.items():
        for batch in batches(site):
            step(torch.optim.SGD(model.parameters(), 0.05), model, gradient(model, batch))
    return models


def apfl():
    own = {site: copy.deepcopy(START) for site in NAMES}

    def update(w, site):
        v = own[site]
        optimizers = [torch.optim.SGD(model.parameters(), **SETTINGS) for model in (w, v)]
        for batch in batches(site, 2):
            mixed = gradient(blend([v, w], [0.75, 0.25]), batch)
            step(optimizers[0], w, gradient(w, batch))
            step(optimizers[1], v, [0.75 * slope for slope in mixed])
        return w

    return {site: blend([own[site], w], [0.75, 0.25]) for site, w in averaging(update).items()}


def ditto():
    own = {site: copy.deepcopy(START) for site in NAMES}

    def update(w, site):
        train(own[site], site, 3, pull=0.7, anchor=w)
        return train(w, site, 2)

    averaging(update)
    return own


def two_epochs(model, site):
    return train(model, site, 2)


CASES = {
    neural.FedRep("head", head_epochs=3): lambda: averaging(
        lambda model, site: train(train(model, site, 3, "head"), site, 1, "body"), "body"
    ),
    neural.FedPer("head", epochs=2): lambda: averaging(two_epochs, "body"),
    neural.LGFedAvg("head", epochs=2): lambda: averaging(two_epochs, "head"),
    neural.Local(epochs=2): lambda: averaging(two_epochs, None),
    neural.FedAvg(epochs=2): lambda: averaging(two_epochs),
    neural.FedAvg(epochs=2, head="head", finetune_epochs=3): lambda: {
        site: train(model, site, 3, "head") for site, model in averaging(two_epochs).items()
    },
    neural.FedProx(epochs=2, mu=0.7): lambda: averaging(
        lambda model, site: train(model, site, 2, pull=0.7, anchor=copy.deepcopy(model))
    ),
    neural.FedMTL(epochs=2, penalty=0.7): lambda: mean_of_all(
        lambda model, site, mean, _: train(model, site, 2, pull=0.7, anchor=mean)
    ),
    neural.L2GD(epochs=2, probability=0.4, penalty=2): lambda: mean_of_all(l2gd),
    neural.PerFedAvg(epochs=2, alpha=0.05): per_fedavg,
    neural.APFL(epochs=2): apfl,
    neural.Ditto(epochs=2, personal_epochs=3, penalty=0.7): ditto,
}


def fit(method, module=START, **settings):
    settings |= {"normalize": None}
    settings |= {"rounds": ROUNDS, "participation": 0.6, "batch_size": BATCH, **SETTINGS}
    return NeuralClassifier(module, method, **settings).fit(X, Y, SITES)


@pytest.mark.filterwarnings("ignore:.*never sampled")
@pytest.mark.parametrize("path", ["auto", "loop"])
@pytest.mark.parametrize("method", CASES, ids=repr)
def test_a_method_follows_its_rule(method, path):
    model = fit(method, shuffle=False, path=path)
    for site, expected in CASES[method]().items():
        found = model.module_for(site).state_dict()
        torch.testing.assert_close(found, expected.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("path", ["auto", "loop"])
def test_scaffold_is_the_papers_option_two(path):
    as_vector, model = torch.nn.utils.parameters_to_vector, copy.deepcopy(START)
    x = as_vector(START.parameters()).detach()
    c, own = torch.zeros_like(x), dict.fromkeys(NAMES, torch.zeros_like(x))
    for _, sample in samples():
        moves, changes = [], []
        for site in sample:
            y, steps = x, batches(site, 2)
            for batch in steps:
                torch.nn.utils.vector_to_parameters(y, model.parameters())
                y = y - LR * (as_vector(gradient(model, batch)) - own[site] + c)
            moves.append(y - x)
            changes.append((x - y) / (len(steps) * LR) - c)
            own[site] = own[site] + changes[-1]
        x, c = x + 0.8 * sum(moves) / 3, c + sum(changes) / 5
    settings = {"rounds": ROUNDS, "participation": 0.6, "batch_size": BATCH, "shuffle": False}
    found = NeuralClassifier(START, neural.SCAFFOLD(2, 0.8), lr=LR, path=path, **settings)
    found = found.set_params(normalize=None).fit(X, Y, SITES).module_for()
    torch.testing.assert_close(as_vector(found.parameters()), x, rtol=0, atol=1e-12)


@dataclass(frozen=True)
class HalfSteps(neural.Method):
    share: float = 0.5

    def update(self, sites, shared, private):
        return sites.train(shared, epochs=1), private

    def aggregate(self, before, mean, sampled):
        return before.toward(mean, self.share)


def test_a_users_method_is_named_and_a_run_folder_never_imports_it(tmp_path):
    name, settings = "tests.neural.test_methods:HalfSteps", {"rounds": 2, "batch_size": 30}
    model = NeuralClassifier(START, {"name": name, "share": 0.25}, lr=0.4, **settings)
    expected = NeuralClassifier(START, neural.FedAvg(), lr=0.1, **settings).fit(X, Y, SITES)
    assert_same_models(model.fit(X, Y, SITES), expected)
    model.save(tmp_path)
    with pytest.raises(SettingError, match="trained by HalfSteps"):
        load(tmp_path, module=START).continue_fit(X, Y, SITES, rounds=1)
    record = read_run(tmp_path)
    record.settings["method"] = {"name": name}
    write_run(tmp_path, record, overwrite=True)
    with pytest.raises(SettingError, match="method must be"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore:.*never sampled")
@pytest.mark.parametrize("method", [neural.FedRep("head", 2), neural.SCAFFOLD(), neural.FedMTL()])
def test_a_loaded_model_goes_on_as_one_longer_fit_would(method, tmp_path):
    settings = {"participation": 0.6, "holdout": 0.3, "last_rounds": 1, **SETTINGS}
    whole = NeuralClassifier(START, method, rounds=5, **settings).fit(X, Y, SITES)
    NeuralClassifier(START, method, rounds=2, **settings).fit(X, Y, SITES).save(tmp_path)
    model = load(tmp_path, module=mlp(30)).continue_fit(X, Y, SITES, rounds=3)
    assert_same_models(model, whole, tolerance=0)
    assert (model.score_, model.rounds, model.n_rounds_) == (whole.score_, 5, 5)


def test_l2gd_both_learns_and_mixes_in_the_case_above():
    history = fit(neural.L2GD(probability=0.4)).history_
    assert {"train_loss" in line for line in history} == {True, False}


@pytest.mark.filterwarnings("ignore:.*never sampled")
@pytest.mark.parametrize("method", [*CASES, neural.SCAFFOLD()], ids=repr)
def test_sites_on_their_own_from_json_reach_the_same_models(method):
    module = Factory("tests.support.networks:mlp", {"inputs": 30})
    together = fit(method, module, holdout=0.3)
    alone = fit(method, module, holdout=0.3, engine=SoloEngine())
    assert_same_models(together, alone)
    assert alone.score_ == pytest.approx(together.score_)
