"""The cost and error of a secure sum, beside Flower's SecAgg+ on the same terms.

Usage: python benchmarks/secure_sums.py
"""

import math
import os

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.common.secure_aggregation import ndarrays_arithmetic as arithmetic
from flwr.common.secure_aggregation.quantization import dequantize, quantize
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen
from measure import print_table, seconds

from fedspan.core.aggregate import Answer
from fedspan.disclosure.gate import Passed
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.secure.terms import TermRequest, conceal
from fedspan.protocol.secure.totals import COUNT_CELLS, Totals, layout_of
from fedspan.protocol.transport import Message

#: SecAgg+'s defaults.
CLIP, STEPS, MODULUS = 8.0, 2**22, 2**32


def ours(terms):
    """One site's seconds and bytes, and the total. It is a first reply, with the floors' counts."""
    keys = {str(site): X25519PrivateKey.generate() for site in range(len(terms))}
    public = {name: key.public_key().public_bytes_raw().hex() for name, key in keys.items()}
    totals = Totals(TermRequest(counts=COUNT_CELLS))

    def mask(site):
        masks = Masks(str(site), keys[str(site)], public, "study")
        return conceal(Passed(Answer({"x": terms[site]})), totals.wanted, masks, "request")

    took, sent = seconds(lambda: mask(0), 5), [mask(site) for site in range(len(terms))]
    totals.add(sent, layout_of(Answer({"x": terms[0]})), "")
    return took, len(Message({}, sent[0]).to_bytes()), totals.answer.total["x"]


def flowers(terms):
    """SecAgg+'s masking stage by its own functions, without its three exchanges for keys."""
    sites, shapes = range(len(terms)), [terms[0].shape]
    seeds = {(a, b): os.urandom(32) for a in sites for b in sites if a <= b}

    def mask(site):
        masked = quantize([terms[site]], CLIP, STEPS)
        for other in sites:
            stream = pseudo_rand_gen(seeds[min(site, other), max(site, other)], MODULUS, shapes)
            join = (
                arithmetic.parameters_addition
                if site >= other
                else arithmetic.parameters_subtraction
            )
            masked = join(masked, stream)
        return arithmetic.parameters_mod(masked, MODULUS)[0]

    own = sum(pseudo_rand_gen(seeds[site, site], MODULUS, shapes)[0] for site in sites)
    total = dequantize([(sum(map(mask, sites)) - own) % MODULUS], CLIP, STEPS)[0]
    return seconds(lambda: mask(0), 5), mask(0).nbytes, total - CLIP * (len(terms) - 1)


def rows():
    rng = np.random.default_rng(0)
    for values, sites, spread in [(10**6, 5, 1), (10**6, 5, 1000), (10_001, 5, 1), (10**6, 20, 1)]:
        terms = rng.normal(0, spread, (sites, values))
        exact = np.array([math.fsum(column) for column in terms[:, :10_000].T])
        for name, method in {"fedspan": ours, "SecAgg+": flowers}.items():
            took, size, total = method(terms)
            error = np.abs(total[:10_000] - exact).max()
            yield (
                f"{values:,}",
                sites,
                spread,
                name,
                f"{took:.3f}",
                f"{size / values:.1f}",
                f"{error:.2g}",
            )


if __name__ == "__main__":
    columns = [
        "Values",
        "Sites",
        "SD",
        "Method",
        "Seconds a site",
        "Bytes a value",
        "Largest error",
    ]
    print_table(columns, rows())
