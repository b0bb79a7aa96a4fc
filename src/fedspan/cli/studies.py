"""What `fedspan study` and `fedspan deploy` share: their options, and how they end."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedspan.cli.output import print_blocks, print_json
from fedspan.core.errors import FedspanError
from fedspan.core.release import Floors

if TYPE_CHECKING:
    from fedspan.core.studyfolder import StudyRecord

MIN_ROWS, MIN_LEVEL_COUNT = Floors.rows, Floors.level_count

StudyFile = Annotated[Path, typer.Argument(help="The study file (TOML).")]
MinRows = Annotated[
    int, typer.Option(help="A site refuses to answer with fewer usable rows of non-zero weight.")
]
MinLevelCount = Annotated[
    int, typer.Option(help="A site refuses a level, value or sum that singles out fewer rows.")
]
Strict = Annotated[
    bool, typer.Option("--strict", help="A site also refuses what a review only cautions about.")
]
Allow = Annotated[
    list[str] | None,
    typer.Option(help="A package besides fedspan whose code the study may run. Repeatable."),
]


def show(study: "StudyRecord", out: Path, as_json: bool) -> None:
    """Print the results, and fail if any analysis did."""
    from fedspan.core.runfolder import REPORT
    from fedspan.study import report as pages

    if as_json:
        print_json(pages.summary(study, out))
    else:
        page = pages.page(study)
        print_blocks(page.verdict, *page.lead, f"Report: {out / REPORT}")
    if study.failures:
        raise FedspanError("; ".join(f"{name}: {why}" for name, why in study.failures.items()))
