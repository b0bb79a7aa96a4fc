"""The settings that every regression has."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedspan.core.errors import SettingError
from fedspan.core.settings import Settings, number, one_of, setting, whole_number

MAX_IMPUTATIONS = 200
USUAL_CYCLES = 5


def name_list(name: str, value: Any) -> list[str]:
    """A setting that is None, one name or several, as a list."""
    listing = [value] if isinstance(value, str) else () if value is None else value
    if not (isinstance(listing, Collection) and all(isinstance(each, str) for each in listing)):
        raise SettingError(
            f"{name} takes column names, not {value!r}; an array's columns are called x0, x1 and "
            "so on"
        )
    return list(listing)


def _check_reference(name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise SettingError(f"{name} must map columns to levels, not be {value!r}")
    name_list(name, value)


def _check_text(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise SettingError(f"{name} must be text, not {value!r}")


@dataclass(eq=False, repr=False, kw_only=True)
class WeightingSettings(Settings):
    propensity: str | None = setting(
        None, "Weight the rows by a model of the treatment, such as 'treated ~ age'.", _check_text
    )
    estimand: str = setting(
        "ATE",
        "Whom the weights stand for: ATE everyone, ATT the treated, or overlap.",
        one_of("ATE", "ATT", "overlap"),
    )
    trim: float | None = setting(None, "Cap the propensity weights at this.", number(above=1))

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.propensity is None and (self.estimand != "ATE" or self.trim):
            raise SettingError("estimand and trim shape propensity weights: set propensity too")
        if self.trim and self.estimand == "overlap":
            raise SettingError("overlap weights are at most 1, so there is nothing to trim")


@dataclass(eq=False, repr=False, kw_only=True)
class RegressionSettings(WeightingSettings):
    formula: str | None = setting(
        None, "The model in R's notation, such as 'y ~ arm * sex + ns(age, df=3)'.", _check_text
    )
    positive: Any = setting(None, "The level of the outcome that is the event.")
    categorical: Collection[str] | None = setting(
        None, "Columns to treat as categories even if they hold numbers.", name_list
    )
    reference: Mapping[str, Any] | None = setting(
        None,
        "For a categorical column, the level to compare with; by default the first.",
        _check_reference,
    )
    cov_type: str = setting(
        "classical",
        "Standard errors: classical, robust, or cluster (by site).",
        one_of("classical", "robust", "cluster"),
    )
    effect: str | None = setting(
        None, "A treatment's column: report standardised risks or means by arm.", _check_text
    )
    subgroups: str | Sequence[str] | None = setting(
        None, "Columns or conditions within which to report that effect too.", name_list
    )
    contrasts: str | Sequence[str] | None = setting(
        None,
        "A combination of coefficients to report, such as 'arm=b - arm=c'.",
        name_list,
        flag="--contrast",
        commas=False,
    )
    by_site: str | Sequence[str] | None = setting(
        None,
        "Terms that each site also estimates alone, with a test of heterogeneity.",
        name_list,
        commas=False,
    )
    impute: int = setting(
        0, "Impute missing features this many times, and pool the fits.", whole_number(minimum=0)
    )
    impute_cycles: int = setting(USUAL_CYCLES, "The cycles of the imputation.", whole_number())
    validate: str | None = setting(
        None,
        "apparent: score the rows of the fit. leave-site-out: also score new sites.",
        one_of("apparent", "leave-site-out"),
    )
    tol: float | None = setting(
        None, "Stop within this many standard errors of the optimum.", number(above=0, below=1)
    )
    max_rounds: int | None = setting(None, "Give up after this many rounds.", whole_number())

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.impute == 1 or self.impute > MAX_IMPUTATIONS:
            raise SettingError(
                f"impute is the number of imputations, from 2 to {MAX_IMPUTATIONS}, such as 20; "
                f"not {self.impute!r}"
            )
        if self.impute_cycles != USUAL_CYCLES and not self.impute:
            raise SettingError(
                "impute_cycles imputes nothing by itself: also set impute, such as 20"
            )
        if self.validate and self.impute:
            raise SettingError("validate scores complete rows, and cannot be combined with impute")
        if self.subgroups and self.effect is None:
            raise SettingError("subgroups compares a treatment's effect: name its column in effect")
        if self.impute and (self.subgroups or self.propensity is not None):
            raise SettingError(
                "impute draws values that agree with the formula alone, which would bias "
                "subgroups and propensity: leave it out, or put their terms in the formula"
            )
        if self.validate and self.propensity is not None:
            raise SettingError(
                "validate scores predictions, and propensity weights are for effects"
            )
