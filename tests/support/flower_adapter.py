"""The Flower engine with only the network replaced, so that tests need start no process."""

import random
from dataclasses import replace
from uuid import uuid4

from flwr.app import Context, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.task_identity import TaskIdentity

from fedspan.engines.flower.coordinator import Coordinator
from fedspan.engines.flower.courier import Courier
from fedspan.engines.flower.letters import Letter
from fedspan.engines.flower.programs.supernode import Dismissed, client_app
from fedspan.engines.flower.rehearsal import Rehearsal
from fedspan.engines.flower.site import Site, SiteSettings


class ShuffledGrid:
    """Each message goes, as bytes, to a site that remembers only what is on its disk.

    `interfere(site, letter, reply)` returns the reply that arrives, or None if it is lost.
    """

    def __init__(self, sites, seed=0, interfere=None):
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
        self.sites = sites
        self.nodes = {name: number for number, name in enumerate(sites, start=2)}
        #: The connected sites, and when each connected.
        self.sessions = dict.fromkeys(sites, "first")
        self._interfere = interfere or (lambda site, letter, reply: reply)
        self._random, self._replies = random.Random(seed), {}

    def get_nodes(self):
        sessions = self.sessions.items()
        return [NodeInfo(node_id=self.nodes[s], last_activated_at=at) for s, at in sessions]

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = uuid4().hex
            self._deliver(message_from_proto(message_to_proto(message)))
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        ready = [self._replies.pop(key) for key in message_ids if key in self._replies]
        self._random.shuffle(ready)
        return ready

    def _deliver(self, message):
        node = message.metadata.dst_node_id
        site = next(name for name, number in self.nodes.items() if number == node)
        app = client_app(Site(self.sites[site]))
        try:
            reply = app(message, Context(1, node, {}, RecordDict(), {}))
        except Dismissed:
            self.sessions.pop(site, None)
            return
        letters = (Letter.from_content(sent.content) for sent in (message, reply))
        if (arrived := self._interfere(site, *letters)) is not None:
            reply = message_to_proto(Message(arrived.to_content(), reply_to=message))
            self._replies[message.metadata.message_id] = message_from_proto(reply)


class AdapterRehearsal(Rehearsal):
    """Takes any source, and ends with every site's private state."""

    def __init__(self, timeout=60, **grid):
        super().__init__(timeout)
        self._grid_options = grid

    def _check_size(self, sites):
        pass

    def _start(self, scratch, resources):
        self.grid = ShuffledGrid(self.sites, **self._grid_options)
        return Courier(self.grid, self.grid.nodes)


class AdapterConsortium(Coordinator):
    """As on real sites: each reads its own file, and its folder outlasts the coordinator."""

    def __init__(self, files, timeout=60, settings=None, **grid):
        super().__init__(timeout)
        self.sites, self._grid_options = {}, grid
        for name, file in files.items():
            folder = file.with_suffix("")
            folder.mkdir(exist_ok=True)
            site = SiteSettings(name, file, folder, folder / "run", allow=("tests",))
            self.sites[name] = replace(site, **(settings or {}).get(name, {}))

    def _connect(self, source, resources):
        self.grid = ShuffledGrid(self.sites, **self._grid_options)
        return Courier(self.grid, self.grid.nodes), source
