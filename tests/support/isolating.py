"""An exact search for the fewest people that a combination of a study's totals rests on."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from scipy.linalg import orth

from fedspan.protocol.site import Site


@contextmanager
def summed_rows():
    """Yields, by exchange and line of the file, what the outcome is multiplied by.

    That is a regression's design, and a table's indicators of the groups.
    """
    found, step = {}, Site._step

    def spy(site, opened, request, details, state):
        passed, sent = step(site, opened, request, details, state)
        data, rows = opened.gate.host.data, opened.gate.host.prepared
        if "X" in rows:
            matrix = rows["X"]
        elif "group" in rows:
            has_value = data.columns["X"]["y"].notna().to_numpy()[data.order]
            matrix = (rows["group"][:, None] == np.arange(4)) * has_value[:, None]
        else:
            return passed, sent
        terms = found.setdefault((details["run"], request.exchange, len(details["pooled"])), {})
        terms.update(zip(data.lines[data.order].tolist(), matrix, strict=True))
        if passed.waiting:
            terms[None] = "noise"
        return passed, sent

    with patch.object(Site, "_step", spy):
        yield found


def as_matrix(found, rows):
    """One line for each row of a file with a header, and one column for each total."""
    blocks = [np.zeros((rows, 0))]
    for by_line in (terms for terms in found.values() if terms and None not in terms):
        blocks.append(np.zeros((rows, len(next(iter(by_line.values()))))))
        blocks[-1][np.array(list(by_line)) - 2] = list(by_line.values())
    return np.hstack(blocks)


def isolated(matrix, people, most):
    """Up to `most` people outside whom some combination of the columns is zero, or None.

    Among k such people, one has a leverage of at least 1/k. Taking that person's rows away either
    lowers the rank, or leaves a combination that rests on k - 1.
    """
    if not most or not matrix.any():
        return None
    basis = orth(matrix, 1e-9)
    leverages = np.bincount(people, np.sum(basis**2, axis=1))
    for person in np.flatnonzero(leverages >= 1 / most - 1e-9)[::-1].tolist():
        own = people == person
        if np.linalg.norm(basis[own], 2) > 1 - 1e-9:
            return [person]
        if (others := isolated(basis[~own], people[~own], most - 1)) is not None:
            return [person, *others]
    return None
