"""The estimates of one or more regressions, as a paper prints them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from fedspan.core.errors import SettingError, listed
from fedspan.core.runfolder import RunRecord
from fedspan.regression.blocks import estimate_cells, exact_table, forest
from fedspan.regression.fit import Fit
from fedspan.regression.tables import rounded_p
from fedspan.report.blocks import INDENT, Plot, Table, gathered
from fedspan.report.methods import joined
from fedspan.report.titles import Titles

#: The most models whose columns fit across a page.
MAX_ABREAST = 3
_CURVES = {"ns": "spline", "bs": "spline", "poly": "polynomial"}

#: A table's lines by their term and label, each with its estimate and p-value as text.
Lines = dict[tuple[str, str], tuple[str, str]]


@dataclass(frozen=True)
class Estimates:
    """One model's estimates for the `chosen` terms, or for all."""

    record: RunRecord
    fit: Fit
    chosen: Sequence[str] = ()

    @cached_property
    def titles(self) -> Titles:
        return Titles.of(self.record)

    @property
    def subject(self) -> str:
        """What is estimated, such as "Odds ratios for death"."""
        measure, outcome = self.fit.measure.capitalize(), self.fit.titled_outcome(self.titles)
        return f"{measure}s {'in' if measure.endswith('ifference') else 'for'} {outcome}"

    @cached_property
    def terms(self) -> list[str]:
        own = self.fit.encoder.terms
        return [term for term in self.chosen or own if term in own]

    def lines(self) -> Lines:
        fit, table, found = self.fit, self.fit.table(), {}
        cells = dict(zip(table.index, estimate_cells(table), strict=True))
        cells |= dict.fromkeys([*fit.unbounded, *fit.collinear], ("not estimable", ""))
        cells |= dict.fromkeys(fit.withheld, ("withheld", ""))
        zeros = set(table.index[table["coef"] == 0])  # a lasso's, which may be thousands
        joint = fit.joint_tests()["p_value"].map(rounded_p)
        for predictor, _ in fit.layout.with_terms:
            prefix = f"{predictor.name}:" if predictor.name else ""
            for term in self.terms:
                own = {
                    name: cells[prefix + name] for name in self._names(term) if name not in zeros
                }
                test = joint.get(term, "") if len(fit.layout.with_terms) == 1 else ""
                for label, cell in self._of_term(term, own, test) if own else ():
                    lead = f"{prefix} " if prefix and not label.startswith(INDENT) else ""
                    found[prefix + term, lead + label] = cell
        # Intercepts and thresholds are no findings, but a coefficient's change with time is.
        others = table[~fit.layout.slopes]
        shown = {name for term in self.terms for name in self._names(term)}
        if fit.encoder.terms:
            others = others[[name.rpartition(":")[0] in shown for name in others.index]]
        return found | {(name, self.titles.name(name)): cells[name] for name in others.index}

    def counts(self) -> dict[str, str]:
        """The people and events, as the fit holds them: in a study, after the gate for readers."""
        fit, units = self.fit, self.fit.units
        found = {"People": f"{fit.people:,}"} if fit.people else {}
        found[units.capitalize()] = f"{fit.n_obs:,}"
        if (events := getattr(fit, "n_events", None)) is not None:
            found["Events"] = f"{events:,}"
        if effect := fit.effect:
            parts = [effect[name] for name in ("events", "people") if name in effect]
            what = f"Events / {units}" if "events" in effect else units.capitalize()
            for arm, *own in zip(effect["arms"], *parts, strict=True):
                label = self.titles.group(effect["treatment"], arm)
                found[f"{what}: {label}"] = " / ".join(f"{count:,}" for count in own)
        return found

    def notes(self) -> list[str]:
        others = [t for t in self.fit.encoder.terms if self.chosen and t not in self.chosen]
        found = [f"Adjusted for {joined(list(map(self._title, others)))}."] if others else []
        if not self.record.training["converged"]:
            found.append("The fit did not converge.")
        return found + self.fit.footnotes(self.titles)

    def plotted(self) -> pd.DataFrame:
        """The coefficients that mean something alone, under their titles."""
        names = {n for t in self.terms if t not in self._curves for n in self._names(t)}
        is_shown = self.fit.layout.spread(
            [f.name in names for f in self.fit.encoder.features], False
        )
        return self.fit.table()[is_shown].rename(self.titles.label)

    def _of_term(
        self, term: str, cells: Mapping[str, tuple[str, str]], joint: str
    ) -> Iterator[tuple[str, tuple[str, str]]]:
        levels = {n.removeprefix(f"{term}="): cell for n, cell in cells.items()}
        if term in self._curves:
            yield self._title(term), ("", joint)
        elif term in self.fit.schema.by_name and term not in cells:
            yield self.titles.label(term), ("", joint)
            reference = self.fit.encoder.references.get(term)
            if reference is not None and reference not in levels:
                yield INDENT + reference, ("Reference", "")
            yield from ((INDENT + level, cell) for level, cell in levels.items())
        elif term.startswith("I(") and list(levels) == ["TRUE"]:
            yield term[2:-1], levels["TRUE"]
        else:
            yield from ((self.titles.label(name), cell) for name, cell in cells.items())

    def _names(self, term: str) -> list[str]:
        encoder = self.fit.encoder
        return [encoder.features[place].name for place in encoder.terms[term]]

    def _title(self, term: str) -> str:
        return self._curves.get(term) or self.titles.name(term)

    @cached_property
    def _curves(self) -> dict[str, str]:
        """The titles of the terms that are curves. Their coefficients say nothing to a reader."""
        return {
            factor.label: f"{self.titles.name(factor.column)} ({_CURVES[factor.kind]})"
            for factor in self.fit.encoder.formula.factors
            if factor.kind in _CURVES and factor.width > 1 and factor.column
        }


