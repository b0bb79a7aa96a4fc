"""The neural classifier and regressor."""

from collections.abc import Mapping
from typing import Any, ClassVar

import fedspan.neural  # noqa: F401  (before torch, for its advice if torch is missing)

# isort: split
import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score

from fedspan.core.types import Array
from fedspan.data.reading import RowNamer
from fedspan.estimators.inputs import check_order
from fedspan.models.neural.base import NeuralEstimator
from fedspan.neural.objectives import class_logits


class NeuralClassifier(ClassifierMixin, NeuralEstimator):
    """A torch module that gives a logit for each class, trained over many sites.

    Args:
        module: A `torch.nn.Module`, which is not changed. Or a `Factory` or "package:function"
            that builds one, which real sites need.
        method: One of `fedspan.neural`'s, such as `Auto(head="fc3")`; by default FedAvg.
        rounds: How many rounds to run.
        participation: The share of sites that is sampled in a round.
        batch_size: Rows in a minibatch. A site's last one may be smaller.
        optimizer: "sgd", "adam" or "adamw", with `lr`, `momentum` and `weight_decay` as in torch.
        clip_norm: The longest that a minibatch's whole gradient may be.
        schedule: "constant", "linear", "cosine", or a factor on `lr` for each round.
        warmup: The rounds over which the rate first rises to `lr`.
        loss: A function from a minibatch's outputs and targets to its mean loss.
        metrics: By name, functions from a site's test outputs and targets to a number.
        callback: Called with each round's line of the history. Returning True stops the fit.
        dataset: A function from a site's path to its Dataset, for `fit(Sites(paths))`.
        collate: A function from a list of items to a minibatch, as a DataLoader takes.
        input_keys: The positions or names in an item that the module takes.
        target_key: The target's position or name. By default a pair's second, or "labels".
        output_key: The position or name of the output to use; by default "logits".
        shuffle: Whether a site shuffles its rows for each epoch.
        augment: A function from a training minibatch to another of the same shape.
        normalize: (mean, std) to standardise inputs by, each one number or one a channel.
        statistics: Whether buffers such as BatchNorm's are shared ("average") or "private".
        holdout: The share of each site's rows to test on, in place of `fit`'s `test`.
        evaluate_every: Rounds between tests; None tests only the last rounds.
        last_rounds: How many rounds `score_` averages; by default a tenth, and at most 10.
        device: "cpu", "cuda" or "cuda:N".
        path: "auto" takes the fastest path that the module allows; "loop" takes none.

    Attributes:
        score_: The mean over sites of `metric_` on their test rows, averaged over the last
            rounds; None without test rows.
        site_scores_: Each site's test rows, loss and metric under its final model.
        choice_: Under `Auto`, the method that trained the "body", each candidate's
            "validation_loss", and the "priors" on the heads with each one's share of the sites.
    """

    _classifies = True
    _default_loss = "cross_entropy"

    __metadata_request__predict_proba: ClassVar = {"sites": True}

    def predict(self, X: Any, sites: Any = None) -> Array:
        check_order(X, sites=sites)
        best = _probabilities(self._outputs(X, sites)).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def predict_proba(self, X: Any, sites: Any = None) -> Array:
        check_order(X, sites=sites)
        return _probabilities(self._outputs(X, sites))

    def score(self, X: Any, y: Any = None, sites: Any = None, sample_weight: Any = None) -> float:
        """The accuracy over all rows."""
        check_order(X, y=y, sites=sites, sample_weight=sample_weight)
        data = self._rows(X, y, sites, labelled=True)
        best = _probabilities(self._models.outputs(data)).argmax(axis=1)
        return float(accuracy_score(data.columns["y"], best, sample_weight=sample_weight))

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        shares = _probabilities(self._outputs(frame, sites, describe_row))
        by_class = {f"probability_{c}": shares[:, j] for j, c in enumerate(self.classes_)}
        return {"prediction": self.classes_[shares.argmax(axis=1)], **by_class}


class NeuralRegressor(RegressorMixin, NeuralEstimator):
    """A torch module that predicts one number or several, trained over many sites.

    It takes the arguments of `NeuralClassifier`. The default loss is the mean squared error.
    """

    _classifies = False
    _default_loss = "squared_error"

    def predict(self, X: Any, sites: Any = None) -> Array:
        """The module's outputs; a vector if it has only one."""
        check_order(X, sites=sites)
        return _squeezed(self._outputs(X, sites))

    def score(self, X: Any, y: Any = None, sites: Any = None, sample_weight: Any = None) -> float:
        """R² over all rows."""
        check_order(X, y=y, sites=sites, sample_weight=sample_weight)
        data = self._rows(X, y, sites, labelled=True)
        pair = (v.reshape(len(v), -1) for v in (data.columns["y"], self._models.outputs(data)))
        return float(r2_score(*pair, sample_weight=sample_weight))

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        outputs = self._outputs(frame, sites, describe_row).reshape(len(frame), -1)
        if outputs.shape[1] == 1:
            return {"prediction": outputs[:, 0]}
        return {f"prediction_{j}": column for j, column in enumerate(outputs.T)}


def _probabilities(outputs: Array) -> Array:
    return class_logits(torch.from_numpy(outputs)).double().softmax(dim=1).numpy()


def _squeezed(outputs: Array) -> Array:
    return outputs.reshape(-1) if outputs.size == len(outputs) else outputs
