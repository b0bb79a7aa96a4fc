import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedspan
from fedspan import Factory, FedspanWarning, NeuralClassifier, NeuralRegressor
from fedspan.core.errors import DataError, NonFiniteError, SettingError
from fedspan.core.runfolder import read_run, write_run
from fedspan.neural import APFL, MLP, FedAvg, FedMTL, FedRep, Local
from fedspan.neural.algorithm import Training
from tests.support.networks import assert_same_models, built, mlp, normalised, site_rows, with_head
from tests.support.solo_engine import SoloEngine

X, Y, SITES = site_rows()


def fitted(module=None, method=None, rows=(X, Y, SITES), test=None, **settings):
    settings = {"rounds": 2, "batch_size": 5, "lr": 0.1, "normalize": None} | settings
    model = NeuralClassifier(module or built(mlp), method or FedRep("head", 2), **settings)
    return model.fit(*rows, test=test)


@pytest.fixture(scope="module")
def digits():
    """Each site gives the ten digits its own names, so only a private head can do well."""
    X, y = load_digits(return_X_y=True)
    sites = np.arange(len(y)) % 7
    return X / 16, (y + sites) % 10, sites


def test_fedrep_learns_where_one_model_cannot_and_adapts_to_a_new_site(digits):
    X, y, sites = digits
    old, new = sites < 6, np.flatnonzero(sites == 6)
    rows, module = (X[old], y[old], sites[old]), built(MLP, 10, 64, (32,))
    settings = {"rounds": 8, "batch_size": 16, "momentum": 0.5, "holdout": 0.2}
    model = fitted(module, FedRep("head", 3), rows, **settings)
    assert model.score_ > 0.85 and fitted(module, FedAvg(), rows, **settings).score_ < 0.3

    with pytest.warns(FedspanWarning, match="'6', are unknown"):
        assert model.score(X[new], y[new], 6) < 0.3
    before = model.predict_proba(*rows[::2])
    model.adapt(X[new[:150]], y[new[:150]], 6, epochs=20)
    assert model.score(X[new[150:]], y[new[150:]], "6") > 0.8
    np.testing.assert_array_equal(model.predict_proba(*rows[::2]), before)
    assert model.module_for(6).hidden[0].weight.equal(model.module_for(0).hidden[0].weight)


def test_the_headline_is_the_mean_over_sites_and_the_last_rounds():
    test = site_rows((2, 9, 4, 1, 5, 3), seed=1)
    model = fitted(test=test, rounds=9, evaluate_every=4, last_rounds=3)
    tested = {h["round"]: h["test_accuracy"] for h in model.history_ if "test_accuracy" in h}
    assert list(tested) == [4, 7, 8, 9]
    assert model.score_ == pytest.approx(np.mean([tested[7], tested[8], tested[9]]))
    assert model.dropped_rows_ == {"testing at a site with no training rows": 3}
    known = [part[test[2] != "s5"] for part in test]
    right = pd.Series(model.predict(known[0], known[2]) == known[1]).groupby(known[2]).mean()
    assert model.site_scores_["accuracy"].to_dict() == pytest.approx(right.to_dict())
    assert tested[9] == pytest.approx(right.mean())
    pd.testing.assert_frame_equal(model.site_scores(*known), model.site_scores_)
    assert_same_models(model, fitted(rounds=9))  # test rows never enter training


def test_the_module_and_the_data_passed_in_are_not_changed():
    module, rows = built(normalised).eval(), X.copy()
    before = copy.deepcopy(module.state_dict())
    model = fitted(module, rows=(rows, Y, SITES), normalize=(1, 2)).adapt(rows, Y, "new")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not module.training and all(p.requires_grad for p in module.parameters())
    np.testing.assert_array_equal(rows, X)
    own = model.module_for("s1", normalize=False)
    assert type(own) is type(module) and not own.training and "forward" not in vars(own.body[1])
    expected = own(torch.tensor((X - 1) / 2)).softmax(dim=1).detach()
    np.testing.assert_allclose(model.predict_proba(X, "s1"), expected)


