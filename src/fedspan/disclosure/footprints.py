"""The sets of people over which a plan's totals, or the differences between them, are sums."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from fedspan.core.errors import listed
from fedspan.core.types import Array
from fedspan.disclosure.cells import Term, Variable


@dataclass(frozen=True, eq=False)
class Footprint:
    """What one analysis sums at a site. Each mask is over the rows that any analysis uses."""

    analysis: str
    secure: bool
    used: Array
    #: By each column that it reads, the rows that have a value.
    filled: Mapping[str, Array]
    #: The columns in which a missing value does not cost the row.
    optional: Sequence[str]
    #: What splits its sums, by a name that is the same at every site.
    terms: Mapping[str, Term]
    #: Those of the terms that have no coefficient, such as the products of two models' terms.
    incidental: Collection[str] = ()
    #: The categories whose levels it only counts, and those of their names that are private.
    counted: Mapping[Variable, Sequence[str]] = field(default_factory=dict)
    #: It has at least this many, if it models an outcome.
    coefficients: int = 0
    is_table: bool = False
    imputes: bool = False
    by_site: bool = False
    #: The columns that are read but split no sums, since sites' own baselines take their place.
    baselines: frozenset[str] = frozenset()
    #: Whether `used` is narrowed to the rows with weight, in a second footprint of the analysis.
    weighted: bool = False
    #: Its row filter, the columns that it tests, and the rows that meet it.
    where: str = ""
    tested: frozenset[str] = frozenset()
    selected: Array | None = None
    #: The columns that it reads.
    variables: Mapping[str, Variable] = field(default_factory=dict)
    #: By each of the file's columns, the variables and computed terms that carry its values.
    forms: Mapping[str, Collection[str]] = field(default_factory=dict)
    #: By such a column, and then by each cap or other step that may alter it, the rows that do.
    altered: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)
    #: The columns that must not name the sites, each with its value if it has only one here.
    sole_values: Mapping[str, str | None] = field(default_factory=dict)
    #: Those of them that are categories, each with the entry of `per_site` that would let it.
    categories: Mapping[Variable, str] = field(default_factory=dict)
    #: By each derived variable that it reads, the file's columns whose values that carries.
    sources: Mapping[str, frozenset[str]] = field(default_factory=dict)

    def sources_of(self, column: str) -> frozenset[str]:
        return self.sources.get(column, frozenset([column]))

    @property
    def name(self) -> str:
        return f"{self.analysis}/weighted" if self.weighted else self.analysis


@dataclass(frozen=True, eq=False)
class Part:
    """Some rows whose sums a party can get on their own, split by these terms."""

    name: tuple[str, ...]
    #: "analysis", the rows of one that have a column "filled", a "difference", or the "plan".
    kind: str
    footprints: Sequence[Footprint]
    rows: Array
    terms: Sequence[Term]
    #: Whether only the sums of all sites together are seen, so that other sites' people count.
    pooled: bool
    #: The columns that are missing or filtered, which make it a part of its own.
    causes: Sequence[str] = ()
    #: For a difference that a filter or an imputation makes on purpose, the analysis that lacks it.
    narrower: Footprint | None = None
    #: For the plan, each different set of rows that an analysis uses, as a term.
    members: Sequence[Term] = ()
    #: For a difference, the column that it alters, if that is what it is.
    altered: str = ""

    def columns_in(self, rows: Array, every_level: bool = False) -> Sequence[Term]:
        """The terms whose combinations are searched, or else all that another site may search."""
        if self.kind != "plan":
            return self.terms
        members = [(_member(each),) for each in self.footprints] if every_level else self.members
        # A level's sums leave out the rows that its analysis does not use.
        levels = [
            (Variable(f"{v.name} = {level}", 1.0 * np.isin(np.arange(len(v.values)), own)),)
            for (v,) in self.terms
            if every_level or v.is_discrete(rows)
            for level, own in list(v.split(rows))[0 if every_level else 1 :]
        ]
        return [*members, *levels]


def parts_of(footprints: Sequence[Footprint]) -> Iterator[Part]:
    for each in footprints:
        yield from _own_parts(each)
        yield from _alterations(each, each, [])
    filters = families(footprints)
    for first, second in combinations(footprints, 2):
        narrower, wider = sorted((first.tested, second.tested), key=len)
        family = filters.get(wider, {}) if narrower <= wider else {}
        yield from differences(first, second, family)
    yield from whole(footprints, pooled=True)
    yield from whole([each for each in footprints if not each.secure], pooled=False)


def families(footprints: Sequence[Footprint]) -> dict[frozenset[str], dict[str, Array]]:
    """The filters that test the same columns, such as those for women and for men, are a family."""
    found: dict[frozenset[str], dict[str, Array]] = defaultdict(dict)
    for each in footprints:
        if each.selected is not None:
            found[each.tested][each.where] = each.selected
    return found


def _own_parts(own: Footprint) -> Iterator[Part]:
    terms = list(own.terms.values())
    yield Part((own.name,), "analysis", [own], np.flatnonzero(own.used), terms, own.secure)
    counted = {variable.key for variable in own.counted}
    for column in (column for column in own.optional if column not in counted):
        groups = [term for term in terms if all(each.levels is not None for each in term)]
        rows = np.flatnonzero(own.used & own.filled[column])
        yield Part((own.name, column), "filled", [own], rows, groups, own.secure, [column])


def differences(first: Footprint, second: Footprint, family: Mapping[str, Array]) -> Iterator[Part]:
    """The rows in which only one of two analyses sums a column that they share.

    The totals for a family of filters can be subtracted in turn, as those of women and of men from
    those of all. So these rows are taken apart by which of the family's filters they meet.
    """
    masks, terms = _differing_rows(first, second), shared_terms(first, second)
    pooled = any(each.secure and not each.by_site for each in (first, second))
    for column, mask in masks.items():
        for filters, rows in _by_filters(np.flatnonzero(mask), family):
            name = (first.name, second.name, column, filters)
            causes = _causes(first, second, column, rows)
            narrower = _lacking(first, second, rows)
            yield Part(name, "difference", [first, second], rows, terms, pooled, causes, narrower)
    yield from _alterations(first, second, terms)


def _alterations(first: Footprint, second: Footprint, terms: Sequence[Term]) -> Iterator[Part]:
    """The rows in which two forms of a number differ by more than their scale.

    A capped number, less the original, is zero in all other rows. So is one cap less another.
    """
    pooled = any(each.secure and not each.by_site for each in (first, second))
    for column in sorted(first.forms.keys() & second.forms.keys()):
        if len({*first.forms[column], *second.forms[column]}) > 1:
            masks = {"": np.zeros_like(first.used)}
            masks |= {**first.altered.get(column, {}), **second.altered.get(column, {})}
            for one, other in combinations(sorted(masks), 2):
                rows = np.flatnonzero(first.used & second.used & (masks[one] != masks[other]))
                name = (first.name, second.name, column, one, other)
                yield Part(name, "difference", [first, second], rows, terms, pooled, altered=column)


def _lacking(first: Footprint, second: Footprint, rows: Array) -> Footprint | None:
    for one, other in ((second, first), (first, second)):
        is_filtered = one.selected is not None and not one.selected[rows].all()
        if is_filtered or (other.imputes and not one.used[rows].any()):
            return one
    return None


def _differing_rows(first: Footprint, second: Footprint) -> dict[str, Array]:
    """By each column in which a missing value costs no row, and under "" for all the others.

    Two columns count as one if either is derived, and they carry values of the same column.
    """
    shared = sorted(first.filled.keys() & second.filled.keys())
    related = {(own, other) for own in first.sources for other in second.filled}
    related |= {(own, other) for own in first.filled for other in second.sources}
    pairs = [(column, column) for column in shared] + sorted(
        (own, other)
        for own, other in related
        if own != other and first.sources_of(own) & second.sources_of(other)
    )
    masks = {"": np.zeros_like(first.used)}
    for own, other in pairs:
        name = own if own == other else f"{own} or {other}"
        if own in first.optional or other in second.optional:
            masks[name] = (first.used & first.filled[own]) != (second.used & second.filled[other])
        else:
            masks[""] = first.used != second.used
    return masks


def shared_terms(first: Footprint, second: Footprint) -> list[Term]:
    """Where one takes a column as numbers and the other by level, only the numbers subtract."""
    return [
        min(pair, key=lambda term: sum(each.levels is not None for each in term))
        for pair in _like_terms(first, second)
    ]


def _like_terms(first: Footprint, second: Footprint) -> Iterator[tuple[Term, Term]]:
    """The terms of both that have one name or, failing that, are made from the same columns."""

    def origin(footprint: Footprint, term: Term) -> frozenset[frozenset[str]]:
        return frozenset(footprint.sources_of(variable.key) for variable in term)

    others = {origin(second, t): t for name, t in second.terms.items() if name not in first.terms}
    others = others if first.sources or second.sources else {}
    for name, term in first.terms.items():
        if other := second.terms.get(name) or others.get(origin(first, term)):
            yield term, other


def _by_filters(rows: Array, family: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """These rows by which filters they meet, such as "01" for only the second."""
    if len(rows):
        met = np.array([np.zeros(len(rows), bool), *(own[rows] for own in family.values())])
        patterns, which = np.unique(met, axis=1, return_inverse=True)
        for number, pattern in enumerate(patterns.T.astype(int).tolist()):
            yield "".join(map(str, pattern[1:])), rows[which == number]


def _causes(first: Footprint, second: Footprint, column: str, rows: Array) -> list[str]:
    pair = (first, second)
    if any(each.selected is not None and not each.selected[rows].all() for each in pair):
        return sorted(first.tested | second.tested)
    needed = {
        n: own for f in pair for n, own in f.filled.items() if n == column or n not in f.optional
    }
    return [name for name, filled in needed.items() if not filled[rows].all()]


def whole(footprints: Sequence[Footprint], pooled: bool) -> Iterator[Part]:
    """All analyses side by side, since some combination of their totals may rest on a few people.

    One analysis's level may be nearly another's, or nearly the people who meet its filter. And all,
    less those who have a, less those who have b, plus those who have both, are those with neither.
    """
    if len({each.analysis for each in footprints}) < 2:
        return
    if pooled and not any(each.secure for each in footprints):
        return
    rows = np.flatnonzero(np.any([each.used for each in footprints], axis=0))
    variables: dict[str, Variable] = {}
    members: dict[bytes, Variable] = {}
    for each in footprints:
        for name, (variable, *others) in each.terms.items():
            if not others and name not in variables:
                values = np.where(each.used, variable.values, np.nan)
                variables[name] = replace(variable, values=values)
        if each.selected is not None:
            variables[each.where] = Variable(each.where, 1.0 * each.selected)
        if not each.used[rows].all():
            members.setdefault(each.used.tobytes(), _member(each))
    terms = [(variable,) for variable in variables.values()]
    own = [(variable,) for variable in members.values()]
    yield Part(("", str(pooled)), "plan", footprints, rows, terms, pooled, members=own)


def _member(own: Footprint) -> Variable:
    return Variable(f"the rows of {own.name}", 1.0 * own.used)


def by_analyses(plan: Part, rows: Array) -> Iterator[tuple[list[str], Array]]:
    """These rows by which analyses use them."""
    for pattern, own in _by_filters(rows, {each.name: each.used for each in plan.footprints}):
        yield [f.name for f, uses in zip(plan.footprints, pattern, strict=True) if uses == "1"], own


def in_words(part: Part) -> str:
    """Where a shortfall lies, to go before it in a sentence."""
    names = [each.analysis.partition("@")[0] for each in part.footprints]
    if part.kind == "plan":
        return "between its analyses"
    if part.altered:
        return f"among the rows in which a cap or another step alters {part.altered!r}"
    if part.kind == "difference":
        causes = f" (see {listed(part.causes)})" if part.causes else ""
        if names[0] == names[1]:
            return f"among the rows of {names[0]!r} that have no weight or lack a value"
        return f"among the rows in which {names[0]!r} and {names[1]!r} differ{causes}"
    if part.kind == "filled":
        return f"among the rows of {names[0]!r} that have a value of {part.causes[0]!r}"
    return f"in {names[0]!r}"
