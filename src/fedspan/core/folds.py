"""Leave-site-out validation: refits that each leave out a group of sites."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fedspan.core.branches import NOT_SECURE, View, side_by_side
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.types import Array

Value = TypeVar("Value")
Groups = Sequence[Sequence[str]]

MAX_FOLDS = 10


@dataclass(frozen=True)
class WithoutSites(View):
    """All sites but these."""

    sites: Sequence[str]

    def left_out(self) -> Sequence[str]:
        return self.sites


def site_groups(federation: Federation) -> list[list[str]]:
    """Each site alone, or `MAX_FOLDS` groups of about equal size if there are more sites."""
    if federation.secure:
        raise SettingError(NOT_SECURE)
    if federation.size < 2:
        raise SettingError("leave-site-out needs at least two sites")
    by_size = sorted(federation.names, key=lambda name: federation.rows[name] or 0)
    return [by_size[first::MAX_FOLDS] for first in range(min(MAX_FOLDS, len(by_size)))]


def fold_of_rows(cohort: Cohort, groups: Groups) -> Array:
    """For each row, the number of its site's group."""
    numbers = {name: number for number, group in enumerate(groups) for name in group}
    return cohort.spread(np.array([numbers[name] for name in cohort.names]))


def without_each(
    federation: Federation, groups: Groups, fit: Callable[[Federation], Value]
) -> list[Value]:
    """What `fit` returns on the sites outside each group. Its scope must list `WithoutSites`."""
    return side_by_side(federation, [WithoutSites(group) for group in groups], fit)
