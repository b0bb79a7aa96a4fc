"""A study's effects as readers get them: without small counts, or the figures that rest on them."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from fedspan.core.types import Json
from fedspan.regression.effects.arms import MISSING
from fedspan.report.blocks import Hidden
from fedspan.report.readers.gate import Described, Gate
from fedspan.report.readers.people import Cell, Other

if TYPE_CHECKING:
    from fedspan.regression.fit import Fit

Stored = TypeVar("Stored", bound="Fit")
#: The gate hides this many cells of a descriptive table before one of a subgroup, or of an arm.
SUBGROUP_WORTH, ARM_WORTH = 5, 20


def without_hidden_effects(fit: Stored, gate: Gate) -> Stored:
    """`fit` has had its coefficients withheld already."""
    if not fit.effect:
        return fit
    counts, is_hidden = _by_arm(fit, fit.effect, {}, gate)
    subgroups = [_subgroup(fit, own, gate) for own in fit.subgroups]
    fit = replace(fit, effect=fit.effect | counts, subgroups=subgroups)
    names, terms = fit.layout.names, fit.layout.terms.items()
    own = [
        j for term, places in terms if fit.effect["treatment"] in term.split(":") for j in places
    ]
    is_hidden |= any(names[place] in fit.withheld for place in own)
    if not is_hidden or fit.standardised is None or fit.standardised_covariance is None:
        return fit
    blank = {
        name: math.nan * vars(fit)[name] for name in ("standardised", "standardised_covariance")
    }
    return replace(fit, **blank)


def _subgroup(fit: "Fit", own: Json, gate: Gate) -> Json:
    names = [name for name in ("people", "events", "effects") if name in own]
    levels, p_value = [], own["p_value"]
    for number, level in enumerate(own["levels"]):
        cells = {name: own[name][number] for name in names}
        who = {own["name"]: Cell.MISSING if level == MISSING else level}
        counts, is_hidden = _by_arm(fit, cells, who, gate)
        if is_hidden:
            counts["effects"] = dict.fromkeys(cells["effects"], (None, None))
            p_value = p_value if level == MISSING else None
        levels.append(cells | counts)
    return own | {name: [each[name] for each in levels] for name in names} | {"p_value": p_value}


def _by_arm(fit: "Fit", counts: Json, within: Described, gate: Gate) -> tuple[Json, bool]:
    """The arms' people and events as they may be shown, and whether an effect must be withheld."""
    treatment, outcome, sizes = fit.effect["treatment"], fit.target.name, counts["people"]
    worth = SUBGROUP_WORTH if within else ARM_WORTH
    arms = [{**within, treatment: arm} for arm in fit.effect["arms"]]
    people = [
        gate.count(*own, treatment, sum(sizes), worth) for own in zip(arms, sizes, strict=True)
    ]
    if "events" not in counts:
        means = [gate.hides_mean(*own, outcome) for own in zip(arms, sizes, strict=True)]
        return {"people": people}, people != sizes or any(means)
    events, event = [], str(fit.event)
    rest = next((c for c in fit.classes if c != event and len(fit.classes) == 2), Other((event,)))
    for who, size, had in zip(arms, sizes, counts["events"], strict=True):
        shown = gate.count({**who, outcome: event}, had, outcome, size, worth)
        others = gate.count({**who, outcome: rest}, size - had, outcome, size, worth)
        # The events would give away how few had none.
        events.append(shown if others == size - had or shown != had else Hidden())
    return {"people": people, "events": events}, people != sizes or events != counts["events"]
