"""Runs requests on the sites that one process holds. Every engine is built on this."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

import numpy as np
import psutil
from numpy.typing import ArrayLike

from fedspan.core import seeding
from fedspan.core.aggregate import Answer
from fedspan.core.cache import CohortCache
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, NonFiniteError
from fedspan.core.ledger import PrivateLedger
from fedspan.core.messages import Preparer, Reply, Request, as_arrays, check_declared, find_step
from fedspan.core.private import PrivateState
from fedspan.core.release import NO_FLOORS, Floors
from fedspan.core.rows import Design, Prepared
from fedspan.core.sitedata import SiteData
from fedspan.core.threads import map_in_threads
from fedspan.core.types import Array, Arrays

#: Small enough for a cohort's working set to stay in the processor's last cache.
COHORT_BYTES = 8 << 20
MIN_CACHE_BYTES = 256 << 20


class Workload:
    """An optional base for an algorithm or a preparer, which steers how the host runs it."""

    @property
    def threaded(self) -> bool:
        """Whether several cohorts may run at once."""
        return False

    @property
    def cohort_bytes(self) -> int:
        """The memory that a cohort should take."""
        return COHORT_BYTES

    def site_bytes(self, width: int) -> int:
        """The working memory that one site needs beside its rows, given the values in a row."""
        return 0


@runtime_checkable
class _SizesItsSites(Protocol):
    """A class with no base may still have `Workload.site_bytes`."""

    def site_bytes(self, width: int) -> int: ...


class SiteHost:
    """Cuts the sites of a request into cohorts, runs the step on each, and adds the replies."""

    def __init__(self, data: SiteData, floors: Floors = NO_FLOORS, secure: bool = False) -> None:
        self.data = data
        self.floors, self.secure = floors, secure
        #: Gives the key of the noise in one answer. A real site counts these against its budget.
        self.noise_key: Callable[[], bytes] = partial(secrets.token_bytes, 32)
        #: Turns a digest of the rows into `Cohort.secret`. A real site puts its key into that.
        self.keyed: Callable[[int], int] = lambda digest: digest
        #: How many sites' terms are in a secure sum, as a real site has approved them.
        self.secure_sites: int | None = None
        #: What steps have noted for the site's operator, each once and in order.
        self.notes: dict[str, None] = {}
        self.ledger = PrivateLedger(data.names)
        self.prepared: Arrays = {}
        self._types: dict[str, Prepared] = {}
        self.cache = CohortCache(0)
        self._preparer: Preparer | None = None
        self._cache_scope: object = None

    @property
    def private(self) -> PrivateState:
        return self.ledger.state

    @cached_property
    def keys(self) -> Array:
        return seeding.site_keys(self.data.names)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def typed_rows(self) -> dict[str, Prepared]:
        """The prepared arrays of all the sites, with the types that their preparer gave them."""
        return {name: replace(self._types[name], values=v) for name, v in self.prepared.items()}

    def answer(self, request: Request) -> Answer:
        """Run the step. What it keeps is pending until `ledger.commit()`."""
        self.catch_up(request)
        answer = Answer()
        cohorts = self._cohorts(self._sampled(request), request.algorithm)
        threaded = _workload(request.algorithm).threaded
        replies = map_in_threads(partial(self._run, request), cohorts, threaded)
        for sites, reply in zip(cohorts, replies, strict=True):
            check_declared(request.info, reply)
            if not len(sites):
                reply = _adding_nothing(reply)
            if _non_finite(reply):
                raise self._non_finite_error(request, sites, reply)
            self.ledger.keep(sites, as_arrays(reply.keep))
            answer.add(Answer.of(reply, len(sites)))
        return answer

    def catch_up(self, request: Request) -> None:
        """Bring the prepared rows, the cache and the private state up to date with a request."""
        self.ledger.enter(request.generation)
        # A sample's cohorts never recur, so their cache lasts one round.
        scope = (request.stage, None if request.sample is None else request.round)
        if request.preparer is not self._preparer:
            self._prepare(request)
        elif scope == self._cache_scope:
            return
        prepared_bytes = sum(array.nbytes for array in self.prepared.values())
        self.cache = CohortCache(max(MIN_CACHE_BYTES, prepared_bytes))
        self._cache_scope = scope

    def _prepare(self, request: Request) -> None:
        self.prepared, self._preparer, self.cache = {}, None, CohortCache(0)
        if request.preparer is None:
            return
        prepared: Arrays = {}
        offsets = self.data.offsets
        preparer = request.preparer
        cohorts = self._cohorts(np.arange(len(self.data.names)), preparer)
        parts = map_in_threads(
            lambda sites: preparer.prepare(Cohort(self, sites, request.seed, round=0)),
            cohorts,
            _workload(preparer).threaded,
        )
        for sites, part in zip(cohorts, parts, strict=True):
            self._types = {
                n: v if isinstance(v, Prepared) else Prepared(v) for n, v in part.items()
            }
            arrays = {name: typed.values for name, typed in self._types.items()}
            if len(sites) == len(self.data.names):
                prepared = as_arrays(arrays)
                break
            for name, array in arrays.items():
                if name not in prepared:
                    prepared[name] = _allocate(int(offsets[-1]), array)
                prepared[name][offsets[sites[0]] : offsets[sites[-1] + 1]] = array
        self.prepared, self._preparer = prepared, request.preparer

    def _sampled(self, request: Request) -> Array:
        if request.sample is None:
            return np.arange(len(self.data.names))
        index = self.private.index
        return np.array(sorted(index[name] for name in request.sample if name in index), np.intp)

    def _cohorts(self, sites: Array, algorithm: Any) -> list[Array]:
        if not len(sites):
            # The masks of a secure sum cancel only if every site sends a term, rows or none.
            return [sites] if self.secure else []
        designs = [v for name, v in self.prepared.items() if isinstance(self._types[name], Design)]
        features = max(designs, key=np.size, default=self.data.columns.get("X", ()))
        width = int(np.prod(np.shape(features)[1:]))
        itemsize = features.itemsize if isinstance(features, np.ndarray) else 8
        costs = self.data.sizes[sites] * width * itemsize
        if isinstance(algorithm, Workload | _SizesItsSites):
            costs = costs + algorithm.site_bytes(width)
        bins = (np.cumsum(costs) - costs // 2) // _workload(algorithm).cohort_bytes
        edges = [0, *(np.flatnonzero(np.diff(bins)) + 1), len(sites)]
        return [sites[start:stop] for start, stop in pairwise(edges)]

    def _run(self, request: Request, sites: Array) -> Reply:
        step = find_step(request.algorithm, request.step)
        # Overflow is reported once, by site, from the finiteness check.
        with np.errstate(all="ignore"):
            return step(Cohort(self, sites, request.seed, request.round), **request.message)

    def _non_finite_error(self, request: Request, sites: Array, reply: Reply) -> NonFiniteError:
        """Find the site behind a non-finite reply by running halves of its cohort again."""
        names = ", ".join(_non_finite(reply))
        when = request.when
        while len(sites) > 1:
            halves = (h for h in np.array_split(sites, 2) if _non_finite(self._run(request, h)))
            if (half := next(halves, None)) is None:
                return NonFiniteError(f"the sum of the sites' updates ({names}) overflowed {when}")
            sites = half
        site = self.data.names[sites[0]]
        return NonFiniteError(f"site {site!r} produced a non-finite update ({names}) {when}")


def _adding_nothing(reply: Reply) -> Reply:
    """A reply of the same shapes and types that changes no total, minimum or maximum."""
    return Reply(
        send={name: np.zeros_like(array) for name, array in reply.send.items()},
        low={name: np.full_like(array, _limits(array).max) for name, array in reply.low.items()},
        high={name: np.full_like(array, _limits(array).min) for name, array in reply.high.items()},
        keep=reply.keep,
    )


def _limits(array: ArrayLike) -> "np.iinfo[Any] | np.finfo[Any]":
    dtype = np.asarray(array).dtype
    return np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)


def _allocate(rows: int, like: Array) -> Array:
    needed, available = rows * like[:1].nbytes, psutil.virtual_memory().available
    if needed > available:
        raise DataError(
            f"{rows:,} rows of {like[:1].size:,} values need {needed / 1e9:,.1f} GB, and "
            f"{available / 1e9:,.1f} GB is free: use fewer columns or levels, or more machines"
        )
    return np.empty((rows, *like.shape[1:]), like.dtype)


def _workload(owner: object) -> Workload:
    return owner if isinstance(owner, Workload) else Workload()


def _non_finite(reply: Reply) -> list[str]:
    arrays = [*reply.send.items(), *reply.keep.items()]
    return sorted({name for name, array in arrays if not _finite(np.asarray(array))})


def _finite(array: Array) -> bool:
    return all(map(_finite, array)) if array.dtype == object else bool(np.isfinite(array).all())
