"""The protocol with only the network replaced, so that tests need start no process."""

import random
import secrets
from contextlib import nullcontext
from dataclasses import replace

from fedspan.core.release import NO_FLOORS
from fedspan.disclosure.gate import Policy
from fedspan.engines.flower.rehearsal import Rehearsal
from fedspan.protocol import keys
from fedspan.protocol.approval import Approved, Approver
from fedspan.protocol.coordinator import Channel, Coordinator
from fedspan.protocol.envelope import unwrap, wrap
from fedspan.protocol.exchange import Exchanger
from fedspan.protocol.secure.coordinator import SecureCoordinator
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.site import Site, SiteSettings
from fedspan.protocol.transport import Message, Transport


class Shuffled(Transport):
    """Each request goes, as bytes, to a new site, which remembers only what is on its disk.

    `interfere(site, request, reply)` sees one analysis's part of each, and returns the reply that
    arrives, or None if it is lost.
    """

    def __init__(self, builders, seed=0, interfere=None):
        self.sites, self._builders = list(builders), builders
        self._interfere = interfere or (lambda site, request, reply: reply)
        self._random = random.Random(seed)

    def ask(self, requests, timeout):
        replies = [(site, self._deliver(site, request)) for site, request in requests.items()]
        self._random.shuffle(replies)
        yield from ((site, reply) for site, reply in replies if reply is not None)

    def _deliver(self, site, request):
        reply = self._builders[site]()(Message.from_bytes(request.to_bytes()))
        asked, parts = unwrap(request), unwrap(Message.from_bytes(reply.to_bytes()))
        parts = {name: self._interfere(site, asked.get(name), own) for name, own in parts.items()}
        return None if any(part is None for part in parts.values()) else wrap(parts)


class RehearsalInMemory(Rehearsal):
    """Takes any source, and ends with every site's private state."""

    def __init__(self, timeout=60, **network):
        super().__init__(timeout)
        self._network = network

    def _check_size(self, sites):
        pass

    def _start(self, sites, scratch):
        builders = {name: lambda f=factory: replace(f).built for name, factory in sites.items()}
        return nullcontext(Shuffled(builders, **self._network))


class AnyStep(Approver):
    """Approves every step on the rows that a function loads."""

    def __init__(self, load, policy):
        self._approved = Approved(load, policy)

    def approve(self, name, analysis):
        return self._approved


class SitesInMemory(Coordinator):
    """As on real sites: each reads its own file, and its folder outlasts the coordinator."""

    def __init__(self, files, timeout=60, floors=None, run=None, **network):
        self.files, self._floors, self._network = files, floors or {}, network
        self._timeout, self._name, self.results = timeout, run or secrets.token_hex(8), {}

    def open(self, source):
        builders = {name: lambda name=name: self._site(name, source) for name in self.files}
        transport = Shuffled(builders, **self._network)
        self.exchanger = exchange = Exchanger(transport, self._name, self._timeout, hurry=False)
        self.channel = Channel(
            lambda requests: exchange({"fit": requests})["fit"],
            transport,
            None,
            self._name,
            self._timeout,
        )
        return super().open(source)

    def home(self, name):
        (folder := self.files[name].with_suffix("")).mkdir(exist_ok=True)
        return folder

    def _site(self, name, source):
        policy = Policy(self._floors.get(name, NO_FLOORS), self.secure)
        settings = SiteSettings(name, self.home(name), None, self._masks(name))
        return Site(settings, AnyStep(source.with_files({name: self.files[name]}).load, policy))

    def _masks(self, name):
        return None


class SecureSitesInMemory(SitesInMemory, SecureCoordinator):
    def _masks(self, name):
        own = {site: keys.agreement_key(self.home(site)) for site in self.files}
        public = {site: key.public_key().public_bytes_raw().hex() for site, key in own.items()}
        return Masks(name, own[name], public, "a study")