def with_terms(models: Mapping[str, Estimates], wanted: Sequence[str]) -> dict[str, Estimates]:
    """The models, cut to the wanted terms. A column's name also stands for a curve of it."""
    known = {term: term for own in models.values() for term in own.fit.encoder.terms}
    for own in models.values():
        bent = (f for f in own.fit.encoder.formula.factors if f.label in own._curves)
        known |= {factor.label: str(factor.column) for factor in bent}
    chosen = []
    for name in wanted:
        if not (found := [term for term, column in known.items() if name in (term, column)]):
            raise SettingError(f"no model has the term {name!r}: choose from {listed(list(known))}")
        chosen += found
    return {name: replace(own, chosen=chosen) for name, own in models.items()}


def estimates_table(models: Mapping[str, Estimates]) -> Table:
    """A few models of one outcome stand side by side, and any others below each other."""
    (first, *others), exact = models.values(), _exact(models)
    footer = len({what for own in models.values() for what in own.counts()})
    if not others:
        heads = ["Term", f"{first.fit.measure.capitalize()} (95% CI)", "p"]
        rows = _rows([first])
    elif len(models) <= MAX_ABREAST and len({m.fit.target.name for m in models.values()}) == 1:
        heads = ["Term"]
        for name, own in models.items():
            heads += [f"{name}: {own.fit.measure} (95% CI)", "p"]
        rows = _rows(list(models.values()))
    else:
        heads, rows, footer = ["Term", "Estimate (95% CI)", "p"], [], 0
        for name, own in models.items():
            rows.append([f"{name}: {own.subject[0].lower()}{own.subject[1:]}", "", ""])
            rows += [[INDENT + label, *cells] for label, *cells in _rows([own])]
    is_alike = len({own.subject for own in models.values()}) == 1
    caption = first.subject if is_alike else "Estimates"
    return Table(heads, rows, heads[1:], exact, caption, notes=_notes(models), footer=footer)


def estimates_plot(models: Mapping[str, Estimates]) -> Plot:
    (first, *others), tables = models.values(), {n: own.plotted() for n, own in models.items()}
    if any(own.fit.measure != first.fit.measure for own in others):
        raise SettingError("models of different measures cannot share an axis")
    table = pd.concat(tables)
    labels = [term + f", {name}" * bool(others) for name, term in table.index]
    if not (plots := forest(table.set_axis(labels), first.fit.ratio, measure=first.fit.measure)):
        raise SettingError("there is no estimate to draw")
    return plots[0]


def _rows(models: Sequence[Estimates]) -> list[list[str]]:
    each = [own.lines() for own in models]
    keys = list(dict.fromkeys(key for lines in each for key in lines))
    terms = [*models[0].chosen, *(term for term, _ in keys)]
    places = {term: place for place, term in enumerate(dict.fromkeys(terms))}
    keys.sort(key=lambda key: places[key[0]])
    rows = [[key[1], *(c for lines in each for c in lines.get(key, ("", "")))] for key in keys]
    counts = [own.counts() for own in models]
    for what in dict.fromkeys(what for own in counts for what in own):
        rows.append([what, *(cell for own in counts for cell in (own.get(what, ""), ""))])
    return rows


def _notes(models: Mapping[str, Estimates]) -> list[str]:
    notes = gathered({name: own.notes() for name, own in models.items()})
    if len({own.fit.n_obs for own in models.values()}) > 1:
        notes.append("The models use different rows, so their estimates differ for that too.")
    return notes


def _exact(models: Mapping[str, Estimates]) -> Table:
    tables = {name: own.fit.table() for name, own in models.items()}
    if len(tables) == 1:
        return exact_table(*tables.values())
    wide = pd.concat(tables, axis=1)
    return exact_table(wide.set_axis([f"{name}: {column}" for name, column in wide], axis=1))
