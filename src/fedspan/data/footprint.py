"""What an analysis would sum of a site's table, in the form in which the whole plan is screened.

A site works this out from its own cells, before the sites have agreed on their columns.
"""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from fedspan.core.errors import Refusal
from fedspan.core.scope import Scope
from fedspan.core.sitedata import SiteData, Source, take
from fedspan.core.types import Array
from fedspan.data import cells, coded
from fedspan.data.cells import Cell
from fedspan.data.columns import match_column
from fedspan.data.derive import Derived
from fedspan.data.expressions import Expression, alterations, evaluate
from fedspan.data.formula.gaps import own_values
from fedspan.data.formula.grammar import Factor
from fedspan.data.levels import find_levels, is_yes_no, merge_levels
from fedspan.data.sites import Sites, codebook_of
from fedspan.data.where import columns_of, parse_where
from fedspan.disclosure.cells import Term, Variable
from fedspan.disclosure.floors import weighted_rows
from fedspan.disclosure.footprints import Footprint
from fedspan.disclosure.gate import Policy

#: The role of the column that names each row's person. Its values never enter a sum.
_PERSON = "cluster"
#: A site with more rows than this, all of one cluster, is not taken for a site of one person.
_MOST_VISITS = 20


def footprints(
    name: str, data: SiteData, source: Source, scope: Scope, policy: Policy, rows: Array
) -> list[Footprint]:
    """The analysis's footprint on these `rows` of its columns, and a second if it has weights."""
    used, roles = np.isin(rows, data.order), _columns_by_role(data, scope, rows)
    named = set(map(cells.fold, scope.categorical))
    grouping = ("group", "y") if scope.target_kind == "category" else ("group",)
    variables = {
        role: [_variable(c, used, role in grouping or cells.fold(c.name) in named) for c in own]
        for role, own in roles.items()
    }
    features = variables.get("X", [])
    read = {variable.key: variable for own in variables.values() for variable in own}
    frame = pd.DataFrame({c.name: c.array for own in roles.values() for c in own})
    splitting = [v for role, own in variables.items() for v in own if role != "X"]
    splitting += _lacking_a_group(variables, source)
    terms: list[Term] = [] if scope.one_by_one else [(v,) for v in features]
    coefficients, modelled, computed = len(features), len(terms), list[Factor]()
    for number, formula in enumerate(scope.formulas):
        formula = formula.over([variable.name for variable in features])
        products = [*formula.terms, *([own] for own in (*formula.outcome, *formula.offsets))]
        terms += [_term(factors, frame, read) for factors in products]
        computed += [f for factors in products for f in factors if f.column is None]
        if not number and not scope.one_by_one:
            coefficients, modelled = len(formula.terms), len(terms)
    incidental = set(map(_name, terms[modelled:])) - set(map(_name, terms[:modelled]))
    baselines = _site_baselines(features, source, scope, policy)
    terms = [(v,) for v in splitting] + [t for t in terms if {v.key for v in t} != baselines]
    # A propensity weight follows from a person's columns, so a table's cell is more than a count.
    has_propensity = scope.one_by_one and bool(scope.formulas)
    terms += [(*variables.get("y", ()), own) for own in features if has_propensity]
    is_complete = isinstance(source, Sites) and source.complete and not has_propensity
    where = (source.where or "") if isinstance(source, Sites) else ""
    clauses = parse_where(where).values() if where else ()
    derived = source.derived if isinstance(source, Sites) else Derived(None)

    def sources(names: Iterable[str]) -> frozenset[str]:
        return frozenset(cells.fold(column) for name in names for column in derived.sources(name))

    forms: dict[str, set[str]] = defaultdict(set)
    carried = {key: [own.name] for key, own in read.items()}
    for form, columns in (carried | {f.label.casefold(): f.columns for f in computed}).items():
        for column in sources(columns):
            forms[column].add(form)
    altered: dict[str, dict[str, Array]] = defaultdict(dict)
    summed = derived.needed(lambda name: cells.fold(name) in read).values()
    for step, mask in _alterations(summed, computed, data, frame, rows):
        for column in sources(columns_of(step[2])):
            altered[column][repr(step)] = mask
    guarded = _must_not_name_sites(variables, scope, policy)
    footprint = Footprint(
        name,
        policy.secure,
        used,
        filled={key: ~np.isnan(variable.values) for key, variable in read.items()},
        optional=[] if is_complete else [variable.key for variable in features],
        terms={_name(term): term for term in terms},
        incidental=incidental,
        counted=_counted(roles.get("X", []), features, source) if scope.one_by_one else {},
        coefficients=coefficients if "y" in roles and not scope.one_by_one else 0,
        is_table=scope.one_by_one,
        imputes=bool(scope.formulas) and not (is_complete or scope.one_by_one),
        by_site=scope.by_site,
        baselines=baselines,
        where=where,
        tested=sources(column for own in clauses for column in columns_of(own)),
        selected=_selected(data, rows) if where else None,
        variables=read,
        forms={column: sorted(own) for column, own in forms.items()},
        altered=dict(altered),
        sole_values=_sole_values(guarded, used),
        categories={own: group for own, group in guarded.items() if own.levels is not None},
        sources={key: sources([own.name]) for key, own in read.items() if own.name in derived},
    )
    weighted = replace(footprint, weighted=True)
    if has_propensity:
        # Its weights are also summed over all rows, which leaves those that lack a value.
        whole = dict.fromkeys(footprint.filled, used)
        weighted = replace(weighted, filled=whole, terms={v.key: (v,) for v in splitting})
    if "weight" in variables:
        weights = np.where(used, cells.numbers(roles["weight"][0])[0], 0)
        return [footprint, replace(weighted, used=weighted_rows(weights))]
    return [footprint, weighted] if has_propensity else [footprint]


