"""What the coordinator of a rehearsal receives."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from fedspan.engines.local import LocalTransport
from fedspan.protocol.envelope import unwrap
from fedspan.protocol.transport import Message


@dataclass
class Heard:
    site: str
    request: Message
    reply: Message

    @property
    def step(self):
        return self.reply.details.get("step")


@contextmanager
def overhearing():
    """Yields a list that gains every analysis's request and reply, at every site."""
    heard, ask = [], LocalTransport.ask

    def listening(transport, requests, timeout):
        for site, reply in ask(transport, requests, timeout):
            if not requests[site].is_last:
                asked = unwrap(requests[site])
                heard.extend(Heard(site, asked[name], own) for name, own in unwrap(reply).items())
            yield site, reply

    with patch.object(LocalTransport, "ask", listening):
        yield heard
