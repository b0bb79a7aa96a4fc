"""The coordinator's handle on the sites."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from numpy.typing import ArrayLike

from fedspan.core.aggregate import Answer
from fedspan.core.checkpoint import Checkpoint, Entry
from fedspan.core.engine import Engine
from fedspan.core.errors import DataError
from fedspan.core.messages import Preparer, Reply, Request, as_arrays, step_info
from fedspan.core.private import PrivateState
from fedspan.core.sitedata import Source
from fedspan.core.storage import plain_json
from fedspan.core.traffic import Traffic
from fedspan.core.types import Arrays, Json


class Federation:
    """Runs site steps and returns their replies combined. It never sees a row.

    `fedspan.connect` makes one.

    Attributes:
        names: The sites that take part. In a secure study, some of them may have no rows.
        size: How many sites have rows.
        rows, n_rows: Their usable rows by name, and in all.
        seed: The seed of every random choice.
        round: The round under way, from 1, or 0 outside a round.

    Examples:
        >>> data = fedspan.SiteData.from_sites({"a": {"y": np.ones(2)}, "b": {"y": np.ones(3)}})
        >>> with fedspan.connect(data) as federation:
        ...     federation.rows
        {'a': 2, 'b': 3}
    """

    def __init__(
        self,
        engine: Engine,
        source: Source,
        seed: int = 0,
        checkpoint: Checkpoint | None = None,
        progress: bool = False,
    ) -> None:
        census = engine.open(source)
        #: Usable rows by site, sorted by name; None where a secure study withholds the number.
        self.rows = {name: rows for name, rows in sorted(census.rows.items()) if rows != 0}
        #: The sites that take no part, because none of their rows can be used.
        self.empty_sites = tuple(sorted(census.rows.keys() - self.rows.keys()))
        #: How many real sites are left with no row for that reason. A study does not name them.
        self.unusable_sites = census.unusable
        self.dropped = {why: rows for why, rows in sorted(census.dropped.items()) if rows}
        self.dropped_by_site = {
            name: dict(reasons) for name, reasons in sorted(census.dropped_by_site.items())
        }
        self.reasons = dict(sorted(census.reasons.items()))
        self.cells, self.filter_tally = census.cells, census.filter_tally
        self.names = tuple(self.rows)
        self.size = len(self.names) if census.with_rows is None else census.with_rows
        if not self.size:
            reasons = "".join(f"; {rows:,} dropped for {why}" for why, rows in self.dropped.items())
            raise DataError(f"there are no usable rows{reasons}")
        self.n_rows = census.total or sum(filter(None, self.rows.values()))
        #: What the checks across sites found, for the record.
        self.findings: list[Json] = []
        self.source = source
        self.engine = engine
        self.secure, self.floors = engine.secure, engine.floors
        self.costly_exchanges = engine.costly_exchanges
        self.checkpoint = checkpoint
        self.progress = progress
        self.seed = seed
        self.traffic = Traffic()
        self.traffic.count_census(census)
        if checkpoint is not None:
            self.traffic, self.seed = checkpoint.begin(engine, self.traffic, seed)
        #: The round under way, or 0, and the sites sampled for it, or None for all.
        self.round = 0
        self.sample: tuple[str, ...] | None = None
        #: Whether exchanges go on without a silent site: from a sampled loop until the next loop.
        self.tolerant = False
        self._preparer: Preparer | None = None
        self._stage = self._generation = 0
        self._in_transaction = False

    def sum(self, step: Callable[..., Reply], /, **message: ArrayLike) -> Arrays:
        """One exchange: what the step sends, summed over the sites."""
        return self.ask(step, **message).total

    def facts(self, step: Callable[..., Reply], /, **message: ArrayLike) -> dict[str, Json]:
        """One exchange: the step's JSON facts by site name."""
        return self.ask(step, **message).facts

    def ask(self, step: Callable[..., Reply], /, **message: ArrayLike) -> Answer:
        """One exchange: sums, minima, maxima, tallies and facts together."""
        if self._in_transaction:
            return self._exchange(step, as_arrays(message))
        label = _label(step)
        if self.checkpoint is not None and (entry := self.checkpoint.replay(label)):
            return copy.deepcopy(Answer.unpack(entry.details, entry.arrays))
        with self.transaction():
            answer = self._exchange(step, as_arrays(message))
        if self.checkpoint is not None:
            self.checkpoint.record(Entry(label, *copy.deepcopy(answer.pack())))
        return answer

    def settled(self, state: Arrays) -> Arrays:
        """The arrays from which the fit goes on, which are the same bytes for every party.

        A site that checks the coordinator has computed them too, with other rounding. Here it takes
        the coordinator's in place of its own. A round loop does this with every state.
        """
        is_past = self.checkpoint is not None and self.checkpoint.replaying
        return state if is_past else self.engine.settled(state)

    def has_recorded(self, step: Callable[..., Reply]) -> bool:
        """Whether the run is being resumed, and this is the step that it ran next."""
        return self.checkpoint is not None and self.checkpoint.next_label == _label(step)

    def prepare(self, preparer: Preparer | None) -> None:
        """From now on steps see the rows as this prepares them. It costs no exchange."""
        self._preparer = preparer

    def forget(self) -> None:
        """Have the sites drop their private state before the next step. It costs no exchange."""
        self._generation += 1

    def collect(self, names: Sequence[str] | None = None) -> PrivateState:
        """The private state of simulated sites, for after the last exchange of a fit."""
        if self.checkpoint is not None and self.checkpoint.replaying:
            raise RuntimeError("private state can be collected only after a fit's last exchange")
        return PrivateState.join([self.engine.collect(names)])

    def begin_stage(self) -> None:
        """Start a round loop or the like, for which the sites empty their caches."""
        self._stage += 1
        self.tolerant = False

    @contextmanager
    def transaction(self, round: int = 0) -> Iterator[None]:
        """Group exchanges, so that an error undoes all that they kept and counted as traffic."""
        if self._in_transaction:
            raise RuntimeError("a round loop cannot run inside a round")
        traffic = copy.deepcopy(vars(self.traffic)) if self.checkpoint is not None else {}
        self._in_transaction, self.round = True, round
        try:
            yield
        except Exception:
            self.engine.roll_back()
            vars(self.traffic).update(traffic)
            raise
        else:
            self.engine.commit()
        finally:
            self._in_transaction, self.round, self.sample = False, 0, None

    def _exchange(self, step: Callable[..., Reply], message: Arrays) -> Answer:
        request = Request(
            algorithm=step.__self__,  # type: ignore[attr-defined]
            step=step.__name__,
            message=message,
            preparer=self._preparer,
            sample=self.sample,
            seed=self.seed,
            stage=self._stage,
            generation=self._generation,
            round=self.round,
            exchange=self.traffic.exchanges,
            tolerant=self.tolerant,
        )
        answer = self.engine.exchange(request)
        if answer.tally or answer.facts:
            answer.tally = plain_json(answer.tally)
            answer.facts = plain_json(dict(sorted(answer.facts.items())))
        self.traffic.count(request, answer)
        return answer


def _label(step: Callable[..., Reply]) -> str:
    return step_info(step.__self__, step.__name__).id  # type: ignore[attr-defined]