def people_named(data: SiteData, scope: Scope, rows: Array) -> Array | None:
    """A number for the person of each of these rows, if the analysis names people."""
    if _PERSON in data.columns:
        ids = take(data.columns[_PERSON], rows)
    elif scope.identifiers:
        ids = take(data.columns["X"], rows).iloc[:, 0]
    else:
        return None
    codes, names = cells.site_labels(ids)
    own = np.unique(codes[np.isin(rows, data.order)])
    if len(own) == 1 and (len(data.order) > _MOST_VISITS or names == list(data.names)):
        return None  # The cluster is the site.
    return np.where(codes < 0, len(names) + np.arange(len(rows)), codes)


def _lacking_a_group(variables: Mapping[str, Sequence[Variable]], source: Source) -> list[Variable]:
    """The rows that lack an optional role are a group too: the whole's sums less the others'."""
    if not isinstance(source, Sites):
        return []
    needed = {own.key for own in variables.get("X", ()) if source.complete}
    optional = (own for role in source.optional_roles for own in variables.get(role, ()))
    return [
        Variable(f"is.na({own.name})", 1.0 * np.isnan(own.values), ("0", "1"))
        for own in optional
        if own.key not in needed
    ]


def _name(term: Term) -> str:
    return ":".join(variable.key for variable in term)


def _alterations(
    derived: Iterable[Expression],
    computed: Iterable[Factor],
    data: SiteData,
    frame: pd.DataFrame,
    rows: Array,
) -> Iterator[tuple[Expression, Array]]:
    """Each of the `alterations` in these variables and factors, with a mask of its rows."""
    for step in (step for expression in derived for step in alterations(expression)):
        yield step, data.altered[step][rows]
    for step in (step for factor in computed for step in alterations(factor.expression)):
        yield step, evaluate(step, partial(own_values, frame)) == 1


def _must_not_name_sites(
    variables: Mapping[str, Sequence[Variable]], scope: Scope, policy: Policy
) -> dict[Variable, str]:
    """Those groups and terms, each with the entry of `per_site` that would let it."""
    found = dict.fromkeys(variables.get("group", ()), "summaries")
    if scope.one_by_one:
        found |= dict.fromkeys(variables.get("y", ()), "summaries")
    elif scope.formulas:
        found |= dict.fromkeys(variables.get("X", ()), "effects")
    return {variable: group for variable, group in found.items() if group in policy.withheld}


def _sole_values(variables: Iterable[Variable], used: Array) -> dict[str, str | None]:
    """By each of these that has any value, that value if it is the only one."""
    found, rows = dict[str, str | None](), np.flatnonzero(used)
    for variable in (own for own in variables if not np.isnan(own.values[rows]).all()):
        labels = [label for label, _ in variable.split(rows)]
        is_sole = len(labels) == 1 and variable.is_discrete(rows)
        found[variable.key] = labels[0] if is_sole else None
    return found


