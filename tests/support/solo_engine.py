"""An engine that treats every site as a real one would be treated."""

import json
from dataclasses import replace

import numpy as np
import safetensors.numpy

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census, Engine
from fedspan.core.host import SiteHost
from fedspan.core.messages import as_arrays
from fedspan.core.portable import from_json, to_json
from fedspan.core.private import PrivateState


def through_json(value):
    return from_json(json.loads(json.dumps(to_json(value))))


def through_bytes(arrays):
    return safetensors.numpy.load(safetensors.numpy.save(as_arrays(arrays)))


class SoloEngine(Engine):
    """Cohorts of one, each rebuilt from JSON settings and saved state at every exchange."""

    def __init__(self):
        self.log = []

    def open(self, source):
        data = source.load()
        self.sites = {name: data.select(np.array([i])) for i, name in enumerate(data.names)}
        self.committed, self.pending = {}, {}
        return Census.of(data)

    def exchange(self, request):
        total = Answer()
        for name in request.sample or sorted(self.sites):
            host = SiteHost(self.sites[name])
            host.ledger.enter(request.generation)
            generation, packed = self.pending.get(name) or self.committed.get(name, (None, None))
            if generation == request.generation:
                host.private.update(PrivateState.unpack(packed))
            answer = host.answer(
                replace(
                    request,
                    algorithm=through_json(request.algorithm),
                    preparer=through_json(request.preparer),
                    message=through_bytes(request.message),
                )
            )
            self.pending[name] = request.generation, through_bytes(host.private.pack(slice(None)))
            details, arrays = answer.pack()
            total.add(Answer.unpack(json.loads(json.dumps(details)), through_bytes(arrays)))
            self.log.append((name, request.step, answer))
        self.generation = request.generation
        return total

    def commit(self):
        self.committed |= self.pending
        self.pending = {}

    def roll_back(self):
        self.pending = {}

    def collect(self, names):
        state = PrivateState.join(
            PrivateState.unpack(packed)
            for generation, packed in self.committed.values()
            if generation == self.generation
        )
        return state if names is None else state.only(names)

    def fingerprint(self):
        raise NotImplementedError("this engine keeps no checkpoints")

    def save(self, store):
        raise NotImplementedError("this engine keeps no checkpoints")

    def restore(self, store, saved):
        raise NotImplementedError("this engine keeps no checkpoints")
