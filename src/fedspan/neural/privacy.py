"""Differential privacy: DP-SGD (Abadi and others 2016), and DP-FedAvg (McMahan and others 2018).

In a round each unit, a row or a site, is sampled in secret. Its term is clipped to the norm C, and
Gaussian noise of standard deviation σC is added to the sum before that leaves the site. Nothing
else that is computed from the rows' values is sent.
"""

import hmac
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy.special import ndtri
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedspan.core.cohort import Cohort
from fedspan.core.errors import FedspanWarning, SettingError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Sum
from fedspan.core.scope import Budget
from fedspan.core.types import Array, Arrays
from fedspan.neural.accounting import noise_multiplier
from fedspan.neural.algorithm import ROWS, Training, store
from fedspan.neural.clipping import clipped, clipped_sums
from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method
from fedspan.neural.methods.fedavg import FedAvg
from fedspan.neural.methods.fedper import FedPer
from fedspan.neural.methods.fedrep import FedRep
from fedspan.neural.network import Network
from fedspan.neural.optimizers import OPTIMIZERS
from fedspan.neural.weights import ALL, Weights

_FRESH = "never sampled"
#: Inputs or targets whose root mean square is outside this range should have been scaled.
_SMALL, _LARGE = 0.01, 10


class SecretStream:
    """Random numbers that only the holder of the key can draw: ChaCha20's stream."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        # Each key has one use, so the nonce can be zero.
        self._cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()

    def for_sums(self, *sums: Array) -> "SecretStream":
        """A stream that rests on these sums too, to draw their noise from.

        A transform with a generator of its own gives other sums when a request is repeated, and
        the same noise on both would leave their difference bare.
        """
        content = b"".join(values.tobytes() for values in sums)
        return SecretStream(hmac.digest(self._key, content, "sha256"))

    def integers(self, count: int) -> Array:
        """Of 52 bits each."""
        words = np.frombuffer(self._cipher.update(bytes(8 * count)), "<u8")
        return np.asarray(words >> np.uint64(12))

    def uniform(self, count: int) -> Array:
        return np.asarray((self.integers(count) + 0.5) * 2.0**-52)

    def noisy(self, values: Array, spread: float) -> Array:
        noise = ndtri(self.uniform(values.size)).reshape(values.shape)
        return np.asarray(values + spread * noise, values.dtype)


@dataclass(frozen=True, kw_only=True)
class PrivateTraining(Training):
    """What both units have in common. Only parameters are sent, and scores stay at the sites."""

    budget: Budget
    #: C. The noise grows with it, so the coordinator cannot gain by its choice.
    clip: float

    @cached_property
    def shared(self) -> tuple[str, ...]:
        return tuple(self.trainer.network.trained(self.method.shared))

    @cached_property
    def private(self) -> tuple[str, ...]:
        network = self.trainer.network
        running = network.statistics if network.has(_NormBase) else ()
        return (*network.trained(self.method.private), *running)

    @property
    def spread(self) -> float:
        return noise_multiplier(self.budget) * self.clip

    @site_step("PrivateTraining.finish", sends={})
    def finish(self, cohort: Cohort, **shared: Array) -> Reply:
        """Nothing: the site finishes its own model, and keeps that and its scores."""
        personal = self._personalized(cohort, shared)
        rows, scores = self._scores(cohort, shared, personal, cohort.rows["held_out"])
        kept = {  # each score, and whether it is defined
            f"final score {name}": np.column_stack([np.nan_to_num(values), np.isfinite(values)])
            for name, values in ({"rows": rows} | scores).items()
        }
        return Reply(keep=personal | kept)

    def _warn_if_unscaled(self, cohort: Cohort, group: Group) -> None:
        values = {"inputs": group.x, "targets": group.y} if cohort.round == 1 else {}
        for name, own in values.items():
            if (
                isinstance(own, Tensor)
                and own.is_floating_point()
                and not _SMALL < own.square().mean().sqrt() < _LARGE
            ):
                remedy = "give normalize=(mean, std)" if name == "inputs" else "rescale y"
                text = (
                    f"the {name} are far from unit scale, and under differential privacy their "
                    f"means stay at the sites: {remedy} from what is publicly known"
                )
                cohort.note(text)
                warnings.warn(text, FedspanWarning, stacklevel=1)


@dataclass(frozen=True, kw_only=True)
class PrivateRows(PrivateTraining):
    """One step a round on the noisy sum of the rows' gradients. Each site adds all its own noise.

    A private head shapes every other row's gradient, so in training it takes noisy steps too. It
    is fitted without noise only at the end, and under other names, which no round reads.
    """

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        total = federation.sum(self.train, **self.weights(state))
        expected = self.budget.sampling * int(total[ROWS])
        after = self._descend(
            {name: state[name][None] for name in self.sent},
            {name: total[name][None] / expected for name in self.sent},
            lambda name, zeros: state.get(name, zeros[0])[None],
            federation.round,
        )
        return {name: values[0] for name, values in after.items()}

    @site_step("PrivateRows.train", sends={"*": Sum("a noisy gradient, or the number of rows")})
    def train(self, cohort: Cohort, **shared: Array) -> Reply:
        """The sum of the sampled rows' clipped gradients with noise, and the number of rows."""
        secret, network = SecretStream(cohort.noise_key()), self.trainer.network
        rows, private = self._training_rows(cohort), self._private(cohort)
        sampled = rows & (secret.uniform(cohort.n_rows) < self.budget.sampling)
        heads = {name: private[name] for name in network.trained(self.method.private)}
        slopes = {name: np.zeros_like(values) for name, values in heads.items()}
        keys, counts = secret.integers(cohort.n_rows)[sampled], cohort.totals(sampled.astype(int))
        by_site = np.split(keys, np.cumsum(counts)[:-1])

        def work(group: Group, sites: Array, shared: Weights, own: Weights) -> Arrays:
            self._warn_if_unscaled(cohort, group)
            keys = np.concatenate([by_site[site] for site in sites])
            sums = clipped_sums(group, shared, own, self.clip, keys)
            store(slopes, sites, sums)
            return {name: sums[name].cpu().numpy() for name in self.sent}

        total = {name: np.zeros_like(values) for name, values in network.arrays(self.sent).items()}
        for _, part in self._each(cohort, shared, heads, work, sampled):
            total = {name: values + part[name] for name, values in total.items()}
        secret = secret.for_sums(*total.values(), *slopes.values())
        spread, sizes = self.spread, cohort.totals(rows.astype(int))
        sent = {n: secret.noisy(v, spread * math.sqrt(len(cohort))) for n, v in total.items()}
        expected = self.budget.sampling * sizes
        kept = self._descend(
            heads,
            {name: (secret.noisy(v, spread).T / expected).T for name, v in slopes.items()},
            lambda name, zeros: cohort.private(self._stored(name), np.zeros(zeros.shape[1:])),
            cohort.round,
        )
        keep = {self._stored(name): values for name, values in kept.items()}
        return Reply(send={ROWS: sizes.sum(), **sent}, keep=keep)

    def _descend(
        self, weights: Arrays, slopes: Arrays, recall: Callable[[str, Array], Array], round: int
    ) -> Arrays:
        """Stacked weights after a step, and what the optimiser must `recall` for the next one."""
        own, stepped = self.tuned, Weights({n: torch.tensor(v) for n, v in weights.items()})
        lr = own.lr * (self.rates[round - 1] if self.rates else 1)
        optimizer = OPTIMIZERS[own.optimizer](stepped, lr, own.momentum, own.weight_decay)
        memory = optimizer.memory()
        for name, value in memory.items():
            value.copy_(torch.tensor(recall(name, value.numpy())))
        optimizer.step(ALL, Weights({n: torch.tensor(v).to(stepped[n]) for n, v in slopes.items()}))
        return {name: value.numpy() for name, value in (stepped | memory).items()}

    def _stored(self, name: str) -> str:
        return f"noisy {name}"

    def _never_sampled(self, cohort: Cohort) -> Array:
        return np.full(len(cohort), bool(self.trainer.network.trained(self.method.private)))


