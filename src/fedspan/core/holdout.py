"""Setting some of each site's rows aside for testing."""

import numpy as np

from fedspan.core.ragged import Ragged
from fedspan.core.types import Array


def hold_out(sites: Ragged, shuffled: Array, counts: Array) -> Array:
    """Marks the first `counts` of each site's `shuffled` row positions. One row always stays."""
    held = np.empty(sites.n_rows, bool)
    held[shuffled] = sites.row_numbers < sites.spread(np.minimum(counts, sites.sizes - 1))
    return held
