"""The FedRep paper's split of FEMNIST."""

from dataclasses import dataclass, replace
from string import ascii_lowercase

import numpy as np

from fedspan.core.checks import check_integer, check_number
from fedspan.core.errors import SettingError
from fedspan.data.datasets.examples import Dataset, Examples
from fedspan.data.partition.dealing import allot, assign

#: FEMNIST numbers 10 digits, then 26 capitals, then the small letters.
_FIRST_SMALL_LETTER = 36
_LETTERS = 10
_TEST_SHARE = 0.1
#: Added to sizes drawn from LogNormal(4, 1), whose mean is 90, for the paper's 148 / 0.9.
_SMALLEST_SITE = 75


@dataclass(frozen=True)
class FemnistLetters:
    """The letters a to j over sites of log-normal size, each with three neighbouring letters.

    Collins et al. 2021 follow Li et al. 2019, with 150 sites and a mean of 148 rows. Writers and
    the given test part are ignored, and a tenth of each site is held out. No image is used
    twice: with too few of a letter, the sites shrink.

    Args:
        sites: How many to make.
        classes_per_site: The letters of each.
        mean_rows: The mean number of training rows of a site.

    Examples:
        >>> rule = FemnistLetters(sites=150)  # for partition
    """

    sites: int = 150
    classes_per_site: int = 3
    mean_rows: float = 148

    def split(self, dataset: Dataset, rng: np.random.Generator) -> Dataset:
        check_integer("sites", self.sites)
        check_integer("classes_per_site", self.classes_per_site)
        check_number("classes_per_site", self.classes_per_site, maximum=_LETTERS)
        check_number("mean_rows", self.mean_rows, minimum=2, maximum=1e9)
        letters = _letters(dataset)
        supply = np.bincount(letters.y, minlength=_LETTERS)
        if not supply.all() or len(letters) < 2 * self.sites:
            raise SettingError(
                f"{self.sites:,} sites need FEMNIST's classes 36 to 45, the letters a to j, and "
                f"two images each, but there are {len(letters):,} of {(supply > 0).sum()} letters"
            )
        sizes = rng.lognormal(4, 1, self.sites) + _SMALLEST_SITE
        sizes *= self.mean_rows / (1 - _TEST_SHARE) / sizes.mean()
        held = (np.arange(_LETTERS)[:, None] - np.arange(self.sites)) % _LETTERS
        wanted = (held < self.classes_per_site) * sizes / self.classes_per_site
        used = np.minimum(supply, np.ceil(wanted.sum(axis=1)).astype(int))
        counts = allot(wanted, used, rng, min_rows=2, any_class=True)
        dealt = Dataset(assign(letters, letters.y, counts, rng), None, tuple(ascii_lowercase[:10]))
        return dealt.with_test(_TEST_SHARE, int(rng.integers(2**32)))


def _letters(dataset: Dataset) -> Examples:
    wanted = np.arange(_LETTERS) + _FIRST_SMALL_LETTER
    letters = Examples.join([part.select(np.isin(part.y, wanted)) for part in dataset.parts])
    return replace(letters, y=letters.y.astype(np.int64) - _FIRST_SMALL_LETTER)
