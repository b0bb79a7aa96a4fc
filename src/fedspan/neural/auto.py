"""`Auto`: validation chooses how the body is trained, and how far each site's head is shrunk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import logsumexp, softmax
from torch import Tensor, nn

from fedspan.core.checks import check_number
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Sum, summed
from fedspan.core.types import Array, Arrays
from fedspan.neural.algorithm import Training, validation_rows
from fedspan.neural.group import Group
from fedspan.neural.heads import PRIORS, Head, shrunk_heads
from fedspan.neural.methods.base import Method, Names, check_fields
from fedspan.neural.methods.fedavg import FedAvg
from fedspan.neural.methods.fedrep import FedRep
from fedspan.neural.network import Network, Part
from fedspan.neural.objectives import RowLoss
from fedspan.neural.weights import Weights

EM_STEPS = 10
#: The share of the rounds in which the candidates run side by side, without the validation rows.
TRIAL_SHARE = 0.5
#: A site's head leaves out the priors that are less probable than this.
_NEGLIGIBLE = 0.01
#: A few validation rows would choose a free head by luck. So EM counts this many further sites,
#: which choose as the real ones do, but count only if they keep the head or move just its bias.
_CAUTIOUS_SITES = 5
_IS_SIMPLE = np.array([prior in [(1, 0, 0), (1, 1, 0)] for prior in PRIORS])


@dataclass(frozen=True)
class Auto:
    """Trains the network by FedAvg and by FedRep, and keeps FedRep's body if it validates better.

    Each site then refits the last linear layer on that body's features, shrunk toward the trained
    one by as much as its own validation rows and the other sites' choices suggest.

    Args:
        head: The module's last part, which must end in the linear layer that gives its output.
        epochs: Local epochs on the body in a round.
        head_epochs: FedRep's epochs on the head.
        validation: The share of each site's training rows that makes the choices.
    """

    head: Names
    epochs: int = 1
    head_epochs: int = 10
    validation: float = 0.2

    def __post_init__(self) -> None:
        check_fields(self)
        check_number("validation", self.validation, above=0, maximum=0.5)

    @property
    def fedavg(self) -> Method:
        return FedAvg(self.epochs, self.head)

    @property
    def fedrep(self) -> Method:
        return FedRep(self.head, self.head_epochs, self.epochs)

    def candidates(self, network: Network) -> list[Method]:
        """FedRep is no candidate if the body is frozen, since it would share nothing."""
        return [self.fedavg, self.fedrep] if network.trained(self.fedrep.shared) else [self.fedavg]


@dataclass(frozen=True)
class LastLayer:
    """The names of the linear layer that is shrunk, and of its trained weights."""

    entry: str
    weight: str
    bias: str | None

    @classmethod
    def of(cls, network: Network, head: Part) -> "LastLayer":
        trained = network.trained(head)
        for entry, layer in reversed(list(network.module.named_modules())):
            if type(layer) is nn.Linear and f"{entry}.weight" in trained:
                bias = f"{entry}.bias"
                if layer.bias is None or bias in trained:
                    return cls(entry, f"{entry}.weight", None if layer.bias is None else bias)
        raise SettingError("Auto needs a head that ends in a linear layer, none of it frozen")

    @property
    def names(self) -> tuple[str, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def at(self, weights: Weights, site: int) -> Head:
        return weights[self.weight][site], None if self.bias is None else weights[self.bias][site]


@dataclass(frozen=True, kw_only=True)
class Candidate(Training):
    """One way to train the body. Its private weights are kept apart from the other's."""

    auto: Auto
    #: Whether the validation rows are left out of training.
    on_trial: bool = True

    @property
    def name(self) -> str:
        return type(self.method).__name__

    @property
    def losses_name(self) -> str:
        """The name under which a site keeps its validation losses."""
        return self._stored("losses")

    @cached_property
    def last(self) -> LastLayer:
        return LastLayer.of(self.trainer.network, Part.of(self.auto.head))

    @site_step("Candidate.count", sends=summed("rows"))
    def count(self, cohort: Cohort) -> Reply:
        """The number of rows set aside for validation."""

        def check(group: Group, sites: Array, shared: Weights, own: Weights) -> None:
            """Raise now, and not after half the rounds, if the layer does not give the output."""
            model = group.model(shared | own)
            features, outputs = group.features(model, self.last.entry), group.outputs(model)
            linear = nn.functional.linear(features, *self.last.at(model, 0)).flatten(1)
            outputs = outputs.reshape(len(outputs), -1)
            if (
                features.ndim != 2
                or linear.shape != outputs.shape
                or not (linear.allclose(outputs, 1e-3, 1e-4 * float(linear.abs().max())))
            ):
                raise SettingError(
                    f"Auto needs the module's output to be that of {self.last.entry!r}"
                )

        initial = self.trainer.network.arrays(self.sent)
        list(self._each(cohort, initial, {}, check, np.arange(cohort.n_rows) < 2, False))
        return Reply(send={"rows": self._validation_rows(cohort).sum()})

    @site_step("Candidate.validate", sends={"losses": Sum("the validation loss under each prior")})
    def validate(self, cohort: Cohort, **shared: Array) -> Reply:
        """The validation loss of the site's head under each prior."""
        losses, validation = np.zeros((len(cohort), len(PRIORS))), self._validation_rows(cohort)

        def score(site: int, features: Tensor, y: Tensor, head: Head) -> None:
            own = slice(cohort.offsets[site], cohort.offsets[site + 1])
            aside = torch.tensor(validation[own][~cohort.rows["held_out"][own]], device=y.device)
            priors = torch.tensor(PRIORS)
            weight, bias = shrunk_heads(features[~aside], y[~aside], head, self._loss, priors)
            outputs = features[aside] @ weight.mT + bias[:, None]
            targets = y[aside].expand(len(priors), *y[aside].shape)
            losses[site] = self._loss.of_rows(outputs, targets).sum(dim=1).cpu().numpy()

        self._each_site(cohort, shared, score)
        return Reply(send={"losses": losses.sum(axis=0)}, keep={self.losses_name: losses})

    @site_step("Candidate.shrink", sends={})
    def shrink(self, cohort: Cohort, mixture: Array, noise: Array, **shared: Array) -> Reply:
        """Nothing: the site fits its head on all its training rows, and keeps it."""
        chances = softmax(np.log(mixture) - _losses(cohort, self.name) / noise, axis=1)
        kept = self._private(cohort)
        for name in set(self.last.names) - set(kept):
            kept[name] = np.repeat(shared[name][None], len(cohort), axis=0)
        heads = {name: np.empty_like(kept[name]) for name in self.last.names}

        def fit(site: int, features: Tensor, y: Tensor, head: Head) -> None:
            likely = chances[site] > _NEGLIGIBLE
            fitted = shrunk_heads(features, y, head, self._loss, torch.tensor(PRIORS)[likely])
            for name, values in zip(heads, fitted, strict=False):
                heads[name][site] = np.average(values.cpu().numpy(), 0, chances[site][likely])

        self._each_site(cohort, shared, fit)
        return Reply(keep=kept | heads)

    @property
    def _loss(self) -> RowLoss:
        assert isinstance(self.tuned.objective, RowLoss)
        return self.tuned.objective

    def _stored(self, name: str) -> str:
        return _under(self.name, name)

    def _training_rows(self, cohort: Cohort) -> Array:
        rows = super()._training_rows(cohort)
        return rows & ~self._validation_rows(cohort) if self.on_trial else rows

    def _validation_rows(self, cohort: Cohort) -> Array:
        return validation_rows(cohort, self.auto.validation)

    def _each_site(self, cohort: Cohort, shared: Arrays, work: Callable[..., None]) -> None:
        """Run `work(site, features, y, trained head)` on each site's training rows."""

        def each(group: Group, sites: Array, shared: Weights, own: Weights) -> None:
            model, offsets = group.model(shared | own), group.sites.offsets
            features = group.features(model, self.last.entry)
            for place, site in enumerate(sites):
                rows = slice(offsets[place], offsets[place + 1])
                work(site, features[rows], group.y[rows], self.last.at(model, place))

        used = ~cohort.rows["held_out"]
        list(self._each(cohort, shared, self._private(cohort), each, used, False))


