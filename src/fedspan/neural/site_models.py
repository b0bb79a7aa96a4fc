"""A trained network: every site's model, for predicting and for adapting to new sites."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedspan.core import seeding
from fedspan.core.errors import NonFiniteError
from fedspan.core.private import PrivateState
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Arrays
from fedspan.neural.algorithm import store, with_weights
from fedspan.neural.group import Group
from fedspan.neural.items import joined
from fedspan.neural.network import Part
from fedspan.neural.saving import loaded
from fedspan.neural.scaling import InUnits
from fedspan.neural.scores import site_scores
from fedspan.neural.trainer import Rows, Trainer
from fedspan.neural.weights import Weights

Value = TypeVar("Value")


@dataclass
class SiteModels:
    """Every site's model: the trainer's module, with the site's private arrays put over it.

    A caller's inference mode is lifted, since tensors made under it could never be trained.
    """

    trainer: Trainer
    private: PrivateState
    #: The sites that took part, and the weights that the coordinator held.
    members: Collection[str]
    shared: Collection[str]

    @torch.inference_mode(False)
    def outputs(self, data: SiteData) -> Array:
        """The module's output for each row, in the order of the data's columns."""

        def work(group: Group, sites: Array, _: Weights, own: Weights) -> Tensor:
            outputs, scale = group.outputs(own).cpu(), self.trainer.target_scale
            return outputs if scale is None else InUnits(*scale).forward(outputs)

        parts = list(self._each(data, self._weights(data.names), work))
        rows = np.concatenate([data.order[data.positions(sites)] for sites, _ in parts])
        return joined([part for _, part in parts]).numpy()[np.argsort(rows)]

    @torch.inference_mode(False)
    def scores(self, data: SiteData, metric: str) -> dict[str, dict[str, float]]:
        def work(group: Group, sites: Array, _: Weights, own: Weights) -> Arrays:
            return {"rows": group.sites.sizes} | site_scores(group, own, metric)

        scores = {
            data.names[site]: {name: values[place].item() for name, values in part.items()}
            for sites, part in self._each(data, self._weights(data.names), work)
            for place, site in enumerate(sites)
        }
        return dict(sorted(scores.items()))

    @torch.inference_mode(False)
    def adapted(self, data: SiteData, part: Part, epochs: int) -> PrivateState:
        """All private state, after these sites have trained a part of their models."""
        own = self._weights(data.names)
        start = self.trainer.network.arrays(self.trainer.network.names(part))
        trained = {
            name: np.empty((len(data.names), *v.shape), v.dtype) for name, v in start.items()
        }

        def work(group: Group, sites: Array, _: Weights, own: Weights) -> None:
            store(trained, sites, group.train(own, epochs, part))

        list(self._each(data, own, work))
        changed = PrivateState(data.names)
        for name, values in trained.items():
            if len(broken := np.argwhere(~np.isfinite(values))):
                site = data.names[broken[0, 0]]
                raise NonFiniteError(f"adapting site {site!r} made {name} non-finite: lower lr")
            changed.write(name, np.arange(len(values)), values)
        return PrivateState.join([self.private, changed])

    @torch.inference_mode(False)
    def module_for(self, site: str) -> nn.Module:
        own = {name: values[0] for name, values in self._weights([site]).items()}
        return loaded(self.trainer.module, own, partly=True).eval()

    def has_private(self, site: str) -> bool:
        place = self.private.index.get(site)
        return place is not None and any(w[place] for w in self.private.written.values())

    def _weights(self, sites: Sequence[str]) -> Arrays:
        """Each site's private weights: initial if it never trained, the mean if it is unknown."""
        private, weights = self.private, {}
        places = np.array([private.index.get(site, -1) for site in sites])
        strangers = np.array([site not in self.members for site in sites])
        network = self.trainer.network
        for name, start in network.arrays(
            n for n in private.values if n in network.initial
        ).items():
            weights[name] = values = np.repeat(start[None], len(sites), axis=0)
            if strangers.any() and name not in self.shared:
                values[strangers] = self._population(name, start)
            own = (places >= 0) & private.written[name][places]
            values[own] = private.values[name][places[own]]
        return weights

    def _population(self, name: str, start: Array) -> Array:
        """The mean over the members that trained this weight."""
        members = np.array([site in self.members for site in self.private.names])
        trained = self.private.values[name][self.private.written[name] & members]
        return trained.mean(axis=0, dtype=np.float64) if len(trained) else start

    @cached_property
    def _looping(self) -> Trainer:
        return replace(self.trainer, path="loop")

    def _each(
        self,
        data: SiteData,
        own: Arrays,
        work: Callable[[Group, Array, Weights, Weights], Value],
    ) -> Iterator[tuple[Array, Value]]:
        x, y = data.columns["X"], data.columns.get("y")
        if y is None:
            y = np.zeros((len(data.order), *np.shape(self.trainer.target_scale or ())[1:]))
        keys = seeding.site_keys(data.names) ^ np.uint64(seeding.stream_key(self.trainer.seed))
        rows = Rows(x.__getitem__, y.__getitem__, data.order, data.sizes, keys)
        trainer = self.trainer
        if not set(own) <= set(trainer.network.variables):
            trainer = self._looping  # a fast path takes what is frozen to be alike at all sites
        return with_weights(trainer, rows, {}, own, work)
