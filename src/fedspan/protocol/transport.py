"""What crosses between the coordinator and a real site, and the contract of what carries it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import safetensors.numpy

from fedspan.core.messages import as_arrays
from fedspan.core.storage import plain_json
from fedspan.core.types import Arrays, Json

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Message:
    """JSON and named arrays. Nothing is pickled."""

    details: dict[str, Json]
    arrays: Arrays = field(default_factory=dict)

    @property
    def is_last(self) -> bool:
        """Whether the site leaves once its reply to this request is delivered."""
        return self.details.get("last") is True

    @property
    def size(self) -> int:
        """The bytes of its content."""
        details = json.dumps(plain_json(self.details))
        return len(details) + sum(array.nbytes for array in self.arrays.values())

    def to_bytes(self) -> bytes:
        details = json.dumps(plain_json(self.details)).encode()
        arrays = safetensors.numpy.save(as_arrays(self.arrays))
        return b"".join([len(details).to_bytes(_LENGTH_BYTES, "little"), details, arrays])

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The inverse of `to_bytes`. It raises ValueError if the bytes are not a message."""
        end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        try:
            details = dict(json.loads(content[_LENGTH_BYTES:end]))
            return cls(details, dict(sorted(safetensors.numpy.load(content[end:]).items())))
        except (KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
            raise ValueError("the message is not one of fedspan's") from error


#: A site's end: it answers each request, and may be asked the same one again. A site leaves after
#: delivering a reply if the request or the reply `is_last`.
Responder = Callable[[Message], Message]
#: Takes a line of progress for the person who runs the command.
Notify = Callable[[str], None]


class Transport(ABC):
    """The coordinator's end. It carries messages, and knows nothing of what they hold."""

    sites: Sequence[str]

    @abstractmethod
    def ask(
        self, requests: Mapping[str, Message], timeout: float
    ) -> Generator[tuple[str, Message], None, None]:
        """Yield each site's reply as it arrives, until all have or `timeout` seconds pass.

        The caller may stop early. A request that a site lost, as by a restart, is sent again.
        """

    def online(self) -> Collection[str]:
        """The sites that can be reached now."""
        return self.sites
