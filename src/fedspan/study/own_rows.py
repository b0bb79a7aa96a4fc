"""A site's rows for each analysis of a plan, less the people whom the plan would single out."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import FedspanError, FedspanWarning, Refusal, listed
from fedspan.core.release import OTHER_LEVELS, THE_SITE, Floors
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.accounting import SINGLED_OUT
from fedspan.data.footprint import footprints, people_named
from fedspan.disclosure.floors import Pooled
from fedspan.disclosure.footprints import Footprint
from fedspan.disclosure.screening import Screening
from fedspan.study.analysis import Analysis
from fedspan.study.plan import Plan


@dataclass(frozen=True)
class _Read:
    source: Any
    #: Its columns have every row of the files, so that a row has one position in all analyses.
    data: SiteData


class OwnRows:
    """Reads the rows of every analysis, and screens the whole plan on them.

    Args:
        source_of: An analysis's source in the site's files.
        read: Loads a source's rows.

    Attributes:
        errors: By analysis, why it has no rows.
        warnings: By analysis, what came of reading the file.
    """

    def __init__(
        self,
        site: str,
        plan: Plan,
        floors: Floors,
        source_of: Callable[[Analysis], Any],
        read: Callable[[Any], SiteData],
    ) -> None:
        self._site, self._floors = site, floors
        #: The roles in which a column must not name the sites.
        self._named = {"X", "y"} | (set() if "summaries" in plan.per_site else {"group"})
        self.errors: dict[str, FedspanError] = {}
        self.warnings: dict[str, list[str]] = {}
        self._read: dict[str, _Read] = {}
        for analysis in plan.analyses:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", FedspanWarning)
                try:
                    analysis.check(plan.is_secure(analysis))
                    source = source_of(analysis)
                    self._read[analysis.name] = _Read(source, self._load(source, read))
                except FedspanError as error:
                    self.errors[analysis.name] = error
            ours = (str(w.message) for w in caught if issubclass(w.category, FedspanWarning))
            self.warnings[analysis.name] = list(dict.fromkeys(ours))
        orders = [each.data.order for each in self._read.values()]
        #: The positions of the rows that any analysis uses.
        self._rows = np.unique(np.concatenate([np.empty(0, np.intp), *orders]))
        self._footprints, self._people = self._trace(plan)
        self._tables: list[Json] = []
        self.screening = self._unscreened()

    def screen(self, tables: Sequence[Json]) -> bool:
        """Bring the screening up to these tables of pooled counts. Says whether they are new."""
        if tables == self._tables:
            return False
        if tables[: len(self._tables)] != self._tables:
            self._tables = []
            self.screening = self._unscreened()
        for table in tables[len(self._tables) :]:
            self.screening.take(Pooled(dict(table)))
        self._tables = list(tables)
        return True

    def data(self, analysis: str) -> SiteData:
        """The rows that this analysis uses, as the screening stands."""
        whole = self._read[analysis].data
        order = whole.order[~np.isin(whole.order, self._rows[self.screening.left_out])]
        data = _with_rows(whole, self._site, order)
        if self._people is not None:
            people = np.zeros(self._rows.max(initial=0) + 1, np.intp)
            people[self._rows] = self._people
            data = replace(data, people=people)
        data = data.select(np.arange(len(data.names)))
        for column, rows in self.screening.rare_labels(analysis):
            features = data.columns["X"].copy(deep=False)
            features[column] = _renamed(features[column], np.isin(order, self._rows[rows]))
            data = replace(data, columns={**data.columns, "X": features})
        if naming := self.screening.naming_columns(analysis):
            unnamed = {r: _unnamed(c, naming) for r, c in data.columns.items() if r in self._named}
            data = replace(data, columns={**data.columns, **unnamed})
        lost = {SINGLED_OUT: len(whole.order) - len(order)} if len(order) < len(whole.order) else {}
        reasons = {**whole.dropped_by_site.get(self._site, {}), **lost}
        return replace(
            data,
            dropped={**whole.dropped, **lost},
            dropped_by_site={self._site: reasons} if reasons else {},
            empty=whole.empty,
        )

    def fingerprint(self, analysis: str) -> str | None:
        """A digest of the analysis's rows as they were read, if the screening has changed them."""
        if not (self.repairs(analysis) or self.screening.naming_columns(analysis)):
            return None
        data = self._read[analysis].data
        return f"{data.select(np.arange(len(data.names))).fingerprint():x}"

    def repairs(self, analysis: str) -> list[str]:
        """What the screening has changed in this analysis's rows, with no count or value in it."""
        screening, order, notes = self.screening, self._read[analysis].data.order, []
        if np.isin(order, self._rows[screening.left_out]).any():
            notes += [
                f"some people are left out of every analysis: {why}" for why in screening.repairs
            ]
        if renamed := list(dict.fromkeys(column for column, _ in screening.rare_labels(analysis))):
            notes.append(
                f"rare levels of {listed(renamed)} are counted together, without their names"
            )
        return notes

    def _unscreened(self) -> Screening:
        return Screening(self._footprints, len(self._rows), self._people, self._floors, self.errors)

    def _load(self, source: Any, read: Callable[[Any], SiteData]) -> SiteData:
        """This site's rows of the source. Where a column names the sites, only its own."""
        try:
            data, site = read(source), self._site
        except (FedspanError, OSError) as error:
            # A parser's complaint, or a file's first line taken for names, could quote cells.
            raise Refusal("it cannot use its file", str(error)) from None
        if set(data.all_names) <= {site}:
            return data
        if site not in data.all_names:
            others = f"its rows are those of {listed(data.all_names)}"
            raise Refusal("its file has no row with this site's name", others)
        own = data.positions(np.flatnonzero([name == site for name in data.names]))
        return replace(
            _with_rows(data, site, data.order[own]),
            dropped=dict(data.dropped_by_site.get(site, {})),
            empty=tuple(name for name in data.empty if name == site),
        )

    def _trace(self, plan: Plan) -> tuple[list[Footprint], Array | None]:
        """What each analysis sums, and each row's person if any analysis names people."""
        found, named = list[Footprint](), []
        for analysis in (each for each in plan.analyses if each.name in self._read):
            name, scope, read = analysis.name, analysis.scope, self._read[analysis.name]
            try:
                policy = plan.policy(analysis, self._floors)
                # Under noise, counts of its columns would be a leak of their own.
                data = replace(read.data, columns={}) if scope.budget else read.data
                own = footprints(name, data, read.source, scope, policy, self._rows)
                if self._floors.level_count > 1:
                    refuse_shared_ratings(plan, own[0], found)
                found += own
            except FedspanError as error:
                self.errors[name] = error
            if (people := people_named(read.data, scope, self._rows)) is not None:
                named.append(people)
        # Of patients and their families, the families are fewer, and protect both.
        return found, min(named, key=lambda people: len(np.unique(people)), default=None)


