"""The neural classifier and regressor."""

from collections.abc import Mapping
from typing import Any, ClassVar

import fedspan.neural  # noqa: F401  (before torch, for its advice if torch is missing)

# isort: split
import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score

from fedspan.core.types import Array
from fedspan.data.reading import RowNamer
from fedspan.estimators.inputs import check_order
from fedspan.models.neural.base import NeuralEstimator
from fedspan.neural.tasks import ONE_CLASS, TASKS, OneClass, from_counts


class NeuralClassifier(ClassifierMixin, NeuralEstimator):
    """A torch module that gives a logit for each class, trained over many sites.

    Args:
        module: A `torch.nn.Module`, which is not changed. Or a `Factory` or "package:function"
            that builds one, which real sites need.
        method: One of `fedspan.neural`'s, such as `FedRep(head="fc3")`. By default `Auto` if
            the module ends in a linear layer, and otherwise FedAvg.
        rounds: How many rounds to run.
        participation: The share of sites that is sampled in a round.
        batch_size: Rows in a minibatch. A site's last one may be smaller.
        optimizer: "sgd", "adam" or "adamw", with `momentum` and `weight_decay` as in torch.
            By default SGD if `lr` or `momentum` is given, and otherwise the better of SGD and Adam.
        lr: The learning rate. By default a short search chooses it.
        clip_norm: The longest that a minibatch's whole gradient may be.
        schedule: "constant", "linear", "cosine", or a factor on `lr` for each round. By
            default a given rate is constant, and a chosen one follows the cosine.
        warmup: The rounds over which the rate first rises to `lr`.
        loss: A function from a minibatch's outputs and targets to its mean loss.
        metrics: By name, functions from a site's test outputs and targets to a number.
        headline: The name of the metric that `score_` is of, as "-name" if less is better.
        callback: Called with each round's line of the history. Returning True stops the fit.
        dataset: A function from a site's path to its Dataset, for `fit(Sites(paths))`.
        collate: A function from a list of items to a minibatch, as a DataLoader takes.
        input_keys: The positions or names in an item that the module takes.
        target_key: The target's position or name. By default a pair's second, or "labels".
        output_key: The position or name of the output to use; by default "logits".
        shuffle: Whether a site shuffles its rows for each epoch.
        augment: A function from a training minibatch to another of the same shape.
        normalize: (mean, std) to standardise inputs by, each one number or one a channel.
            "auto" takes them from pooled sums, for a regression's target too. None does neither.
        statistics: Whether buffers such as BatchNorm's are shared ("average") or "private".
        epsilon, delta: The budget of differential privacy. `participation` is then each unit's
            chance to be sampled in a round, and `clip_norm` the longest that its term may be.
        privacy_unit: What that protects: each "row", or each whole "site".
        holdout: The share of each site's rows to test on, in place of `fit`'s `test`.
        evaluate_every: Rounds between tests; None tests only the last rounds.
        last_rounds: How many rounds `score_` averages; by default a tenth, and at most 10.
        device: "cpu", "cuda" or "cuda:N".
        path: "auto" takes the fastest path that the module allows; "loop" takes none.

    Attributes:
        score_: The mean over sites of `metric_` on their test rows, averaged over the last
            rounds; None without test rows.
        site_scores_: Each site's test rows, loss and metric under its final model.
        epsilon_: The ε that the shared weights cost; infinite without `epsilon`.
        optimizer_, lr_: As given, or as chosen.
        choice_: Under `Auto`, the method that trained the "body", each candidate's
            "validation_loss", and the "priors" on the heads with each one's share of the sites.
    """

    _classifies = True
    _default_loss = "cross_entropy"

    __metadata_request__predict_proba: ClassVar = {"sites": True}

    def predict(self, X: Any, sites: Any = None) -> Array:
        check_order(X, sites=sites)
        return self._predictions(self._outputs(X, sites))

    def predict_proba(self, X: Any, sites: Any = None) -> Array:
        check_order(X, sites=sites)
        return self._probabilities(self._outputs(X, sites))

    def score(self, X: Any, y: Any = None, sites: Any = None, sample_weight: Any = None) -> float:
        """The task's score over all rows; for tokens, their accuracy, so that more is better."""
        check_order(X, y=y, sites=sites, sample_weight=sample_weight)
        data = self._rows(X, y, sites, labelled=True)
        metric = self._task.metric.replace("perplexity", "accuracy")
        pair = map(torch.tensor, (self._models.outputs(data), data.columns["y"]))
        counts = self._task.counts(metric, *pair).numpy()
        return float(from_counts(metric, np.average(counts, axis=0, weights=sample_weight)))

    @property
    def _task(self) -> OneClass:
        return TASKS[self._result.task]

    def _probabilities(self, outputs: Array) -> Array:
        return self._task.probabilities(torch.from_numpy(outputs)).numpy()

    def _predictions(self, outputs: Array) -> Array:
        best = self._task.predictions(torch.from_numpy(outputs)).numpy()
        return np.asarray(self.classes_[best]) if self._result.task == ONE_CLASS else best

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        outputs = self._outputs(frame, sites, describe_row)
        shares, best = self._probabilities(outputs), self._predictions(outputs)
        by_class = {f"probability_{c}": shares[:, j] for j, c in enumerate(self.classes_)}
        return {"prediction": best, **by_class} if best.ndim == 1 else by_class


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


def _squeezed(outputs: Array) -> Array:
    return outputs.reshape(-1) if outputs.size == len(outputs) else outputs
