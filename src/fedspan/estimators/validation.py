"""What a run stores of its validation, for any model that predicts."""

from dataclasses import dataclass, field

from fedspan.core.types import Json
from fedspan.estimators.results import Fitted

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

    def validation_summary(self) -> dict[str, Json]:
        """For `validation_`, `leave_site_out_` and `--json`: each with its "sites", or None."""
        return {
            "validation": self.validation
            and self.validation | {"sites": _scored(self.site_validation)},
            "leave_site_out": self.leave_site_out
            and self.leave_site_out | {"sites": _scored(self.site_leave_out)},
        }


def _scored(by_site: dict[str, Json]) -> dict[str, Json]:
    return {site: measures for site, measures in by_site.items() if measures}