def refuse_shared_ratings(plan: Plan, own: Footprint, earlier: Sequence[Footprint]) -> None:
    """A completion drops the ratings of rare items, and which those are is settled only later."""
    analyses = {each.name: each for each in plan.analyses}
    for other in earlier:
        pair = analyses[own.analysis], analyses[other.analysis]
        rows = [(a.model, a.data, a.settings.get("items")) for a in pair]
        shared = sorted(own.forms.keys() & other.forms.keys())
        if shared and rows[0] != rows[1] and any(a.scope.identifiers for a in pair):
            raise Refusal(
                f"it refuses to answer because {other.analysis!r} also sums {listed(shared)}, and "
                "the difference would give the ratings that a completion drops for having few "
                "raters: leave one of the two out of the plan"
            )


def _with_rows(data: SiteData, site: str, order: Array) -> SiteData:
    names = (site,) if len(order) else ()
    return replace(data, names=names, sizes=np.full(len(names), len(order)), order=order)


def _unnamed(held: Any, naming: Sequence[str]) -> Any:
    """A column, or each in a frame, with one word for all its values if it names the sites."""
    if isinstance(held, pd.DataFrame):
        columns = {name: _unnamed(column, naming) for name, column in held.items()}
        return pd.DataFrame(columns, held.index)
    if not (isinstance(held, pd.Series) and str(held.name).casefold() in naming):
        return held
    return pd.Series(THE_SITE, held.index, object, held.name).mask(cells.is_missing(held))


def _renamed(column: pd.Series, is_rare: Array) -> pd.Series:
    codes, labels = cells.labels(column)
    renamed = np.where(is_rare, OTHER_LEVELS, np.array([*labels, None], object)[codes])
    dtype = "category" if cells.is_declared(column) else object
    return pd.Series(renamed, column.index, dtype, column.name)
