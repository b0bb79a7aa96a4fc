"""The settings of the personalised models."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from fedspan.core.settings import setting

if TYPE_CHECKING:
    from fedspan.core.engine import Engine


@dataclass(eq=False, repr=False, kw_only=True)
class PersonalSettings:
    rank: int | Sequence[int] | str = setting(
        "auto",
        "The number of shared directions, a list of them to choose from, or auto.",
        positional=True,
    )
    nonlinear: bool = setting(
        False, "Also learn curves and interactions. Coefficients are then a linear summary."
    )
    site_column: str | None = setting(
        None,
        "The column of X that holds each row's site, in place of `sites`. Tools that pass only X "
        "to `predict`, such as scikit-learn's named scorers, need it.",
    )
    categorical: Sequence[str] | None = setting(
        None, "Columns to treat as categories even if they hold numbers."
    )
    holdout: float | None = setting(
        None,
        "First hold out this share of each site's rows and compare with the baselines on them "
        "(`comparison_`), and then fit on all rows.",
    )
    baselines: bool = setting(
        False, "Also fit each site alone and one global model, for `compare`."
    )
    validate: str | None = setting(
        None,
        "leave-site-out: also refit without each site, or each of 10 groups of sites, and score "
        "it as a new one (`leave_site_out_`).",
    )
    max_rounds: int = setting(85, "The most rounds for one fit.")
    tol: float = setting(
        0.01, "Stop when a round gains less log-probability than this per 10,000 rows."
    )
    engine: "str | Engine" = "local"
    random_state: Any = 0
    checkpoint: str | PathLike[str] | None = None
    progress: bool = False
