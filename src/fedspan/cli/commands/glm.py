"""`fedspan glm`."""

import typer

from fedspan.cli.flags import grouped
from fedspan.cli.job import Job, fitting
from fedspan.cli.options import Outcome, Roles, Table
from fedspan.models.glm.settings import GLMSettings


@grouped()
def command(
    *, table: Table, target: Outcome = None, roles: Roles, settings: GLMSettings, job: Job
) -> None:
    """Fit the regression that pooling would give, with standard errors."""
    if target is None and not (settings.formula or "").partition("~")[0].strip():
        raise typer.BadParameter("give --target, or a --formula that names the outcome")
    if ":" not in settings.family:
        settings.family = settings.family.lower()
    job.start("glm", table=table.arguments(target, **vars(roles)), settings=vars(settings))


execute = fitting("FederatedGLM")
