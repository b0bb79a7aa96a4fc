"""What a Cox model's run stores, its tables, and its findings in words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from fedspan.core.checks import check_number
from fedspan.core.errors import SettingError, listed
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array, Arrays
from fedspan.models.cox.curves import summaries
from fedspan.models.cox.curves.tables import INTERVALS, STEPS, life_table, read_curve, unstacked
from fedspan.models.cox.periods import period_names
from fedspan.models.cox.publishing import without_small_counts
from fedspan.models.cox.risks import HAZARDS, risks
from fedspan.models.cox.statistics import ALL_TERMS
from fedspan.regression.fit import Fit, Likelihood, mean_of
from fedspan.regression.tables import coefficient_table, joint_tests, number, p_clause, p_value
from fedspan.report.readers.gate import Gate
from fedspan.report.titles import Titles


@dataclass(frozen=True, eq=False, kw_only=True)
class CoxFit(Fit):
    n_events: int
    null_log_likelihood: float
    #: By column, its score statistic at no effect.
    null_scores: dict[str, float] = field(default_factory=dict)
    concordance: float | None
    time_transform: str
    #: By term, and last for all: χ² and its degrees of freedom.
    trends: list[tuple[str, float | None, int]]
    #: For survival curves: the groups, and the times after 0 at which to report them.
    groups: list[str] = field(default_factory=list)
    grid: Array | None = None
    times_given: bool = False
    #: The groups' curves and grids; see `curve_tables`.
    curve_steps: Array | None = None
    curve_intervals: Array | None = None
    #: The floor that the curves' counts kept to, or 1.
    curve_floor: int = 1
    robust_curves: bool = False
    #: In a copy for readers, whether it lacks the curves that the run has.
    curves_withheld: bool = False
    #: The statuses that compete with the event, or None if they cannot be told from censorings.
    competing: list[str] | None = field(default_factory=list)
    #: What fedspan 0.1 stored in place of curves: counts by group, kind and time.
    counts: Array | None = None
    #: In Fine and Gray's model, the statuses whose rows stay in the risk sets.
    subdistribution: list[str] = field(default_factory=list)
    #: The times at which hazard ratios change, and the positions of the columns whose ratios do.
    periods: list[float] = field(default_factory=list)
    varying: list[int] = field(default_factory=list)
    #: For curves by group: χ² and its degrees of freedom, if any groups meet within a stratum.
    log_rank: tuple[float, int] | None = None
    #: The intervals of a baseline that all sites share, or 0 if each has its own.
    common_intervals: int = 0
    #: The times of the absolute risks, and at those times any common baseline; see `risks`.
    horizon: list[float] = field(default_factory=list)
    common_hazards: Array | None = None

    @property
    def title(self) -> str:
        if self.common_intervals:
            return "Piecewise exponential regression"
        return "Fine–Gray regression" if self.subdistribution else "Cox regression"

    @property
    def strata(self) -> list[str]:
        return [name for role, name in self.roles.items() if role.startswith("strata")]

    @property
    def errors(self) -> str:
        if "cluster" in self.roles:
            return f"robust, clustered by {self.roles['cluster']!r}"
        return "robust, clustered by site" if self.cov_type == "cluster" else str(self.cov_type)

    @property
    def _censorings(self) -> list[str]:
        events = self.event, *self.subdistribution
        return [level for level in self.target.levels if level not in events]

    @property
    def trend(self) -> str:
        return "time" if self.time_transform == "identity" else "the logarithm of time"

    def published(self, gate: Gate) -> Self:
        return cast(Self, without_small_counts(super().published(gate), gate))

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """A change after the first period has a ratio too: that of two hazard ratios."""
        table = super().table(level)
        if not self.periods:
            return table
        table[["ratio", "ratio_low", "ratio_high"]] = np.exp(
            table[["coef", "ci_low", "ci_high"]].clip(upper=700)
        )
        return table

    def period_table(self, level: float = 0.95) -> pd.DataFrame:
        if not self.periods:
            raise SettingError("this model's hazard ratios do not change: fit it with periods=")
        index = pd.MultiIndex.from_product(
            [list(self._changes), period_names(self.periods)], names=["term", "period"]
        )
        each = np.eye(len(self.coefficients))
        contrasts = np.vstack(
            [
                each[column] + np.insert(each[changes], 0, 0, axis=0)
                for column, changes in zip(self.varying, self._changes.values(), strict=True)
            ]
        )
        errors = np.full(len(index), np.nan)
        if self.covariance is not None:
            errors = np.sqrt(np.vecdot(contrasts @ np.nan_to_num(self.covariance), contrasts))
            errors[contrasts @ np.isnan(self._standard_errors) > 0] = np.nan
        estimates = np.where(contrasts, self.coefficients, 0).sum(axis=1)
        return coefficient_table(index, estimates, errors, level, ratio=True)

    def change_tests(self) -> pd.DataFrame:
        """For each varying coefficient, Wald's test that it is the same in all periods."""
        if len(self.periods) > 1:
            return joint_tests(self.coefficients, self.covariance, self._changes)
        own = self.table().iloc[len(self.encoder.features) :].set_axis(list(self._changes))
        tests = own.assign(df=1, df_denominator=np.nan, statistic=own["statistic"] ** 2)
        return tests[["df", "df_denominator", "statistic", "p_value"]].rename_axis("term")

    @property
    def _changes(self) -> dict[str, list[int]]:
        """For each varying column, the positions of its changes."""
        names, size = self.encoder.feature_names, len(self.varying)
        places = list(range(len(names), len(self.coefficients)))
        return {names[column]: places[k::size] for k, column in enumerate(self.varying)}

    @property
    def baseline_shape(self) -> tuple[int, int]:
        return len(self.horizon), 2 + len(self.coefficients)

    def baselines(self, private: PrivateState) -> dict[str, Array]:
        """The common baseline, or those of the sites whose private state is at hand."""
        if not self.horizon:
            raise SettingError("this model has no absolute risks: fit it with horizon=TIME")
        if self.common_hazards is not None:
            return {"all sites": self.common_hazards}
        return dict(zip(private.names, private.values.get(HAZARDS, ()), strict=False))

    def risks(self, baselines: Array, predictors: Array, X: Array, level: float) -> Arrays:
        scales = np.outer(self.encoder.scales, self.encoder.scales)
        covariance = np.nan * scales
        if self.covariance is not None and not self.unbounded:
            covariance = np.nan_to_num(self.covariance) * scales
        return risks(baselines, predictors, X, covariance, level)

    def baseline_table(self, private: PrivateState, level: float = 0.95) -> pd.DataFrame:
        own = self.baselines(private)
        baselines = np.reshape(list(own.values()), (len(own), *self.baseline_shape))
        mean_rows = np.zeros((len(own), len(self.coefficients)))
        found = self.risks(baselines, np.zeros(len(own)), mean_rows, level)
        index = pd.MultiIndex.from_product([list(own), self.horizon], names=["site", "time"])
        return pd.DataFrame({name: values.ravel() for name, values in found.items()}, index)

    def proportional_hazards(self) -> pd.DataFrame:
        from scipy import stats

        table = pd.DataFrame(self.trends, columns=["term", "statistic", "df"]).set_index("term")
        table = table.astype({"statistic": float, "df": int})
        return table.assign(p_value=stats.chi2.sf(table["statistic"], table["df"]))

    def steps(self) -> dict[str, pd.DataFrame]:
        """By group, the curves at every time where they change."""
        if self.curve_steps is not None:
            return unstacked(self.curve_steps, STEPS, self.groups)
        assert self.grid is not None and self.counts is not None
        tables = (life_table(self.grid, counts) for counts in self.counts)
        return dict(zip(self.groups, tables, strict=True))

    def survival(self, level: float = 0.95) -> pd.DataFrame:
        """Each group's curves at 0 and the times given, or at round times while it lasts."""
        check_number("level", level, above=0, below=1)
        assert self.grid is not None
        tables = {}
        for group, steps in self.steps().items():
            table = read_curve(steps, np.append(0, self.grid), level)
            followed = np.flatnonzero(table[["at_risk", "events", "censored"]].gt(0).any(axis=1))
            last = followed.max(initial=0)
            if self.curve_floor > 1:
                # There are no counts of exits to show the time that closes the follow-up.
                last = max(last, np.flatnonzero(table["survival"].notna()).max(initial=0))
            tables[group] = table if self.times_given else table.iloc[: last + 1]
        table = pd.concat(tables, names=["group"])
        return table if self.competing else table.drop(columns=table.filter(like="incidence"))

    @property
    def has_survival(self) -> bool:
        """Whether it has curves that are chances of surviving, and not cause-specific."""
        return self.grid is not None and self.curve_steps is not None and self.competing == []

    def medians(self, level: float = 0.95) -> pd.DataFrame:
        return summaries.medians(self._survival_steps(), level)

    def restricted_means(self, time: float | None = None, level: float = 0.95) -> pd.DataFrame:
        curves = self._survival_steps()
        assert self.grid is not None
        end = summaries.last_known(curves, self.grid) if time is None else time
        return summaries.restricted_means(curves, end, level)

    def log_rank_test(self) -> dict[str, float]:
        from scipy import stats

        if self.log_rank is None:
            raise SettingError(
                "this model has no log-rank test, which needs curves=COLUMN with groups that meet "
                "within a site"
            )
        statistic, df = self.log_rank
        return {"statistic": statistic, "df": df, "p_value": float(stats.chi2.sf(statistic, df))}

    def _survival_steps(self) -> dict[str, pd.DataFrame]:
        if self.grid is None or self.curve_steps is None:
            raise SettingError("this model has no survival curves: fit it with curves=True")
        if not self.has_survival:
            raise SettingError(
                "with competing events, a cause-specific curve has no median or mean survival: "
                "list all other statuses in censored, or take any event, as in Surv(t, status > 0)"
            )
        return self.steps()

    def survival_intervals(self) -> pd.DataFrame:
        """Each group's grid: each interval's events and person-time, and the curves at its end."""
        if self.curve_intervals is None:
            raise SettingError("this model has no grid of survival curves: fit it with curves=True")
        tables, steps = {}, self.steps()
        estimates = ["survival", "incidence"] if self.competing else ["survival"]
        for group, own in unstacked(self.curve_intervals, INTERVALS, self.groups).items():
            curve = read_curve(steps[group], own["end"].to_numpy())[estimates]
            tables[group] = own.astype({"events": int}).set_index("end").join(curve)
        return pd.concat(tables, names=["group"])

    def likelihood(self) -> Likelihood:
        # At no effect, the likelihood and a column's score depend only on who is at risk when, and
        # with what weight. So they show another division into sites, whatever the sites' names.
        checks = {ALL_TERMS: self.null_log_likelihood, **self.null_scores}
        found, changes = super().likelihood(), self.layout.names[len(self.encoder.features) :]
        setup = {**found.setup, "baseline": self.common_intervals}
        return replace(found, setup=setup, risk_set_checks=checks, terms=(*found.terms, *changes))

    @property
    def _coding(self) -> object:
        """Every status but the event is a censoring, so only the event matters."""
        return self.event

    def averaged(self, fits: Sequence[Self]) -> dict[str, Any]:
        trends = [
            (term, mean_of([fit.trends[k][1] for fit in fits]), df)
            for k, (term, _, df) in enumerate(self.trends)
        ]
        return {"trends": trends, "concordance": mean_of([fit.concordance for fit in fits])}

    def description(self) -> str:
        roles = self.roles
        span = f"from {roles['start']!r} to" if "start" in roles else "on"
        strata = "site" + "".join(f" and {name!r}" for name in self.strata)
        weight = f", weighted by {roles['weight']!r}" if "weight" in roles else ""
        baseline = "with a common baseline" if self.common_intervals else f"stratified by {strata}"
        others = f" and {listed(self.subdistribution)} competing" if self.subdistribution else ""
        return (
            f"{self.title} {span} {roles['time']!r} with the event {self.outcome}{others}, "
            f"{baseline}{weight}."
        )

    def findings(self, record: RunRecord) -> list[str]:
        from scipy import stats

        figures, df = [f"{self.n_events:,} events"], int(self.estimated.sum())
        if self.log_likelihood is not None:
            name = "log-likelihood" if self.common_intervals else "log partial likelihood"
            figures.append(f"{name} {number(self.log_likelihood, 7)}")
        if len(self._censorings) > 1:
            figures[0] += f", with {listed(self._censorings)} taken as censored"
        if self.competing and not self.subdistribution:
            figures[0] += f" (the cumulative incidence takes {listed(self.competing)} as competing)"
        if not df:
            return ["; ".join(figures) + ".", self.log_rank_sentence()]
        if self.concordance is not None:
            figures.append(f"concordance within strata {self.concordance:.3f}")
        errors = f"No standard errors: {self.no_standard_errors}."
        found = [
            "; ".join(figures) + ".",
            f"Standard errors are {self.errors}." if self.cov_type else errors,
            self.log_rank_sentence(),
        ]
        if self.common_intervals:
            return found
        if self.clusters is None and self.log_likelihood is not None:
            ratio = 2 * (self.log_likelihood - self.null_log_likelihood)
            test = f"χ²({df}) {number(ratio)}, p {p_value(stats.chi2.sf(ratio, df))}"
            found.append(f"Likelihood-ratio test of all terms: {test}.")
        found += self._period_sentences()
        tests = self.proportional_hazards()
        if np.isfinite((overall := tests.iloc[-1])["statistic"]):
            doubted = list(tests.iloc[:-1].query("p_value < 0.05").index)
            found.append(
                f"Test of proportional hazards, against {self.trend}: χ²({df}) "
                f"{number(overall['statistic'])}, p {p_value(overall['p_value'])}."
                + (f" The effect of {listed(doubted)} may change with time." if doubted else "")
            )
        return found

    def footnotes(self, titles: Titles) -> list[str]:
        return super().footnotes(titles) + self._period_sentences()

    def _period_sentences(self) -> list[str]:
        if not self.periods:
            return []
        return [
            f"The hazard ratio of {listed(list(self._changes))} is that "
            f"{period_names(self.periods)[0]}. A later period's row is the factor by which it "
            "differs then."
        ]

    def log_rank_sentence(self, title: Callable[[str], str] = repr) -> str:
        if self.log_rank is None:
            return ""
        statistic, df, p = self.log_rank_test().values()
        kind = "Robust log-rank" if self.robust_curves else "Log-rank"
        hazards = "" if self.competing == [] else "the cause-specific hazards by "
        return (
            f"{kind} test of {hazards}{title(self.roles['group'])}, within strata: χ²({df}) "
            f"{number(statistic)}, {p_clause(p)}."
        )

    def cautions(self) -> list[str]:
        found = super().cautions()
        numbers = {column.name for column in self.schema.columns if column.kind == "number"}
        if suspects := [name for name in self.unbounded if name in numbers]:
            found.append(
                f"look for a stray value in {listed(suspects)} too: one that is millions of times "
                "the others' spread has the same effect"
            )
        if self.curves_withheld:
            found.append("the curves are withheld, since their steps are single people's times")
        if self.competing is None:
            found.append(
                f"there is no cumulative incidence, since no level of {self.target.name!r} says "
                "that it is the censoring: name it with --censored. The survival curves take "
                "every other status as a censoring"
            )
        if self.curve_floor > 1 and (gaps := self._withheld()):
            found.append(
                f"the curves are not given for {'; '.join(gaps)}: too few have the event or are at "
                f"risk there to know them under the sites' floor of {self.curve_floor}"
            )
        if "weight" in self.roles and self.clusters is None:
            found.append(
                "classical standard errors take a weight as a number of like rows: for sampling "
                "or inverse-probability weights, use --cov-type robust"
            )
        return found

    def _withheld(self) -> list[str]:
        """In words, each group that lacks an estimate at some reported times, and those times."""
        gaps = []
        for group, table in self.survival().groupby("group", sort=False):
            lacking = table.filter(["survival", "incidence"]).isna().any(axis=1)
            if times := [f"{time:g}" for _, time in table.index[lacking]]:
                more = f" and {len(times) - 5} more times" if len(times) > 5 else ""
                gaps.append(f"{group!r} at {', '.join(times[:5])}{more}")
        return gaps

    def why_constant(self) -> str:
        if self.common_intervals:
            return super().why_constant()
        return f"does not vary within any {'stratum' if self.strata else 'site'} that has events"
