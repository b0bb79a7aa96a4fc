"""Losses over stacked minibatches: outputs and targets are (sites, slots, ...)."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedspan.core.errors import SettingError
from fedspan.neural.network import copy_module, first_line
from fedspan.neural.threads import strict_vmap


class RowLoss:
    """The mean of a loss that each row has for itself, so that padding can be masked."""

    pads: ClassVar[bool] = True

    def of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        """(sites, slots), from outputs of shape (sites, slots, width)."""
        raise NotImplementedError

    def slope_of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def curvature(self, width: int) -> float:
        """A bound on the Hessian of a row's loss in its outputs."""
        raise NotImplementedError

    def means(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each site's mean loss, for a batch with no padding."""
        return self.of_rows(outputs.reshape(*y.shape[:2], -1), y).mean(dim=1)

    def total(self, outputs: Tensor, y: Tensor, real: Tensor | None) -> Tensor:
        """The loss summed over the real rows of all sites."""
        losses = self.of_rows(outputs.reshape(*y.shape[:2], -1), y)
        return (losses if real is None else losses * real).sum()

    def slope(self, outputs: Tensor, y: Tensor, real: Tensor | None) -> Tensor:
        """The gradient of each site's mean loss by its outputs, as (sites, slots, width)."""
        outputs = outputs if outputs.ndim == 3 else outputs.reshape(*y.shape[:2], -1)
        slope = self.slope_of_rows(outputs, y)
        if real is None:
            return slope.div_(y.shape[1])
        return slope.mul_(real[..., None]).div_(real.sum(dim=1)[:, None, None])


class CrossEntropy(RowLoss):
    """The cross-entropy of one logit a class, or of one logit for the second of two classes."""

    def of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        if outputs.shape[-1] == 1:
            logits, wanted = outputs[..., 0], y.to(outputs.dtype)
            return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        return -outputs.log_softmax(dim=-1).gather(-1, y[..., None])[..., 0]

    def slope_of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        if outputs.shape[-1] == 1:
            return outputs.sigmoid().sub_(y[..., None])
        return outputs.softmax(dim=-1).scatter_(-1, y.unsqueeze(-1), -1, reduce="add")

    def curvature(self, width: int) -> float:
        return 1 / 4 if width == 1 else 1 / 2


class SoftEntropy(CrossEntropy):
    """The cross-entropy against each row's probabilities of the classes."""

    def of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -(outputs.log_softmax(dim=-1) * y).sum(dim=-1)

    def slope_of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.softmax(dim=-1).mul_(y.sum(dim=-1, keepdim=True)).sub_(y)


class BinaryEntropy(RowLoss):
    """The mean over a row's outputs of the cross-entropy of each one's yes or no."""

    def curvature(self, width: int) -> float:
        return 1 / (4 * width)

    def of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        wanted = y.reshape(outputs.shape).to(outputs.dtype)
        losses = functional.binary_cross_entropy_with_logits(outputs, wanted, reduction="none")
        return losses.mean(dim=-1)

    def slope_of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.sigmoid().sub_(y.reshape(outputs.shape)).div_(outputs.shape[-1])


class SquaredError(RowLoss):
    def curvature(self, width: int) -> float:
        return 2 / width

    def of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs - y.reshape(outputs.shape)).square().mean(dim=-1)

    def slope_of_rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs - y.reshape(outputs.shape)).mul_(2 / outputs.shape[-1])


class UserLoss:
    """A user's `function(outputs, y)` of a minibatch's mean loss. It never sees padding."""

    pads: ClassVar[bool] = False

    def __init__(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        device: torch.device,
        line_up: Callable[[Tensor, Tensor], Tensor] = lambda outputs, y: y,
    ) -> None:
        """`line_up(outputs, y)` gives the targets in the shape that suits the outputs."""
        self._line_up = line_up
        if isinstance(function, nn.Module):  # it may hold tensors, such as class weights
            function = copy_module(function).to(device)
        self._function = function
        self._wants_floats = isinstance(function, nn.BCEWithLogitsLoss) or (
            function is functional.binary_cross_entropy_with_logits
        )
        #: Whether the function runs under vmap; None until it has been tried.
        self._vmaps: bool | None = None

    def means(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self._wants_floats:
            y = y.to(outputs.dtype)
        elif not y.is_floating_point():
            y = y.long()
        if outputs.shape == (*y.shape, 1) and y.is_floating_point():
            y = y[..., None]  # or a column minus a row would broadcast to a square
        elif outputs.ndim == 1:
            outputs = outputs[:, None]  # the module squeezed a batch of one row
        if len(y) > 1 and self._vmaps is not False:
            try:
                with nullcontext() if self._vmaps else strict_vmap():
                    means = torch.vmap(self._mean)(outputs, y)
                self._vmaps = True
                return means
            except (RuntimeError, SettingError, UserWarning):
                self._vmaps = False
        return torch.stack([self._mean(*pair) for pair in zip(outputs, y, strict=True)])

    def total(self, outputs: Tensor, y: Tensor, real: Tensor | None) -> Tensor:
        with torch.enable_grad():
            means = self.means(outputs.detach(), y)
        if means.requires_grad:
            raise SettingError(
                "the loss has parameters of its own, which would never be trained: move them into "
                "the module and return them with its output, or set requires_grad=False on them"
            )
        return means.sum() * y.shape[1]

    def slope(self, outputs: Tensor, y: Tensor, real: Tensor | None) -> Tensor:
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.means(outputs, y).sum(), outputs)
        return slope.reshape(*y.shape[:2], -1)

    def _mean(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = self._line_up(outputs, y)
        try:
            loss = self._function(outputs, y)
        except (RuntimeError, ValueError, IndexError) as error:
            raise SettingError(
                f"loss cannot take outputs of shape {tuple(outputs.shape)} with y of shape "
                f"{tuple(y.shape)} and type {y.dtype}: {first_line(error)}"
            ) from error
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise SettingError("loss must return a tensor of one number: the minibatch's mean")
        return loss.reshape(())


Objective = RowLoss | UserLoss
LOSSES: dict[str, RowLoss] = {"cross_entropy": CrossEntropy(), "squared_error": SquaredError()}


def class_logits(outputs: Tensor) -> Tensor:
    """(rows, classes), also from a module that gives one logit for two classes."""
    outputs = outputs.reshape(len(outputs), -1)
    return functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
