"""What a Flower message holds: JSON, and arrays as safetensors. Nothing is pickled."""

import json
from dataclasses import dataclass, field
from typing import Self

import safetensors.numpy
from flwr.app import ConfigRecord, RecordDict

from fedspan.core.messages import as_arrays
from fedspan.core.storage import plain_json
from fedspan.core.types import Arrays, Json

#: Raised whenever a letter's fields change, so that mismatched releases refuse each other.
PROTOCOL = 1


@dataclass(frozen=True)
class Letter:
    details: dict[str, Json]
    arrays: Arrays = field(default_factory=dict)

    def encode(self) -> tuple[str, bytes]:
        return json.dumps(plain_json(self.details)), safetensors.numpy.save(as_arrays(self.arrays))

    def to_content(self) -> RecordDict:
        # One record, since Flower makes several requests for each array that it carries apart.
        details, arrays = self.encode()
        return RecordDict({"fedspan": ConfigRecord({"details": details, "arrays": arrays})})

    @classmethod
    def from_content(cls, content: RecordDict) -> Self:
        """Raises ValueError if the content is not a letter."""
        try:
            record = content.config_records["fedspan"]
            details, arrays = record["details"], record["arrays"]
            if not (isinstance(details, str) and isinstance(arrays, bytes)):
                raise TypeError("a field has the wrong type")
            loaded = safetensors.numpy.load(arrays)
            return cls(dict(json.loads(details)), dict(sorted(loaded.items())))
        except (KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
            raise ValueError("the message is not one of fedspan's") from error
