"""A method and a trainer as an algorithm for the round loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from fedspan.core.aggregate import Answer
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.holdout import hold_out
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.private import PrivateState
from fedspan.core.release import PerSite, Sum, summed
from fedspan.core.seeding import stream_key
from fedspan.core.types import Array, Arrays
from fedspan.neural.datasets import DRAWN_Y, reading_for
from fedspan.neural.features import Digests
from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method
from fedspan.neural.network import NOTHING
from fedspan.neural.paths.own_loss import MethodLoss
from fedspan.neural.scores import METRICS, as_score, site_scores, varying
from fedspan.neural.survey import Preparation
from fedspan.neural.threads import seeded
from fedspan.neural.trainer import Rows, Trainer
from fedspan.neural.tuning import Tuning
from fedspan.neural.weights import Weights, dense, state_key, weighted_total

Value = TypeVar("Value")

# These have a space, so that no weight can have the same name.
ROWS, LOSS, LOSS_ROWS = "training rows", "loss sum", "rows in the loss"
METRIC = "metric "
VARYING_TARGETS, VARYING_PREDICTIONS = "sites whose targets vary", "sites whose predictions vary"
CHECKED_SHARE = "share of sites checked"
#: Constant predictions are looked for at about this many sites: in a few rows, and then in more.
CHECKED_SITES, CHECKED_ROWS = 10, (4, 64)
#: The epochs in which a site that was never sampled fits its private part.
FIRST_EPOCHS = 10


@dataclass(frozen=True)
class Training(Workload):
    """A method's rounds. The state holds the shared weights by name, and `train_loss`."""

    method: Method
    trainer: Trainer
    #: One of `METRICS`.
    metric: str = "loss"
    #: Each round's factor on the learning rate; 1 if there are none.
    rates: Sequence[float] = ()
    tuning: Tuning = Tuning()  # noqa: RUF009

    #: The trainer cuts a cohort further, into groups for the cores.
    cohort_bytes: ClassVar[int] = 256 << 20

    @cached_property
    def tuned(self) -> Trainer:
        return self.trainer.tuned(self.tuning)

    @cached_property
    def shared(self) -> tuple[str, ...]:
        network = self.trainer.network
        withheld = network.statistics if self.trainer.statistics == "private" else ()
        return tuple(name for name in network.names(self.method.shared) if name not in withheld)

    @cached_property
    def private(self) -> tuple[str, ...]:
        network = self.trainer.network
        named = network.names(self.method.private)
        return tuple(n for n in network.variables if n in named or n not in self.shared)

    @cached_property
    def personal(self) -> tuple[str, ...]:
        """What differs between the sites' final models."""
        personalized = self.trainer.network.names(self.method.personal)
        return tuple(dict.fromkeys([*self.private, *personalized]))

    @cached_property
    def sent(self) -> tuple[str, ...]:
        """The shared weights, and the part of the method's state that travels with them."""
        return (*self.shared, *self._state_keys(self.method.shared_state))

    @cached_property
    def held(self) -> tuple[str, ...]:
        """All that the coordinator holds between rounds."""
        return (*self.sent, *self._state_keys(self.method.coordinator_state))

    @cached_property
    def kept(self) -> tuple[str, ...]:
        """The private weights, and a site's part of the method's state."""
        return (*self.private, *self._state_keys(self.method.private_state))

    def site_bytes(self, width: int) -> int:
        return 2 * self.trainer.network.bytes_of({*self.personal, *self.kept})

    def start(self, federation: Federation) -> Arrays:
        return self.trainer.network.arrays(self.held)

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        return self._aggregate(federation, state, self._ask(federation, state))

    def _ask(self, federation: Federation, state: Arrays) -> Answer:
        return federation.ask(self.train, **self.weights(state), **self.method.draw(federation))

    def _aggregate(self, federation: Federation, state: Arrays, answer: Answer) -> Arrays:
        total = answer.total
        count = int(total[ROWS]) if self.method.by_rows else answer.sites
        mean = {name: total[name] / count for name in self.sent}
        after = self._stepped(federation, state, mean, answer.sites / federation.size)
        if total[LOSS_ROWS]:
            after["train_loss"] = total[LOSS] / total[LOSS_ROWS]
        return after

    def _stepped(self, federation: Federation, state: Arrays, mean: Arrays, share: float) -> Arrays:
        """The state after the method's step at the coordinator."""
        means = Weights({name: torch.from_numpy(values) for name, values in mean.items()})
        old = Weights({n: torch.tensor(state[n]) for n in self.held})
        old |= {name: old[name].to(like) for name, like in means.items()}
        with seeded(stream_key(federation.seed, "aggregate", federation.round)):
            stepped, after = self.method.aggregate(old, means, share), {}
        _check_complete(self.method, "aggregate does not return", stepped, self.held)
        for name in self.held:
            new, dtype = stepped[name].numpy(), state[name].dtype
            after[name] = (new if dtype.kind == "f" else np.rint(new)).astype(dtype)
        return after

    def weights(self, state: Arrays) -> Arrays:
        return {name: state[name] for name in self.sent}

    def mean_scores(self, federation: Federation, state: Arrays) -> dict[str, float]:
        """One exchange: each score's mean over the sites that have it."""
        total = federation.sum(self.test, **self.weights(state))
        sites = total.pop("sites")
        pairs = {n: v if n.startswith(METRIC) else (v, sites) for n, v in total.items()}
        return {f"test_{n.removeprefix(METRIC)}": float(v / k) for n, (v, k) in pairs.items() if k}

    @site_step("Training.train", sends={"*": Sum("a shared weight, row count or loss")})
    def train(self, cohort: Cohort, **message: Array) -> Reply:
        """The shared weights after local training, the number of rows, and the training loss."""
        drawn = {name: value for name, value in message.items() if name not in self.sent}
        private = self._private(cohort)

        def work(group: Group, sites: Array, shared: Weights, own: Weights) -> Arrays:
            group.lr *= self.rates[cohort.round - 1] if self.rates else 1
            sent, kept = self._update(group, shared, own, drawn)
            store(private, sites, kept)
            return self._sum(group, sent)

        total: Arrays = {}
        for _, part in self._each(cohort, message, private, work, self._training_rows(cohort)):
            total = {name: total[name] + value for name, value in part.items()} if total else part
        keep = {self._stored(name): values for name, values in private.items()}
        return Reply(send=total or self._zero_sum(), keep=keep)

    @site_step(
        "Training.test",
        sends=summed("sites", *METRICS) | {f"{METRIC}*": Sum("a user's metric")},
    )
    def test(self, cohort: Cohort, **shared: Array) -> Reply:
        """The site's loss and score on its held-out rows, and whether it has any."""
        personal = self._personalized(cohort, shared)
        rows, scores = self._scores(cohort, shared, personal, cohort.rows["held_out"])
        sums = {name: values.sum() for name, values in scores.items()}
        for name in self.trainer.metrics:
            defined = scores[name][(rows > 0) & np.isfinite(scores[name])]
            sums[METRIC + name] = np.array([defined.sum(), len(defined)])
            del sums[name]
        return Reply(send={"sites": np.count_nonzero(rows), **sums})

    @site_step(
        "Training.finish",
        sends=summed(VARYING_TARGETS, VARYING_PREDICTIONS)
        | {"scores": PerSite("its test rows, loss and score")},
    )
    def finish(self, cohort: Cohort, **shared: Array) -> Reply:
        """Each site's final loss and score on its held-out rows, and whether predictions vary."""
        personal = self._personalized(cohort, shared)
        rows, scores = self._scores(cohort, shared, personal, cohort.rows["held_out"])
        facts = {
            cohort.names[site]: {n: as_score(v[site]) for n, v in ({"rows": rows} | scores).items()}
            for site in np.flatnonzero(rows)
        }
        changed = self.method.personal != NOTHING or self._never_sampled(cohort).any()
        counts = self._count_varying(cohort, shared, personal)
        return Reply(send=counts, keep=personal if changed else {}, facts=facts)

    def _count_varying(self, cohort: Cohort, shared: Arrays, personal: Arrays) -> Arrays:
        def work(group: Group, sites: Array, shared: Weights, own: Weights) -> Array:
            return varying(group, shared | own, self.metric)

        draw = cohort.rows["draw"]
        checked = cohort.spread(draw[cohort.offsets[:-1]] < shared[CHECKED_SHARE])
        places = cohort.uniform("check") * cohort.spread(cohort.sizes)
        for rows in CHECKED_ROWS:
            parts = self._each(cohort, shared, personal, work, checked & (places < rows), False)
            counts = sum((part for _, part in parts), np.zeros(2, np.int64))
            if counts[1]:
                break
        return {VARYING_TARGETS: counts[0], VARYING_PREDICTIONS: counts[1]}

    def _update(
        self, group: Group, shared: Weights, own: Weights, drawn: Arrays
    ) -> tuple[Weights, Weights]:
        if type(self.method).loss is not Method.loss:
            group.method_loss = MethodLoss(self.method.loss, shared, own)
        sent, kept = self.method.update(group, shared, own, **drawn)
        _check_complete(self.method, "update does not send", sent, self.sent)
        _check_complete(self.method, "update does not keep", kept, self.kept)
        return sent, kept

    def _state_keys(self, states: Sequence[str]) -> list[str]:
        return [state_key(s, name) for s in states for name in self.trainer.network.parameters]

    def _stored(self, name: str) -> str:
        """The name under which a site keeps this weight."""
        return name

    def _training_rows(self, cohort: Cohort) -> Array:
        return np.asarray(~cohort.rows["held_out"])

    def _private(self, cohort: Cohort) -> Arrays:
        initial = self.trainer.network.arrays(self.kept)
        return {name: cohort.private(self._stored(name), v) for name, v in initial.items()}

    def _never_sampled(self, cohort: Cohort) -> Array:
        """Which sites have private parameters that they have never trained."""
        network = self.trainer.network
        for name, start in network.arrays(network.trained(self.method.private)[-1:]).items():
            stored = cohort.private(self._stored(name), start * np.nan)
            return np.asarray(np.isnan(stored).any(axis=tuple(range(1, stored.ndim))))
        return np.zeros(len(cohort), bool)

    def _personalized(self, cohort: Cohort, shared: Arrays) -> Arrays:
        private = self._private(cohort)

        def catch_up(group: Group, sites: Array, shared: Weights, own: Weights) -> None:
            store(
                private, sites, own | group.train(own | shared, FIRST_EPOCHS, self.method.private)
            )

        late = self._training_rows(cohort) & cohort.spread(self._never_sampled(cohort))
        list(self._each(cohort, shared, private, catch_up, late))
        if self.method.personal == NOTHING:
            return private
        added = (name for name in self.personal if name not in private)
        personal = private | {n: np.repeat(shared[n][None], len(cohort), axis=0) for n in added}

        def work(group: Group, sites: Array, shared: Weights, own: Weights) -> None:
            store(personal, sites, own | self.method.personalize(group, shared, own))

        list(self._each(cohort, shared, private, work, self._training_rows(cohort)))
        return personal

    def _scores(
        self, cohort: Cohort, shared: Arrays, personal: Arrays, used: Array
    ) -> tuple[Array, Arrays]:
        def work(group: Group, sites: Array, shared: Weights, own: Weights) -> Arrays:
            return site_scores(group, shared | own, self.metric)

        scores = {
            name: np.zeros(len(cohort)) for name in ("loss", self.metric, *self.trainer.metrics)
        }
        for sites, part in self._each(cohort, shared, personal, work, used, False):
            for name, values in part.items():
                scores[name][sites] = values
        return cohort.totals(used.astype(np.int64)), scores

    def _each(
        self,
        cohort: Cohort,
        message: Arrays,
        private: Arrays,
        work: Callable[[Group, Array, Weights, Weights], Value],
        used: Array,
        augmented: bool = True,
    ) -> Iterator[tuple[Array, Value]]:
        """Run `work` on the `used` rows of each group of sites."""
        keys = (cohort.uniform("neural")[cohort.offsets[:-1]] * 2.0**53).astype(np.uint64)
        sizes = cohort.totals(used.astype(np.int64))

        def read(positions: Array) -> Any:
            with reading_for(cohort.round if augmented else None):
                return cohort.take("X", positions)

        def read_y(positions: Array) -> Array:
            if not (augmented and cohort.is_lazy(DRAWN_Y)):
                return np.asarray(cohort.take("y", positions))
            with reading_for(cohort.round):
                drawn = cohort.take(DRAWN_Y, positions)
            assert isinstance(cohort.preparer, Preparation)
            rows = positions.tolist()
            return cohort.preparer.encoded(drawn, lambda row: cohort.describe_row(rows[row]))

        # Hashing the same rows in every round would cost more than training a head on them.
        same = "digests", self.trainer.features, repr(self.tuned.normalize), used.tobytes()
        remembers = self.trainer.network.has_frozen and not cohort.is_lazy("X")
        digests: dict[bytes, Digests] = cohort.cached(same, dict) if remembers else {}
        rows = Rows(read, read_y, np.flatnonzero(used), sizes, keys, digests)
        return with_weights(self.tuned, rows, self.weights(message), private, work)

    def _sum(self, group: Group, sent: Weights) -> Arrays:
        network, loss = group.network, group.loss
        sizes = group.sites.sizes if self.method.by_rows else np.ones(len(group))
        counts = torch.tensor(sizes, dtype=torch.float64, device=network.device)
        total = {
            ROWS: np.array(group.sites.n_rows),
            LOSS: np.array(0.0 if loss is None else float(loss)),
            LOSS_ROWS: np.array(0 if loss is None else group.sites.n_rows),
        }
        for name in self.sent:
            # In float64, a statistic that no site moved averages to exactly itself.
            typed = counts if name in network.statistics else counts.to(network.dtype)
            total[name] = np.atleast_1d(weighted_total(sent[name], typed).cpu().numpy())
        return total

    def _zero_sum(self) -> Arrays:
        """What `_sum` would give for no rows."""
        network = self.trainer.network
        total = {ROWS: np.array(0), LOSS: np.array(0.0), LOSS_ROWS: np.array(0)}
        for name, like in network.arrays(self.sent).items():
            total[name] = np.zeros_like(like, float if name in network.statistics else None)
        return total


