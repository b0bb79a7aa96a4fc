"""The differences between sites that are more likely faults in their files than in their people.

Sites are expected to differ by a standard deviation or two, so each rule asks for far more.
"""

import difflib
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, permutations
from statistics import NormalDist

import numpy as np

from fedspan.core.errors import listed
from fedspan.data import cells
from fedspan.data.checks.profiles import GAP_CODES, MIN_VALUES, Profile, are_two_codes
from fedspan.data.checks.screening import (
    MAX_COMPARED_LEVELS,
    MAX_CONSTANT_SITES,
    MAX_SUSPECTS,
    MIN_ROWS,
)
from fedspan.data.schema import Column

#: Stands for all the sites that sent no profile. No site has this name.
OTHERS = ""
#: An outcome with more values is no status, and a site may well lack some of its classes.
MAX_STATUSES = 4
DECLARE_GAP = "it seems to mark a missing value, so empty those cells or declare it in a codebook"
CODE_ALIKE = "it seems to be coded otherwise, so code it alike, or map it in a codebook"
SPELL_ALIKE = "spell them alike, or map them in a codebook"


@dataclass(frozen=True)
class Finding:
    column: str
    #: "unit", "coding", "two codings", "spelling", "gap code", "empty" or "constant".
    cause: str
    #: The sites that seem at fault. Empty where only totals are known.
    sites: Sequence[str]
    text: str
    #: The number that seems to mark a gap.
    code: str | None = None
    #: By a level, the other that is beyond real doubt the same one, spelled otherwise.
    same: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """Compares the sites' profiles of one column with each other and with the pooled column.

    Args:
        rows: The rows of all sites.
        size: How many sites are large enough to be judged.
        names: All the sites, if the comparison may blame some that sent no profile.
        is_outcome: Whether the column is the outcome, whose codes are compared more closely.
    """

    column: Column
    rows: int
    size: int
    sent: Mapping[str, Profile]
    names: Sequence[str] = ()
    is_outcome: bool = False

    def findings(self) -> Iterator[Finding]:
        """Codes for gaps, empty sites, and the likeliest one of the other faults."""
        yield from self._gap_codes()
        yield from self._empty()
        rules = [self._coding, self._unit]
        if self.column.levels:
            rules = [self._shifted_codes, self._spelling, self._lacking_status]
        for rule in [*rules, self._constant]:
            if (found := next(rule(), None)) is not None:
                yield found
                return

    @cached_property
    def profiles(self) -> dict[str, Profile]:
        """By site, with levels spelled as the schema has them, and then `OTHERS`."""
        column = self.column
        sent = {site: self._respelled(profile) for site, profile in sorted(self.sent.items())}
        counts = dict(zip(column.levels, column.counts, strict=True))
        total = Profile(self.rows, self.rows - column.missing, column.mean, column.scale, counts)
        rest = total.without(sent.values())
        if rest.sd and are_two_codes(np.array(rest.mean), np.array(rest.sd**2)):
            low, high = math.floor(rest.mean), round(rest.mean % 1 * rest.values)
            rest = replace(rest, levels={str(low): rest.values - high, str(low + 1): high})
        return sent | {OTHERS: rest}

    @cached_property
    def _varied(self) -> dict[str, Profile]:
        """The profiles with enough values, which are neither all alike nor all gaps."""
        varied = {site: p for site, p in self.profiles.items() if p.sd or len(p.levels) > 1}
        return {site: p for site, p in varied.items() if p.values >= MIN_VALUES}

    def _respelled(self, profile: Profile) -> Profile:
        if not self.column.levels:
            return profile
        found = self.column.find(list(profile.levels))
        rows, size = list(profile.levels.values()), len(self.column.levels)
        counts = np.bincount(np.add(found, 1).astype(int), rows, size + 1)[1:]
        levels = {name: int(n) for name, n in zip(self.column.levels, counts, strict=True) if n}
        return replace(profile, levels=levels)

    def _gap_codes(self) -> Iterator[Finding]:
        holders: dict[str, dict[str, int]] = {}
        for site, profile in self.profiles.items():
            for code, rows in (profile.codes or self._only_gaps.get(site, {})).items():
                holders.setdefault(code, {})[site] = rows
        for code, sites in holders.items():
            each = f" ({', '.join(map(str, sites.values()))})" if 1 < len(sites) <= 8 else ""
            text = f"holds {code} in {rows_text(sum(sites.values()))} at {at_sites(sites)}{each}"
            text += f", far from its other values: {DECLARE_GAP}"
            yield replace(self._found("gap code", sites, text), code=code)

    @cached_property
    def _only_gaps(self) -> dict[str, dict[str, int]]:
        """The sites that hold nothing but a code, far from the other sites' values."""
        usual = Profile.joined(self._varied.values())
        if not usual.sd or len(self._constants) > max(MAX_CONSTANT_SITES, self.size // 2):
            return {}
        return {
            site: {cells.label(profile.mean): profile.values}
            for site, profile in self._constants.items()
            if profile.mean in GAP_CODES and abs(profile.mean - usual.mean) > max(2, 3 * usual.sd)
        }

    @cached_property
    def _constants(self) -> dict[str, Profile]:
        judged = {s: p for s, p in self.profiles.items() if s and p.values >= MIN_ROWS}
        return {site: profile for site, profile in judged.items() if site not in self._varied}

    def _empty(self) -> Iterator[Finding]:
        empty = {site: p for site, p in self.profiles.items() if site and not p.values}
        rows = sum(profile.rows for profile in empty.values())
        filled = (self.rows - self.column.missing) / max(1, self.rows - rows)
        if sites := [s for s, p in empty.items() if (1 - filled) ** p.rows * self.size < 1e-3]:
            text = f"is empty at {at_sites(sites)}, and {filled:.0%} filled elsewhere"
            yield self._found("empty", sites, f"{text}: was it left out of the export?")

    def _constant(self) -> Iterator[Finding]:
        most = max(1, min(MAX_CONSTANT_SITES, self.size // 2))
        constants = {s: p for s, p in self._constants.items() if s not in self._only_gaps}
        others = Profile.joined([p for s, p in self.profiles.items() if s not in self._constants])
        if len(self._constants) > most or not self._varied:
            return
        odd = {}
        for site, own in constants.items():
            value = next(iter(own.levels), cells.label(own.mean))
            if self.column.levels:
                unlike = 1 - others.levels.get(value, 0) / others.values
            else:
                # Cantelli's bound on the share of the others' values that differ from it.
                squared = (own.mean - others.mean) ** 2
                unlike = squared / (squared + others.sd**2) if own.levels else 1.0
            # The share that would still differ at a site whose people are quite unlike.
            normal = NormalDist()
            chance = normal.cdf(normal.inv_cdf(min(max(unlike, 1e-9), 0.95)) - 1.5)
            if (1 - chance) ** own.values * self.size < 0.01:
                odd[site] = value
        if odd:
            values = listed(list(dict.fromkeys(odd.values())))
            text = f"is always {values} at {at_sites(odd)}, and varies elsewhere"
            yield self._found("constant", odd, f"{text}: is it a default that nobody filled in?")

    def _unit(self) -> Iterator[Finding]:
        varied = {site: profile for site, profile in self._varied.items() if not profile.sparse}
        if len(varied) < 2 or self.column.dates:
            return
        means = {site: profile.mean for site, profile in varied.items()}
        remedy = "convert it, or map its unit in a codebook"
        if min(means.values()) > 0 and (
            split := _split({s: math.log(m) for s, m in means.items()})
        ):
            sites, odd, usual = self._sides(*split)
            factor = max(odd.mean / usual.mean, usual.mean / odd.mean)
            widening = (odd.sd / usual.sd) ** (1 if odd.mean > usual.mean else -1)
            spread = math.sqrt(sum(math.log1p((p.sd / p.mean) ** 2) for p in (odd, usual)) / 2)
            margin = 2.5 + 4 / math.sqrt(min(odd.values, usual.values))
            apart = math.log(factor) > max(0.4, margin * spread)
            if apart and 0.8 * math.sqrt(factor) < widening < 4 * factor:
                way = "larger" if odd.mean > usual.mean else "smaller"
                yield self._found(
                    "unit",
                    sites,
                    f"is {_figure(factor)} times {way} at {at_sites(sites)} than elsewhere (mean "
                    f"{_figure(odd.mean)} against {_figure(usual.mean)}): it seems to be in "
                    f"another unit, so {remedy}",
                )
        if split := _split(means):
            sites, odd, usual = self._sides(*split)
            if abs(odd.mean - usual.mean) > 8 * max(odd.sd, usual.sd):
                yield self._found(
                    "unit",
                    sites,
                    f"has a mean of {_figure(odd.mean)} at {at_sites(sites)}, far from the "
                    f"{_figure(usual.mean)} elsewhere: if it is on another scale, {remedy}",
                )
        spreads = {site: math.log(p.sd) for site, p in varied.items() if p.values >= MIN_ROWS}
        if split := _split(spreads):
            sites, odd, usual = self._sides(*split)
            if (factor := max(odd.sd / usual.sd, usual.sd / odd.sd)) > 20:
                way = "more" if odd.sd > usual.sd else "less"
                yield self._found(
                    "unit",
                    sites,
                    f"varies {_figure(factor)} times {way} at {at_sites(sites)} than elsewhere (SD "
                    f"{_figure(odd.sd)} against {_figure(usual.sd)}): look for a stray value or, "
                    f"if it is in another unit, {remedy}",
                )

    def _shifted_codes(self) -> Iterator[Finding]:
        """A category whose levels are numbers, of which no site has all, as 0 and 1 beside 1 and 2.

        Sites that lack several levels hold different classes, and not different codes.
        """
        levels = self.column.levels
        if all(re.fullmatch(r"0|-?[1-9]\d?", level) for level in levels) and any(
            len(profile.levels) == len(levels) - 1 for profile in self._varied.values()
        ):
            yield from self._coding()

    def _lacking_status(self) -> Iterator[Finding]:
        """Sites that never hold a value of the outcome which is common at the other sites."""
        if not (self.is_outcome and 2 < len(self.column.levels) <= MAX_STATUSES):
            return
        for level, rows in zip(self.column.levels, self.column.counts, strict=True):
            if rows < MIN_VALUES:  # too rare to be missed anywhere
                continue
            lacking = {s: p for s, p in self._varied.items() if s and level not in p.levels}
            others = self._joined([site for site in self.profiles if site not in lacking])
            share = rows / max(1, others.values)
            # It would still be seen at a site where it is half as common.
            sites = [
                s for s, p in lacking.items() if (1 - share / 2) ** p.values * self.size < 0.01
            ]
            if sites:
                text = f"holds {_codes(self._joined(sites))} at {at_sites(sites)}, but also "
                yield self._found("coding", sites, f"{text}{level} elsewhere: {CODE_ALIKE}")

    def _coding(self) -> Iterator[Finding]:
        ranges: dict[tuple[int, int], list[str]] = {}
        for site, profile in self._varied.items():
            if codes := list(map(int, profile.levels)):
                ranges.setdefault((min(codes), max(codes)), []).append(site)
        joined = {ends: self._joined(sites) for ends, sites in ranges.items()}
        pairs = all(len(profile.levels) == 2 for profile in self._varied.values())
        for first, second in combinations(sorted(ranges), 2):
            spanned = any(
                low <= first[0] and max(first[1], second[1]) <= high for low, high in ranges
            )
            one, other = joined[first], joined[second]
            # Chance, or sicker patients, may leave a site without the codes at one end.
            ends = [(one.levels[str(first[0])], one), (other.levels[str(second[1])], other)]
            filled = all(rows >= (5 if pairs else max(10, 0.1 * p.values)) for rows, p in ends)
            alike = (
                len(one.levels) == len(other.levels) and one.levels.keys() != other.levels.keys()
            )
            if filled and alike and (pairs or not spanned):
                sites, odd, usual = self._sides(ranges[first], ranges[second])
                text = f"holds {_codes(odd)} at {at_sites(sites)}, but {_codes(usual)} elsewhere"
                yield self._found("coding", sites, f"{text}: {CODE_ALIKE}")
        for (low, high), sites in ranges.items():
            # A category's profile has no mean.
            if self.column.levels or (low, high) not in ((0, 1), (1, 2)):
                continue
            own, others = joined[low, high], self._joined(sorted(self._varied.keys() - sites))
            telling = min(own.levels.values()) >= max(50, own.values / 4)
            if telling and others.values and OTHERS not in sites and not low <= others.mean <= high:
                text = f"holds only {_codes(own)} at {at_sites(sites)}, but has a mean of "
                yield self._found(
                    "coding", sites, f"{text}{_figure(others.mean)} elsewhere: {CODE_ALIKE}"
                )

    def _spelling(self) -> Iterator[Finding]:
        if len(self.column.levels) > MAX_COMPARED_LEVELS:
            return
        judged = {site: p for site, p in self.profiles.items() if p.values >= MIN_VALUES}
        if len(self.sent) > 1:
            # Some holders of each level sent a profile, and the others may mix all spellings.
            judged.pop(OTHERS, None)
        groups: list[tuple[list[str], set[str]]] = []
        for site, profile in judged.items():
            met = [group for group in groups if group[1] & profile.levels.keys()]
            groups = [group for group in groups if group not in met]
            sites = [name for group in met for name in group[0]]
            groups.append(([*sites, site], set(profile.levels).union(*(g[1] for g in met))))
        varied = [sites for sites, _ in groups if any(site in self._varied for site in sites)]
        # Where each of many sites has its own levels, they are its wards or its districts.
        if len(varied) == 2 or 2 < len(varied) < min(len(judged), 5):
            *rest, most = sorted(varied, key=lambda sites: self._joined(sites).values)
            sites, odd, usual = self._sides([site for group in rest for site in group], most)
            text = f"has {listed(list(odd.levels))} at {at_sites(sites)}, but "
            text += f"{listed(list(usual.levels))} elsewhere: if they mean the same, {SPELL_ALIKE}"
            yield self._found("spelling", sites, text)
        for short, long in alike_levels(self.column.levels):
            holders = [
                [s for s, p in judged.items() if level in p.levels] for level in (short, long)
            ]
            for mine, theirs in permutations((0, 1)):
                own, others = self._joined(holders[mine]), self._joined(holders[theirs])
                here, there = (short, long)[mine], (short, long)[theirs]
                apart = not set(holders[0]) & set(holders[1]) - {OTHERS}
                if not (apart and own.values and others.values):
                    continue
                expected = own.values * others.levels[there] / others.values
                fewer = OTHERS in holders[theirs] or own.values <= others.values
                if fewer and expected >= 10 and (sites := [site for site in holders[mine] if site]):
                    text = f"has {here!r} at {at_sites(sites)}, but {there!r} elsewhere"
                    yield self._found("spelling", sites, f"{text}: if they are one, {SPELL_ALIKE}")

    def _sides(self, one: list[str], other: list[str]) -> tuple[list[str], Profile, Profile]:
        """The named sites of the side with fewer values, their profile, and the other side's."""
        odd, usual = sorted((one, other), key=lambda sites: self._joined(sites).values)
        if OTHERS in odd and not self.names:
            odd, usual = usual, odd
        unsent = [name for name in self.names if name not in self.sent] if OTHERS in odd else []
        return sorted({*odd, *unsent} - {OTHERS}), self._joined(odd), self._joined(usual)

    def _joined(self, sites: Sequence[str]) -> Profile:
        return Profile.joined([self.profiles[site] for site in sites])

    def _found(self, cause: str, sites: Collection[str], text: str) -> Finding:
        return Finding(self.column.name, cause, list(sites), f"column {self.column.name!r} {text}")


def alike_levels(levels: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pairs of which the first may be the second shortened or misspelled, as "M" is "male"."""
    for short, long in combinations(sorted(levels, key=len), 2):
        first, second = (re.sub(r"[\W_]", "", cells.fold(level)) for level in (short, long))
        # What follows "stage" or "type" is what tells its levels apart.
        marks = [
            re.findall(r"\d+|[<>+]|-$|(?<=\s)(?:\w|[IVX]+)\b", level) for level in (short, long)
        ]
        if not first or marks[0] != marks[1] or len(second) < 3 or set(second) <= set("ivx"):
            continue
        close = first[0] == second[0] and difflib.SequenceMatcher(a=first, b=second).ratio() > 0.8
        if close or second.startswith(first):
            yield short, long


def rows_text(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"


def _split(values: Mapping[str, float]) -> tuple[list[str], list[str]] | None:
    """The sites on either side of the widest gap, if it is twice as wide as either side."""
    if len(values) < 2:
        return None
    sites = sorted(values, key=values.__getitem__)
    ordered = np.array([values[site] for site in sites])
    cut = int(np.diff(ordered).argmax()) + 1
    widest = max(np.ptp(ordered[:cut]), np.ptp(ordered[cut:]))
    return (sites[:cut], sites[cut:]) if ordered[cut] - ordered[cut - 1] > 2 * widest else None


def at_sites(sites: Collection[str]) -> str:
    more = ", and perhaps at others" if len(sites) >= MAX_SUSPECTS else ""
    return f"{'sites' if len(sites) > 1 else 'site'} {listed(list(sites))}{more}"


def _codes(profile: Profile) -> str:
    *first, last = cells.sort_labels(list(profile.levels))
    return f"{', '.join(first)} and {last}"


def _figure(number: float) -> str:
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if 100 <= abs(rounded) < 1e12 else f"{rounded:.3g}"
