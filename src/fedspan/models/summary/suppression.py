"""Which cells of a table to hide: the small ones, and enough others that none can be worked out.

A table with its totals is a flow in a network, with an edge for each cell. A hidden cell can be
worked out from the sums just when no flow can go round a cycle of hidden cells through it, so
each such small cell gets the cycle that hides least besides. Zeros are shown, so a reader knows
that a hidden 1 can only be more: flow goes through it in one direction.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, depth_first_order, dijkstra

from fedspan.core.types import Array


def hidden_parts(sizes: Array, floor: int) -> Array:
    """A mask of the parts of a known whole to hide.

    They are those under the floor, and others until two or more together reach it.
    """
    hidden = (sizes > 0) & (sizes < floor)
    for part in np.argsort(sizes, kind="stable") if hidden.any() else ():
        if hidden.sum() > 1 and sizes[hidden].sum() >= floor:
            break
        hidden[part] |= sizes[part] > 0
    return hidden


def hidden_cells(
    by_group: Array, by_site: Array, hidden_groups: Array, floor: int
) -> tuple[Array, Array, Array]:
    """The cells to hide in a table by group, in the levels' totals, and in a table by site.

    The tables are (levels, groups) and (levels, sites). The size of each site counts as known,
    and that of each group unless it is hidden.
    """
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
    small = (counts > 0) & (counts < floor)
    # Where a whole column is small, or has only ones, its zeros say what its rows are.
    of_groups, of_sites = (
        table.any(0) & ((table.sum(0) < floor) | (table.max(0) < min(2, floor)))
        for table in (by_group, by_site)
    )
    blank = np.r_[
        [False] * groups, (of_groups | hidden_groups)[group], [False] * levels, of_sites[site]
    ]
    small[:groups] &= hidden_groups
    hidden = small | blank
    hidden[:groups] = hidden_groups
    if hidden.any():
        # A zero bounds what its cycle can shift, so it is the last resort.
        costs = np.where(counts > 0, counts, counts.sum() + 1).astype(float)
        costs[:groups] = np.inf
        network = _Network(np.concatenate(tails), np.concatenate(heads), counts, costs, hidden)
        network.protect(small, counts > 1 - blank, floor)
        # For any cell that had no such cycle.
        network.protect(small, counts > 0, floor)
    _, in_groups, totals, in_sites = np.split(hidden, np.cumsum([groups, by_group.size, levels]))
    return in_groups.reshape(by_group.shape), totals, in_sites.reshape(by_site.shape)


class _Network:
    """A table as a flow network, whose edges are its cells."""

    def __init__(self, tails: Array, heads: Array, counts: Array, costs: Array, hidden: Array):
        self.tails, self.heads, self.counts, self.costs = tails, heads, counts, costs
        self.hidden, self.size = hidden, int(heads.max()) + 1
        pairs = list(zip(tails.tolist(), heads.tolist(), strict=True))
        self.edge = {frozenset(pair): number for number, pair in enumerate(pairs)}
        ends = np.r_[tails, heads]
        order = np.argsort(ends, kind="stable")
        self.incident = np.split(order % len(tails), np.cumsum(np.bincount(ends))[:-1])

    def protect(self, small: Array, can_fall: Array, floor: int) -> None:
        before, open_ = -1, small.copy()
        while before < (before := int(self.hidden.sum())):
            for node in reversed(range(1, self.size)):
                self._fill(node, floor)
            while (exposed := open_ & self._fixed(can_fall)).any():
                self._close_cycle(edge := int(exposed.argmax()), can_fall)
                open_[edge] = False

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

    def _close_cycle(self, edge: int, can_fall: Array) -> None:
        costs = np.where(self.hidden, 1e-6, self.costs)
        costs[edge] = np.inf
        # The way back from its head lets it rise, and the way on from its tail lets it fall.
        ends = [int(self.heads[edge]), int(self.tails[edge])]
        graph = self._graph(np.isfinite(costs), can_fall, costs)
        lengths, previous = dijkstra(graph, indices=ends, return_predecessors=True)
        way = int(can_fall[edge] and lengths[1, ends[0]] < lengths[0, ends[1]])
        node = ends[1 - way]
        while previous[way, node] >= 0:
            self.hidden[self.edge[frozenset((node, node := int(previous[way, node])))]] = True

    def _fixed(self, can_fall: Array) -> Array:
        """The edges between strong components, and the bridges within them."""
        graph = self._graph(self.hidden, can_fall, np.ones(len(self.hidden)))
        _, component = connected_components(graph, connection="strong")
        free = self.hidden & (component[self.tails] == component[self.heads])
        free[self._bridges(free)] = False
        return np.asarray(~free)

    def _bridges(self, edges: Array) -> list[int]:
        """Those of these edges that are on no cycle of them, by a depth-first search."""
        graph = self._graph(edges, edges, np.ones(len(edges)))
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

    def _graph(self, edges: Array, can_fall: Array, weights: Array) -> csr_array:
        back = edges & can_fall
        starts = np.r_[self.tails[edges], self.heads[back]].astype(np.int32)
        ends = np.r_[self.heads[edges], self.tails[back]].astype(np.int32)
        arcs = np.r_[weights[edges], weights[back]]
        return csr_array((arcs, (starts, ends)), shape=(self.size, self.size))
