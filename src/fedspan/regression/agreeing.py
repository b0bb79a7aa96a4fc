"""Settling a regression's columns, terms and outcome with the sites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.data import cells
from fedspan.data.agreement import agree_schema
from fedspan.data.checks.reporting import refuse_two_codings, same_levels
from fedspan.data.codebook.model import Codebook
from fedspan.data.columns import match_column
from fedspan.data.expressions import leaves
from fedspan.data.formula import Formula
from fedspan.data.schema import Schema
from fedspan.data.sites import Sites, codebook_of
from fedspan.regression.declared import Declared
from fedspan.regression.formulas import agree_formula, measured
from fedspan.regression.model import Model
from fedspan.regression.outcomes import Classes, Event
from fedspan.regression.reader import RowReader


@dataclass(frozen=True)
class Coding:
    """The settings that say how a table becomes a design and an outcome."""

    formula: Formula
    categorical: Sequence[str]
    reference: Mapping[str, Any]
    positive: Any
    most_coefficients: float
    intercept: bool = True
    #: The order of an outcome's classes.
    levels: Sequence[Any] | None = None

    @property
    def categories(self) -> list[str]:
        """The columns that are categories even if they hold numbers."""
        return [*self.categorical, *self.reference, *self.formula.categorical]


def agree(federation: Federation, model: Model, coding: Coding, declared: Declared) -> RowReader:
    """The reader of the model's rows. In a study, computed columns may not be measured yet."""
    if issubclass(model.needs, Classes):
        coding, first = _without_outcomes_reference(federation, coding)
        ranked = declared.ranked or coding.levels is not None
        declared = replace(declared, ranked=ranked, reference=first)
    schema = _agree_schema(federation, model, coding, declared)
    if issubclass(model.needs, Classes):
        declared = replace(declared, classes=_class_order(federation, coding, declared, schema))
    if model.needs.refuses_two_codings:
        refuse_two_codings(federation)
    _refuse_two_spellings(federation, coding, schema)
    named = {
        name: level if isinstance(level, str) else cells.label(level)
        for name, level in coding.reference.items()
    }
    by_site = model.with_site_baselines() if any(c.sites for c in schema.columns) else None
    model = by_site or model
    centred = model.own_baseline or (coding.intercept and coding.formula.intercept)
    encoder = agree_formula(
        federation,
        coding.formula,
        schema,
        intercept=centred and not model.own_baseline,
        center=centred,
        reference=declared.first_levels(schema) | named,
        by_site=by_site is not None,
    )
    if coding.formula.computes_outcome or not federation.costly_exchanges:
        encoder = measured(federation, encoder)
    assert encoder.target is not None
    outcome = model.needs.agree(encoder.target, declared, coding.positive)
    model = model.for_outcome(outcome, encoder.target)
    has_offset = "offset" in declared.roles or coding.formula.offsets
    shift = encoder.target.mean if model.quadratic and centred and not has_offset else 0.0
    reader = RowReader(model, encoder, shift)
    if (size := reader.layout.blocks[-1].stop) > coding.most_coefficients:
        raise DataError(
            f"the model has {size:,} coefficients, and the limit is "
            f"{coding.most_coefficients:,}: use fewer columns, or group rare levels"
        )
    return reader


def _refuse_two_spellings(federation: Federation, coding: Coding, schema: Schema) -> None:
    """Refuse a level that would get two coefficients, or that a condition finds at some sites only.

    A user who lists the column as categorical, or its levels in a codebook, means them as written.
    """
    source = federation.source
    codebook = codebook_of(source)
    as_written = [*coding.categorical, *(source.categorical if isinstance(source, Sites) else ())]
    as_written += [n for n, own in codebook.fields.items() if own.codes] if codebook else []
    for name, same in same_levels(federation).items():
        formula = coding.formula.over(schema.names)
        factors = [f for f in (*formula.outcome, *formula.factors) if match_column(f.columns, name)]
        read = [leaf for factor in factors for leaf in leaves(factor.expression)]
        read = [leaf for leaf in read if match_column([leaf[1]], name)]
        if read and all(leaf[0] == "is" for leaf in read):
            texts = {cells.fold(leaf[2]) for leaf in read}
            same = {
                short: long
                for short, long in same.items()
                if (cells.fold(short) in texts) != (cells.fold(long) in texts)
            }
        if same and not match_column(as_written, name):
            raise DataError(
                f"column {name!r} has one level in two spellings, which the model would take for "
                "two: spell it alike, or map it in a codebook. If they do differ, list the column "
                "with --categorical",
                ", ".join(f"{short} and {long}" for short, long in same.items()),
            )


def _without_outcomes_reference(
    federation: Federation, coding: Coding
) -> tuple[Coding, str | None]:
    """The coding with only the terms' reference levels, and the outcome's if it had one."""
    source, others = federation.source, dict(coding.reference)
    target = source.target if isinstance(source, Sites) else coding.formula.target
    if target is None or (name := match_column(others, target)) is None:
        return coding, None
    level = others.pop(name)
    return replace(coding, reference=others), cells.label(level)


def _class_order(
    federation: Federation, coding: Coding, declared: Declared, schema: Schema
) -> Sequence[str]:
    """The outcome's classes as a setting, a codebook or the outcome's own type lists them."""
    if coding.levels is not None:
        return list(map(cells.label, coding.levels))
    source = federation.source
    if isinstance(source, Sites) and source.codebook is not None and schema.target is not None:
        listed = Codebook.from_json(source.codebook).field_of(schema.target.name)
        return list(listed.codes) if listed else ()
    return declared.classes


def _agree_schema(
    federation: Federation, model: Model, coding: Coding, declared: Declared
) -> Schema:
    formula, labelled = coding.formula, [*coding.categories, *declared.orders]
    try:
        return agree_schema(federation, formula.target_kind(model.needs.kind), labelled)
    except DataError:
        if not (model.needs is Event and "weight" in declared.roles):
            raise
        # Shares of successes can take more values than a target may have classes.
        return agree_schema(federation, "number", labelled)
