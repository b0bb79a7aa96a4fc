"""The IDX format of MNIST, Fashion-MNIST and EMNIST."""

import math
import re
from pathlib import Path

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data.datasets.examples import Dataset, Examples, as_images
from fedspan.data.unpacking import members

IDX_FILE = re.compile(
    r"(?P<prefix>.*?)-?(?P<part>train|t10k|test)-(?P<role>images|labels)[-.]idx\d-\w+(\.gz)?"
)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path, prefix: str | None = None) -> Dataset:
    """Read IDX files. `prefix`, such as "emnist-letters", picks one of several sets."""
    arrays: dict[tuple[str, str], Array] = {}
    sources: dict[tuple[str, str], str] = {}
    chosen = prefix
    for name, read in members(path):
        match = IDX_FILE.fullmatch(name.name)
        if match is None or prefix not in (None, match["prefix"]):
            continue
        chosen = match["prefix"]
        key = ("train" if match["part"] == "train" else "test", match["role"])
        source = str(name.parent / chosen)
        if other := set(sources.values()) - {source}:
            raise DataError(
                f"{path} holds several IDX data sets, {other.pop()!r} and {source!r}: "
                "give the folder of one, or its prefix"
            )
        if key not in arrays:
            arrays[key], sources[key] = parse_idx(read(), f"{name} in {path}"), source

    def examples(part: str) -> Examples:
        for role in ("images", "labels"):
            if (part, role) not in arrays:
                raise DataError(f"{path} has no IDX file of {prefix or 'the'} {part} {role}")
        images, labels = arrays[part, "images"], arrays[part, "labels"].astype(np.int64)
        if labels.ndim != 1 or len(labels) != len(images):
            raise DataError(f"{path} has {len(images):,} {part} images, but labels {labels.shape}")
        if (chosen or "").startswith("emnist") and images.ndim == 3:
            # EMNIST stores its images transposed, and numbers its 26 letters from 1.
            images = np.ascontiguousarray(images.mT)
            labels -= chosen == "emnist-letters"
        return Examples(as_images(images), labels)

    has_test = any(part == "test" for part, _ in arrays)
    return Dataset.numbered(examples("train"), examples("test") if has_test else None)


def parse_idx(content: bytes, where: str) -> Array:
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES or not content[3]:
        raise DataError(f"{where} is not an IDX file")
    dtype, start = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected or len(shape) > 8 or 0 in shape:
        raise DataError(
            f"{where} is truncated or damaged: it has {len(content):,} bytes, and its header "
            f"describes {' × '.join(map(str, shape[:8]))} values"
        )
    return (
        np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
    )