@pytest.mark.parametrize("path", ["auto", "loop"])
def test_batch_norm_counts_every_real_row_of_sites_with_1_3_and_33(path):
    rows = x, y, sites = site_rows((1, 3, 33))
    start, expected = built(normalised), {}
    for site in ("s0", "s1", "s2"):
        own = copy.deepcopy(start)
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        pairs = (torch.tensor(part[sites == site]).split(32) for part in (x, y))
        for inputs, labels in zip(*pairs, strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(own.train(len(inputs) > 1)(inputs), labels).backward()
            optimizer.step()
        expected[site] = own.state_dict()
    settings = {"rows": rows, "rounds": 1, "batch_size": 32, "shuffle": False, "path": path}
    averaged = fitted(start, FedAvg(), **settings).module_for().state_dict()
    private = fitted(start, FedAvg(), statistics="private", **settings)
    for name, value in averaged.items():
        mean = sum(n * state[name] for n, state in zip((1, 3, 33), expected.values(), strict=True))
        torch.testing.assert_close(value, (mean / 37) if value.ndim else torch.tensor(1))
        for site, state in expected.items():
            wanted = value if name in dict(start.named_parameters()) else state[name]
            torch.testing.assert_close(private.module_for(site).state_dict()[name], wanted)


def test_shuffling_shows_each_row_once_an_epoch_in_a_new_order():
    seen = []

    def note(batch):
        seen.extend(batch[:, 0].tolist())
        return batch

    rows = np.arange(33.0)[:, None].repeat(4, axis=1) / 64
    fitted(method=FedAvg(epochs=2), rows=(rows, np.zeros(33, int), None), augment=note)
    epochs = np.reshape(seen, (4, 33))
    assert (np.sort(epochs) == rows[:, 0]).all() and len(np.unique(epochs, axis=0)) == 4


def test_adam_is_torchs():
    start = built(mlp)
    settings = {"lr": 0.01, "weight_decay": 0.1}
    model = fitted(start, Local(3), rounds=1, optimizer="adam", shuffle=False, **settings)
    optimizer = torch.optim.Adam(start.parameters(), **settings)
    pairs = (torch.tensor(part[SITES == "s3"]).split(5) for part in (X, Y))
    for inputs, labels in 3 * list(zip(*pairs, strict=True)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(start(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(model.module_for("s3").state_dict(), start.state_dict())


def test_frozen_weights_and_heads_stay_put_and_are_never_sent():
    module = built(MLP, 3, 4, (5, 6, 7))
    module.hidden[0].requires_grad_(False)
    module.register_buffer("constant", torch.rand(50))
    model = fitted(module, FedRep(["hidden.2", "head"]))
    own = model.module_for("s0")
    assert own.hidden[0].weight.equal(module.hidden[0].weight)
    assert own.constant.equal(module.constant)
    sent = model.traffic_["steps"]["Training.train"]["sent"]
    assert [name for name in sent if "weight" in name] == ["hidden.1.weight"]
    kept = {name.rpartition(".")[0] for name in model._record.private.values}
    assert kept == {"hidden.2", "head"}


def test_tensors_datasets_frames_and_files_give_the_same_model(tmp_path):
    expected = fitted()
    tensors = torch.tensor(X), torch.tensor(Y)
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame.assign(y=Y, site=SITES).to_parquet(tmp_path / "rows.parquet")
    on_disk = fedspan.Sites(tmp_path / "rows.parquet", site="site", target="y")
    by_site = np.argsort(SITES, kind="stable")
    for rows in [
        (*tensors, SITES),
        (TensorDataset(*tensors), None, list(SITES)),
        (X[by_site], Y[by_site].astype(float), SITES[by_site]),
        (frame, pd.Series(Y), SITES),
        (on_disk,),
    ]:
        model = fitted(rows=rows)
        assert_same_models(model, expected, tolerance=0)
    shuffled = frame[list("dcba")].assign(other="text")
    for rows in (shuffled, TensorDataset(*tensors)):
        np.testing.assert_array_equal(model.predict(rows, SITES), expected.predict(X, SITES))
    module = Factory("tests.support.networks:mlp")
    assert_same_models(fitted(module, rows=(on_disk,), engine=SoloEngine()), fitted(module))


def test_a_datasets_random_transform_changes_by_round_and_repeats_by_seed():
    class Noisy(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, row):
            return torch.rand(4), row

    def inputs():
        seen = []
        fitted(None, FedAvg(), (Noisy(),), shuffle=False, augment=lambda x: seen.append(+x) or x)
        return torch.stack([batch.clone() for batch in seen])

    first = inputs()
    assert first.equal(inputs()) and not first[0].equal(first[1])


@pytest.mark.parametrize(
    ("labels", "outputs", "classes"),
    [
        (["b", "c", "a"], 3, ["a", "b", "c"]),
        ([0, 4, 2], 5, [0, 1, 2, 3, 4]),
        ([1, 2, 3], 3, [1, 2, 3]),
        ([True, False, True], 1, [False, True]),
    ],
)
def test_labels_of_any_kind_come_back(labels, outputs, classes):
    y = np.array(labels)[Y]
    rows = np.eye(4)[Y], y, None
    model = fitted(built(mlp, 4, 16, outputs), FedAvg(20), rows, lr=0.3)
    assert model.classes_.tolist() == classes
    np.testing.assert_array_equal(model.predict(rows[0]), y)


@pytest.mark.parametrize("targets", [1, 2])
def test_a_linear_module_reaches_least_squares(targets):
    y = np.random.default_rng(0).normal(size=(len(X), targets)).squeeze()
    module = built(nn.Linear, 4, targets, False).double()
    model = NeuralRegressor(module, rounds=90, lr=0.25 * targets, normalize=None).fit(X, y, SITES)
    np.testing.assert_allclose(model.predict(X), X @ np.linalg.lstsq(X, y)[0], atol=1e-6)
    scores = model.site_scores(X, y)
    assert scores["rmse"].item() == pytest.approx(np.sqrt(np.mean((model.predict(X) - y) ** 2)))


def test_a_users_loss_may_take_more_outputs_than_targets():
    def gaussian(out, y):
        return (out[:, 1] + (y - out[:, 0]) ** 2 / out[:, 1].exp()).mean()

    module = built(mlp, 4, 6, 2)
    model = NeuralRegressor(module, rounds=5, loss=gaussian, holdout=0.3).fit(X, X[:, 0], SITES)
    assert model.metric_ == "loss" and model.predict(X).shape == (len(X), 2)
    assert model.history_[-1]["train_loss"] < model.history_[0]["train_loss"]


@pytest.mark.parametrize("method", [FedRep("head"), APFL(), FedMTL(), FedAvg()], ids=repr)
def test_a_saved_model_is_whole(method, tmp_path):
    module = built(normalised)
    module.body[0].requires_grad_(False)
    model = fitted(module, method, holdout=0.3, normalize=(0.5, 2)).adapt(X, Y, "new", head="head")
    model.save(tmp_path / "run")
    loaded = fedspan.load(tmp_path / "run", module=normalised())
    assert loaded.method == method and loaded.score_ == model.score_
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        for sites in (SITES, "new"):
            np.testing.assert_allclose(other.predict_proba(X, sites), model.predict_proba(X, sites))
    assert loaded.module_for("s4", False).body[1].num_batches_tracked.dtype == torch.int64


def test_loading_needs_the_right_module_and_imports_no_name_from_the_folder(tmp_path):
    run = tmp_path / "run"
    model = fitted(Factory("tests.support.networks:mlp", {"hidden": 9}))
    model.save(run)
    assert_same_models(fedspan.load(run, module="tests.support.networks:mlp"), model, 0)
    with pytest.raises(SettingError, match=r"body.bias has shape \(6,\), and the run's \(9,\)"):
        fedspan.load(run, module=mlp())
    with pytest.raises(SettingError, match=r"only the module has 'body.0.bias'"):
        fedspan.load(run, module=normalised())
    record = read_run(run)
    for stored in (record.settings["module"], "tests.support.networks:mlp"):
        record.settings["module"] = stored
        write_run(run, record, overwrite=True)
        with pytest.raises(SettingError, match="holds no code: supply its module"):
            fedspan.load(run).predict(X, SITES)


@pytest.mark.parametrize("method", [FedRep("head"), APFL()], ids=repr)
def test_an_interrupted_fit_resumes_to_the_same_bits(method, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
    settings = {"rounds": 6, "participation": 0.6, "holdout": 0.3}
    expected, real_round, rounds = fitted(built(normalised), method, **settings), Training.round, []

    def interrupted(self, federation, state):
        rounds.append(federation.round)
        if rounds == [1, 2]:
            raise KeyboardInterrupt
        return real_round(self, federation, state)

    monkeypatch.setattr(Training, "round", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fitted(built(normalised), method, checkpoint=tmp_path, **settings)
    # A script that is run again has other initial weights.
    resumed = fitted(normalised(), method, checkpoint=tmp_path, **settings)
    assert rounds == [1, 2, 2, 3, 4, 5, 6] and resumed.history_ == expected.history_
    assert_same_models(resumed, expected, tolerance=0)


def test_the_commands_predict_and_adapt_from_a_table(cli, tmp_path):
    table, run, adapted = tmp_path / "rows.csv", tmp_path / "run", tmp_path / "adapted"
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=np.array(list("uvw"))[Y], site=SITES)
    frame.to_csv(table, index=False)
    module = Factory("fedspan.neural:MLP", {"classes": 3, "inputs": 4, "hidden": [5]})
    model = fitted(module, rows=(fedspan.Sites(table, site="site", target="y"),))
    model.save(run)
    assert cli("adapt", run, table, "--out", adapted).code == 0
    assert cli("predict", adapted, table, "--out", tmp_path / "out.csv").code == 0
    found = pd.read_csv(tmp_path / "out.csv")
    expected = model.adapt(frame, frame["y"], SITES).predict_proba(frame, SITES)
    np.testing.assert_allclose(found.filter(like="probability_"), expected, rtol=1e-5)
    assert found["prediction"].tolist() == model.predict(frame, SITES).tolist()


def test_parameters_follow_scikit_learn():
    model = NeuralClassifier(mlp(), FedRep("head"))
    changed = clone(model).set_params(method__head_epochs=2, lr=0.5)
    assert changed.method == FedRep("head", 2) and model.get_params()["method__head_epochs"] == 10
    assert model.get_metadata_routing().score.requests["sites"] is True
    with pytest.raises(SettingError, match=r"a setting of FedRep must be one of head, .*not 'mu'"):
        model.set_params(method__mu=1)


def test_sites_are_needed_only_by_a_personalised_model():
    with pytest.raises(DataError, match="say which site"):
        fitted().predict(X)
    assert fitted(method=FedAvg()).predict(X).shape == Y.shape
    model = fitted()
    with pytest.warns(FedspanWarning, match="population model"):
        stranger = model.module_for("elsewhere").head.weight
    heads = torch.stack([model.module_for(site).head.weight for site in model.sites_])
    torch.testing.assert_close(stranger, heads.mean(dim=0))


def test_a_model_loads_predicts_and_trains_under_inference_mode(tmp_path):
    def lifetime(path):
        fitted(built(normalised)).save(path)
        model = fedspan.load(path, module=built(normalised)).adapt(X, Y, "new")
        return model.predict_proba(X, "new")

    with torch.inference_mode():
        inside = lifetime(tmp_path / "inside")
    np.testing.assert_array_equal(inside, lifetime(tmp_path / "outside"))


def test_torchs_binary_loss_is_the_default_for_one_logit():
    module, rows = built(mlp, 4, 6, 1), (X, Y % 2, SITES)
    own = fitted(module, rows=rows, loss=nn.BCEWithLogitsLoss())
    assert_same_models(own, fitted(module, rows=rows))


def test_a_token_beyond_the_embedding_is_named():
    module = with_head(nn.Embedding(5, 3), nn.Flatten())
    model = fitted(module, rows=(np.stack([Y, Y], axis=1), Y, SITES))
    with pytest.raises(DataError, match="token for which the embedding has no row"):
        model.predict([[0, 5]], "s1")


def tied():
    module = mlp(3, 3, 3)
    module.head.weight = module.body.weight
    return module


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": FedRep("hea")}, "no submodule 'hea'; those with parameters are 'body', 'head'"),
        ({"method": FedRep("head.weight")}, "no submodule 'head.weight'"),
        ({"method": FedRep}, "method must be such as"),
        ({"module": tied()}, "'body.weight' is tied between head and the rest"),
        ({"module": mlp(5)}, r"cannot take rows of shape \(4,\)"),
        ({"module": mlp(outputs=2)}, "gives 2 outputs a row, but y has 3 classes"),
        ({"module": nn.Sequential(nn.Linear(4, 4), mlp())}, "float32"),
        ({"module": mlp().requires_grad_(False)}, "no parameter to train"),
        ({"module": nn.LazyLinear(3)}, "lazy layers"),
        ({"module": mlp}, "must be a torch.nn.Module"),
        ({"lr": 0}, "lr must be"),
        ({"optimizer": "adam", "momentum": 0.5}, "setting of SGD"),
        ({"device": "cuda:99"}, "no such GPU"),
        ({"normalize": (0, 0)}, "std above 0"),
        ({"loss": "hinge"}, "loss must be"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss": nn.BCELoss()}, r"loss cannot take outputs of shape \(\d+, 3\) with y of"),
        ({"augment": lambda x: x[:, :2]}, "same shape"),
        ({"engine": "flower"}, "a live Mlp cannot be sent"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(SettingError, match=message):
        fitted(**settings)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ((np.where(np.arange(30)[:, None] == 7, np.nan, X), Y, SITES), "infinity in row 7"),
        ((X, Y[:-1], SITES), "X has 30 rows"),
        ((X, Y + 0.5, SITES), "use NeuralRegressor"),
        ((X, [None, *Y[1:]], SITES), "y is missing in row 0"),
        ((X, None, SITES), "y is required"),
        ((X[:0], Y[:0], SITES[:0]), "no rows"),
        ((pd.DataFrame(X, columns=list("abcd")).assign(b="x"), Y, SITES), "column 'b' in row"),
    ],
)
def test_wrong_data_is_named(rows, message):
    with pytest.raises(DataError, match=message):
        fitted(rows=rows)


def test_a_fitted_model_refuses_wrong_rows_and_stays_as_it_was():
    model = fitted()
    before = model.predict_proba(X, SITES)
    with pytest.raises(DataError, match=r"rows of shape \(3,\)"):
        model.predict(X[:, :3], SITES)
    with pytest.raises(DataError, match="not one of the model's classes"):
        model.adapt(X, Y + 3, SITES)
    with pytest.raises(NonFiniteError, match="adapting site"):
        model.adapt(X * 1e200, Y, SITES)
    np.testing.assert_array_equal(model.predict_proba(X, SITES), before)


def test_divergence_names_a_site_and_the_remedy():
    with pytest.raises(NonFiniteError, match=r"site 's.' .* lower lr"):
        NeuralRegressor(built(mlp, 4, 6, 1), FedAvg(30), lr=1e3, normalize=None).fit(
            X * 1e3, X[:, 0], SITES
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("make", [mlp, normalised])
def test_a_gpu_agrees_with_the_processor(make):
    assert_same_models(fitted(built(make), device="cuda"), fitted(built(make)), 1e-8)
