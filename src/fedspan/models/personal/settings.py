"""The settings of `PersonalizedRegressor` and `PersonalizedClassifier`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fedspan.core.checks import check_integer
from fedspan.core.settings import Settings, number, one_of, setting, whole_number


def given_ranks(name: str, rank: Any) -> tuple[int, ...] | None:
    """The ranks to choose from, or None for "auto"."""
    if isinstance(rank, str) and rank == "auto":
        return None
    ranks = list(rank) if isinstance(rank, Iterable) and not isinstance(rank, str) else [rank]
    for each in ranks or [rank]:
        check_integer(f'{name}, unless "auto",', each, minimum=0)
    return tuple(sorted({int(each) for each in ranks}))


@dataclass(eq=False, repr=False)
class PersonalSettings(Settings):
    rank: int | Sequence[int] | str = setting(
        "auto",
        "The number of shared directions, several numbers to choose from, or auto.",
        given_ranks,
        positional=True,
    )
    nonlinear: bool = setting(
        True, "Learn curves and interactions. Coefficients are then a linear summary."
    )
    site_column: str | None = setting(
        None,
        "The column of X that holds each row's site, in place of `sites`. Tools that pass only X "
        "to `predict`, such as scikit-learn's named scorers, need it.",
        flag=False,
    )
    categorical: Sequence[str] | None = setting(
        None, "Columns to treat as categories even if they hold numbers."
    )
    holdout: float | None = setting(
        None,
        "If given, first hold out this share of each site's rows and compare with the baselines on "
        "them (`comparison_`), and then fit on all rows.",
        number(above=0, below=1),
    )
    baselines: bool = setting(
        False, "Also fit each site alone and one global model, for `compare`."
    )
    validate: str | None = setting(
        None,
        "leave-site-out: also refit without each site, or each of 10 groups of sites, and score it "
        "as a new one.",
        one_of("leave-site-out"),
    )
    max_rounds: int = setting(85, "The most rounds for one fit.", whole_number(minimum=2))
    tol: float = setting(
        0.01,
        "Stop when a round gains less log-probability than this per 10,000 rows.",
        number(above=0),
    )
