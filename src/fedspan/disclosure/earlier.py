"""The sets of people that an earlier run's totals, less a new analysis's, are sums over."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedspan.core.types import Array
from fedspan.disclosure.cells import Term, Variable
from fedspan.disclosure.footprints import Footprint, Part, differences, shared_terms
from fedspan.disclosure.matching import as_numbers


@dataclass(frozen=True, eq=False)
class EarlierRun:
    """What a site answered in one run. Its arrays are over today's rows, and those now gone."""

    #: The same at every site.
    name: str
    #: Each has the rows that were really used, with the values that they had then.
    footprints: Sequence[Footprint]
    #: By column, the rows whose value has changed since.
    changed: Mapping[str, Array] = field(default_factory=dict)
    #: If a site has left since: the last table of pooled counts, and the keys of this site's
    #: entries in it that say where it relied on the others.
    pooled: Mapping[int, int] = field(default_factory=dict)
    relied: Sequence[int] = ()
    #: By footprint and column, the rows that a correction has changed, in an analysis that is no
    #: longer in the plan. The plan may now have that column in other units, or by another name.
    corrected: Mapping[tuple[str, str], Array] = field(default_factory=dict)

    @cached_property
    def renamed(self) -> list[Footprint]:
        """Its footprints, under names that no other run's have."""
        return [replace(f, analysis=earlier_name(f.analysis, self.name)) for f in self.footprints]


def earlier_name(analysis: str, run: str) -> str:
    """Messages leave out the part from "@" on."""
    return f"earlier {analysis}@{run}"


@dataclass(frozen=True, eq=False)
class Couple:
    """An earlier analysis and a new one."""

    old: Footprint
    new: Footprint
    changed: Mapping[str, Array]
    #: Whether other sites' people can hide this site's in their difference.
    pooled: bool
    #: By the earlier one's columns, as in `EarlierRun`.
    corrected: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def columns(self) -> list[str]:
        return sorted(self.old.filled.keys() & self.new.filled.keys())

    def moved(self, column: str, left_out: Array) -> Array:
        """How each row enters the old sum of a column less the new: 1, -1, 2 if changed, or 0."""
        return self._moved(column, column, self.changed.get(column, 0), left_out)

    def _moved(self, then: str, now: str, changed: Array | int, left_out: Array) -> Array:
        before = self.old.used & self.old.filled[then]
        after = self.new.used & ~left_out & self.new.filled[now]
        return np.where(before & after, 2 * changed, 1 * before - after)

    def _changes(self) -> Iterator[tuple[str, str, Array, str]]:
        """Each old column and new one that carry the same values, but in some rows."""
        for column in (column for column in self.columns if column in self.changed):
            yield column, column, self.changed[column], "changed"
        for then, rows in self.corrected.items():
            for now in sorted(self.new.filled):
                is_related = self.old.sources_of(then) & self.new.sources_of(now)
                is_known = then == now and np.array_equal(rows, self.changed.get(now, ()))
                if is_related and not is_known:
                    yield then, now, rows, f"corrected in {then}"

    def parts(self, left_out: Array, family: Mapping[str, Array]) -> Iterator[Part]:
        """The rows in which they differ, once these rows are left out of the new one."""
        old, now = self.old, replace(self.new, used=self.new.used & ~left_out)
        is_deliberate = (old.where, old.imputes) != (now.where, now.imputes)
        for part in differences(old, now, family):
            # People can be left out of the new analysis, but not put in.
            narrower = old if part.narrower is old and is_deliberate else None
            yield from self.valued(replace(part, narrower=narrower))
        for then, column, changed, how in self._changes():
            if (moved := self._moved(then, column, changed, left_out)).any():
                # Those whom a filter sets apart may be summed in a third analysis.
                filters = [each.selected for each in (old, now) if each.selected is not None]
                rows = np.flatnonzero(np.all([moved != 0, *filters], axis=0) | (moved == 2))
                name = (old.name, now.name, column, how)
                yield from self.valued(Part(name, "difference", [], rows, [], True, [column]))

    def valued(self, part: Part, within: "Couple | None" = None) -> Iterator[Part]:
        """The part split by its people's old values and, if any has changed, by their new ones."""
        others = [] if within is None else [within.old, within.new]
        for age, terms in enumerate(self._terms):
            yield replace(
                part,
                name=(*part.name, str(age)),
                footprints=[self.old, self.new, *others],
                terms=[t for t in terms if within is None or _keys(t) in within._term_keys],
                pooled=part.pooled and self.pooled and (within is None or within.pooled),
            )

    @cached_property
    def _terms(self) -> list[list[Term]]:
        """The shared terms. A row that only one analysis uses has the value that it has there."""
        old, new, terms = self.old, self.new, shared_terms(self.old, self.new)
        before, after = (
            {v.key: v for term in each.terms.values() for v in term} for each in (old, new)
        )

        def valued(is_new: Array) -> list[Term]:
            shared = before.keys() & after.keys()
            mixed = {key: _mixed(before[key], after[key], is_new) for key in shared}
            return [tuple(mixed.get(v.key, v) for v in term) for term in terms]

        is_changed = any(column in self.changed for column in self.columns)
        return [valued(~old.used), *([valued(new.used)] if is_changed else [])]

    @cached_property
    def _term_keys(self) -> set[tuple[str, ...]]:
        return set(map(_keys, self._terms[0]))


def couples(run: EarlierRun, new: Footprint, can_pool: bool) -> list[Couple]:
    """A new analysis with each of a run's, the one that is most like it first."""

    def likeness(old: Footprint) -> tuple[bool, bool, int]:
        columns = len(old.filled.keys() ^ new.filled.keys())
        return old.where == new.where, old.weighted == new.weighted, -columns

    found = []
    for then, old in zip(run.footprints, run.renamed, strict=True):
        pooled = can_pool and any(each.secure and not each.by_site for each in (old, new))
        corrected = {column: rows for (f, column), rows in run.corrected.items() if f == then.name}
        found.append(Couple(old, new, run.changed, pooled, corrected))
    return sorted(found, key=lambda couple: likeness(couple.old), reverse=True)


def with_absence(new: Footprint) -> Couple:
    """For a site that joined late, whose own sums are the new totals less the earlier ones."""
    old = replace(new, analysis=earlier_name(new.analysis, ""), used=np.zeros_like(new.used))
    return Couple(old, new, {}, pooled=False)


def second_differences(first: Couple, second: Couple, left_out: Array) -> Iterator[Part]:
    """The rows that have left or changed for one couple, but not for the other.

    A table and a model that are both redone differ from their earlier totals in the same people,
    except for those whom the model never had.
    """
    seen = set()
    for column in (column for column in first.columns if column in second.columns):
        rows = np.flatnonzero(first.moved(column, left_out) != second.moved(column, left_out))
        if len(rows) and rows.tobytes() not in seen:
            seen.add(rows.tobytes())
            name = (*(f.name for each in (first, second) for f in (each.old, each.new)), column)
            yield from first.valued(Part(name, "difference", [], rows, [], True), second)


def _keys(term: Term) -> tuple[str, ...]:
    return tuple(variable.key for variable in term)


def _mixed(old: Variable, new: Variable, is_new: Array) -> Variable:
    if old.levels is None or new.levels is None:
        return Variable(new.name, np.where(is_new, as_numbers(new), as_numbers(old)))
    levels = list(dict.fromkeys([*new.levels, *old.levels]))
    codes = np.array([*map(levels.index, old.levels), np.nan])
    recoded = codes[np.nan_to_num(old.values, nan=-1).astype(int)]
    return Variable(new.name, np.where(is_new, new.values, recoded), levels)
