"""What a classifier's targets may be, each kind with its loss, its predictions and its score."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedspan.core.errors import DataError, SettingError
from fedspan.core.types import Array
from fedspan.neural.items import IGNORED, Inputs, Items, resized, tensors_of
from fedspan.neural.objectives import (
    BinaryEntropy,
    CrossEntropy,
    RowLoss,
    SoftEntropy,
    class_logits,
)


class OneClass:
    """One class a row. The other tasks say how they differ from this."""

    metric = "accuracy"
    loss: RowLoss | Callable[[Tensor, Tensor], Tensor] = CrossEntropy()

    def probabilities(self, outputs: Tensor) -> Tensor:
        return class_logits(outputs).double().softmax(dim=1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return class_logits(outputs).argmax(dim=1)

    def pairs(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted classes and the true ones, each as (rows, places)."""
        return self.predictions(outputs)[:, None], y[:, None]

    def counts(self, metric: str, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's terms of the metric's numerators and denominators, as (rows, 2, parts)."""
        predicted, true = self.pairs(outputs, y)
        scored, right = true != IGNORED, predicted == true
        if metric == "accuracy":
            terms = right, scored
        elif metric == "f1":
            terms = 2 * (right & (true == 1)), predicted + true
        else:  # each class's intersection and union
            zeros = true.new_zeros(len(true), outputs.shape[1])
            both, first, second = (
                zeros.scatter_add(1, classes.clamp(min=0), among.long())
                for classes, among in ((true, right), (true, scored), (predicted, scored))
            )
            return torch.stack([both, first + second - both], dim=1)
        return torch.stack([term.sum(dim=1, keepdim=True) for term in terms], dim=1)


class Shares(OneClass):
    """Soft labels: each row's probabilities of the classes. The likeliest counts as true."""

    loss = SoftEntropy()

    def pairs(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return super().pairs(outputs, y.argmax(dim=1))


class Labels(OneClass):
    """A yes or no for each output: several labels a row, or a mask."""

    metric = "f1"
    loss = BinaryEntropy()

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.double().sigmoid()

    def predictions(self, outputs: Tensor) -> Tensor:
        return (outputs > 0).long()

    def pairs(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.predictions(outputs).flatten(1), (y > 0.5).long().flatten(1)


@dataclass(frozen=True)
class Places(OneClass):
    """A class at each pixel or token, but where the target is `IGNORED`."""

    metric: str = "accuracy"
    #: The axis of the outputs that has the classes.
    axis: int = -1
    #: Whether the targets are the inputs, so that each place predicts the next one's.
    shifts: bool = False

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        totals = self._entropies(outputs, y).sum(dim=0)
        return totals[0] / totals[1].clamp(min=1)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=self.axis)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=self.axis)

    def pairs(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.predictions(outputs).flatten(1), self._wanted(outputs, y).flatten(1)

    def counts(self, metric: str, outputs: Tensor, y: Tensor) -> Tensor:
        if metric == "perplexity":
            return self._entropies(outputs, y)[..., None]
        return super().counts(metric, outputs, y)

    def lined_up(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The targets, padded as this minibatch's outputs are."""
        shape = outputs.select(self.axis, 0).shape[1:]
        if y.shape[1:] == shape:
            return y.long()
        fitted = resized(y.long(), shape, IGNORED)
        if (fitted != IGNORED).sum() < (y.long() != IGNORED).sum():
            raise SettingError(f"the outputs have {tuple(shape)} places, and the targets more")
        return fitted

    def _wanted(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = self.lined_up(outputs, y)
        return functional.pad(y[:, 1:], (0, 1), value=IGNORED) if self.shifts else y

    def _entropies(self, outputs: Tensor, y: Tensor) -> Tensor:
        """(rows, 2): each row's cross-entropy summed over its places, and their number."""
        y = self._wanted(outputs, y).unsqueeze(self.axis)
        logs, scored = outputs.log_softmax(dim=self.axis), y != IGNORED
        losses = -logs.gather(self.axis, y.clamp(min=0)) * scored
        return torch.stack([losses, scored.to(losses)], dim=1).flatten(2).sum(dim=2)


ONE_CLASS = "class"
TASKS: dict[str, OneClass] = {
    ONE_CLASS: OneClass(),
    "soft labels": Shares(),
    "multi-label": Labels(),
    "segmentation": Places("iou", axis=1),
    "tags": Places(),
    "tokens": Places("perplexity"),
    "next tokens": Places("perplexity", shifts=True),
}


def from_counts(metric: str, totals: Array) -> Array:
    """A metric from sums of `counts`. Parts that have nothing to count are left out."""
    above, below = totals[..., 0, :], totals[..., 1, :]
    ratios, parts = above / np.where(below > 0, below, 1), (below > 0).sum(axis=-1)
    mean = ratios.sum(axis=-1) / np.maximum(parts, 1)
    if metric == "perplexity":
        return np.asarray(np.exp(np.minimum(mean, 100)))
    return np.where(parts > 0, mean, 1.0)  # there was nothing to find, and nothing was found


def find_task(module: nn.Module, x: Inputs, outputs: Tensor, y: Array) -> tuple[str, int]:
    """The task that some rows' shapes imply, and its number of classes."""
    if y.ndim == 1:
        return ONE_CLASS, outputs[0].numel()
    if outputs[0].numel() == y[0].size and outputs.ndim <= y.ndim + (outputs.shape[1] == 1):
        return "multi-label", outputs.shape[1] if outputs.ndim == y.ndim else 1
    words = [layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)]
    is_padded = isinstance(x, Items) and outputs.ndim == y.ndim + 1
    fits_last = y.ndim == 2 and (outputs.shape[1:-1] == y.shape[1:] or (is_padded and bool(words)))
    fits_first = outputs.shape[2:] == y.shape[1:] or (is_padded and y.ndim > 2)
    if fits_first and not (fits_last and words):
        return "segmentation", outputs.shape[1]
    if not (fits_last or is_padded):
        raise DataError(
            f"y has rows of shape {y.shape[1:]}, which does not suit outputs of shape "
            f"{tuple(outputs.shape[1:])}: give one class a row, a pixel or a token, or a 0 or 1 "
            "for each output"
        )
    classes = outputs.shape[-1]
    tokens = [t for t in tensors_of(x) if t.ndim == 2 and not t.is_floating_point()]
    # An embedding of positions or segments may have as many rows as there are tags.
    is_vocabulary = all(t.max() < classes for t in tokens)
    if words and any(_repeats(t, y) for t in tokens if t.max() > 1):  # a mask is no text
        return "next tokens", classes
    return "tokens" if classes in words and is_vocabulary else "tags", classes


def _repeats(tokens: Tensor, y: Array) -> bool:
    """Whether the targets are the input tokens themselves, as Hugging Face's models take them."""
    wanted = resized(torch.tensor(y).long(), tokens.shape[1:], IGNORED)
    scored = wanted != IGNORED
    return bool(scored.sum() > len(y) and tokens[scored].equal(wanted[scored]))


def are_shares(y: Array) -> bool:
    return y.ndim == 2 and bool(np.allclose(y.sum(axis=1), 1, atol=1e-2))


def checked_targets(y: Array, task: str, classes: int, describe_row: Callable[[int], str]) -> Array:
    """Targets of several numbers a row, in the type that their loss takes."""
    if y.dtype.kind not in "fiub":
        raise DataError(f"{task} targets must be numbers")
    if isinstance(TASKS[task], Places):
        is_valid = ((y >= 0) & (y < classes)) | (y == IGNORED)
        if y.dtype.kind == "f":
            is_valid &= y % 1 == 0
            y = y.astype(np.int64)
        wanted = f"a class from 0 to {classes - 1}, or {IGNORED} to be left out"
    else:
        is_valid, wanted = (y >= 0) & (y <= 1), "between 0 and 1"
        if y.ndim == 2:  # a mask stays in its own small type
            y = y.astype(np.float64)
    if len(bad := np.flatnonzero(~is_valid.reshape(len(y), -1).all(axis=1))):
        raise DataError(f"each value of y in {describe_row(int(bad[0]))} must be {wanted}")
    return y