@dataclass(frozen=True, kw_only=True)
class PrivateSites(PrivateTraining):
    """The method's own round, with each site's change clipped. The sites share the noise out."""

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        message = self.weights(state) | {"number of sites": np.array(federation.size)}
        total, expected = (
            federation.sum(self.train, **message),
            self.budget.sampling * federation.size,
        )
        mean = {name: state[name] + total[name] / expected for name in self.sent}
        return self._stepped(federation, state, mean, self.budget.sampling)

    @site_step("PrivateSites.train", sends={"*": Sum("a noisy change in a shared weight")})
    def train(self, cohort: Cohort, **message: Array) -> Reply:
        """The site's clipped change in the shared weights if it is sampled, with noise."""
        secret, private = SecretStream(cohort.noise_key()), self._private(cohort)
        sampled = cohort.spread(secret.uniform(len(cohort)) < self.budget.sampling)
        fresh = self._never_sampled(cohort) & ~sampled[cohort.offsets[:-1]]

        def work(group: Group, sites: Array, shared: Weights, own: Weights) -> Arrays:
            self._warn_if_unscaled(cohort, group)
            group.lr *= self.rates[cohort.round - 1] if self.rates else 1
            sent, kept = self._update(group, shared, own, {})
            store(private, sites, kept)
            change = clipped(sent.only(self.sent).dense().plus(-1, shared), self.clip)
            return {name: values.sum(dim=0).cpu().numpy() for name, values in change.items()}

        total = {n: np.zeros_like(v) for n, v in self.trainer.network.arrays(self.sent).items()}
        rows = self._training_rows(cohort) & sampled
        for _, part in self._each(cohort, message, private, work, rows):
            total = {name: values + part[name] for name, values in total.items()}
        # A real site's share is never less than the approved number of sites makes it.
        sites = min(int(message["number of sites"]), cohort.secure_sites or math.inf)
        spread = self.spread * math.sqrt(len(cohort) / sites)
        secret = secret.for_sums(*total.values())
        sent = {name: secret.noisy(values, spread) for name, values in total.items()}
        return Reply(send=sent, keep=private | {_FRESH: fresh})

    def _never_sampled(self, cohort: Cohort) -> Array:
        has_head = bool(self.trainer.network.trained(self.method.private))
        return cohort.private(_FRESH, has_head)


UNITS: dict[str, type[PrivateTraining]] = {"row": PrivateRows, "site": PrivateSites}


def check_suits(budget: Budget, method: Method, network: Network) -> None:
    """Raise unless the guarantee holds for this method and module."""
    name = type(method).__name__
    if budget.unit == "site":
        if method.shared_state or not method.by_rows or type(method).draw is not Method.draw:
            raise SettingError(f"{name} sends more than changed weights, so it takes no epsilon")
        return
    if type(method) not in (FedAvg, FedRep, FedPer):
        raise SettingError(f"for a row, epsilon works with FedAvg, FedRep and FedPer, not {name}")
    for path, layer in network.module.named_modules():
        if isinstance(layer, _BatchNorm) and path not in network.frozen_layers:
            raise SettingError(
                f"the BatchNorm {path!r} mixes rows, so no row's gradient can be clipped: "
                "freeze it, or use GroupNorm or LayerNorm"
            )
