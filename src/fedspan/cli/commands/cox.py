"""`fedspan cox`."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedspan.cli.flags import grouped
from fedspan.cli.job import Job, fitting
from fedspan.cli.options import Roles, Table
from fedspan.core.settings import setting
from fedspan.models.cox.settings import CoxSettings


@dataclass(frozen=True)
class Survival:
    """The columns of the follow-up, and the two flags that stand for the setting `curves`."""

    time: str | None = setting(None, "The column of times to the event, or to censoring.")
    status: str | None = setting(
        None, "The column that says whether the event happened.", flag="--status --target"
    )
    start: str | None = setting(None, "The column of times at which rows begin to be at risk.")
    strata: Sequence[str] = setting((), "Further strata within sites.")
    curves: bool = setting(False, "Add survival curves: one of all rows, without --curves-by.")
    curves_by: str | None = setting(None, "Add a survival curve for each value of this column.")


@grouped()
def command(table: Table, own: Survival, roles: Roles, settings: CoxSettings, job: Job) -> None:
    """Fit a Cox or Fine–Gray model with a baseline hazard for each site, and survival curves."""
    columns = {"time": own.time, "start": own.start, **vars(roles)}
    for number, name in enumerate(own.strata, 1):
        columns["strata" if number == 1 else f"strata {number}"] = name
    settings.curves = own.curves_by or own.curves or bool(settings.times or settings.censored)
    job.start("cox", table=table.arguments(own.status, **columns), settings=vars(settings))


execute = fitting("FederatedCox")
