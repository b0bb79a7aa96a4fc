"""Models from the Hugging Face hub, each against a plain torch loop."""

import copy
from importlib import import_module

import httpx
import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedspan import Factory, NeuralClassifier, load
from fedspan.neural import FedRep
from tests.support.networks import assert_same_models, built

Y, SITES = np.array([1, 0, 0, 1, 1, 0, 1]), np.array(list("aaaabbb"))
IMAGES = np.random.default_rng(0).integers(256, size=(7, 3, 48, 48), dtype=np.uint8)
TEXTS = np.array(["Good.", "It broke at once.", "Bad", "A fine film", "Tasty!", "So slow", "Yes"])


@pytest.fixture
def hub(monkeypatch):
    """Without a network, look only in the cache: the library would go on trying for a minute."""
    constants = pytest.importorskip("huggingface_hub.constants")
    try:
        httpx.head(constants.ENDPOINT, timeout=5)
    except httpx.TransportError:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def example(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    return import_module(f"examples.{name}")


def downloaded(factory):
    try:
        return built(lambda: factory.built)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def plain_rounds(start, head, update, rounds):
    """Each site's model, when all but the head is averaged by rows."""
    models = {site: copy.deepcopy(start) for site in "ab"}
    for round in range(rounds):
        for site, model in models.items():
            update(model, np.flatnonzero(site == SITES), round)
        first, second = (model.state_dict() for model in models.values())
        for name in (name for name in first if head not in name):
            second[name].copy_(
                first[name].copy_(first[name] + (second[name] - first[name]) * 3 / 7)
            )
    return models


def steps(parameters, logits, rows, epochs, lr, clip=np.inf):
    optimizer = torch.optim.AdamW(parameters, lr, weight_decay=0)
    for _ in range(epochs):
        optimizer.zero_grad()
        cross_entropy(logits(rows), torch.tensor(Y[rows])).backward()
        torch.nn.utils.clip_grad_norm_(parameters, clip)
        optimizer.step()


def test_the_text_example_equals_a_plain_loop(hub, tmp_path):
    text = example("pretrained_text", "transformers", "peft")
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    factory = Factory(f"{text.__name__}:network", quiet)
    start, tokenize = downloaded(factory), text.tokenizer()

    def update(model, rows, round):
        def logits(rows):
            return model(**tokenize(TEXTS[rows].tolist())).logits

        trained = [value for value in model.parameters() if value.requires_grad]
        steps(trained, logits, rows, 1, 2e-3 * (1 - round / 2), clip=1)

    model = text.estimator(module=factory, rounds=2, holdout=0, shuffle=False)
    model.fit(TEXTS.tolist(), Y, SITES).save(tmp_path)
    for site, plain in plain_rounds(start, "classifier", update, 2).items():
        expected = plain(**tokenize(TEXTS.tolist())).logits.softmax(dim=1).detach()
        np.testing.assert_allclose(model.predict_proba(TEXTS.tolist(), site), expected, atol=1e-5)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 400_000
    loaded = load(tmp_path, module=factory.name, collate=model.collate)
    assert (
        loaded.predict(TEXTS.tolist(), SITES).tolist()
        == model.predict(TEXTS.tolist(), SITES).tolist()
    )


def test_the_image_example_equals_a_plain_loop(hub):
    images = example("pretrained_images", "timm")
    start = downloaded(Factory(f"{images.__name__}:network", {"classes": 2})).double()
    mean, spread = images.IMAGENET[..., None, None]
    x = torch.tensor((IMAGES - mean) / spread)

    def update(model, rows, round):
        for part, epochs in ((model.fc, 5), (model.layer4[1], 1)):
            model.eval()
            steps(list(part.train().parameters()), lambda rows: model(x[rows]), rows, epochs, 3e-3)

    model = images.estimator(2, rounds=2, holdout=0).set_params(module=start).fit(IMAGES, Y, SITES)
    for site, plain in plain_rounds(start, "fc", update, 2).items():
        torch.testing.assert_close(model.module_for(site, False).state_dict(), plain.state_dict())


def test_a_hugging_face_resnet_takes_a_fast_path_to_the_loops_result():
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1], "num_labels": 2}
    module = built(transformers.ResNetForImageClassification, transformers.ResNetConfig(**sizes))
    module.double().resnet.embedder.requires_grad_(False)
    fast, loop = (
        NeuralClassifier(module, FedRep("classifier"), rounds=2, path=p).fit(IMAGES / 255, Y, SITES)
        for p in ("auto", "loop")
    )
    assert_same_models(fast, loop, 1e-8)
    torch.testing.assert_close(
        fast.module_for("a").resnet.embedder.state_dict(), module.resnet.embedder.state_dict()
    )
