"""The weights of several sites' models, stacked along a leading axis."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

#: A batch that holds every site of its group has this slice, which needs no views.
ALL = slice(None)
_OF = " for "


class Weights(dict[str, Any]):
    """Tensors of shape (sites, ...) by their name in the module's `state_dict`.

    A tensor that all sites have in common is an expanded view, and is stored once.
    """

    def __or__(self, other: Mapping[str, Any]) -> "Weights":  # type: ignore[override]
        return Weights({**self, **other})

    def only(self, names: Iterable[str]) -> "Weights":
        return Weights({name: self[name] for name in names if name in self})

    def at(self, sites: slice) -> "Weights":
        """Views of some sites' entries."""
        return self if sites is ALL else Weights({n: value[sites] for n, value in self.items()})

    def plus(self, scale: float, other: "Weights") -> "Weights":
        """self + scale · other. Entries that `other` lacks stay as they are."""
        return self | {n: torch.add(self[n], value, alpha=scale) for n, value in other.items()}

    def toward(self, other: "Weights", share: float) -> "Weights":
        """(1 − share) · self + share · other. Entries that `other` lacks stay as they are."""
        return self | {n: torch.lerp(self[n], value, share) for n, value in other.items()}

    def times(self, scale: float | Tensor) -> "Weights":
        """Scaled by one number, or by one for each site."""
        return Weights({name: by_site(scale, value) * value for name, value in self.items()})

    def add(self, other: "Weights") -> None:
        """self += other, in place."""
        for name, value in other.items():
            self[name].add_(value)

    def state(self, name: str) -> "Weights":
        """The entries of one of a method's states, by the parameters that they belong to."""
        prefix = state_key(name, "")
        return Weights({n.removeprefix(prefix): v for n, v in self.items() if n.startswith(prefix)})

    def as_state(self, name: str) -> "Weights":
        """The inverse of `state`."""
        return Weights({state_key(name, weight): value for weight, value in self.items()})

    def copies(self) -> "Weights":
        """A copy for each site, which may be changed in place."""
        layout = torch.contiguous_format
        return Weights({n: value.clone(memory_format=layout) for n, value in self.items()})

    def dense(self) -> "Weights":
        return Weights({name: dense(value) for name, value in self.items()})


@dataclass(frozen=True)
class Outer:
    """leftᵀ · right for each site, not multiplied out: a linear layer's gradient."""

    left: Tensor
    right: Tensor

    def dense(self) -> Tensor:
        return torch.bmm(self.left.mT, self.right)


@dataclass(frozen=True)
class Spanned:
    """scaleᵢ · start + coefficientsᵢ · rowsᵢ for each site i, not multiplied out."""

    start: Tensor
    scale: Tensor
    coefficients: Tensor
    rows: Tensor

    def dense(self) -> Tensor:
        return torch.baddbmm(self.scale * self.start, self.coefficients, self.rows)

    def total(self, counts: Tensor) -> Tensor:
        """The weighted sum over sites, in one product over all their rows."""
        weighted = (self.coefficients.mT * counts[:, None, None]).flatten(0, 1)
        start = self.start * (counts @ self.scale.flatten())
        return start.addmm_(weighted.T, self.rows.flatten(0, 1))


def state_key(state: str, weight: str) -> str:
    return f"{state}{_OF}{weight}"


def weight_of(key: str) -> str:
    """The weight that an entry is, or that it holds a method's state for."""
    return key.rpartition(_OF)[2]


def by_site(scale: float | Tensor, like: Tensor) -> float | Tensor:
    return scale.view(-1, *[1] * (like.ndim - 1)) if isinstance(scale, Tensor) else scale


def dense(value: Tensor | Outer | Spanned) -> Tensor:
    return value if isinstance(value, Tensor) else value.dense()


def is_common(value: Tensor) -> bool:
    """Whether all sites hold the same tensor."""
    return len(value) == 1 or value.stride(0) == 0


def weighted_total(value: Tensor | Spanned, counts: Tensor) -> Tensor:
    """Σᵢ countsᵢ · valueᵢ, in the type of `counts`."""
    if isinstance(value, Spanned):
        return value.total(counts)
    return (counts @ value.reshape(len(value), -1).to(counts.dtype)).view(value.shape[1:])
