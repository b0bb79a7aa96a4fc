"""`fedspan pca`."""

from typing import Annotated

import typer

from fedspan.cli.flags import grouped
from fedspan.cli.job import Job, fitting
from fedspan.cli.options import Table
from fedspan.core.errors import SettingError
from fedspan.models.pca.settings import PCASettings

#: Unlike the estimator, the command keeps two by default, and it has a word for None.
Components = Annotated[
    str,
    typer.Option(
        "--components",
        "--n-components",
        "-k",
        help="How many to keep: a count, a share of the variance such as 0.9, or all.",
    ),
]


@grouped(without=["categorical"])
def command(
    *, table: Table, n_components: Components = "2", settings: PCASettings, job: Job
) -> None:
    """Find the principal components that pooling would give. Incomplete rows are left out."""
    settings.n_components = _count_or_share(n_components)
    job.start("pca", table=table.arguments(), settings=vars(settings))


execute = fitting("FederatedPCA")


def _count_or_share(text: str) -> int | float | None:
    if text == "all":
        return None
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise SettingError(f"--components must be a count, a share or all, not {text!r}") from None
