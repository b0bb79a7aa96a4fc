"""Targets other than one class a row, against torch's losses and scikit-learn's scores."""

import copy
import random

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, jaccard_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset

from fedspan import NeuralClassifier, load
from fedspan.core.errors import DataError, SettingError
from fedspan.models.neural import report
from fedspan.neural import CropAndFlip, FedAvg, FedRep, datasets
from tests.support.networks import assert_same_models, built, mlp, site_rows, with_head

X, Y, SITES = site_rows((8, 10, 12))
RNG = np.random.default_rng(0)
IMAGES, TOKENS = RNG.normal(size=(30, 2, 4, 5)), RNG.integers(1, 7, (30, 7))
MASKS = np.where(RNG.random((30, 4, 5)) < 0.1, -100, RNG.integers(3, size=(30, 4, 5)))
SETTINGS = {"rounds": 2, "lr": 0.3, "normalize": None}


def words(classes=7):
    return with_head(nn.Embedding(7, 6), nn.Tanh(), head=nn.Linear(6, classes))


def convolution(classes):
    return nn.Conv2d(2, classes, 3, padding=1).double()


def token_loss(outputs, y):
    return cross_entropy(outputs.mT, y)


def binary_loss(outputs, y):
    return binary_cross_entropy_with_logits(outputs, y.double().view(outputs.shape))


def perplexity(outputs, y):
    return token_loss(outputs, y).exp().item()


def mean_iou(outputs, y):
    return jaccard_score(y[y >= 0], outputs.argmax(1)[y >= 0], average="macro")


def f1(outputs, y):
    return f1_score(y.flatten(), outputs.flatten() > 0)


def shifted(function):
    return lambda outputs, y: function(outputs[:, :-1], y[:, 1:])


def agreement(outputs, y):
    return (outputs.argmax(-1) == (y.argmax(-1) if y.is_floating_point() else y)).double().mean()


