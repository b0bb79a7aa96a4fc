"""A study's propensity weights as readers get them."""

import math

from fedspan.core.types import Json
from fedspan.report.readers.gate import Gate
from fedspan.report.readers.people import Other, Values

#: Stands where a column is expected, for the people whose weight is beyond the limit.
_EXTREME = "\0extreme weight"


def without_hidden_balance(weighting: Json, gate: Gate) -> Json:
    """With its small counts hidden, and no balance for a term that has such a count in an arm."""
    if not weighting:
        return weighting
    treatment, sizes = weighting["treatment"], weighting["people"]
    arms = [({treatment: arm}, size) for arm, size in zip(weighting["arms"], sizes, strict=True)]
    balance = dict(weighting["balance"])
    for term, counts in weighting["counts"].items():
        labels = {name: name.removeprefix(term).removeprefix("=") or "1" for name in counts if name}
        levels: dict[str, Values] = {**labels, "": Other(tuple(labels.values()))}
        hidden = [
            gate.hides({**who, term: levels[name]}, people)
            for name, own in counts.items()
            for (who, _), people in zip(arms, own, strict=True)
        ]
        if any(hidden):
            balance |= {name: [math.nan] * 2 for name in labels if name in balance}
    beyond = {_EXTREME + repr([weighting[key] for key in ("terms", "estimand", "trim")]): "yes"}
    extremes = zip(arms, weighting["extreme"], strict=True)
    return weighting | {
        "people": [gate.count(who, size, treatment, sum(sizes)) for who, size in arms],
        "extreme": [gate.count(who | beyond, people) for (who, _), people in extremes],
        "balance": balance,
        "counts": {},
    }
