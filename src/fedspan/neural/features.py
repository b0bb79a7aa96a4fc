"""A frozen body's features, computed once for a whole fit."""

from collections.abc import Callable, Hashable

from torch import Tensor

from fedspan.neural.items import Inputs, Items, digest, transparent

MAX_BYTES = 1 << 30
#: The digests of a group's rows, by site and block.
Digests = dict[tuple[int, int], str | None]


def digest_of(x: Inputs) -> str | None:
    """None if the rows hold objects whose content cannot be read."""
    given = x.collated if isinstance(x, Items) else x
    return digest(given) if transparent(given) else None


class FeatureCache:
    """Features by a digest of the rows that made them, so that an augmented row is never stale.

    It keeps what comes first and evicts nothing: sites recur in a cycle, which defeats LRU.
    """

    def __init__(self) -> None:
        self._room = MAX_BYTES
        self._features: dict[Hashable, Tensor] = {}

    def get(self, body: Hashable, rows: str | None, compute: Callable[[], Tensor]) -> Tensor:
        if rows is None:
            return compute()
        key = body, rows
        if (features := self._features.get(key)) is None:
            # A copy, since a view of one token would hold on to the states of all.
            features = compute().clone()
            if features.nbytes <= self._room:
                self._room -= features.nbytes
                self._features[key] = features
        return features
