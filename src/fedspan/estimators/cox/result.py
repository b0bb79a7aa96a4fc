"""What a Cox model's run stores, its tables, and its findings in words."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.algorithms.survival.curves import life_table
from fedspan.core.checks import check_number
from fedspan.core.errors import SettingError, listed
from fedspan.core.types import Array
from fedspan.estimators.coefficients import FEW_CLUSTERS, number, p_value
from fedspan.estimators.nesting import Likelihood
from fedspan.estimators.regression.result import FittedRegression

#: The row of the test of proportional hazards that is for all terms together.
ALL_TERMS = "all terms"


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedCox(FittedRegression):
    n_events: int
    null_log_likelihood: float
    #: By column, its score statistic at no effect.
    null_scores: dict[str, float] = field(default_factory=dict)
    cov_type: str
    clusters: int | None = None
    concordance: float | None
    time_transform: str
    #: By term, and last for all: χ² and its degrees of freedom.
    trends: list[tuple[str, float | None, int]]
    #: For survival curves: the groups, the grid, and the counts by group, kind and time.
    groups: list[str] = field(default_factory=list)
    grid: Array | None = None
    counts: Array | None = None

    @property
    def strata(self) -> list[str]:
        return [name for role, name in self.roles.items() if role.startswith("strata")]

    @property
    def errors(self) -> str:
        if "cluster" in self.roles:
            return f"robust, clustered by {self.roles['cluster']!r}"
        return "robust, clustered by site" if self.cov_type == "cluster" else self.cov_type

    @property
    def trend(self) -> str:
        return "time" if self.time_transform == "identity" else "the logarithm of time"

    def proportional_hazards(self) -> pd.DataFrame:
        from scipy import stats

        table = pd.DataFrame(self.trends, columns=["term", "statistic", "df"]).set_index("term")
        table = table.astype({"statistic": float, "df": int})
        return table.assign(p_value=stats.chi2.sf(table["statistic"], table["df"]))

    def survival(self, level: float = 0.95) -> pd.DataFrame:
        """The life table of each group, until its last row has left or the grid ends."""
        check_number("level", level, above=0, below=1)
        assert self.grid is not None and self.counts is not None
        times, curves = pd.Index([0.0, *self.grid], name="time"), {}
        for group, counts in zip(self.groups, self.counts, strict=True):
            table = pd.DataFrame(life_table(counts, level), times)
            followed = np.flatnonzero(table[["at_risk", "events", "censored"]].any(axis=1))
            curves[group] = table.iloc[: followed.max(initial=0) + 1]
        return pd.concat(curves, names=["group"])

    def likelihood(self) -> Likelihood:
        if self.clusters is not None:
            raise SettingError("a likelihood-ratio test does not hold with robust errors")
        # At no effect, the likelihood and a column's score depend only on who is at risk when, and
        # with what weight. So they show another division into sites, whatever the sites' names.
        checks = {ALL_TERMS: self.null_log_likelihood, **self.null_scores}
        return replace(super().likelihood(), risk_set_checks=checks)

    def averaged(self, fits: Sequence[Self]) -> dict[str, Any]:
        def mean(values: Sequence[float | None]) -> float | None:
            return None if None in values else float(np.mean(np.array(values)))

        trends = [
            (term, mean([fit.trends[k][1] for fit in fits]), df)
            for k, (term, _, df) in enumerate(self.trends)
        ]
        return {"trends": trends, "concordance": mean([fit.concordance for fit in fits])}

    def description(self) -> str:
        roles = self.roles
        span = f"from {roles['start']!r} to" if "start" in roles else "on"
        strata = "site" + "".join(f" and {name!r}" for name in self.strata)
        weight = f", weighted by {roles['weight']!r}" if "weight" in roles else ""
        return (
            f"Cox regression {span} {roles['time']!r} with the event {self.outcome}, stratified "
            f"by {strata}{weight}."
        )

    def findings(self) -> list[str]:
        from scipy import stats

        figures, df = [f"{self.n_events:,} events"], int(self.estimated.sum())
        if self.log_likelihood is not None:
            figures.append(f"log partial likelihood {number(self.log_likelihood, 7)}")
        if len(others := [level for level in self.target.levels if level != self.event]) > 1:
            figures[0] += f", with {listed(others)} taken as censored"
        if not df:
            return ["; ".join(figures) + "."]
        if self.concordance is not None:
            figures.append(f"concordance within strata {self.concordance:.3f}")
        found = ["; ".join(figures) + ".", f"Standard errors are {self.errors}."]
        if self.clusters is None and self.log_likelihood is not None:
            ratio = 2 * (self.log_likelihood - self.null_log_likelihood)
            test = f"χ²({df}) {number(ratio)}, p {p_value(stats.chi2.sf(ratio, df))}"
            found.append(f"Likelihood-ratio test of all terms: {test}.")
        tests = self.proportional_hazards()
        if np.isfinite((overall := tests.iloc[-1])["statistic"]):
            doubted = list(tests.iloc[:-1].query("p_value < 0.05").index)
            found.append(
                f"Test of proportional hazards, against {self.trend}: χ²({df}) "
                f"{number(overall['statistic'])}, p {p_value(overall['p_value'])}."
                + (f" The effect of {listed(doubted)} may change with time." if doubted else "")
            )
        return found

    def cautions(self) -> list[str]:
        found = super().cautions()
        numbers = {column.name for column in self.schema.columns if column.kind == "number"}
        if suspects := [name for name in self.unbounded if name in numbers]:
            found.append(
                f"look for a stray value in {listed(suspects)} too: one that is millions of times "
                "the others' spread has the same effect"
            )
        if self.clusters is not None and self.clusters < FEW_CLUSTERS:
            found.append(
                f"robust standard errors from only {self.clusters} clusters are unreliable, and "
                f"usually too small: they need about {FEW_CLUSTERS}"
            )
        if self.imputations:
            found.append(
                "imputation for a Cox model is approximate: where columns with gaps have strong "
                "effects, those are pulled towards zero, so compare with the complete rows' fit"
            )
        if "weight" in self.roles and self.clusters is None:
            found.append(
                "classical standard errors take a weight as a number of like rows: for sampling "
                "or inverse-probability weights, use --cov-type robust"
            )
        return found

    @property
    def _constant_column_reason(self) -> str:
        return f"does not vary within any {'stratum' if self.strata else 'site'} that has events"
