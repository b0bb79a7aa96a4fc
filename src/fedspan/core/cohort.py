"""What a site step sees: many sites at once."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fedspan.core import seeding
from fedspan.core.ragged import Ragged
from fedspan.core.release import Floors
from fedspan.core.sitedata import LazyColumn, SiteData, take
from fedspan.core.types import Array, Arrays

if TYPE_CHECKING:
    from fedspan.core.host import SiteHost

Value = TypeVar("Value")


class Cohort(Ragged):
    """The rows and private state of some sites, as a site step sees them. A real site is one.

    The sites stand in ascending size, and each has at least one row. Per-site arrays have the sites
    along their first axis; `matmul`, `cross`, `totals` and `spread` join them to the rows.

    In a secure study, a site with no row for the analysis is a cohort of none. Only the shapes of
    its reply matter, since it sends zeros.

    Attributes:
        rows: Each column by name, with its rows site after site. It must not be written to.
        names, sizes: Each site's name and number of rows.
        round: The round under way, from 1, or 0 outside a round.

    Examples:
        >>> def site_means(cohort):
        ...     return cohort.totals(cohort.rows["y"]) / cohort.sizes
    """

    def __init__(self, host: "SiteHost", sites: Array, seed: int, round: int) -> None:
        super().__init__(host.data.sizes[sites])
        self._host = host
        self._sites = sites
        self._seed = seed
        self.round = round
        self.rows: Mapping[str, Any] = _Rows(host.data, host.prepared, sites)

    @cached_property
    def names(self) -> list[str]:
        return [self._host.data.names[site] for site in self._sites]

    def unprepared(self) -> "Cohort":
        """The same sites with their rows as they were read, which prepared arrays may hide."""
        view = copy.copy(self)
        view.rows = _Rows(self._host.data, {}, self._sites)
        return view

    def take(self, name: str, rows: Array) -> Any:
        """`self.rows[name][rows]`, gathering only those rows. Threads may call it at once."""
        data = self._host.data
        positions = self._positions[rows]
        if name in self._host.prepared:
            return self._host.prepared[name][positions]
        return take(data.columns[name], data.order[positions])

    def is_lazy(self, name: str) -> bool:
        """Whether the column makes its rows on demand, so that two readings may differ."""
        return isinstance(self._host.data.columns.get(name), LazyColumn)

    @cached_property
    def _positions(self) -> Array:
        return self._host.data.positions(self._sites)

    @cached_property
    def people(self) -> Array:
        """A number for each row's person, which floors count. Without ids, each row is a person."""
        data = self._host.data
        rows = data.order[self._positions]
        return rows if data.people is None else data.people[rows]

    @cached_property
    def secret(self) -> int:
        """A number that follows from the rows and, at a real site, from a key that only it has."""
        return self._host.keyed(self._host.data.fingerprint(b"secret"))

    def noise_key(self) -> bytes:
        """32 bytes that nobody else can know or guess, even from the seed and all the rows.

        At a real site they are the same when a request is repeated, so that answers cannot be
        averaged, and each new one spends a round of the analysis's budget.
        """
        return self._host.noise_key()

    @property
    def secure_sites(self) -> int | None:
        """At a real site, how many sites' terms are in a secure sum."""
        return self._host.secure_sites

    def private(self, name: str, default: ArrayLike) -> Array:
        """A copy of what the sites last kept under this name, as (sites, *default.shape)."""
        return self._host.private.read(name, self._sites, np.asarray(default))

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """A value that may be remembered from an earlier exchange, and is never saved.

        `key` must hold everything that the value depends on, except the rows.
        """
        return self._host.cache.get(self._sites, key, compute)

    def generators(self, purpose: str) -> list[np.random.Generator]:
        """One stream a site, for this purpose and round."""
        return [seeding.generator(self._seed, purpose, self.round, name) for name in self.names]

    def uniform(self, purpose: str) -> Array:
        """One draw on [0, 1) for each row. Much faster than `generators` over many sites."""
        stream = seeding.stream_key(self._seed, purpose, self.round)
        keys = self.spread(self._host.keys[self._sites])
        return seeding.counter_uniform(stream, keys, self.row_numbers)

    def permutation(self, purpose: str) -> Array:
        """Row positions that shuffle each site's rows among themselves."""
        return np.lexsort((self.uniform(purpose), self.site_numbers))

    @property
    def floors(self) -> Floors:
        """The site's floors, for a step or preparer that can keep to them in a harmless way."""
        return self._host.floors

    @property
    def secure(self) -> bool:
        """Whether this is a real site whose terms are masked, so that only totals are seen."""
        return self._host.secure

    @property
    def preparer(self) -> object:
        """What prepared the rows. It describes the arrays that a real site's gate has checked."""
        return self._host._preparer

    def note(self, text: str) -> None:
        """Tell a real site's own operator something. It never leaves the site."""
        self._host.note(text)

    def describe_row(self, row: int) -> str:
        """Where the user finds this row, such as "row 12 of north.csv"."""
        data = self._host.data
        return data.describe_row(int(data.order[self._positions[row]]))

    def describe_site(self) -> str:
        """The first site as a message names it, for a fault in columns that all its sites share."""
        return f"site {self._host.data.names[self._sites[0]]!r}" if len(self) else "a site"

    def site_of(self, row: int) -> str:
        """The name of the site that holds this row."""
        return self.names[int(np.searchsorted(self.offsets, row, side="right")) - 1]


class _Rows(Mapping[str, Any]):
    """Gathers a column when first asked. Prepared columns hide raw ones of the same name."""

    def __init__(self, data: SiteData, prepared: Arrays, sites: Array) -> None:
        self._data = data
        self._prepared = prepared
        self._sites = sites
        self._gathered: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._gathered:
            if name in self._prepared:
                self._gathered[name] = self._prepared[name][self._positions]
            else:
                column = self._data.columns[name]
                self._gathered[name] = take(column, self._data.order[self._positions])
        return self._gathered[name]

    def __contains__(self, name: object) -> bool:
        return name in self._prepared or name in self._data.columns

    def __iter__(self) -> Iterator[str]:
        return iter({**self._data.columns, **self._prepared})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @cached_property
    def _positions(self) -> Array | slice:
        sites, offsets = self._sites, self._data.offsets
        if len(sites) and sites[-1] - sites[0] == len(sites) - 1:
            return slice(offsets[sites[0]], offsets[sites[-1] + 1])
        return self._data.positions(sites)
