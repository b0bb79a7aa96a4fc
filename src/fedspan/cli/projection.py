"""The options of the commands that offer the projected solver."""

from typing import Annotated

import typer

LocalSteps = Annotated[int, typer.Option(help="Projected: a site's steps in each round.")]
BatchSize = Annotated[
    int | None, typer.Option(help="Projected: the rows or users in a step; by default all.")
]
Step = Annotated[float | None, typer.Option(help="Projected: a fixed local step.")]
ServerStep = Annotated[float | None, typer.Option(help="Projected: a fixed coordinator's step.")]
Participation = Annotated[float, typer.Option(help="Projected: the share of sites in each round.")]
MaxRounds = Annotated[int, typer.Option(help="The most rounds.")]
Tolerance = Annotated[float, typer.Option(help="The residual at which to stop.")]
