"""Which cells of a table to hide: the small ones, and enough others that none can be worked out.

A table with its totals is a flow in a network, with an edge for each cell. A hidden cell can be
worked out from the sums just when it lies on no cycle of hidden cells, so each
such cell gets the cycle that hides least besides.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import depth_first_order, dijkstra

from fedspan.core.types import Array


def hidden_parts(sizes: Array, floor: int) -> Array:
    """For parts of a known whole: those under the floor, and others until two or more are hidden
    that together reach it."""
    hidden = (sizes > 0) & (sizes < floor)
    for part in np.argsort(sizes, kind="stable") if hidden.any() else ():
        if hidden.sum() > 1 and sizes[hidden].sum() >= floor:
            break
        hidden[part] |= sizes[part] > 0
    return hidden


def hidden_cells(
    by_group: Array, by_site: Array, hidden_groups: Array, floor: int
) -> tuple[Array, Array, Array]:
    """Masks for two tables of the same levels, (levels, groups) and (levels, sites), and for the
    levels' totals. The size of each site counts as known, and that of each group unless hidden."""
    levels, groups = by_group.shape
    level, group = (part.ravel() for part in np.indices(by_group.shape))
    again, site = (part.ravel() for part in np.indices(by_site.shape))
    # From a source to each group, to each level, on to that level again, and to each site.
    first, second = 1 + groups, 1 + groups + levels
    tails = [np.zeros(groups, int), 1 + group, first + np.arange(levels), second + again]
    heads = [
        1 + np.arange(groups),
        first + level,
        second + np.arange(levels),
        second + levels + site,
    ]
    counts = np.r_[by_group.sum(0), by_group.ravel(), by_group.sum(1), by_site.ravel()]
    hidden = (counts > 0) & (counts < floor)
    hidden[:groups] = hidden_groups
    hidden[groups : groups + by_group.size] |= hidden_groups[group]
    # Where a whole column is small, its zeros say what its few rows are.
    sizes = np.r_[np.zeros(groups), by_group.sum(0)[group], np.zeros(levels), by_site.sum(0)[site]]
    hidden |= (sizes > 0) & (sizes < floor)
    if hidden.any():
        # A zero bounds what its cycle can shift, so it is the last resort.
        costs = np.where(counts > 0, counts, counts.sum() + 1).astype(float)
        costs[:groups] = np.inf
        network = _Network(np.concatenate(tails), np.concatenate(heads), counts, costs, hidden)
        network.protect(floor)
    _, in_groups, totals, in_sites = np.split(hidden, np.cumsum([groups, by_group.size, levels]))
    return in_groups.reshape(by_group.shape), totals, in_sites.reshape(by_site.shape)


class _Network:
    def __init__(self, tails: Array, heads: Array, counts: Array, costs: Array, hidden: Array):
        self.tails, self.heads, self.counts, self.costs = tails, heads, counts, costs
        self.hidden, self.size = hidden, int(heads.max()) + 1
        pairs = list(zip(tails.tolist(), heads.tolist(), strict=True))
        self.edge = {frozenset(pair): number for number, pair in enumerate(pairs)}
        ends = np.r_[tails, heads]
        order = np.argsort(ends, kind="stable")
        self.incident = np.split(order % len(tails), np.cumsum(np.bincount(ends))[:-1])

    def protect(self, floor: int) -> None:
        before, hopeless = -1, set[int]()
        while before < (before := int(self.hidden.sum())):
            for node in reversed(range(1, self.size)):
                self._fill(node, floor)
            while bridges := [edge for edge in self._bridges() if edge not in hopeless]:
                self._close_cycle(bridges[0])
                hopeless.add(bridges[0])

    def _fill(self, node: int, floor: int) -> None:
        """Where a line's total is known, its hidden cells must be several, and reach the floor."""
        edges = self.incident[node]
        leaving = self.tails[edges] == node
        for side in (edges[leaving], edges[~leaving]):
            known = self.hidden[edges].sum() == self.hidden[side].sum() > 0
            if known and (len(side) > 1 or len(edges) == len(side)):
                for edge in side[np.argsort(self.costs[side], kind="stable")]:
                    own = self.counts[side[self.hidden[side]]]
                    if len(own) > 1 and not 0 < own.sum() < floor:
                        break
                    self.hidden[edge] = True

    def _close_cycle(self, edge: int) -> None:
        costs = np.where(self.hidden, 1e-6, self.costs)
        costs[edge] = np.inf
        start, node = int(self.tails[edge]), int(self.heads[edge])
        graph = self._graph(np.isfinite(costs), costs)
        _, previous = dijkstra(graph, directed=False, indices=start, return_predecessors=True)
        while previous[node] >= 0:
            self.hidden[self.edge[frozenset((node, node := int(previous[node])))]] = True

    def _bridges(self) -> list[int]:
        """The hidden edges on no cycle of hidden edges, by a depth-first search."""
        graph = self._graph(self.hidden, np.ones(len(self.hidden)))
        graph = (graph + graph.T).tocsr()
        unseen, bridges = np.diff(graph.indptr) > 0, []
        while unseen.any():
            order, parents = depth_first_order(graph, int(unseen.argmax()))
            unseen[order] = False
            depth = {node: number for number, node in enumerate(order.tolist())}
            reach = dict(depth)
            for node in order[:0:-1].tolist():
                parent = int(parents[node])
                others = graph.indices[graph.indptr[node] : graph.indptr[node + 1]].tolist()
                reach[node] = min([reach[node], *(depth[n] for n in others if n != parent)])
                reach[parent] = min(reach[parent], reach[node])
                if reach[node] > depth[parent]:
                    bridges.append(self.edge[frozenset((node, parent))])
        return bridges

    def _graph(self, edges: Array, weights: Array) -> csr_array:
        places = self.tails[edges].astype(np.int32), self.heads[edges].astype(np.int32)
        return csr_array((weights[edges], places), shape=(self.size, self.size))