def _site_baselines(
    features: Sequence[Variable], source: Source, scope: Scope, policy: Policy
) -> frozenset[str]:
    """The site's column, if a regression gives each site a baseline in its place, or is refused.

    That another column names the sites shows only later, in the sites' pooled levels.
    """
    if "effects" not in policy.withheld or scope.one_by_one or not scope.formulas:
        return frozenset()
    site = source.site if isinstance(source, Sites) else None
    return frozenset(v.key for v in features if v.levels and site and match_column([v.name], site))


def _columns_by_role(data: SiteData, scope: Scope, rows: Array) -> dict[str, list[pd.Series]]:
    """Every column that enters sums."""
    return {
        role: [c.rename(str(n)) for n, c in pd.DataFrame(take(held, rows)).items()]
        for role, held in data.columns.items()
        if isinstance(held, pd.DataFrame | pd.Series)
        if role != _PERSON and not (role == "X" and scope.identifiers)
    }


def _selected(data: SiteData, rows: Array) -> Array:
    return np.ones(len(rows), bool) if data.unselected is None else ~data.unselected[rows]


def _variable(column: pd.Series, used: Array, is_named: bool) -> Variable:
    values, kinds = cells.read(column)
    if (kinds[used] == Cell.MISSING).all():
        used = np.ones_like(used)  # so that it has the kind that other analyses give it
    words, present = (np.count_nonzero(kinds[used] >= kind) for kind in (Cell.YES_NO, Cell.NUMBER))
    is_category = is_named or cells.is_declared(column) or coded.is_fully_labelled(column)
    # A stray word among numbers is an error, which the agreement on columns reports by its row.
    if not is_category and 2 * words <= present:
        is_text = np.isnan(values) & (kinds != Cell.MISSING)
        return Variable(column.name, np.where(is_text, 0, values) if is_text.any() else values)
    codes, labels = cells.labels(column)
    sizes = np.bincount(codes[used & (codes >= 0)], minlength=len(labels))
    if present >= 20 and np.count_nonzero(sizes) > 0.9 * present:
        raise Refusal(
            f"it refuses to answer because column {column.name!r} has a different value in nearly "
            "every row, like an id or a name: leave the column out"
        )
    # The spellings of a level are joined as they will be among all the sites.
    with warnings.catch_warnings(action="ignore"):
        tally = dict(zip(labels, sizes.tolist(), strict=True))
        levels = list(merge_levels(column.name, tally, as_written=is_category))
    places = np.array([*find_levels(levels, labels), -1])[codes]
    return Variable(column.name, np.where(places < 0, np.nan, places), _spelled(levels))


def _spelled(levels: Sequence[str]) -> list[str]:
    """The levels as other sites would name them too, whatever their case or their words for yes."""
    # F alone may be female.
    if is_yes_no(levels) and list(map(cells.fold, levels)) != ["f"]:
        return [str(int(bool(cells.truth(level)))) for level in levels]
    folded = list(map(cells.fold, levels))
    return [
        own if folded.count(own) == 1 else level for own, level in zip(folded, levels, strict=True)
    ]


def _term(factors: Collection[Factor], frame: pd.DataFrame, read: dict[str, Variable]) -> Term:
    """The variables of a formula's term. A spline or a polynomial stands as its argument."""

    def variables() -> Iterator[Variable]:
        for factor in factors:
            if factor.column is not None and factor.column.casefold() in read:
                yield read[factor.column.casefold()]
                continue
            values = evaluate(factor.expression, partial(own_values, frame))
            levels = ("0", "1") if factor.is_condition else None
            yield Variable(factor.label, np.broadcast_to(values, len(frame)), levels)

    return tuple(sorted(variables(), key=lambda each: (each.levels is None, each.key)))


def _counted(
    columns: Sequence[pd.Series], variables: Sequence[Variable], source: Source
) -> dict[Variable, list[str]]:
    """A table's categories, each with the levels that someone may have typed for one person."""
    codebook, counted = codebook_of(source), {}
    for column, variable in zip(columns, variables, strict=True):
        if variable.levels is not None:
            field = codebook.field_of(column.name) if codebook else None
            declared = set(map(cells.fold, field.codes if field else ()))
            words = [level for level in variable.levels if cells.meaning(level)[1] != Cell.NUMBER]
            is_listed = cells.is_coded(column)
            counted[variable] = [] if is_listed else [w for w in words if w not in declared]
    return counted
