"""AdamW, schedules, clipping, metrics and the callback."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedspan import NeuralClassifier
from fedspan.core.errors import SettingError
from fedspan.models.neural import report as page
from fedspan.neural import CropAndFlip, Local
from fedspan.neural.schedules import rate_factors
from tests.support.networks import built, mlp, site_rows

X, Y, SITES = site_rows(shape=(30,))


@pytest.mark.parametrize("path", ["auto", "loop"])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_the_optimiser_clipping_and_schedule_are_torchs(name, path):
    start, rates = built(mlp, 30), {"lr": 0.05, "weight_decay": 0.2}
    settings = {"optimizer": name.lower(), "clip_norm": 1.5, "schedule": "cosine", "path": path}
    model = NeuralClassifier(start, Local(), rounds=3, batch_size=5, shuffle=False, **rates)
    model.set_params(normalize=None, **settings).fit(X, Y, SITES)
    for factor in (1, 0.75, 0.25):
        optimizer = getattr(torch.optim, name)(start.parameters(), **rates | {"lr": 0.05 * factor})
        pairs = (torch.tensor(part[SITES == "s3"]).split(5) for part in (X, Y))
        for inputs, labels in zip(*pairs, strict=True):
            optimizer.zero_grad()
            cross_entropy(start(inputs), labels).backward()
            torch.nn.utils.clip_grad_norm_(start.parameters(), 1.5)
            optimizer.step()
    torch.testing.assert_close(model.module_for("s3").state_dict(), start.state_dict())
    assert "clipped to norm 1.5, rate schedule cosine." in page.page(model._record).methods


def test_schedules():
    assert rate_factors("linear", 2, 6) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rate_factors(np.array([1, 0.1]), 0, 2) == [1, 0.1]
    for wrong in ("cos", [1], [1, -1], None):
        with pytest.raises(SettingError, match="schedule"):
            rate_factors(wrong, 0, 2)


def recall(outputs, y):
    return (outputs.argmax(dim=1)[y == 1] == 1).double().mean()


def test_a_metric_is_averaged_over_the_sites_where_it_is_defined(tmp_path):
    model = NeuralClassifier(built(mlp, 30), "FedAvg", rounds=4, lr=0.5, metrics={"recall": recall})
    model.fit(X, Y, SITES, test=(X, Y, SITES))
    expected = pd.Series(model.predict(X[Y == 1]) == 1).groupby(SITES[Y == 1]).mean()
    assert len(expected) < 5
    assert model.site_scores_["recall"].dropna().to_dict() == pytest.approx(expected.to_dict())
    model.save_history(tmp_path / "history.csv")
    history = pd.read_csv(tmp_path / "history.csv")
    assert history["round"].tolist() == [1, 2, 3, 4]
    assert history["test_recall"].iloc[-1] == pytest.approx(expected.mean())
    assert "recall" in page.page(model._record).sections[1].blocks[-1].columns


def test_a_callback_sees_each_round_and_can_stop_the_fit():
    seen, settings = [], {"method": "FedAvg", "lr": 0.01, "holdout": 0.3, "last_rounds": 1}

    def watch(line):
        seen.append(line["train_loss"])
        return line["train_loss"] < seen[0] and line["round"] == 3

    model = NeuralClassifier(built(mlp, 30), callback=watch, **settings).fit(X, Y, SITES)
    expected = NeuralClassifier(built(mlp, 30), rounds=3, **settings).fit(X, Y, SITES)
    assert model.history_ == expected.history_ and model.score_ == expected.score_
    assert seen == [line["train_loss"] for line in model.history_]


def test_crop_and_flip_gives_each_image_one_of_its_shifts_or_their_mirrors():
    image = torch.arange(1.0, 25).view(2, 3, 4)
    padded = torch.nn.functional.pad(image, [1] * 4)
    crops = [padded[:, i : i + 3, j : j + 4] for i in range(3) for j in range(3)]
    expected = {str(x.tolist()) for crop in crops for x in (crop, crop.flip(2))}
    found = built(CropAndFlip(1), image.expand(300, -1, -1, -1))
    assert {str(x.tolist()) for x in found} == expected