CASES = {
    "multi-label": (built(mlp), X, X[:, :3] > 0, binary_loss, "f1", f1),
    "soft": (built(mlp), X, RNG.dirichlet(np.ones(3), 30), cross_entropy, "accuracy", agreement),
    "segmentation": (built(convolution, 3), IMAGES, MASKS, cross_entropy, "iou", mean_iou),
    "mask": (built(convolution, 1), IMAGES, IMAGES[:, :1] > 0, binary_loss, "f1", f1),
    "tags": (built(words, 3), TOKENS, TOKENS % 3, token_loss, "accuracy", agreement),
    "next": (built(words), TOKENS, TOKENS % 6 + 1, token_loss, "perplexity", perplexity),
    "unshifted": (
        built(words),
        TOKENS,
        TOKENS,
        shifted(token_loss),
        "perplexity",
        shifted(perplexity),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_task_has_torchs_loss_and_its_own_score(name, tmp_path):
    start, x, y, loss, metric, score = CASES[name]
    model = NeuralClassifier(start, **SETTINGS).fit(x, y, test=(x, y, None))
    expected, pair = copy.deepcopy(start), (torch.tensor(x), torch.tensor(y))
    for _ in range(2):
        expected.zero_grad()
        loss(expected(pair[0]), pair[1]).backward()
        torch.optim.SGD(expected.parameters(), 0.3).step()
    torch.testing.assert_close(model.module_for().state_dict(), expected.state_dict())
    assert model.metric_ == metric
    assert model.score_ == pytest.approx(float(score(expected(pair[0]).detach(), pair[1])))
    if metric != "perplexity":
        assert model.score(x, y) == pytest.approx(model.score_)
    model.save(tmp_path)
    predicted = load(tmp_path, module=start).predict(x)
    assert predicted.shape == (y.shape[:1] if name == "soft" else y.shape)
    assert "reached a test" in report.page(model._record).verdict


def test_several_labels_are_learnt_with_no_setting():
    x, _, sites = site_rows((100, 100))
    model = NeuralClassifier(built(mlp, 4, 12), rounds=20, holdout=0.3).fit(x, x[:, :3] > 0, sites)
    assert model.score_ > 0.9 and model.choice_["body"]


def collate(items):
    tokens = pad_sequence([item[0] for item in items], batch_first=True)
    return tokens, pad_sequence([item[1] for item in items], True, -100)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("loss", [None, token_loss])
def test_batches_of_different_lengths_give_what_one_length_does(loss, frozen):
    rows = [torch.tensor(row[: 2 + n % 6]) for n, row in enumerate(TOKENS)]
    items, module = [(row, row % 3) for row in rows], built(words, 3)
    module.body.requires_grad_(not frozen)
    settings = SETTINGS | {"batch_size": 3, "holdout": 0.3, "loss": loss}
    found = NeuralClassifier(module, collate=collate, **settings).fit(items, sites=SITES)
    expected = NeuralClassifier(module, **settings).fit(*collate(items), SITES)
    assert_same_models(found, expected)
    assert found.score_ == pytest.approx(expected.score_)
    assert found.score(items) == pytest.approx(expected.score(*collate(items)))
    np.testing.assert_array_equal(expected.predict(TOKENS[:, :4]), expected.predict(TOKENS)[:, :4])
    found.collate = lambda items: [part.flip(1) for part in collate(items)]
    with pytest.raises(DataError, match="pad the targets at their end"):
        found.fit(items, sites=SITES)


@pytest.mark.parametrize(
    ("module", "x", "y", "message"),
    [
        (convolution(3), IMAGES, abs(MASKS), "row 0.* a class from 0 to 2, or -100"),
        (convolution(3), IMAGES, MASKS[:, :2], "does not suit outputs of shape"),
        (mlp(), X, X[:, :3], "between 0 and 1"),
    ],
)
def test_wrong_targets_are_named(module, x, y, message):
    with pytest.raises(DataError, match=message):
        NeuralClassifier(module, **SETTINGS).fit(x, y)


def test_the_headline_may_be_the_users_own():
    metrics = {"error": lambda outputs, y: (outputs.argmax(1) != y).double().mean()}
    model = NeuralClassifier(built(mlp), FedAvg(), metrics=metrics, headline="-error", **SETTINGS)
    scores = model.fit(X, Y, SITES, test=(X, Y, SITES)).site_scores_
    assert model.metric_ == "error" and model.score_ == pytest.approx(1 - scores["accuracy"].mean())
    page = report.page(model._record)
    assert "test error" in page.verdict
    assert page.sections[1].blocks[-1].rows[0][0] == scores["error"].idxmax()


def test_a_large_dataset_is_read_a_minibatch_at_a_time(monkeypatch):
    def fit():
        settings = SETTINGS | {"batch_size": 2, "holdout": 0.3, "augment": CropAndFlip(1)}
        return NeuralClassifier(module, FedRep("head", 2), **settings).fit(rows, sites=SITES)

    module = built(with_head, nn.Conv2d(2, 1, 3), nn.Flatten())
    rows = TensorDataset(torch.tensor(IMAGES), torch.tensor(Y))
    held, read, sizes = fit(), datasets.DatasetRows._batch, []
    monkeypatch.setattr(datasets, "MAX_HELD_BYTES", 2 * IMAGES[0].nbytes)
    monkeypatch.setattr(
        datasets.DatasetRows, "_batch", lambda *given: sizes.append(len(given[2])) or read(*given)
    )
    assert_same_models(fit(), held)
    assert max(sizes) == 5  # the rows on which the module is probed


class Flipped(Dataset):
    """Images whose mask is their sign, both mirrored on the throw of a coin."""

    def __init__(self, coin):
        self.coin = coin

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, row):
        image = IMAGES[row, :, :, ::-1] if self.coin() < 0.5 else IMAGES[row]
        return image, (image[0] > 0).astype(np.int64)


@pytest.mark.parametrize("held_bytes", [0, 1 << 20], ids=["streamed", "held"])
@pytest.mark.parametrize("coin", [lambda: torch.rand(()), random.random, np.random.random])
def test_a_mask_is_flipped_with_its_image(coin, held_bytes, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_HELD_BYTES", held_bytes)
    # A kernel of one pixel learns the same from an image and its mirror.
    module, before = built(lambda: nn.Conv2d(2, 2, 1).double()), random.getstate()
    found, expected = (
        NeuralClassifier(module, **SETTINGS).fit(Flipped(own), sites=SITES)
        for own in (coin, lambda: 1)
    )
    assert_same_models(found, expected)
    assert random.getstate() == before


def test_targets_that_cannot_be_drawn_again_are_refused():
    with pytest.raises(DataError, match="a generator of its own"):
        NeuralClassifier(convolution(2)).fit(Flipped(np.random.default_rng(0).random))


def test_masks_are_held_as_bytes():
    masks = datasets.DatasetRows([Flipped(lambda: 1)], datasets.Layout()).targets()
    assert masks.dtype == np.uint8 and np.array_equal(masks, IMAGES[:, 0] > 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x[y.argsort()], y.sort().values),
        lambda x, y: (x, torch.where(torch.rand(len(y)) < 0.5, 0, y)),
    ],
    ids=["sorted", "random"],
)
def test_a_collate_that_parts_rows_from_their_targets_is_refused(change):
    def collate(items):
        return change(*torch.utils.data.default_collate(items))

    with pytest.raises(DataError, match="may not sort or mix the rows"):
        NeuralClassifier(mlp(), collate=collate).fit(TensorDataset(*map(torch.tensor, (X, Y))))


class WithSegments(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.words, self.segments = nn.Embedding(8, 4), nn.Embedding(2, 4)
        self.head = nn.Linear(4, classes)

    def forward(self, tokens):
        return self.head(self.words(tokens) + self.segments(0 * tokens))


@pytest.mark.parametrize(
    ("classes", "y", "task"),
    [(2, TOKENS % 2, "tags"), (7, TOKENS, "next tokens"), (8, TOKENS[:, ::-1], "tokens")],
)
def test_the_task_does_not_rest_on_a_chance_match_of_sizes(classes, y, task):
    assert NeuralClassifier(WithSegments(classes), **SETTINGS).fit(TOKENS, y)._result.task == task


@pytest.mark.parametrize("end", [[nn.Softmax(1)], [nn.Sigmoid()], [nn.Sigmoid(), nn.Flatten(1)]])
def test_probabilities_are_not_taken_for_logits(end):
    with pytest.raises(SettingError, match="must give logits"):
        NeuralClassifier(nn.Sequential(mlp(), *end)).fit(X, Y, SITES)