@dataclass(frozen=True, kw_only=True)
class ShrunkModels(Training):
    """The sites' final models, as `Candidate.shrink` left them, for testing."""

    auto: Auto

    @cached_property
    def private(self) -> tuple[str, ...]:
        last = LastLayer.of(self.trainer.network, Part.of(self.auto.head))
        return tuple(dict.fromkeys([*Training(self.method, self.trainer).private, *last.names]))


@dataclass(frozen=True)
class PriorMixture:
    """EM for how common each prior is among the sites, under each candidate's body."""

    candidates: Sequence[str]

    def estimate(self, federation: Federation, noise: float) -> tuple[Array, Array, int]:
        """The mixtures (candidates, priors), each one's total validation loss, and the choice.

        A site's validation rows have the likelihood exp(−loss/`noise`) under a prior. The first
        candidate is chosen unless another is better by a standard error over the sites.
        """
        mixtures = np.full((len(self.candidates), len(PRIORS)), 1 / len(PRIORS))
        for _ in range(EM_STEPS):
            total = federation.sum(self.weigh, mixtures=mixtures, noise=noise)
            counts = total["chances"] * (1 + _IS_SIMPLE * _CAUTIOUS_SITES / federation.size)
            # As if one more site had no preference, so that no prior is ruled out.
            counts += 1 / len(PRIORS)
            mixtures = counts / counts.sum(axis=1, keepdims=True)
        gains = total["evidence"] - total["evidence"][0]
        errors = np.sqrt(np.maximum(total["squared gains"] - gains**2 / federation.size, 0))
        return mixtures, -noise * total["evidence"], int(np.argmax(gains - errors))

    @site_step("PriorMixture.weigh", sends=summed("chances", "evidence", "squared gains"))
    def weigh(self, cohort: Cohort, mixtures: Array, noise: Array) -> Reply:
        """How probable each prior is for the site, and the likelihood of its validation rows."""
        losses = np.stack([_losses(cohort, name) for name in self.candidates], axis=1)
        joint = np.log(mixtures) - losses / noise
        evidence = logsumexp(joint, axis=2)
        terms = {
            "chances": softmax(joint, axis=2),
            "evidence": evidence,
            "squared gains": (evidence - evidence[:, :1]) ** 2,
        }
        return Reply(send={name: values.sum(axis=0) for name, values in terms.items()})


def _under(candidate: str, name: str) -> str:
    return f"{name} under {candidate}"


def _losses(cohort: Cohort, candidate: str) -> Array:
    return cohort.private(_under(candidate, "losses"), np.zeros(len(PRIORS)))
