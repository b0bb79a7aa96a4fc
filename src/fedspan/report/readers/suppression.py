"""Which figures to hide, so that no secret one follows from the sums between them.

A secret is safe if there is another table, with the same printed figures and marks, in which it
is larger or smaller by 1. For each secret in turn, an integer program finds the change of that
kind which costs least to hide, and all that it moves is hidden (Kelly, Golden and Assad 1992).
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csc_array, hstack

from fedspan.core.types import Array
from fedspan.report.readers.sums import Count, Sum

#: Whether a figure could be 1 smaller, and 1 larger, for all that readers know.
Leeway = tuple[bool, bool]
_ALREADY_HIDDEN = 1e-3
#: With more figures, a change among a secret's neighbours is taken though another may cost less.
_SMALL_PROGRAM = 1_000


class Suppression:
    """The figures of some counts' people: the counts themselves, or their sums of one column.

    Args:
        costs: What it costs to hide each figure.
        hidden: The figures that no page shows. More are added.
    """

    def __init__(
        self, sums: Sequence[Sum], costs: Mapping[Count, float], hidden: Collection[Count]
    ) -> None:
        self._counts, self.hidden = list(costs), set(hidden)
        self._places = {each: place for place, each in enumerate(costs)}
        entries = [
            (1.0 if position else -1.0, row, self._places[each])
            for row, (whole, parts) in enumerate(sums)
            for position, each in enumerate((whole, *parts))
        ]
        signs, *indices = np.array(entries).reshape(-1, 3).T
        self._matrix = csc_array(
            (signs, np.array(indices, np.int32)), shape=(len(sums), len(costs))
        )
        self._by_sum = self._matrix.tocsr()
        self._costs = np.array([_ALREADY_HIDDEN if c in hidden else costs[c] for c in costs])
        # With no ties, every version of the solver hides the same figures.
        self._costs *= 1 + 0.01 * np.random.default_rng(0).random(len(costs))
        self._of_column = defaultdict(list)
        for each, place in self._places.items():
            for column, _ in each.box:
                self._of_column[column].append(place)

    def protect(self, secrets: Iterable[Count], leeway: Mapping[Count, Leeway]) -> list[Count]:
        """Hide what these secrets need, and return those that no change can move."""
        room = np.array([leeway[each] for each in self._counts], float).reshape(-1, 2)
        room[np.isinf(self._costs)] = 0
        moved: set[Count] = set()
        exposed = []
        for secret in secrets:
            if secret in moved:
                continue
            cost, change = self._cheapest(secret, self._neighbours(secret), room)
            if not change or (cost >= 1 and len(room) <= _SMALL_PROGRAM):
                cost, change = self._cheapest(secret, np.arange(len(room)), room)
            if not change:
                exposed.append(secret)
            self._costs[change] = np.minimum(self._costs[change], _ALREADY_HIDDEN)
            moved.update(self._counts[place] for place in change)
        self.hidden.update(moved)
        return exposed

    def _neighbours(self, secret: Count) -> Array:
        """The figures in a secret's own sums, and the other cells of its line of a table."""
        cells = min(
            (self._of_column[column] for column, _ in sorted(secret.box)), key=len, default=[]
        )
        sums = self._matrix[:, [self._places[secret]]].indices
        return np.union1d(self._by_sum[sums].indices, [*cells, self._places[secret]])

    def _cheapest(self, count: Count, scope: Array, room: Array) -> tuple[float, list[int]]:
        """The cheapest change's cost, and the figures it moves. Each can go down or up."""
        secret, scope = self._places[count], scope[room[scope].any(axis=1)]
        matrix = self._matrix[:, scope]
        matrix = matrix.tocsr()[np.unique(matrix.indices)]
        sums = LinearConstraint(hstack([-matrix, matrix]), 0, 0)
        costs, least, change = np.tile(self._costs[scope], 2), math.inf, []
        for direction in np.flatnonzero(room[secret]):
            low, high = np.zeros((2, len(scope))), room[scope].T.copy()
            low[direction, scope == secret], high[1 - direction, scope == secret] = 1, 0
            found = milp(
                costs,
                integrality=1,
                bounds=Bounds(low.ravel(), high.ravel()),
                constraints=sums,
                options={"mip_rel_gap": 0, "node_limit": 100},
            )
            if found.x is not None and found.fun < least:
                down, up = found.x.round().reshape(2, -1)
                least, change = found.fun, scope[down != up].tolist()
            if least < 1:  # it hides nothing more
                break
        return least, change
