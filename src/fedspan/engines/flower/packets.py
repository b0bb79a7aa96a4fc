"""A message as Flower carries it: a first part inline, and the rest as objects in its store.

So a small message costs one HTTP request, and a large one is retried a part at a time.
"""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from fedspan.engines.flower import internals as flower
from fedspan.protocol.transport import Message

PART_BYTES = 2**20
#: Flower drops a message that is older, by whichever clock. Here `ask` alone decides.
_LIFETIME_SECONDS = 1e9


@dataclass(frozen=True)
class Packet:
    head: flower.FlowerMessage
    #: Lists the ids of the further parts, in order.
    tree: flower.message_pb2.ObjectTree
    parts: dict[str, bytes]

    @classmethod
    def request(cls, message: Message, run: int, node: int, now: float) -> Self:
        return cls._of(message, run, flower.SUPERLINK_NODE_ID, node, "", now)

    @classmethod
    def reply(cls, message: Message, to: flower.Metadata) -> Self:
        ends = to.dst_node_id, to.src_node_id
        return cls._of(message, to.run_id, *ends, to.message_id, to.created_at)

    @classmethod
    def _of(
        cls, message: Message, run: int, source: int, target: int, reply_to: str, created: float
    ) -> Self:
        content, name = memoryview(message.to_bytes()), secrets.token_hex(32)
        tree, parts = flower.message_pb2.ObjectTree(object_id=name), {}
        for start in range(PART_BYTES, len(content), PART_BYTES):
            part = flower.ArrayChunk(content[start : start + PART_BYTES]).deflate()
            digest = hashlib.sha256(part).hexdigest()
            parts[digest] = part
            tree.children.add(object_id=digest)
        metadata = flower.Metadata(
            run, name, source, target, reply_to, "", created, _LIFETIME_SECONDS, "query"
        )
        first = flower.ConfigRecord({"first": bytes(content[:PART_BYTES])})
        head = flower.make_message(metadata, flower.RecordDict({"fedspan": first}))
        return cls(head, tree, parts)


def unpack(head: flower.FlowerMessage, parts: Iterable[bytes]) -> Message:
    """Raises ValueError if they do not hold a message."""
    first = head.content.config_records.get("fedspan", flower.ConfigRecord()).get("first")
    if not isinstance(first, bytes):
        raise ValueError("the message is not one of fedspan's")
    rest = [flower.ArrayChunk.inflate(part).data for part in parts]
    return Message.from_bytes(b"".join([first, *rest]))
