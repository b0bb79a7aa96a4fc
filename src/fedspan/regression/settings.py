"""The settings that every regression has. Its command's flags and a plan's keys come from these.

This module imports nothing heavy, so that `fedspan --help` is quick.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from fedspan.core.checks import check_choice, check_integer, check_number
from fedspan.core.errors import SettingError
from fedspan.core.settings import setting

if TYPE_CHECKING:
    from fedspan.core.engine import Engine

MAX_IMPUTATIONS = 200
USUAL_CYCLES = 5


@dataclass(eq=False, repr=False, kw_only=True)
class RegressionSettings:
    formula: str | None = setting(
        None, "The model in R's notation, such as 'y ~ arm * sex + ns(age, df=3)'."
    )
    positive: Any = setting(None, "The level of the outcome that is the event.")
    categorical: Collection[str] | None = setting(
        None, "Columns to treat as categories even if they hold numbers."
    )
    reference: Mapping[str, Any] | None = setting(
        None, "For a categorical column, the level to compare with; by default the first."
    )
    cov_type: str = setting(
        "classical", "Standard errors: classical, robust, or cluster (by site)."
    )
    by_site: str | Sequence[str] | None = setting(
        None, "Terms that each site also estimates alone, with a test of heterogeneity."
    )
    impute: int = setting(0, "Impute missing features this many times, and pool the fits.")
    impute_cycles: int = setting(USUAL_CYCLES, "The cycles of the imputation.")
    validate: str | None = setting(
        None, "apparent: score the rows of the fit. leave-site-out: also score new sites."
    )
    tol: float | None = setting(None, "Stop within this many standard errors of the optimum.")
    max_rounds: int | None = setting(None, "Give up after this many rounds.")
    engine: "str | Engine" = "local"
    random_state: Any = 0
    checkpoint: str | PathLike[str] | None = None
    progress: bool = False

    def _check_settings(self) -> None:
        """Raise for a setting that is wrong, or that would have no effect."""
        check_choice("cov_type", self.cov_type, ("classical", "robust", "cluster"))
        if self.tol is not None:
            check_number("tol", self.tol, above=0, below=1)
        if self.max_rounds is not None:
            check_integer("max_rounds", self.max_rounds)
        if not isinstance(self.reference, Mapping | None):
            raise SettingError(f"reference must map columns to levels, not be {self.reference!r}")
        for name in ("categorical", "reference", "by_site"):
            name_list(name, vars(self)[name])
        check_integer("impute", self.impute, minimum=0)
        check_integer("impute_cycles", self.impute_cycles)
        if self.impute == 1 or self.impute > MAX_IMPUTATIONS:
            raise SettingError(
                f"impute is the number of imputations, from 2 to {MAX_IMPUTATIONS}, such as 20; "
                f"not {self.impute!r}"
            )
        if self.impute_cycles != USUAL_CYCLES and not self.impute:
            raise SettingError(
                "impute_cycles imputes nothing by itself: also set impute, such as 20"
            )
        if self.validate is not None:
            check_choice("validate", self.validate, ["apparent", "leave-site-out"])
            if self.impute:
                raise SettingError(
                    "validate scores complete rows, and cannot be combined with impute"
                )


def name_list(name: str, value: Any) -> list[str]:
    """A setting that is None, one name or several, as a list."""
    listing = [value] if isinstance(value, str) else () if value is None else value
    if not (isinstance(listing, Collection) and all(isinstance(each, str) for each in listing)):
        raise SettingError(
            f"{name} takes column names, not {value!r}; an array's columns are called x0, x1 and "
            "so on"
        )
    return list(listing)
