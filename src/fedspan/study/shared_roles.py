"""How the roles under a plan's [data] reach its analyses."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedspan.core.errors import FedspanWarning
from fedspan.core.types import Json
from fedspan.estimators.registry import MODELS
from fedspan.study.analysis import Analysis


def share_roles(
    shared: Mapping[str, str], entries: Sequence[Json], analyses: Sequence[Analysis]
) -> list[Analysis]:
    """The analyses, of which those that only describe keep just the weight of the `shared` roles.

    A time, a cluster or an offset says nothing about a descriptive table. It is passed over
    only where another analysis takes it, so a misspelt weight is still refused.
    """
    inheriting = []
    for entry, analysis in zip(entries, analyses, strict=True):
        own = entry.get("data", {}).get("roles")
        if own is None:
            inheriting.append(analysis)
        elif own and "weight" in shared and "weight" not in own:
            message = (
                f"analysis {analysis.name!r} is not weighted by {shared['weight']!r}, since its "
                "roles replace those of [data]: to weight it, name the weight among them too"
            )
            warnings.warn(message, FedspanWarning, stacklevel=2)
    describing = [
        each for each in inheriting if each.model in MODELS and MODELS[each.model].describes
    ]
    if len(describing) == len(inheriting):
        return list(analyses)
    return [_with_weight_only(each) if each in describing else each for each in analyses]


def _with_weight_only(analysis: Analysis) -> Analysis:
    source = analysis.source()
    if not (others := [column for role, column in source.roles.items() if role != "weight"]):
        return analysis
    weight = {role: column for role, column in source.roles.items() if role == "weight"}
    data: dict[str, Json] = {**analysis.data, "roles": weight}
    if source.features is None:
        # A patient's id, for one, must not become a column to describe.
        data["drop"] = [*source.drop, *others]
    return replace(analysis, data=data)
