"""A frozen body's features, computed once for a whole fit."""

from collections.abc import Callable, Hashable

from torch import Tensor

from fedspan.neural.items import Inputs, Items, digest, transparent

MAX_BYTES = 1 << 30


class FeatureCache:
    """Features by a digest of the rows that made them, so that an augmented row is never stale.

    It keeps what comes first and evicts nothing: sites recur in a cycle, which defeats LRU.
    """

    def __init__(self) -> None:
        self._room = MAX_BYTES
        self._features: dict[Hashable, Tensor] = {}

    def get(self, body: Hashable, x: Inputs, compute: Callable[[], Tensor]) -> Tensor:
        if isinstance(x, Items) and not transparent(x.collated):
            return compute()
        key = body, digest(x.collated if isinstance(x, Items) else x)
        if (features := self._features.get(key)) is None:
            # A copy, since a view of one token would hold on to the states of all.
            features = compute().clone()
            if features.nbytes <= self._room:
                self._room -= features.nbytes
                self._features[key] = features
        return features