@dataclass(frozen=True)
class Restoration:
    """Puts a fitted model's private weights back at its simulated sites."""

    training: Training
    private: PrivateState
    #: The private arrays to put back that are no weights.
    others: Sequence[str] = ()

    @site_step("Restoration.restore", sends={})
    def restore(self, cohort: Cohort) -> Reply:
        """Nothing: the site takes up its private weights again."""
        own = PrivateState(cohort.names)
        own.update(self.private)
        initial = self.training.trainer.network.arrays(self.training.kept)
        starts = {self.training._stored(name): values for name, values in initial.items()}
        starts |= {name: np.zeros(self.private.values[name].shape[1:]) for name in self.others}
        return Reply(keep={n: own.read(n, np.arange(len(cohort)), v) for n, v in starts.items()})


def validation_rows(cohort: Cohort, share: float) -> Array:
    """A mask of training rows to set aside. A site has none if a part would break its floor."""
    held_out, floor = cohort.rows["held_out"], cohort.floors.level_count
    rows = cohort.sizes - cohort.totals(held_out.astype(np.int64))
    counts = np.maximum(np.rint(share * rows), floor)
    order = np.lexsort((cohort.rows["draw"], held_out, cohort.site_numbers))
    return hold_out(cohort, order, counts * (rows - counts >= floor))


def _check_complete(method: Method, fault: str, weights: Weights, names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in weights]:
        raise SettingError(f"{type(method).__name__}.{fault} {missing[0]!r}")


def with_weights(
    trainer: Trainer,
    rows: Rows,
    shared: Mapping[str, Array],
    private: Mapping[str, Array],
    work: Callable[[Group, Array, Weights, Weights], Value],
) -> Iterator[tuple[Array, Value]]:
    """Run `work(group, its sites, shared weights, its private weights)` on every group."""
    network = trainer.network
    common = {name: network.tensor(name, value) for name, value in shared.items()}

    def run(group: Group, sites: Array) -> Value:
        own = {name: network.tensor(name, v[sites], len(sites)) for name, v in private.items()}
        return work(group, sites, group.common(common), Weights(own))

    return trainer.each_group(rows, run)


def store(arrays: Arrays, sites: Array, weights: Weights) -> None:
    """Write these sites' weights into the arrays of the same name."""
    for name, values in arrays.items():
        values[sites] = dense(weights[name]).cpu().numpy().reshape(len(sites), *values.shape[1:])
