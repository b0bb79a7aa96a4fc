"""`fedspan mixed`."""

from fedspan.cli.flags import grouped
from fedspan.cli.job import Job, fitting
from fedspan.cli.options import Outcome, Roles, Table
from fedspan.models.mixed.settings import MixedSettings


@grouped()
def command(
    *, table: Table, target: Outcome = None, roles: Roles, settings: MixedSettings, job: Job
) -> None:
    """Fit a mixed model with random effects for the site, the patient or both."""
    settings.family = settings.family.lower()
    job.start("mixed", table=table.arguments(target, **vars(roles)), settings=vars(settings))


execute = fitting("FederatedMixed")
