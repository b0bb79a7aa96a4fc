"""What a run stores of its validation, for any model that predicts."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from fedspan.core.types import Json
from fedspan.estimators.results import Fitted

if TYPE_CHECKING:
    from fedspan.report.readers.gate import Gate

LEAVE_SITE_OUT = "leave-site-out"


@dataclass(frozen=True, eq=False, kw_only=True)
class Validated(Fitted):
    """The part of a stored result that says how well the model predicts."""

    #: What `algorithms.validation.summarise` gives at the sites that took part, with "rows_from":
    #: "holdout", "test" or "training". Then each site's own measures, if they may be known.
    validation: Json = None
    site_validation: dict[str, Json] = field(default_factory=dict)
    #: The same for sites that a refit left out, with the number of "folds".
    leave_site_out: Json = None
    site_leave_out: dict[str, Json] = field(default_factory=dict)

    def published(self, gate: "Gate") -> Self:
        """Without the rates that give a small count of events, and with wider bins of risk."""
        fields: dict[str, Json] = {}
        for pooled, by_site in (
            ("validation", "site_validation"),
            ("leave_site_out", "site_leave_out"),
        ):
            own = {site: _firm(found, gate) for site, found in getattr(self, by_site).items()}
            if gate.withhold(_leaves_few(getattr(self, pooled), own, gate.floor)):
                own = {site: found and _without(found, "observed") for site, found in own.items()}
            fields |= {pooled: _firm(getattr(self, pooled), gate), by_site: own}
        return replace(self, **fields)

    def validation_summary(self) -> dict[str, Json]:
        """For `validation_`, `leave_site_out_` and `--json`: each with its "sites", or None."""
        return {
            "validation": self.validation
            and self.validation | {"sites": _scored(self.site_validation)},
            "leave_site_out": self.leave_site_out
            and self.leave_site_out | {"sites": _scored(self.site_leave_out)},
        }


def _firm(measures: Json, gate: "Gate") -> Json:
    if not measures or measures.get("observed") is None:
        return measures
    if gate.withhold(_is_thin(measures, gate.floor)):
        return _without(measures, *measures.keys() - {"rows", "rows_from", "folds"})
    if "curve" not in measures:
        return measures
    points: list[Json] = []
    for point in measures["curve"]:
        points.append(
            _joined(points.pop(), point) if points and _is_thin(points[-1], gate.floor) else point
        )
    if len(points) > 1 and _is_thin(points[-1], gate.floor):
        points.append(_joined(points.pop(), points.pop()))
    return measures | {"curve": points}


def _leaves_few(pooled: Json, by_site: dict[str, Json], floor: int) -> bool:
    """Whether the pooled rate, less those of the sites that are shown, gives a small count."""
    shown = [own for own in (pooled, *by_site.values()) if own and own.get("observed") is not None]
    if len(shown) < 2 or shown[0] is not pooled:
        return False
    rest = _joined(pooled, *(own | {"rows": -own["rows"]} for own in shown[1:]))
    return rest["rows"] > 0 and _is_thin(rest, floor)


def _is_thin(measures: Json, floor: int) -> bool:
    """Whether too few rows had the event, or too few did not."""
    return bool(
        measures["rows"] * min(measures["observed"], 1 - measures["observed"]) < floor - 1e-6
    )


def _joined(*parts: Json) -> Json:
    rows = sum(part["rows"] for part in parts)
    sums = {k: sum(part["rows"] * part[k] for part in parts) for k in ("predicted", "observed")}
    return {"rows": rows} | {key: total / (rows or 1) for key, total in sums.items()}


def _without(measures: Json, *names: str) -> Json:
    return {key: None if key in names else v for key, v in measures.items() if key != "curve"}


def _scored(by_site: dict[str, Json]) -> dict[str, Json]:
    return {site: measures for site, measures in by_site.items() if measures}
