"""The users whose factors a model holds: those of all simulated sites, or of one real site."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from fedspan.core.errors import DataError
from fedspan.core.private import PrivateState, ragged
from fedspan.core.types import Array
from fedspan.data.ratings import pack_ids, unpack_ids

PRIVATE_NAMES = ("ids", "users", "rated")


@dataclass(frozen=True)
class UserTable:
    """The users' ids, factors and rated items. The same id at two sites is two users."""

    sites: Array
    ids: Array
    #: Each user's bias and factors.
    factors: Array
    #: (user, item) for every rating, by position.
    rated: Array

    @classmethod
    def from_private(cls, private: PrivateState, rank: int) -> Self:
        held = np.flatnonzero(private.written.get("users", ()))
        if not len(held):
            nobody = np.empty(0, object)
            return cls(nobody, nobody, np.empty((0, rank + 1)), np.empty((0, 2), int))
        ids, factors, rated = (list(private.values[name][held]) for name in PRIVATE_NAMES)
        sizes = np.array([len(users) for users in factors])
        pairs = np.concatenate(rated).astype(int)
        pairs[:, 0] += np.repeat(np.cumsum(sizes) - sizes, [len(part) for part in rated])
        return cls(
            np.repeat(np.array(private.names, object)[held], sizes),
            np.array([user for packed in ids for user in unpack_ids(packed)], object),
            np.concatenate(factors),
            pairs,
        )

    def to_private(self) -> PrivateState:
        site, names = pd.factorize(self.sites, sort=True)
        order = np.argsort(site, kind="stable")
        edges = np.searchsorted(site[order], np.arange(len(names)))
        numbers = np.argsort(order) - edges[site]
        rated = self.rated[np.argsort(site[self.rated[:, 0]], kind="stable")]
        cuts = np.searchsorted(site[rated[:, 0]], np.arange(1, len(names)))
        entries = (
            [pack_ids(ids.tolist()) for ids in np.split(self.ids[order], edges[1:])],
            np.split(self.factors[order], edges[1:]),
            np.split(np.c_[numbers[rated[:, 0]], rated[:, 1]].astype(np.int32), cuts),
        )
        private = PrivateState(names)
        for name, values in zip(PRIVATE_NAMES, entries, strict=True):
            private.write(name, np.arange(len(names)), ragged(values))
        return private

    def updated(self, newer: "UserTable") -> "UserTable":
        """The table with these users added, replacing any of the same site and id."""
        kept = newer.find(self.ids, self.sites) < 0
        rated = self.rated[kept[self.rated[:, 0]]]
        rated[:, 0] = (np.cumsum(kept) - 1)[rated[:, 0]]
        return UserTable(
            np.concatenate([self.sites[kept], newer.sites]),
            np.concatenate([self.ids[kept], newer.ids]),
            np.concatenate([self.factors[kept], newer.factors]),
            np.concatenate([rated, newer.rated + np.array([kept.sum(), 0])]),
        )

    def find(self, ids: Array, sites: Array | None) -> Array:
        """Each user's position, or -1. Without sites, an id must be at just one site."""
        if sites is not None:
            return np.asarray(self._by_site.get_indexer(pd.MultiIndex.from_arrays([sites, ids])))
        distinct, first, counts = self._by_id
        found = distinct.get_indexer(ids)
        if (unclear := np.append(counts, 1)[found] > 1).any():
            raise DataError(
                "a user's id is used at several sites, so say which site is meant",
                ids[unclear.argmax()],
            )
        return np.asarray(np.append(first, -1)[found])

    def rated_by(self, users: Array, n_items: int) -> Any:
        """Users × items, nonzero where rated. The row of an unknown user, -1, is empty."""
        if "_rated" not in vars(self):
            shape = (len(self.ids) + 1, n_items)
            vars(self)["_rated"] = csr_array((np.ones(len(self.rated), bool), self.rated.T), shape)
        return vars(self)["_rated"][users]

    @cached_property
    def _by_site(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_arrays([self.sites, self.ids])

    @cached_property
    def _by_id(self) -> tuple[pd.Index, Array, Array]:
        codes, distinct = pd.factorize(self.ids)
        _, first, counts = np.unique(codes, return_index=True, return_counts=True)
        return pd.Index(distinct, dtype=object), first, counts
