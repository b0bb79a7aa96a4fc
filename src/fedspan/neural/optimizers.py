"""torch's SGD, Adam and AdamW, for stacked sites of which only some take each step."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedspan.neural.weights import ALL, Outer, Weights, dense, state_key


class Optimizer(ABC):
    """Steps that change stacked weights in place. Its state starts at zero in every round."""

    #: Whether weight decay shrinks the weights directly, and is no part of the gradient.
    decoupled: ClassVar[bool] = False

    def __init__(
        self,
        weights: Weights,
        lr: float,
        momentum: float,
        weight_decay: float,
        clip_norm: float | None = None,
    ) -> None:
        self.weights, self.clip_norm = weights, clip_norm
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        self._state: dict[str, list[Tensor]] = {}

    def step(self, sites: slice, gradient: Weights) -> None:
        if self.clip_norm is not None and gradient:
            gradient = _clipped(gradient.dense(), self.clip_norm)
        for name, slope in gradient.items():
            if name not in self._state:
                self._state[name] = [self.weights[name], *self._start(self.weights[name])]
            state = self._state[name]
            if sites is not ALL:
                state = [value[sites] for value in state]
            if self.weight_decay and self.decoupled:
                state[0].mul_(1 - self.lr * self.weight_decay)
            elif self.weight_decay:
                slope = dense(slope).add(state[0], alpha=self.weight_decay)
            self._update(slope, state)

    def memory(self) -> Weights:
        """What it carries from step to step, by name. Writing into that resumes earlier steps."""
        self._state = {name: [value, *self._start(value)] for name, value in self.weights.items()}
        parts = ((name, enumerate(state[1:])) for name, state in self._state.items())
        return Weights({state_key(f"memory {k}", n): v for n, own in parts for k, v in own})

    @abstractmethod
    def _start(self, weight: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def _update(self, slope: Any, state: list[Tensor]) -> None:
        """`state` is the weight, followed by what `_start` gave."""


class SGD(Optimizer):
    def _start(self, weight: Tensor) -> list[Tensor]:
        return [torch.zeros_like(weight)] if self.momentum else []

    def _update(self, slope: Tensor | Outer, state: list[Tensor]) -> None:
        # A linear layer's gradient is added as it is multiplied out, and so never stored.
        if self.momentum:
            weight, velocity = state
            if isinstance(slope, Outer):
                velocity.baddbmm_(slope.left.mT, slope.right, beta=self.momentum)
            else:
                torch.add(slope, velocity, alpha=self.momentum, out=velocity)
            weight.add_(velocity, alpha=-self.lr)
        elif isinstance(slope, Outer):
            state[0].baddbmm_(slope.left.mT, slope.right, alpha=-self.lr)
        else:
            state[0].add_(slope, alpha=-self.lr)


class Adam(Optimizer):
    BETAS, EPSILON = (0.9, 0.999), 1e-8

    def _start(self, weight: Tensor) -> list[Tensor]:
        steps = weight.new_zeros((len(weight),) + (1,) * (weight.ndim - 1), dtype=torch.float64)
        return [torch.zeros_like(weight), torch.zeros_like(weight), steps]

    def _update(self, slope: Tensor | Outer, state: list[Tensor]) -> None:
        weight, mean, square, steps = state
        slope = dense(slope)
        steps += 1
        first, second = ((1 - beta**steps).to(weight.dtype) for beta in self.BETAS)
        mean.lerp_(slope, 1 - self.BETAS[0])
        square.mul_(self.BETAS[1]).addcmul_(slope, slope, value=1 - self.BETAS[1])
        spread = square.sqrt().mul_(first / second.sqrt()).add_(first * self.EPSILON)
        weight.addcdiv_(mean, spread, value=-self.lr)


class AdamW(Adam):
    decoupled = True


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW}


def _clipped(gradient: Weights, limit: float) -> Weights:
    """Each site's whole gradient, shortened to the limit as by `clip_grad_norm_`."""
    norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradient.values()]).norm(dim=0)
    return gradient.times((limit / (norms + 1e-6)).clamp(max=1))
