"""Random streams that derive from (seed, purpose, round, site name) and nothing else."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from fedspan.core.types import Array


def stream_key(*parts: int | str) -> int:
    """A 64-bit key that is the same in every process, unlike `hash`."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def generator(seed: int, purpose: str, round: int = 0, site: str = "") -> np.random.Generator:
    return np.random.default_rng(stream_key(seed, purpose, round, site))


def site_keys(names: Sequence[str]) -> Array:
    return np.fromiter((stream_key(name) for name in names), np.uint64, len(names))


def counter_uniform(stream: int, keys: Array, counters: Array) -> Array:
    """Uniform draws on [0, 1), each fixed by the `stream`, one site's key and one counter.

    SplitMix64 is counter based, so all sites draw in one array operation.
    """
    starts = _mix(keys ^ np.uint64(stream))
    bits = _mix(starts + counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return np.asarray((bits >> np.uint64(11)) * 2.0**-53)


def _mix(bits: Array) -> Array:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))
