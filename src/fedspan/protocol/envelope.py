"""One message that carries a part for each of several analyses."""

import hashlib
import json
from collections.abc import Mapping

from fedspan.core.storage import plain_json
from fedspan.core.types import Json
from fedspan.protocol.transport import Message

#: Raised whenever a message's fields change, so that mismatched releases refuse each other.
PROTOCOL = 4


def wrap(parts: Mapping[str, Message], **details: Json) -> Message:
    """One message that holds the named parts, and `details` of its own."""
    arrays = {
        f"{number}/{name}": array
        for number, part in enumerate(parts.values())
        for name, array in part.arrays.items()
    }
    listed = [[name, part.details] for name, part in parts.items()]
    return Message({"protocol": PROTOCOL, "parts": listed, **details}, arrays)


def unwrap(message: Message) -> dict[str, Message]:
    """The parts that `wrap` put in a message. It raises ValueError if there are none."""
    try:
        parts = [(str(name), Message(dict(details))) for name, details in message.details["parts"]]
        for key, array in message.arrays.items():
            number, _, name = key.partition("/")
            parts[int(number)][1].arrays[name] = array
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError("the message has no parts") from error
    return dict(parts)


def digest(value: Message | Json) -> str:
    """A SHA-256 of the content, in whatever order its keys stand."""
    message = value if isinstance(value, Message) else Message({"": value})
    hashed = hashlib.sha256(json.dumps(plain_json(message.details), sort_keys=True).encode())
    for name, array in sorted(message.arrays.items()):
        hashed.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        hashed.update(array.tobytes())
    return hashed.hexdigest()
